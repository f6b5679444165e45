"""The two ways to carry out a call's flow, and the decorator that gives one method to both kinds of client."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast, overload

import httpx

from ..errors import Invalid
from .direct import AsyncDirectTransport, DirectTransport
from .endpoint import Endpoint
from .events import AsyncStream, Reader, Stream
from .exchange import ApiRequest, Attempt, Effect, Flow, Reply, exchange
from .forks import PerProcess
from .through_httpx import AsyncHttpxTransport, HttpxTransport, Verify

P = ParamSpec("P")
T = TypeVar("T")


class Driver:
    def __init__(self, endpoint: Endpoint, timeout: float | None, retries: int) -> None:
        self.endpoint = endpoint
        self._timeout = timeout
        self._retries = retries

    def send(self, request: ApiRequest) -> Flow[Reply]:
        return exchange(request, self.endpoint, self._timeout, self._retries)

    def drive(self, flow: Flow[Any]) -> Any:
        raise NotImplementedError

    def stream(self, reply: Reply, read: Reader[Any]) -> Any:
        """An iterator, blocking or async, over what `read` makes of each event of a streamed reply."""
        raise NotImplementedError


class Blocking(Driver):
    def __init__(
        self, endpoint: Endpoint, timeout: float | None, retries: int, verify: Verify, given: httpx.BaseTransport | None
    ) -> None:
        super().__init__(endpoint, timeout, retries)

        def connect() -> DirectTransport | HttpxTransport:
            is_direct = endpoint.is_plain and not given
            return DirectTransport(endpoint) if is_direct else HttpxTransport(endpoint, verify, given)

        def disown(_: object) -> None:
            if given:  # It cannot be made again, but closing it drops this process's copies of its connections.
                given.close()

        self._transport = PerProcess(connect, disown)

    def call(self, request: ApiRequest) -> dict[str, Any]:
        return self.drive(self.send(request)).document

    def drive(self, flow: Flow[T]) -> T:
        try:
            effect = next(flow)
            while True:
                try:
                    result = self._carry_out(effect)
                except httpx.TransportError as fault:
                    effect = flow.throw(fault)
                else:
                    effect = flow.send(result)
        except StopIteration as end:
            returned: T = end.value
            return returned
        finally:
            flow.close()

    def stream(self, reply: Reply, read: Reader[T]) -> Stream[T]:
        return Stream(self.endpoint, reply, read)

    def _carry_out(self, effect: Effect) -> Any:
        if isinstance(effect, Attempt):
            return self._transport.get().carry_out(effect)
        return effect() if callable(effect) else time.sleep(effect)

    def close(self) -> None:
        if transport := self._transport.own():
            transport.close()


class Awaiting(Driver):
    def __init__(
        self,
        endpoint: Endpoint,
        timeout: float | None,
        retries: int,
        verify: Verify,
        given: httpx.AsyncBaseTransport | None,
    ) -> None:
        super().__init__(endpoint, timeout, retries)

        def connect() -> AsyncDirectTransport | AsyncHttpxTransport:
            is_direct = endpoint.is_plain and not given
            return AsyncDirectTransport(endpoint) if is_direct else AsyncHttpxTransport(endpoint, verify, given)

        def disown(inherited: object) -> None:
            # Only the parent's event loop can close its connections.
            if given and isinstance(inherited, AsyncHttpxTransport) and inherited.was_used:
                raise Invalid("the client's `transport` was used before a fork: make a new one in each process")

        self._transport = PerProcess(connect, disown)

    async def drive(self, flow: Flow[T]) -> T:
        with closing(flow):
            try:
                effect = next(flow)
                while True:
                    try:
                        result = await self._carry_out(effect)
                    except httpx.TransportError as fault:
                        effect = flow.throw(fault)
                    else:
                        effect = flow.send(result)
            except StopIteration as end:
                return cast(T, end.value)

    def stream(self, reply: Reply, read: Reader[T]) -> AsyncStream[T]:
        return AsyncStream(self.endpoint, reply, read)

    async def _carry_out(self, effect: Effect) -> Any:
        if isinstance(effect, Attempt):
            return await self._transport.get().carry_out(effect)
        return await (asyncio.to_thread(effect) if callable(effect) else asyncio.sleep(effect))

    async def aclose(self) -> None:
        if transport := self._transport.own():
            await transport.aclose()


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


def remote(flow: Callable[Concatenate[Any, P], Flow[T]]) -> RemoteMethod[P, T]:
    """Make a method of a generator of effects."""

    @functools.wraps(flow)
    def method(self: Driven[Driver], /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._driver.drive(flow(self, *args, **kwargs))

    return cast(RemoteMethod[P, T], method)
