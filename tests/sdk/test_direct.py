"""The direct transports, against replies as proxies and failing servers write them."""

import asyncio
import gzip
import http.client
import io
import math
import socket
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import opserve
from opserve._transport.exchange import ApiRequest, Attempt
from opserve._transport.http1 import ReplyReader

BODY = b'{"version": "' + b"x" * 300_000 + b'"}'
OK = b"HTTP/1.1 200 OK\r\n"
SIZED = OK + b"Content-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n5;a=b\r\n%b\r\n%x\r\n%b\r\n" % (BODY[:5], len(BODY) - 5, BODY[5:])
ZIPPED = gzip.compress(BODY)
NOT_ZIPPED = OK + b"Content-Encoding: gzip\r\nContent-Length: 2\r\n\r\n{}"


class Awaited:
    """An `AsyncClient` that is called as a `Client` is, each time on a new event loop."""

    def __init__(self, *arguments, **options):
        self._client = opserve.AsyncClient(*arguments, **options)
        self.ops = SimpleNamespace(neg=lambda x: asyncio.run(self._client.ops.neg(x)))

    def info(self):
        return asyncio.run(self._client.info())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        asyncio.run(self._client.aclose())


@pytest.fixture(params=[opserve.Client, Awaited], ids=["blocking", "async"])
def connect(request):
    return partial(request.param, retries=0)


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
def test_one_connection_serves_many_calls(connect, reply):
    with scripted([reply, reply]) as (url, seen, _), connect(f"{url}/behind/") as client:
        assert client.info() == client.info() == {"version": "x" * 300_000}
    assert seen == ["GET /behind/v1/info HTTP/1.1"] * 2


@pytest.mark.parametrize("reply", [SIZED, b"HTTP/1.0 200 OK\r\n\r\n" + BODY], ids=["sized", "until closed"])
def test_a_connection_that_the_server_closed_is_replaced(connect, reply):
    with scripted([reply], [reply]) as (url, _, closed), connect(url) as client:
        first = client.info()
        closed.acquire()
        assert client.info() == first == {"version": "x" * 300_000}


@pytest.mark.parametrize(
    "reply",
    [b"", OK, SIZED[:-1], CHUNKED, b"SSH-2.0\r\n", OK + b"Content-Length: -1\r\n\r\n", NOT_ZIPPED],
    ids=["nothing", "head", "body", "chunks", "not HTTP", "length", "coding"],
)
def test_a_broken_reply_is_a_cut_connection(connect, reply):
    with scripted([reply]) as (url, *_), connect(url) as client, pytest.raises(opserve.Unreachable):
        client.info()


def test_a_body_that_is_refused_early_gets_its_error(connect, start_server):
    with connect(start_server("--max-body-bytes", "1MiB").url) as client:
        with pytest.raises(opserve.TooLarge):
            client.ops.neg(np.zeros(64 << 20, np.int8))
        assert client.ops.neg(1) == -1


def test_a_server_that_never_answers_is_a_deadline(connect):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with connect(url, timeout=0.02) as client, pytest.raises(opserve.Deadline):
            client.info()


def test_a_cancelled_call_leaves_its_reply_to_no_other(server):
    async def calls():
        async with opserve.AsyncClient(server.url, retries=0) as client:
            for n in range(10):
                assert await client.ops.neg(n) == -n
                abandoned = asyncio.ensure_future(client.ops.neg(np.full(n * 50_000, 77)))
                await asyncio.sleep(0)
                abandoned.cancel()
                await asyncio.wait([abandoned])

    asyncio.run(calls())


@pytest.mark.parametrize(
    "rest",
    [
        b'Content-Length: 8\r\n\r\n{"a": 1}',
        b'content-length:8\n\n{"a": 1}',
        b'Transfer-Encoding: chunked\r\n\r\n3\r\n{"a\r\n5\r\n": 1}\r\n0\r\n\r\n',
        b'Transfer-Encoding: chunked\r\n\r\n8\r\n{"a": 1}\r\n0\r\nTrailer: 1\r\n\r\n',
    ],
    ids=["sized", "bare line feeds", "chunked", "trailer"],
)
def test_a_reply_may_arrive_in_pieces_of_any_size(rest):
    for size in range(1, len(OK + rest) + 1):
        attempt, arriving = Attempt(ApiRequest("GET", "/"), math.inf), io.BytesIO(OK + rest)
        reader = ReplyReader(attempt)
        steps, answer = reader.steps(), None
        with pytest.raises(StopIteration):
            while True:
                room = steps.send(answer)
                answer = arriving.read(size) if room is None else arriving.readinto(room[:size])
        assert attempt.reply(None).document == {"a": 1} and reader.lasts and not arriving.read()
