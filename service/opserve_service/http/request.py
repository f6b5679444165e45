"""A request as its handler sees it."""

import itertools
import re
import secrets
from collections.abc import AsyncIterator, Container
from typing import Protocol
from urllib.parse import parse_qsl

from opserve.errors import Forbidden, OpserveError
from opserve.wire import BufferPool

from ..scheduler import Scheduler
from ..settings import Settings
from ..telemetry.logs import Log
from ..telemetry.metrics import Metrics
from ..telemetry.record import Record
from .auth import Caller, Keys, Role, Sites
from .body import BodyReader, check_size
from .exchange import Exchange
from .replies import ErrorForm

_SANE_ID = re.compile(rb"[\w.:=+/@-]{1,128}").fullmatch


class Server(Protocol):
    """What this layer needs of the process that it serves for."""

    settings: Settings
    keys: Keys
    sites: Sites
    buffers: BufferPool
    scheduler: Scheduler
    metrics: Metrics
    log: Log
    state: str


class RequestIds:
    def __init__(self) -> None:
        self._prefix, self._counter = secrets.token_hex(6), itertools.count(1)

    def choose(self, given: bytes | None) -> str:
        return given.decode() if given and _SANE_ID(given) else f"{self._prefix}-{next(self._counter):x}"


class Request:
    params: dict[str, str]
    error_form: ErrorForm = staticmethod(OpserveError.to_json)
    """That of its route, once that is known."""
    input_names: Container[str] = ()
    """Those of the registered graph that it calls, which the log may hold."""

    def __init__(self, server: Server, ids: RequestIds, exchange: Exchange) -> None:
        self.exchange = exchange
        self.headers = headers = exchange.headers
        self.context = context = server.scheduler.new_context(exchange.until_hang_up)
        name = ids.choose(headers.get(b"x-request-id"))
        self.record = Record(name, exchange.method[:20], exchange.path[:200], context.timings)
        self.cors_fields = b""
        self.caller: Caller | None = None
        self._body: memoryview | None = None
        self.settings = server.settings
        self._buffers = server.buffers

    def header(self, name: str) -> str:
        return self.headers.get(name.encode(), b"").decode("latin-1")

    @property
    def stated_size(self) -> int:
        """Its Content-Length, or 0. That fits 64 bits, but may have more leading zeros than `int` takes."""
        return int(self.header("content-length")[-20:] or 0)

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(self.exchange.query.decode("latin-1"), keep_blank_values=True))

    def allows(self, role: Role) -> bool:
        return self.caller is not None and role in self.caller.grants

    def require(self, role: Role, what: str, where: str | None = None) -> None:
        if not self.allows(role):
            raise self.forbidden(role, what, where)

    def forbidden(self, role: Role, what: str, where: str | None = None) -> Forbidden:
        held = self.caller.role if self.caller else "none"
        return Forbidden(f"{what} needs a key with the role {role.value}, but this one's is {held}", where)

    async def body(self) -> memoryview:
        """The whole body, inflated. Its memory is reused only once every view of it is gone."""
        if self._body is not None:
            return self._body
        if b"content-encoding" not in self.headers and (whole := self.exchange.whole_body()) is not None:
            check_size(len(whole), self.settings)
            self.context.reservation.admit(len(whole))
            body = memoryview(whole)
        else:
            body = await self._reader().read(self._buffers)
        self._body = body
        return body

    def stream(self) -> AsyncIterator[bytes]:
        """The body as it arrives, with no limit on its size."""
        return self._reader().chunks()

    def _reader(self) -> BodyReader:
        return BodyReader(self.exchange, self.context.reservation, self.settings)

    def close(self) -> None:
        self.context.close()
        self._body = None
