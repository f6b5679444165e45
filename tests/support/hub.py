"""A stand-in for the Hugging Face Hub, on 127.0.0.1."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hub(ThreadingHTTPServer):
    """Each folder in `root` is the model org/<its name>, whose commit is a hash of its files. Old commits stay."""

    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root, self.commits, self.requests, self.status = root, {}, [], 200
        self.is_open = threading.Event()  # while it is clear, no request is answered
        self.is_open.set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.cache = root / "cache"
        self.env = {"HF_ENDPOINT": self.url, "HF_HUB_CACHE": str(self.cache), "HF_HOME": str(root / "home")}
        self.env |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": "", "HF_HUB_OFFLINE": "0"}
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def head(self, name):
        """The newest commit of a model."""
        folder = self.root / name
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join(files.values())).hexdigest()
        self.commits[commit] = files
        return commit

    def status_of(self, path):
        """A test may replace it, to treat some requests otherwise."""
        return self.status

    def stand_in(self, monkeypatch):
        """For this process, whose library has read its variables already."""
        constants = {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in constants.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        template = "HUGGINGFACE_CO_URL_TEMPLATE"  # of which releases before 1.0 keep a copy
        monkeypatch.setattr(f"huggingface_hub.file_download.{template}", constants[template], raising=False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", self.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")

    def handle_error(self, *_):
        """A caller that has given up is no error."""

    def __exit__(self, *_):
        self.is_open.set()
        self.shutdown()
        self.server_close()


def _etag(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append(f"{self.command} {self.path}")
        hub.is_open.wait(60)
        # /org/name/resolve/REVISION/FILE, or /api/models/org/name with /revision/REVISION, /tree/REVISION or neither.
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, name, route, revision, file = (*path.split("/", 5), "", "", "")[:6]
        commit = revision if revision in hub.commits else hub.head(name)
        files = hub.commits[commit]
        listing = {"id": f"org/{name}", "sha": commit, "siblings": [{"rfilename": x} for x in files]}
        if route == "tree":
            listing = [{"type": "file", "path": x, "size": len(files[x]), "oid": _etag(files[x])} for x in files]
        body = files.get(file) if file else json.dumps(listing).encode() if files else None
        status = hub.status_of(self.path)
        self.send_response(404 if body is None and status == 200 else status)
        if status == 200:
            self.send_header("x-repo-commit", commit)
            if files and body is None:
                self.send_header("x-error-code", "EntryNotFound")
        self.send_header("etag", _etag(body or b""))
        self.send_header("content-length", str(len(body or b"")))
        self.end_headers()
        self.wfile.write(body if body and self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
