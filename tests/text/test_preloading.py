"""`opserve serve --model`, against a stand-in for the Hugging Face Hub on 127.0.0.1."""

import hashlib
import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from pydantic import ValidationError

import opserve
from opserve_engine import Engine
from opserve_service.settings import Settings
from opserve_service.store import Store
from opserve_service.store.preload import preload
from tests.support import wait_until
from tests.support.models import write_bert, write_files
from tests.support.server import SERVE, clean_env


class Hub(ThreadingHTTPServer):
    """It has one model, org/tiny. Its commit is a hash of its files."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), HubHandler)
        self.folder, self.downloads, self.is_open = folder, [], threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.is_open.set()

    def go_offline(self):
        self.shutdown()
        self.server_close()


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.is_open.wait(60)
        paths = sorted(path for path in hub.folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(hub.folder)): path.read_bytes() for path in paths}
        commit, body = hashlib.sha1(b"".join(files.values())).hexdigest(), None
        if self.path.startswith("/api/models/org/tiny"):
            body = json.dumps({"id": "org/tiny", "sha": commit, "siblings": [{"rfilename": x} for x in files]}).encode()
        elif self.path.startswith("/org/tiny/resolve/"):
            body = files.get(name := self.path.split("/", 5)[5])
            hub.downloads += [name] * (self.command == "GET")
        self.send_response(404 if body is None else 200)
        self.send_header("x-repo-commit", commit)
        self.send_header("etag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("content-length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body if body and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    running = Hub(write_bert(tmp_path / "tiny"))
    running.env = {"HF_ENDPOINT": running.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "NO_PROXY": "127.0.0.1"}
    running.env |= {"HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": ""}
    threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
    yield running
    running.is_open.set()
    running.go_offline()


def versions(server, name="tiny"):
    listed = server.http.get(f"/v1/graphs/{name}/versions").json()
    return listed["current"], len(listed["versions"])


def test_from_nothing_then_unchanged_then_with_no_network(start_server, hub, tmp_path):
    def start(**options):
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)  # as in a new container
        hub.downloads.clear()
        flags = "--model", "hf://org/tiny", "--processes", 2
        return start_server(*flags, data_dir=tmp_path / "store", env=hub.env, **options)

    def embed(server):
        return server.http.post("/v1/embeddings", json={"model": "org/tiny", "input": "the cat"})

    hub.is_open.clear()
    server = start(ready=False)
    assert (server.http.get("/health/live").status_code, embed(server).status_code) == (200, 503)
    hub.is_open.set()
    wait_until(server.is_ready)
    expected = embed(server).raise_for_status().json()
    assert (len(server.pids()), hub.downloads.count("model.safetensors")) == (2, 1)
    server.kill()

    server = start()
    assert versions(server) == (1, 1) and "model.safetensors" not in hub.downloads
    server.kill()

    hub.go_offline()
    server = start()
    assert embed(server).json() == expected
    wait_until(lambda: "serving the model that the store has" in server.output())


def test_with_no_network_the_cache_stands_in_only_if_it_is_whole(client, server, name, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    store, commit = Store(server.data_dir, 1 << 30, [Engine("cpu", 1)]), "a" * 40
    snapshot = write_bert(write_files(tmp_path / "models--org--tiny", {"refs/main": commit}) / "snapshots" / commit)

    def restart(precision=None):
        preload(store, name, "hf://org/tiny", precision)
        return client.graph(name).info()["version"]

    first = restart()
    assert restart("int8") == first + 1
    (snapshot / "model.safetensors").unlink()  # as after a download that was cut short
    assert restart() == first + 1
    with pytest.raises(opserve.Unreachable, match="may be incomplete"):
        opserve.from_pretrained("hf://org/tiny")


def test_a_model_that_cannot_be_loaded_ends_the_server(hub, tmp_path):
    flags = ["--port", "0", "--data-dir", tmp_path / "store", "--model", "hf://org/other", "--processes", "2"]
    ended = subprocess.run([*SERVE, *flags], env=clean_env(hub.env), capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert (ended.stdout + ended.stderr).count("does not give hf://org/other") == 1


def test_a_restart_undoes_no_release(client, server, name, tmp_path):
    """A store on the server's folder stands for each start."""
    store, folder = Store(server.data_dir, 1 << 30, [Engine("cpu", 1)]), write_bert(tmp_path / "model")

    def restart(precision=None):
        preload(store, name, str(folder), precision)
        return client.graph(name).info()["version"]

    first = restart()
    assert restart() == first
    client.graph(name).update(constants={"embeddings.LayerNorm.bias": np.zeros(32)})
    assert restart() == first + 1
    assert [restart("int8"), restart("int8"), restart()] == [first + 2, first + 2, first + 3]
    write_bert(folder, seed=1)
    assert restart() == first + 4
    client.graph(name).activate(first)
    assert restart() == first
    client.graph(name).delete()
    assert restart() == first + 5
    shutil.rmtree(folder)
    assert restart() == first + 5
    with pytest.raises(opserve.NotFound):
        restart("int8")


def test_names_come_from_the_source(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSERVE_MODEL", "hf://org/Name@refs/pr/1, e=hf://org/other,./a=b/my-model/")
    models = {"Name": "hf://org/Name@refs/pr/1", "e": "hf://org/other", "my-model": f"{tmp_path}/a=b/my-model"}
    assert Settings().models == models
    for sources, words in [(["a/m", "b/m"], "same name"), (["my model"], "embed=my model"), (["e="], "no folder")]:
        with pytest.raises(ValidationError, match=words):
            Settings(model=sources)
