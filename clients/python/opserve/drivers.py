"""The two ways to carry out a call's steps, and the decorator that gives one method to both kinds of client."""

from __future__ import annotations

import asyncio
import functools
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast, overload

import httpx

from .direct import DirectTransport
from .exchange import CONNECT_TIMEOUT, Attempt, Reply, Request, Steps, exchange

P = ParamSpec("P")
T = TypeVar("T")


class Driver:
    def __init__(self, url: httpx.URL, timeout: float | None, retries: int) -> None:
        self.url = url
        self._timeout = timeout
        self._retries = retries
        self._resolve = functools.lru_cache(256)(lambda path: httpx.URL(str(self.url).rstrip("/") + path))

    def send(self, request: Request) -> Steps[Reply]:
        return exchange(request, self.url, self._timeout, self._retries)

    def drive(self, steps: Steps[Any]) -> Any:
        raise NotImplementedError

    def _prepared(self, attempt: Attempt, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        url, left = self._resolve(attempt.request.path), attempt.seconds_left()
        timeout = httpx.Timeout(None if left == math.inf else left, connect=min(left, CONNECT_TIMEOUT))
        headers: list[Any] = [(b"host", url.netloc), *http.headers.raw, *attempt.headers.items()]
        extensions = {"timeout": timeout.as_dict()}
        return httpx.Request(attempt.request.method, url, headers=headers, stream=attempt, extensions=extensions)


class Blocking(Driver):
    def __init__(
        self, url: httpx.URL, timeout: float | None, retries: int, http: httpx.Client | DirectTransport
    ) -> None:
        super().__init__(url, timeout, retries)
        self.http = http

    def call(self, request: Request) -> dict[str, Any]:
        return self.drive(self.send(request)).document

    def drive(self, steps: Steps[T]) -> T:
        with closing(steps):
            try:
                step = next(steps)
                while True:
                    try:
                        result = self._carry_out(step)
                    except httpx.TransportError as fault:
                        step = steps.throw(fault)
                    else:
                        step = steps.send(result)
            except StopIteration as end:
                return cast(T, end.value)

    def _carry_out(self, step: Any) -> Any:
        if not isinstance(step, Attempt):
            return step() if callable(step) else time.sleep(step)
        if isinstance(self.http, DirectTransport):
            return self.http.carry_out(step)
        with closing(self.http.send(self._prepared(step, self.http), stream=True)) as response:
            step.begin(response.status_code, response.headers)
            for data in response.iter_bytes():
                step.receive(data)
        return None


class Awaiting(Driver):
    def __init__(self, http: httpx.AsyncClient, timeout: float | None, retries: int) -> None:
        super().__init__(http.base_url, timeout, retries)
        self.http = http

    async def drive(self, steps: Steps[T]) -> T:
        with closing(steps):
            try:
                step = next(steps)
                while True:
                    try:
                        result = await self._carry_out(step)
                    except httpx.TransportError as fault:
                        step = steps.throw(fault)
                    else:
                        step = steps.send(result)
            except StopIteration as end:
                return cast(T, end.value)

    async def _carry_out(self, step: Any) -> Any:
        if not isinstance(step, Attempt):
            return await (asyncio.to_thread(step) if callable(step) else asyncio.sleep(step))
        response = await self.http.send(self._prepared(step, self.http), stream=True)
        try:
            step.begin(response.status_code, response.headers)
            async for data in response.aiter_bytes():
                step.receive(data)
        finally:
            await response.aclose()
        return None


D = TypeVar("D", bound=Driver, covariant=True)
Returned = TypeVar("Returned", covariant=True)


class Driven(Generic[D]):
    def __init__(self, driver: D) -> None:
        self._driver = driver


class RemoteMethod(Protocol[P, Returned]):
    """How a type checker sees a `remote` method: plain on a blocking client, a coroutine on an async one."""

    @overload
    def __get__(self, owner: Driven[Blocking], kind: Any) -> Callable[P, Returned]: ...
    @overload
    def __get__(self, owner: Driven[Awaiting], kind: Any) -> Callable[P, Coroutine[Any, Any, Returned]]: ...


def remote(steps: Callable[Concatenate[Any, P], Steps[T]]) -> RemoteMethod[P, T]:
    """Make a method of a generator of steps."""

    @functools.wraps(steps)
    def method(self: Driven[Driver], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._driver.drive(steps(self, *args, **kwargs))

    return cast(RemoteMethod[P, T], method)
