"""The transports for TLS, proxies and a caller's own httpx transport."""

import functools
import math
import ssl
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import closing
from typing import Any, TypeAlias

import httpx

from .endpoint import Endpoint
from .exchange import CONNECT_TIMEOUT, KEEP_ALIVE, Attempt

Verify: TypeAlias = ssl.SSLContext | bool

_LIMITS = httpx.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE)


class _Base:
    _http: httpx.Client | httpx.AsyncClient

    def __init__(self, endpoint: Endpoint) -> None:
        root = str(endpoint.url).rstrip("/")
        self._resolve: Callable[[str], httpx.URL] = functools.lru_cache(256)(lambda path: httpx.URL(root + path))

    def _prepared(self, attempt: Attempt) -> httpx.Request:
        url, left = self._resolve(attempt.request.path), attempt.seconds_left()
        timeout = httpx.Timeout(None if left == math.inf else left, connect=min(left, CONNECT_TIMEOUT))
        headers: list[Any] = [(b"host", url.netloc), *self._http.headers.raw, *attempt.headers.items()]
        extensions = {"timeout": timeout.as_dict()}
        return httpx.Request(attempt.request.method, url, headers=headers, stream=attempt, extensions=extensions)


class HttpxTransport(_Base):
    _http: httpx.Client

    def __init__(self, endpoint: Endpoint, verify: Verify, given: httpx.BaseTransport | None) -> None:
        super().__init__(endpoint)
        # A client that is given its transport does not read the proxy settings a second time.
        pool = given or httpx.HTTPTransport(verify, limits=_LIMITS, proxy=endpoint.proxy)
        self._http = httpx.Client(headers=endpoint.headers, transport=pool)

    def carry_out(self, attempt: Attempt) -> None:
        body = self._exchange(attempt)
        if next(body, None) is not None:
            attempt.body = body

    def _exchange(self, attempt: Attempt) -> Generator[bytes, None, None]:
        """It yields only for a streamed reply: b"" after its head, and then its bytes."""
        with closing(self._http.send(self._prepared(attempt), stream=True)) as response:
            attempt.begin(response.status_code, response.headers)
            if attempt.is_streamed(response.status_code):
                yield b""
                yield from response.iter_bytes()
            else:
                for data in response.iter_bytes():
                    attempt.receive(data)

    def close(self) -> None:
        self._http.close()


class AsyncHttpxTransport(_Base):
    _http: httpx.AsyncClient

    def __init__(self, endpoint: Endpoint, verify: Verify, given: httpx.AsyncBaseTransport | None) -> None:
        super().__init__(endpoint)
        pool = given or httpx.AsyncHTTPTransport(verify, limits=_LIMITS, proxy=endpoint.proxy)
        self._http = httpx.AsyncClient(headers=endpoint.headers, transport=pool)
        self.was_used = False

    async def carry_out(self, attempt: Attempt) -> None:
        self.was_used = True
        body = self._exchange(attempt)
        if await anext(body, None) is not None:
            attempt.body = body

    async def _exchange(self, attempt: Attempt) -> AsyncGenerator[bytes, None]:
        response = await self._http.send(self._prepared(attempt), stream=True)
        try:
            attempt.begin(response.status_code, response.headers)
            if attempt.is_streamed(response.status_code):
                yield b""
                async for data in response.aiter_bytes():
                    yield data
            else:
                async for data in response.aiter_bytes():
                    attempt.receive(data)
        finally:
            await response.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()
