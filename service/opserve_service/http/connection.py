"""An HTTP/1.1 connection: it deals out bytes to its requests, runs the app on each in turn, and closes when idle."""

import asyncio
import secrets

from starlette.types import ASGIApp, Scope

from opserve import wire
from opserve.errors import Unreadable

from ..settings import Settings
from .channel import Channel
from .exchange import DIRECT_IO, Exchange, reply_head
from .parsing import Parser

# What is not read straight into the app's buffer lands here, and is parsed before any other connection is read.
_INBOX = memoryview(bytearray(256 << 10))
# The start of a body comes with its head and is copied, so that read is short.
_SMALL = 16 << 10
_HEAD_INBOX = _INBOX[:_SMALL]
_ASGI = {"version": "3.0", "spec_version": "2.3"}
# At shutdown, a request that is already on its way gets this long to arrive.
_PARTING_SECONDS = 0.25


class Connection(Channel):
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        super().__init__(settings.stall_seconds)
        self._app, self._settings = app, settings
        self._parser = Parser()
        self._pipelined = b""
        self._exchange: Exchange | None = None
        self._keep_alive = True
        self._idle_since: float | None = self.loop.time()
        self._begun: asyncio.Future[tuple[Scope, Exchange] | None] = self.loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.scope: Scope = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if self._settings.tls_cert else "http",
            "server": transport.get_extra_info("sockname")[:2],
            "client": (transport.get_extra_info("peername") or ())[:2] or None,
            "root_path": "",
        }
        self._close_if_idle(self._settings.keep_alive_seconds)
        self.task = self.loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()
        if not self._begun.done():
            self._begun.set_result(None)
        if self._exchange is not None:
            Exchange.unstarted.discard(self._exchange)
            self._exchange.wake()
            self._exchange = None

    def _close_if_idle(self, seconds: float) -> None:
        """One timer for the connection's life. A head that trickles in, or a body being discarded, counts as idle."""
        left = seconds if self._idle_since is None else self._idle_since + seconds - self.loop.time()
        if seconds == _PARTING_SECONDS and self.transport.get_write_buffer_size():
            left = seconds  # the end of a reply is still on its way, and the drain has a limit of its own
        if left > 0:
            self._timer = self.loop.call_later(left, self._close_if_idle, seconds)
        else:
            self.transport.abort()

    def close_after_reply(self) -> None:
        """Make the next reply the last."""
        self._keep_alive = False
        if self._exchange is not None:
            self._exchange.keep_alive = False

    def close_soon(self) -> None:
        """As `close_after_reply`, but with hardly a wait for another request."""
        self.close_after_reply()
        self._timer.cancel()
        self._timer = self.loop.call_later(_PARTING_SECONDS, self._close_if_idle, _PARTING_SECONDS)

    def get_buffer(self, sizehint: int) -> memoryview:
        return _HEAD_INBOX if self._exchange is None else self._exchange.unfilled or _INBOX

    def buffer_updated(self, nbytes: int) -> None:
        exchange = self._exchange
        if exchange is not None and exchange.unfilled is not None:
            exchange.unfilled = exchange.unfilled[nbytes:] or None
            if exchange.unfilled is None:
                self.end_request()
        else:
            self._receive(_INBOX[:nbytes].tobytes())

    def _receive(self, data: bytes) -> None:
        """Deals out bytes to the request that they belong to."""
        at = 0
        while at < len(data) and not self.transport.is_closing():
            exchange = self._exchange
            if exchange is not None and not exchange.more_body:
                self._pipelined = (self._pipelined + data[at:]).lstrip(b"\r\n")
                self.read(not self._pipelined)  # a pipelined request waits for its turn
                return
            if exchange is not None and exchange.unread:
                piece = data[at : at + exchange.unread]
                at, exchange.unread = at + len(piece), exchange.unread - len(piece)
                exchange.add(piece)
                if not exchange.unread:
                    self.end_request()
            else:
                try:
                    at = self._parser.feed(data, at, self)
                except Unreadable as error:
                    self._refuse(error)
        exchange = self._exchange
        if exchange is not None and exchange.more_body and sum(map(len, exchange.chunks)) > _SMALL // 2:
            self.read(False)

    def begin_request(self, scope: Scope, length: int | None, keep_alive: bool, awaits_continue: bool) -> None:
        self._exchange = exchange = Exchange(self, scope, length, keep_alive and self._keep_alive, awaits_continue)
        self._idle_since = None
        scope["extensions"] = {DIRECT_IO: exchange}
        Exchange.unstarted.add(exchange)
        self._begun.set_result((scope, exchange))

    def add_chunk(self, chunk: bytes) -> None:
        if self._exchange is not None:
            self._exchange.add(chunk)

    def end_request(self) -> None:
        if (exchange := self._exchange) is not None:
            exchange.more_body = False
            exchange.wake()
            if self._idle_since is not None:  # the reply went first
                self._next(exchange)

    async def _serve(self) -> None:
        """One task for all of the connection's requests, which costs less than one for each."""
        while await self._answer():
            if self._begun.done():  # pipelined requests must not keep the other connections waiting
                await asyncio.sleep(0)

    async def _answer(self) -> bool:
        """Waits for a request and answers it. Whether another may follow."""
        if not (begun := await self._begun):
            return False
        (scope, exchange), self._begun = begun, self.loop.create_future()
        Exchange.unstarted.discard(exchange)
        try:
            await self._app(scope, exchange.receive, exchange.send)
        finally:
            self._idle_since = self.loop.time()
            if not exchange.replied:
                self.transport.abort()
        if self.lost or not exchange.replied:
            return False
        if exchange.abandoned or not exchange.more_body:
            self._next(exchange)
        else:  # Refused early. Most clients read no reply until they have sent it all, so discard the rest.
            exchange.chunks.clear()
            self.read(True)
        return True

    def _next(self, exchange: Exchange) -> None:
        if not exchange.keep_alive:
            self.transport.close()
        elif not self.lost:
            self._exchange = None
            self.read(True)
            if data := self._pipelined:
                self._pipelined = b""
                self._receive(data)

    def _refuse(self, error: Unreadable) -> None:
        if self._exchange is None or not self._exchange.replied:
            body = b"".join(wire.encode(error.to_json(), wire.JSON))
            headers = [(b"content-type", wire.JSON.encode()), (b"content-length", b"%d" % len(body))]
            headers.append((b"x-request-id", secrets.token_hex(8).encode()))
            self.write(reply_head(error.status, headers, keep_alive=False) + body)
        self.transport.close()
