"""The store's routes over plain HTTP and msgpack, so that no test depends on the SDK's reading of them."""

import hashlib
import io
import shlex
import subprocess
import tarfile
from functools import cache
from pathlib import Path

import msgpack
import numpy as np
import pytest

from opserve.wire import DTYPES
from tests.support.server import SERVE

MSGPACK = {"content-type": "application/msgpack", "accept": "application/msgpack"}
WIDTH = 4
RELEASES = {path.name.partition(".")[0]: path for path in sorted(Path(__file__).parent.glob("releases/*.tar.xz"))}


def typed(array):
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": array.tobytes()}


def to_array(tensor):
    return np.frombuffer(tensor["data"], DTYPES[tensor["dtype"]]).reshape(tensor["shape"])


def ref_of(array):
    head = f"{array.dtype.name}:{','.join(map(str, array.shape))}:"
    return "sha256:" + hashlib.sha256(head.encode() + array.tobytes()).hexdigest()


def file_of(array):
    return f"tensors/{ref_of(array).removeprefix('sha256:')}.safetensors"


def weights(factor, width=WIDTH):
    return np.eye(width, dtype=np.float32) * factor


def scaling(w):
    """y = x @ w, where w is a factor, an array, or any form of tensor."""
    w = weights(w) if isinstance(w, int | float) else w
    width = len(w) if isinstance(w, np.ndarray) else WIDTH
    return {
        "inputs": {"x": {"dtype": "float32", "shape": ["batch", width]}},
        "constants": {"w": typed(w) if isinstance(w, np.ndarray) else w},
        "nodes": [
            {"op": "matmul", "inputs": {"a": "x", "b": "w"}, "outputs": ["h"]},
            {"op": "relu", "inputs": {"x": "h"}, "outputs": ["y"]},
        ],
        "outputs": ["y"],
    }


class Api:
    def __init__(self, server, key=None):
        self.server, self.dir = server, server.data_dir
        self._headers = MSGPACK | ({"authorization": f"Bearer {key}"} if key else {})

    def send(self, method, path, body=None):
        content = body if body is None or isinstance(body, bytes) else msgpack.packb(body)
        return self.server.http.request(method, path, content=content, headers=self._headers)

    def __call__(self, method, path, body=None, status=200):
        """The reply's fields, once it has the expected status."""
        reply = self.send(method, path, body)
        assert reply.status_code == status, reply.content[:500]
        return msgpack.unpackb(reply.content) if status == 200 else reply.json()

    def post(self, array, temporary=False):
        return self("POST", f"/v1/tensors?temporary={temporary}", typed(array))["ref"]

    def put(self, name, w, **fields):
        return self("PUT", f"/v1/graphs/{name}", {"graph": scaling(w), **fields})["version"]

    def activate(self, name, version, status=200):
        return self("PUT", f"/v1/graphs/{name}/current", {"version": version}, status)

    def run(self, name, status=200, width=WIDTH, **fields):
        return self("POST", f"/v1/graphs/{name}/run", {"inputs": {"x": [[1.0] * width]}, **fields}, status)

    def serves(self, name, **fields):
        """The version that answers, and the factor that it applies."""
        reply = self.run(name, **fields)
        return reply["version"], float(to_array(reply["outputs"]["y"])[0, 0])

    def refs(self):
        return {entry["ref"] for entry in self("GET", "/v1/tensors")["tensors"]}

    def versions(self, name):
        return [entry["version"] for entry in self("GET", f"/v1/graphs/{name}/versions")["versions"]]

    def problems(self):
        return {problem["file"]: problem["error"] for problem in self("POST", "/v1/store/verify")["problems"]}

    def collect(self, **fields):
        return self("POST", "/v1/store/collect", fields)["removed"]

    def export(self):
        return self.send("GET", "/v1/store/export").raise_for_status().content


def contents(folder):
    """Every file that holds data, by its name in the store."""
    files = (path for part in ("tensors", "temporary", "graphs", "incoming") for path in (folder / part).rglob("*"))
    return {str(path.relative_to(folder)): path.read_bytes() for path in files if path.is_file()}


def packed(files, *others):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for member in others:
            tar.addfile(member)
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return archive.getvalue()


def unpack_release(commit, folder):
    """A store that the release wrote, its backup, its replies, and under hub/ the model that `--model` named."""
    with tarfile.open(RELEASES[commit]) as archive:
        archive.extractall(folder, filter="data")


def overwrite(path, data):
    """In place, as nothing should: a mapped file is read-only."""
    path.chmod(0o644)
    with path.open("r+b") as file:
        file.write(data)
        file.truncate()


def flip_bit(path, at=-1):
    """Damage a file as a disk would, in a copy, so that no running server has it mapped."""
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.unlink()
    path.write_bytes(data)


@cache
def _may_mount():
    try:
        probe = subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", "/tmp"], capture_output=True)
    except FileNotFoundError:
        return False
    return probe.returncode == 0


def serve_after_mount(*mount_arguments):
    """A command that serves with a mount that only it sees."""
    if not _may_mount():
        pytest.skip("needs a mount namespace")
    script = shlex.join(["mount", *map(str, mount_arguments)]) + ' && exec "$@"'
    return ("unshare", "-rm", "sh", "-c", script, "sh", *SERVE)
