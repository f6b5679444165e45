"""Retries: a transport fails as told and then reaches a real server, and a real server is killed."""

import asyncio
import gzip
import os
import signal
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import opserve
from opserve import wire
from opserve._transport import drivers, exchange
from tests.support.calls import ENDLESS

REFUSED, CUT = httpx.ConnectError("refused"), httpx.ReadError("reset")


def refusal(status, **headers):
    return httpx.Response(status, json={"error": "not now", "code": "word"}, headers=headers)


class Flaky(httpx.HTTPTransport):
    def __init__(self, faults):
        super().__init__()
        self.faults, self.bodies = list(faults), []

    def handle_request(self, request):
        self.bodies.append(b"".join(request.stream))
        fault = self.faults.pop(0) if self.faults else super().handle_request
        if isinstance(fault, Exception):
            raise fault
        return fault(request) if callable(fault) else fault


@pytest.fixture
def flaky(server, monkeypatch):
    """Makes a client whose first attempts fail. Its clock moves only when it waits, and `waits` lists those."""
    waits = []
    clock = SimpleNamespace(monotonic=lambda: sum(waits), sleep=waits.append)
    monkeypatch.setattr(exchange, "time", clock)
    monkeypatch.setattr(drivers, "time", clock)
    with ExitStack() as stack:

        def connect(*faults, **options):
            transport = Flaky(faults)
            return stack.enter_context(opserve.Client(server.url, transport=transport, **options)), transport, waits

        yield connect


def test_faults_are_retried_with_growing_waits_and_the_whole_body(flaky):
    client, transport, waits = flaky(
        REFUSED, refusal(503), CUT, httpx.Response(502), refusal(429, **{"retry-after": "3"})
    )
    x = np.arange(300_000)
    np.testing.assert_array_equal(client.ops.neg(x), -x)
    assert len(transport.bodies) == 6 and len(set(transport.bodies)) == 1
    assert waits == sorted(waits) and waits[-1] > 3


@pytest.mark.parametrize(
    ("fault", "options", "error", "attempts"),
    [
        (CUT, {}, opserve.Unreachable, 3),
        (REFUSED, {"retries": 4}, opserve.Unreachable, 5),
        (refusal(503), {"retries": 2}, opserve.Unavailable, 3),
        (refusal(429), {"retries": 0}, opserve.Busy, 1),
        (refusal(429, **{"retry-after": "10"}), {"retries": 1, "timeout": 45}, opserve.Busy, 5),
        (refusal(504), {}, opserve.Deadline, 1),
        (refusal(507), {}, opserve.StoreFull, 1),
        (refusal(500), {}, opserve.OpserveError, 1),
        (httpx.Response(500, text="Internal Server Error"), {}, opserve.Unreachable, 3),
        (httpx.ReadTimeout("slow"), {}, opserve.Deadline, 1),
        (httpx.Response(200, html="<p>Hello</p>"), {}, opserve.OpserveError, 1),
    ],
)
def test_when_retrying_stops(flaky, fault, options, error, attempts):
    client, transport, _ = flaky(*[fault] * 20, **options)
    with pytest.raises(opserve.OpserveError) as caught:
        client.info()
    assert (type(caught.value), len(transport.bodies)) == (error, attempts)


def test_a_retry_tells_the_server_the_time_that_is_left(flaky):
    client, transport, waits = flaky(refusal(429, **{"retry-after": "20"}))
    client.ops.neg(1, timeout_ms=60_000)
    budgets = [wire.decode(body, wire.MSGPACK)["timeout_ms"] for body in transport.bodies]
    assert budgets == [60_000, pytest.approx(60_000 - 1000 * waits[0], abs=1)]


def test_a_delete_that_was_cut_off_after_it_was_done_succeeds(flaky):
    client, transport, _ = flaky()
    ref = client.put_tensor(np.float32([17, 4]))

    def done_then_cut(request):
        httpx.HTTPTransport.handle_request(transport, request).close()
        raise CUT

    transport.faults.append(done_then_cut)
    client.delete_tensor(ref)
    assert len(transport.bodies) == 3 and str(ref) not in [tensor["ref"] for tensor in client.tensors()]


def test_a_reply_that_a_proxy_compressed(flaky):
    x = np.zeros(100_000)
    body = gzip.compress(b"".join(wire.encode({"outputs": {"out": x}}, wire.MSGPACK)))
    headers = {"content-type": wire.MSGPACK, "content-encoding": "gzip", "content-length": str(len(body))}
    client, *_ = flaky(httpx.Response(200, headers=headers, content=iter([body[:100], body[100:]])))
    np.testing.assert_array_equal(client.ops.neg(x), x)


def test_deadlines(server, client):
    with pytest.raises(opserve.Deadline) as caught:
        client.run(**ENDLESS, timeout_ms=50)
    assert caught.value.status == 504
    with opserve.Client(server.url, timeout=0.2) as impatient, pytest.raises(opserve.Deadline, match=r"0\.2 s"):
        impatient.run(**ENDLESS)


def test_no_server():
    async def ask(url):
        async with opserve.AsyncClient(url, retries=1) as client:
            await client.info()

    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(opserve.Unreachable, match=url):
            asyncio.run(ask(url))


def test_a_killed_process_costs_no_call(start_server):
    server = start_server()
    with opserve.Client(server.url, retries=40) as client:
        assert client.ops.add(1, 2) == 3
        os.kill(server.pids()[0], signal.SIGKILL)
        assert client.ops.add(3, 4) == 7


def test_an_untrusted_certificate_is_not_retried(secure, monkeypatch):
    monkeypatch.setattr(drivers, "time", SimpleNamespace(sleep=lambda seconds: pytest.fail("it was retried")))
    with opserve.Client(secure.url) as client, pytest.raises(opserve.Unreachable, match="certificate"):
        client.info()
    with opserve.Client(secure.url, api_key=secure.key, verify=secure.trust) as client:
        assert client.ops.neg(np.ones(500_000)).sum() == -500_000
