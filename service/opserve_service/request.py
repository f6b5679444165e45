"""A request as its handler sees it."""

from __future__ import annotations

import asyncio
import itertools
import re
from collections.abc import AsyncIterator, Callable
from functools import lru_cache
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qsl

import numpy as np
from starlette.types import Receive, Scope

from opserve import wire
from opserve.errors import Deadline, Forbidden, Unreadable

from .admission import Reservation
from .auth import Role
from .body import BodyReader, HungUp, check_size
from .connection import DIRECT_IO, Exchange
from .record import Record
from .replies import Reply

if TYPE_CHECKING:
    from .service import Service

T = TypeVar("T")

_SANE_ID = re.compile(rb"[\w.:=+/@-]{1,128}").fullmatch
_COUNTER = itertools.count(1)
# Numbers written out as text or lists take about this many times the body's size while they become arrays.
_DECODING_FACTOR = 4
_JSON_BYTES_A_VALUE = 16


class Request:
    LIGHT_VALUES = 16 << 10  # under a millisecond to write as JSON

    params: dict[str, str]
    light = True
    """Whether the decoded body is small enough to work through on the event loop."""
    _body: memoryview | None = None
    _hang_up: asyncio.Task[None] | None = None

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service = service
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        given = self.headers.get(b"x-request-id")
        name = given.decode() if given and _SANE_ID(given) else f"{service.id_prefix}-{next(_COUNTER):x}"
        self.record = Record(name, scope["method"][:20], scope["path"][:200], perf_counter())
        self.media, self.reply_media = _formats(self.headers.get(b"content-type"), self.headers.get(b"accept"))
        self.timeout = service.settings.max_seconds
        self.reservation = Reservation(service.budget)
        self.direct: Exchange | None = (scope.get("extensions") or {}).get(DIRECT_IO)
        self._receive = receive

    def header(self, name: str) -> str:
        return self.headers.get(name.encode(), b"").decode("latin-1")

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.scope["query_string"].decode("latin-1"), keep_blank_values=True))

    def allows(self, role: Role) -> bool:
        return self.record.caller is not None and self.record.caller.allows(role)

    def require(self, role: Role, what: str, where: str | None = None) -> None:
        if not self.allows(role):
            held = self.record.caller.role if self.record.caller else "none"
            raise Forbidden(f"{what} needs a key with the role {role.value}, but this one's is {held}", where)

    async def body(self) -> memoryview:
        """The whole body, inflated. Its memory is reused only once every view of it is gone."""
        if self._body is not None:
            return self._body
        if self.direct and not self.direct.more_body and b"content-encoding" not in self.headers:
            body = memoryview(self.direct.take())  # it came with the head
            check_size(len(body), self.service.settings)
            self.reservation.add(len(body))
        else:
            body = await self._reader().read(self.headers, self.service.buffers)
        self._body = body
        return body

    def stream(self) -> AsyncIterator[bytes]:
        """The body as it arrives, with no limit on its size."""
        return self._reader().chunks()

    def _reader(self) -> BodyReader:
        return BodyReader(self._receive, self.direct, self.reservation, self.service.settings)

    async def decode(self) -> Any:
        """The body as plain data, with its tensors still as they were written."""
        body, media = await self.body(), self.media
        if media == wire.NPY:
            raise Unreadable("this route takes msgpack or JSON, but not an .npy file")
        if not body:
            return {}
        nesting = self.service.settings.max_nesting
        document = wire.decode_light(body, media, nesting)
        if document is None:
            self.light = False
            self.reserve_decoding(len(body))
            document = await self.offload(wire.decode, body, media, nesting)
        return document

    async def reply(self, document: Any) -> Reply:
        """Plain data and arrays, in the format that the caller asked for."""
        media = self.reply_media
        if media == wire.JSON and (values := _count_values(document)) > self.LIGHT_VALUES:
            self.reserve_json(values)
            return Reply(await self.offload(wire.encode, document, media), media)
        return Reply(wire.encode(document, media), media)

    def reserve_decoding(self, nbytes: int) -> None:
        self.reservation.add(_DECODING_FACTOR * nbytes)

    def reserve_json(self, values: int) -> None:
        self.reservation.add(_JSON_BYTES_A_VALUE * values)

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        """Run long Python work on a thread. It is dropped if the caller leaves before it starts."""
        return await self.wait(asyncio.wrap_future(self.service.helpers.submit(function, *args)))

    async def wait(self, future: asyncio.Future[T]) -> T:
        """The future's result, unless the deadline passes or the caller hangs up first, which cancels it."""
        try:
            await asyncio.wait((future, self._watch()), timeout=self.seconds_left, return_when=asyncio.FIRST_COMPLETED)
            if future.done():
                return future.result()
            raise HungUp if self.gone() else self.past_deadline()
        finally:
            future.cancel()
            del future  # or its error's traceback would hold this frame in a cycle, and the body with it

    def limit_time(self, timeout_ms: float | None) -> None:
        """The caller's own deadline, which counts from the request's arrival."""
        if timeout_ms is not None:
            self.timeout = min(self.timeout, timeout_ms / 1000)

    @property
    def seconds_left(self) -> float:
        return self.record.arrived + self.timeout - perf_counter()

    def past_deadline(self) -> Deadline:
        return Deadline(f"the call did not finish within {self.timeout * 1000:g} ms")

    def gone(self) -> bool:
        return self._watch().done()

    def _watch(self) -> asyncio.Task[None]:
        if self._hang_up is None:
            self._hang_up = asyncio.create_task(_disconnection(self._receive))
        return self._hang_up

    def close(self) -> None:
        self.reservation.release()
        self._body = None
        if self._hang_up is not None:
            self._hang_up.cancel()


@lru_cache(maxsize=64)
def _formats(content_type: bytes | None, accept: bytes | None) -> tuple[str, str]:
    """The media types of the body and of the reply."""
    media = wire.media_type((content_type or b"").decode("latin-1"))
    return media, wire.reply_type((accept or b"").decode("latin-1"), media)


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _count_values(document: Any, depth: int = 3) -> int:
    """The values in a reply's arrays, which lie no deeper than outputs.name[i]."""
    if isinstance(document, np.ndarray):
        return document.size
    if depth == 0 or not isinstance(document, dict | list):
        return 0
    return sum(
        _count_values(item, depth - 1) for item in (document.values() if isinstance(document, dict) else document)
    )
