"""Reads the server-sent events of a streamed reply."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Iterator
from contextlib import aclosing, closing
from typing import Any, Self, TypeAlias, TypeVar, cast

import httpx

from ..errors import BY_STATUS, Deadline, OpserveError, Unreachable
from .endpoint import Endpoint
from .exchange import Reply, in_our_form

T = TypeVar("T")
Reader: TypeAlias = Callable[[dict[str, Any]], Iterable[T]]  # From an event to a stream's items.

_BY_CODE = {error.code: error for error in BY_STATUS.values()}


class _Events:
    """Read the body inside `with`, which raises unless the stream reaches its end. Nothing is retried by then."""

    def __init__(self, endpoint: Endpoint, reply: Reply) -> None:
        self._endpoint, self._request_id = endpoint, reply.request_id
        self._unfinished_line = b""
        self._is_done = False

    def feed(self, data: bytes) -> Iterator[dict[str, Any]]:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field != b"data":
                continue
            if value.strip() == b"[DONE]":
                self._is_done = True
                continue
            event = in_our_form(json.loads(value))
            if "error" in event:
                kind = _BY_CODE.get(event["code"], OpserveError)
                raise kind(event["error"], event["where"], request_id=self._request_id)
            yield event

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, fault: BaseException | None, traceback: object) -> None:
        if isinstance(fault, httpx.TimeoutException):
            raise Deadline(f"the stream from {self._endpoint} has stalled", request_id=self._request_id) from None
        if isinstance(fault, httpx.TransportError) or not (fault or self._is_done):
            raise Unreachable(f"the stream from {self._endpoint} was cut", request_id=self._request_id) from fault


class Stream(Iterator[T]):
    """Closing it, or leaving its `with` block, hangs up."""

    def __init__(self, endpoint: Endpoint, reply: Reply, read: Reader[T]) -> None:
        self._body = body = cast(Generator[bytes, None, None], reply.body)

        def items() -> Generator[T, None, None]:
            with closing(body), _Events(endpoint, reply) as events:
                for data in body:
                    for event in events.feed(data):
                        yield from read(event)

        self._items = items()

    def __next__(self) -> T:
        return next(self._items)

    def close(self) -> None:
        self._items.close()
        self._body.close()  # A generator that has not started closes nothing.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(AsyncIterator[T]):
    """`Stream` for asyncio."""

    def __init__(self, endpoint: Endpoint, reply: Reply, read: Reader[T]) -> None:
        self._body = body = cast(AsyncGenerator[bytes, None], reply.body)

        async def items() -> AsyncGenerator[T, None]:
            async with aclosing(body):
                with _Events(endpoint, reply) as events:
                    async for data in body:
                        for event in events.feed(data):
                            for item in read(event):
                                yield item

        self._items = items()

    async def __anext__(self) -> T:
        return await anext(self._items)

    async def aclose(self) -> None:
        await self._items.aclose()
        await self._body.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
