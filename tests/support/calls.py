"""Calls that tests make without the SDK: msgpack by hand, calls left pending on a bare socket, and slow ones."""

import http.client
import json
import socket
from contextlib import ExitStack, contextmanager

import msgpack
import numpy as np

from .server import wait_until

MSGPACK = {"content-type": "application/msgpack"}
ADD = {"inputs": {"a": [1, 2], "b": [3, 4]}}


def pack(document):
    def tensor(array):
        return {"dtype": array.dtype.name, "shape": array.shape, "data": array.tobytes()}

    return msgpack.packb(document, default=tensor)


def unpack(body):
    def tensor(fields):
        if fields.keys() == {"dtype", "shape", "data"}:
            return np.frombuffer(fields["data"], fields["dtype"]).reshape(fields["shape"])
        return fields

    return msgpack.unpackb(body, object_hook=tensor)


def call(server, path, document, method="POST"):
    """The reply to a call in msgpack that must succeed, with arrays for tensors."""
    reply = server.http.request(method, path, content=pack(document), headers=MSGPACK)
    assert reply.status_code == 200, reply.text
    return unpack(reply.content)


def error_of(reply, status, code):
    assert (reply.status_code, reply.headers["content-type"]) == (status, "application/json"), reply.text
    error = reply.json()
    assert error["code"] == code
    assert error["error"]
    return error


def node(op, inputs, output, **attrs):
    return {"op": op, "inputs": inputs, "attrs": attrs, "outputs": [output]}


def slow_call(tokens):
    """A small body for /v1/run that takes 256 × tokens² FLOPs, and gives 1."""
    nodes = [
        node("expand", {"x": "x"}, "q", shape=[1, 1, tokens, 64]),
        node("attention", {"q": "q", "k": "q", "v": "q"}, "seen"),
        node("reduce_max", {"x": "seen"}, "y"),
    ]
    graph = {"inputs": {"x": {"dtype": "float32", "shape": [1]}}, "nodes": nodes, "outputs": ["y"]}
    return {"graph": graph, "inputs": {"x": [1]}}


ENDLESS = slow_call(500_000)  # minutes, which no test waits for


def head(path, length, *fields, method="POST"):
    lines = [f"{method} {path} HTTP/1.1", "Host: 127.0.0.1", f"Content-Length: {length}", *fields]
    return "\r\n".join([*lines, "", ""]).encode()


class RawConnection:
    """Sends exactly the bytes that it is given. Closing it is a hang-up."""

    def __init__(self, server, data=b""):
        self.socket = socket.create_connection(("127.0.0.1", server.port), timeout=60)
        self.file = self.socket.makefile("rb")
        self.send(data)

    def send(self, data):
        self.socket.sendall(data)

    def reply(self):
        """The status, headers and body of the next reply."""
        status = int(self.file.readline().split()[1])
        headers = http.client.parse_headers(self.file)
        return status, headers, self.file.read(int(headers.get("content-length", 0)))

    def result(self):
        status, headers, body = self.reply()
        return status, (unpack if "msgpack" in headers["content-type"] else json.loads)(body)

    def is_closed(self):
        """Waits for the server to close it, and is false if more comes instead."""
        try:
            return self.file.read(1) == b""
        except ConnectionResetError:
            return True

    def close(self):
        self.file.close()
        self.socket.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def request_bytes(path, document, *fields, method="POST"):
    body = pack(document)
    return head(path, len(body), "Content-Type: application/msgpack", *fields, method=method) + body


def start_call(server, path, document, *fields, method="POST"):
    return RawConnection(server, request_bytes(path, document, *fields, method=method))


def wait_until_idle(server):
    gauges = "requests_in_flight", "calls_in_flight", "memory_reserved_bytes", "flops_in_flight"
    wait_until(lambda: not any(server.metric(f"opserve_{gauge}") for gauge in gauges))


def wait_for_calls(server, count):
    wait_until(lambda: server.metric("opserve_calls_in_flight") == count)


@contextmanager
def occupied(server):
    """Keep both threads of the worker busy, so that calls queue until the block ends."""
    with ExitStack() as stack:
        stack.enter_context(passing := RawConnection(server))
        stack.enter_context(start_call(server, "/v1/run", ENDLESS))
        wait_for_calls(server, 1)
        passing.send(request_bytes("/v1/run", slow_call(120_000)))
        wait_for_calls(server, 2)
        # Until the second thread has begun that call, it would take a shorter one first.
        wait_until(lambda: server.http.post("/v1/ops/add", json=ADD | {"timeout_ms": 100}).status_code == 504)
        yield
