"""An HTTP/1.1 connection: it deals out bytes to its requests, has each answered in turn, and closes when idle."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

from opserve import wire
from opserve.errors import Unreadable

from ..settings import Settings
from .channel import Channel
from .direct import DirectExchange, reply_head
from .exchange import Exchange
from .parsing import Parser
from .replies import content_fields

# What is not read straight into a handler's buffer lands here, and is parsed before any other connection is read.
_INBOX = memoryview(bytearray(256 << 10))
# The start of a body comes with its head and is copied, so that read is short.
_SMALL = 16 << 10
_HEAD_INBOX = _INBOX[:_SMALL]
# At shutdown, a request that is already on its way gets this long to arrive.
_PARTING_SECONDS = 0.25


class Connection(Channel):
    def __init__(self, answer: Callable[[Exchange], Awaitable[None]], settings: Settings) -> None:
        super().__init__(settings.stall_seconds)
        self._answer, self._settings = answer, settings
        self._parser = Parser()
        self._pipelined = b""
        self._exchange: DirectExchange | None = None
        self._keep_alive = True
        self._idle_since: float | None = self.loop.time()
        self._begun: asyncio.Future[DirectExchange | None] = self.loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._close_if_idle(self._settings.keep_alive_seconds)
        self.task = self.loop.create_task(self._serve())

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._timer.cancel()
        if not self._begun.done():
            self._begun.set_result(None)
        if self._exchange is not None:
            DirectExchange.unstarted.discard(self._exchange)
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
        at, size = 0, len(data)
        while at < size:
            exchange = self._exchange
            if exchange is None or (unread := exchange.unread) is None:
                if self.transport.is_closing():
                    return
                try:
                    at = self._parser.feed(data, at, self)
                except Unreadable as error:
                    self._refuse(error)
            elif unread:
                piece = data[at : at + unread]
                at, exchange.unread = at + len(piece), unread - len(piece)
                exchange.add(piece)
                if not exchange.unread:
                    self.end_request()
            else:
                self._pipelined = (self._pipelined + data[at:]).lstrip(b"\r\n")
                self.read(not self._pipelined)  # a pipelined request waits for its turn
                return
        exchange = self._exchange
        if exchange is not None and exchange.unread != 0 and sum(map(len, exchange.chunks)) > _SMALL // 2:
            self.read(False)

    def begin_request(self) -> DirectExchange:
        self._exchange = exchange = DirectExchange(self)
        self._idle_since = None
        exchange.unstarted.add(exchange)
        self._begun.set_result(exchange)
        return exchange

    def add_chunk(self, chunk: bytes) -> None:
        if self._exchange is not None:
            self._exchange.add(chunk)

    def end_request(self) -> None:
        if (exchange := self._exchange) is not None:
            exchange.unread = 0
            if exchange.change:
                exchange.wake()
            if self._idle_since is not None:  # the reply went first
                self._next(exchange)

    async def _serve(self) -> None:
        """One task for all of the connection's requests, which costs less than one for each."""
        while exchange := await self._begun:
            exchange.unstarted.discard(exchange)
            exchange.keep_alive &= self._keep_alive
            try:
                await self._answer(exchange)
            finally:
                self._begun, self._idle_since = self.loop.create_future(), self.loop.time()
                if not exchange.replied:
                    self.transport.abort()
            if self.lost or not exchange.replied:
                return
            if exchange.unread == 0 or exchange.abandoned:
                self._next(exchange)
            else:  # Refused early. Most clients read no reply until they have sent it all, so discard the rest.
                exchange.chunks.clear()
                self.read(True)
            if self._begun.done():  # pipelined requests must not keep the other connections waiting
                await asyncio.sleep(0)

    def _next(self, exchange: DirectExchange) -> None:
        if not exchange.keep_alive:
            self.close()
        elif not self.lost:
            self._exchange, self._parser = None, Parser()
            self.read(True)
            if data := self._pipelined:
                self._pipelined = b""
                self._receive(data)

    def _refuse(self, error: Unreadable) -> None:
        if self._exchange is None or not self._exchange.replied:
            body = b"".join(wire.encode(error.to_json(), wire.JSON))
            fields = f"x-request-id: {secrets.token_hex(8)}\r\n".encode() + content_fields(wire.JSON, len(body))
            self.write([*reply_head(error.status, fields, keep_alive=False), body])
        self.close()
