"""The direct transport, against replies as proxies and failing servers write them."""

import gzip
import http.client
import socket
import threading
from contextlib import contextmanager

import numpy as np
import pytest

import opserve

BODY = b'{"version": "' + b"x" * 300_000 + b'"}'
OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n5;a=b\r\n%b\r\n%x\r\n%b\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:])
ZIPPED = gzip.compress(BODY)


@contextmanager
def scripted(*connections):
    """A server that gives each connection its list of replies and then closes it. Yields its URL and what it did."""
    seen, closed = [], threading.Semaphore(0)

    def serve():
        for replies in connections:
            with listener.accept()[0] as peer, peer.makefile("rb") as reader:
                for reply in replies:
                    seen.append(reader.readline().decode().strip())
                    http.client.parse_headers(reader)
                    peer.sendall(reply)
            closed.release()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        (thread := threading.Thread(target=serve)).start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", seen, closed
        thread.join()


@pytest.mark.parametrize(
    "reply",
    [
        SIZED,
        CHUNKED + b"0\r\nTrailer: 1\r\n\r\n",
        b"HTTP/1.1 103 Early Hints\r\nLink: x\r\n\r\n" + SIZED,
        OK + b"content-encoding: gzip\r\ncontent-length: %d\r\n\r\n%b" % (len(ZIPPED), ZIPPED),
    ],
    ids=["sized", "chunked", "hinted", "gzip"],
)
def test_one_connection_serves_many_calls(reply):
    with scripted([reply, reply]) as (url, seen, _), opserve.Client(f"{url}/behind/", retries=0) as client:
        assert client.info() == client.info() == {"version": "x" * 300_000}
    assert seen == ["GET /behind/v1/info HTTP/1.1"] * 2


@pytest.mark.parametrize("reply", [SIZED, b"HTTP/1.0 200 OK\r\n\r\n" + BODY], ids=["sized", "until closed"])
def test_a_connection_that_the_server_closed_is_replaced(reply):
    with scripted([reply], [reply]) as (url, _, closed), opserve.Client(url, retries=0) as client:
        first = client.info()
        closed.acquire()
        assert client.info() == first == {"version": "x" * 300_000}


@pytest.mark.parametrize(
    "reply",
    [b"", OK, SIZED[:-1], CHUNKED, b"SSH-2.0\r\n", OK + b"Content-Length: -1\r\n\r\n"],
    ids=["nothing", "head", "body", "chunks", "not HTTP", "length"],
)
def test_a_broken_reply_is_a_cut_connection(reply):
    with scripted([reply]) as (url, *_), opserve.Client(url, retries=0) as client, pytest.raises(opserve.Unreachable):
        client.info()


def test_a_body_that_is_refused_early_gets_its_error(start_server):
    with opserve.Client(start_server("--max-body-bytes", "1MiB").url, retries=0) as client:
        with pytest.raises(opserve.TooLarge):
            client.ops.neg(np.zeros(64 << 20, np.int8))
        assert client.ops.neg(1) == -1
