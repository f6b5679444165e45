"""Where a client's requests go: the server, the headers that they all carry, and the environment's proxy."""

import os
import re
import urllib.request
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Self

import httpx

from .. import wire
from ..errors import Invalid

DEFAULT_URL = "http://127.0.0.1:8000"


@dataclass(frozen=True)
class Endpoint:
    url: httpx.URL
    headers: dict[str, str] = field(repr=False)
    proxy: httpx.Proxy | None = None
    proxy_setting: str = ""

    @classmethod
    def of(cls, url: str | None, api_key: str | None, *, use_proxy: bool) -> Self:
        """The environment gives what the arguments leave out."""
        server, headers = _server(url or os.environ.get("OPSERVE_URL") or DEFAULT_URL), _headers(api_key)
        proxies = urllib.request.getproxies() if use_proxy else {}
        scheme = server.scheme if proxies.get(server.scheme) else "all"
        if not proxies.get(scheme) or _is_exempt(server, proxies.get("no", "")):
            return cls(server, headers)
        variables = f"{scheme}_proxy", f"{scheme}_proxy".upper()
        setting = next(filter(os.environ.get, variables), "the system's proxy setting")
        return cls(server, headers, _proxy(proxies[scheme], setting, server), setting)

    @property
    def is_plain(self) -> bool:
        """Whether a request needs no more than a socket: no TLS, proxy or password."""
        return self.url.scheme == "http" and not (self.url.userinfo or self.proxy)

    def __str__(self) -> str:
        """For errors. When there is a proxy, the fault may well be its own."""
        if self.proxy is None:
            return _origin(self.url)
        proxy = f"the proxy {_origin(self.proxy.url)} from {self.proxy_setting}"
        return f"{_origin(self.url)} (through {proxy}; {_way_around(self.url)})"


def _origin(url: httpx.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _way_around(server: httpx.URL) -> str:
    return f"add {server.host} to NO_PROXY to connect directly"


def _parsed(url: str) -> httpx.URL:
    return httpx.URL(url if "://" in url else f"http://{url}")


def _has_address(url: httpx.URL) -> bool:
    return bool(url.host) and 0 <= (url.port or 0) < 1 << 16


def _server(url: str) -> httpx.URL:
    try:
        server = _parsed(url)
    except httpx.InvalidURL as error:
        raise Invalid(f"{url!r} is not a URL: {error}") from None
    if server.scheme not in ("http", "https") or not _has_address(server):
        raise Invalid(f"the server's URL must be like {DEFAULT_URL}, but is {url!r}")
    return server


def _headers(api_key: str | None) -> dict[str, str]:
    headers = {"accept": wire.MSGPACK, "accept-encoding": "identity", "user-agent": "opserve"}
    if key := (os.environ.get("OPSERVE_API_KEY", "") if api_key is None else api_key).strip():
        if not (key.isascii() and key.isprintable()):
            raise Invalid("the API key must be printable ASCII")
        headers["authorization"] = f"Bearer {key}"
    return headers


def _is_exempt(server: httpx.URL, no_proxy: str) -> bool:
    """Whether NO_PROXY, or the system's own list, covers the server.

    httpx reads more spellings of an entry than urllib does, but raises on some that are common, such as `[::1]`. So
    urllib decides, and the spellings that it lacks are matched here.
    """
    entries = {re.sub(rf"^(all|{server.scheme})://|/\d*$", "", entry.strip().lower()) for entry in no_proxy.split(",")}
    netloc = server.netloc.decode()
    return (
        "*" in entries
        or not entries.isdisjoint({server.host, netloc})
        or any(entry.startswith("*.") and server.host.endswith(entry[1:]) for entry in entries)
        or bool(urllib.request.proxy_bypass(netloc))
    )


def _proxy(url: str, setting: str, server: httpx.URL) -> httpx.Proxy:
    try:
        proxy = httpx.Proxy(_parsed(url))
    except (httpx.InvalidURL, ValueError):  # Their messages may hold the proxy's password.
        proxy = None
    if proxy is None or not _has_address(proxy.url):
        raise Invalid(f"{setting} is not an http, https or socks5 URL: correct it, or {_way_around(server)}")
    if proxy.url.scheme.startswith("socks") and not find_spec("socksio"):
        raise Invalid(f"{setting} names a SOCKS proxy: pip install 'httpx[socks]', or {_way_around(server)}")
    return proxy
