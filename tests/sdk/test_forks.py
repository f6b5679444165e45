"""A client that was used before a fork gives each process its own results, on every transport."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import opserve

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")

WORKERS = 3
ROUTES = ["plain", "proxy", "tls", "tls and proxy"]


@pytest.fixture
def reach(request, route, proxy, set_proxies):
    """The arguments of a client that takes this route."""
    set_proxies(**{"ALL_PROXY": proxy.url} if "proxy" in route else {})
    options = {"retries": 0, "timeout": 10}
    if "tls" not in route:
        return options | {"url": request.getfixturevalue("server").url}
    secure = request.getfixturevalue("secure")
    return options | {"url": secure.url, "api_key": secure.key, "verify": secure.trust}


def in_forks(work):
    context = multiprocessing.get_context("fork")
    workers = [context.Process(target=work, args=(n,), daemon=True) for n in range(1, WORKERS + 1)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(60)
        worker.kill()
    assert [worker.exitcode for worker in workers] == [0] * WORKERS


def pooled(n):
    """Large enough for its reply to lie in a buffer of the pool."""
    return np.full(40_000, n, np.int32)


@pytest.mark.parametrize("route", [*ROUTES, "given"])
def test_the_blocking_client(route, reach):
    def work(worker):
        numbers = range(100 * worker, 100 * worker + 12)
        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(lambda n: client.ops.neg(pooled(n)), numbers))
        np.testing.assert_array_equal(results, [-pooled(n) for n in numbers])
        client.close()

    with opserve.Client(**reach, transport=httpx.HTTPTransport() if route == "given" else None) as client:
        kept = client.ops.neg(pooled(1))
        client.ops.neg(pooled(2))
        in_forks(work)
        in_forks(lambda _: client.close())
        np.testing.assert_array_equal([kept, client.ops.neg(pooled(3))], [-pooled(1), -pooled(3)])


@pytest.mark.parametrize("route", ROUTES)
def test_the_async_client(route, reach):
    async def work(worker):
        for n in range(100 * worker, 100 * worker + 6):
            results = await asyncio.gather(client.ops.neg(pooled(n)), client.ops.abs(pooled(n)))
            np.testing.assert_array_equal(results, [-pooled(n), pooled(n)])
        await client.aclose()

    client = opserve.AsyncClient(**reach)
    with asyncio.Runner() as parent:
        assert parent.run(client.ops.neg(1)) == -1
        in_forks(lambda worker: asyncio.run(work(worker)))
        in_forks(lambda _: asyncio.run(client.aclose()))
        parent.run(work(0))


def test_a_given_async_transport_is_refused_only_if_it_was_used_before_the_fork(server):
    def works(n):
        assert asyncio.run(client.ops.neg(n)) == -n

    def is_refused(n):
        with pytest.raises(opserve.Invalid, match="before a fork"):
            works(n)

    client = opserve.AsyncClient(server.url, retries=0, timeout=10, transport=httpx.AsyncHTTPTransport())
    in_forks(works)
    with asyncio.Runner() as parent:
        assert parent.run(client.ops.neg(1)) == -1
        in_forks(is_refused)
        parent.run(client.aclose())
