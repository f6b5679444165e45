"""The environment's proxy settings work alike for both clients, and an error that they may have caused names them."""

import asyncio
import socket
from importlib.util import find_spec

import pytest

import opserve


def blocking(url, **options):
    with opserve.Client(url, retries=0, **options) as client:
        return client.ops.add(1, 2)


def awaited(url, **options):
    async def call():
        async with opserve.AsyncClient(url, retries=0, **options) as client:
            return await client.ops.add(1, 2)

    return asyncio.run(call())


pytestmark = pytest.mark.parametrize("add", [blocking, awaited])


@pytest.fixture
def unheard():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{bound.getsockname()[1]}"


@pytest.mark.parametrize("no_proxy", ["", "[::1]", "[::1]:8000, fe80::/10,localhost,<local>", "https://127.0.0.1"])
def test_the_proxy_is_used_whatever_else_no_proxy_lists(add, no_proxy, server, proxy, set_proxies):
    set_proxies(HTTP_PROXY=proxy.url, NO_PROXY=no_proxy)
    assert (add(server.url), proxy.connections) == (3, 1)


def test_tls_goes_through_a_tunnel(add, secure, proxy, set_proxies):
    set_proxies(https_proxy=proxy.url.removeprefix("http://"), NO_PROXY="[::1]")
    assert (add(secure.url, api_key=secure.key, verify=secure.trust), proxy.connections) == (3, 1)


@pytest.mark.parametrize("entry", ["*", "127.0.0.1", "127.0.0.1:{port}", "http://127.0.0.1", "127.0.0.1/32"])
def test_an_exempt_server_needs_no_working_proxy(add, entry, server, unheard, set_proxies):
    set_proxies(ALL_PROXY=f"socks5://{unheard}", NO_PROXY="[::1], " + entry.format(port=server.port))
    assert add(server.url) == 3


def test_the_schemes_own_setting_comes_before_all_proxy(add, server, proxy, unheard, set_proxies):
    set_proxies(HTTP_PROXY=proxy.url, HTTPS_PROXY="nonsense://", ALL_PROXY=f"socks5://{unheard}")
    assert (add(server.url), proxy.connections) == (3, 1)


@pytest.mark.parametrize(
    ("setting", "value", "error"),
    [
        ("HTTP_PROXY", "http://me:secret@{}", opserve.Unreachable),
        ("http_proxy", "{}", opserve.Unreachable),
        ("ALL_PROXY", "socks5://me:secret@{}", opserve.Unreachable if find_spec("socksio") else opserve.Invalid),
        ("ALL_PROXY", "socks://me:secret@{}", opserve.Invalid),
        ("HTTP_PROXY", "http://me:secret@127.0.0.1:port", opserve.Invalid),
        ("HTTP_PROXY", "http://127.0.0.1:99999", opserve.Invalid),
    ],
)
def test_a_proxy_that_cannot_be_used_is_named(add, setting, value, error, server, unheard, set_proxies):
    set_proxies(**{setting: value.format(unheard)})
    with pytest.raises(error, match=f"{setting}.*add 127.0.0.1 to NO_PROXY") as caught:
        add(server.url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("status", [403, 407, 502, 503])
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_proxys_own_refusal_is_named(add, scheme, status, unheard, proxy, set_proxies):
    set_proxies(ALL_PROXY=proxy.url)
    proxy.refusal = status
    with pytest.raises(opserve.OpserveError, match=f"{proxy.url} from ALL_PROXY"):
        add(f"{scheme}://{unheard}", verify=False)
