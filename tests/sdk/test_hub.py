"""A model from the Hub is whole, whatever the cache holds and however the Hub answers."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

import opserve
from tests.support.models import change, write_bert

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, body, headers = self.server, b"", {"x-repo-commit": COMMIT}
        hub.requests.append(self.path)
        status = hub.status(self.path)
        if status != 200:
            headers = {}
        elif "/tree/" in self.path:
            tree = [{"type": "file", "path": name, "size": len(x), "oid": etag(x)} for name, x in hub.files.items()]
            body = json.dumps(tree).encode()
        elif self.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            body = json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": siblings}).encode()
        elif (name := self.path.split("/", 5)[5]) in hub.files:
            body = hub.files[name]
        else:
            status, headers["x-error-code"] = 404, "EntryNotFound"
        self.send_response(status)
        for key, value in (headers | {"etag": etag(body), "content-length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has org/tiny, which pools by its first token. `status` says how it answers a path."""
    folder = change(write_bert(tmp_path / "tiny", layers=1), "1_Pooling/config.json", pooling_mode="cls")
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    server.requests, server.status, server.nodes = [], lambda path: 200, nodes(folder)
    url = f"http://127.0.0.1:{server.server_port}"
    constants = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in constants.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    template = "HUGGINGFACE_CO_URL_TEMPLATE"  # of which releases before 1.0 keep a copy
    monkeypatch.setattr(f"huggingface_hub.file_download.{template}", constants[template], raising=False)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", url)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the library's tries
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def nodes(source):
    return opserve.from_pretrained(source).to_dict()["nodes"]


def cache_as_auto_model_does():
    for name in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        huggingface_hub.hf_hub_download("org/tiny", name)


def test_a_commit_that_was_read_before_asks_nothing(hub):
    assert opserve.from_pretrained("hf://org/tiny").text.revision == COMMIT
    hub.requests.clear()
    assert (nodes(f"hf://org/tiny@{COMMIT}"), hub.requests) == (hub.nodes, [])


@pytest.mark.parametrize("source", ["hf://org/tiny", f"hf://org/tiny@{COMMIT}"])
def test_a_busy_hub_is_asked_again_for_what_the_cache_lacks(hub, source):
    cache_as_auto_model_does()
    hub.status = lambda path: 429 if path.startswith("/api/") or hub.requests.count(path) < 3 else 200
    assert nodes(source) == hub.nodes


@pytest.mark.parametrize(("status", "error"), [(429, opserve.Unreachable), (401, opserve.NotFound)])
def test_a_part_of_a_model_is_never_taken_for_the_whole(hub, status, error):
    cache_as_auto_model_does()
    hub.status = lambda path: status
    with pytest.raises(error, match=rf"(?s)(?=.*modules\.json)(?=.*{status})"):
        opserve.from_pretrained("hf://org/tiny")


def test_nor_is_it_offline(hub, monkeypatch):
    cache_as_auto_model_does()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(opserve.Unreachable, match=r"modules\.json"):
        opserve.from_pretrained("hf://org/tiny")


@pytest.mark.parametrize("status", [401, 429])
@pytest.mark.parametrize("download", [lambda name: nodes(f"hf://{name}"), huggingface_hub.snapshot_download])
def test_a_whole_cache_stands_in(hub, status, download):
    download("org/tiny")
    hub.status = lambda path: status
    assert nodes("hf://org/tiny") == hub.nodes
