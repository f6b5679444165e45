"""An exchange on this server's own connection, whose body and reply go between the socket and the kernels uncopied.

uvicorn's own protocols copy a request body three times and a reply twice. Here `read_into` has the operating system
fill the handler's buffer, and a reply is written from views of arrays.
"""

import asyncio
from collections.abc import Sequence
from email.utils import formatdate
from http import HTTPStatus
from typing import ClassVar

from .channel import Channel
from .exchange import Exchange, Part

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_CHUNKED, _LAST_CHUNK = b"transfer-encoding: chunked\r\n", b"0\r\n\r\n"
_date = b""


def keep_date() -> None:
    """Renews the Date header every second from now on, so that no reply has to read the clock."""
    global _date
    _date = f"date: {formatdate(usegmt=True)}\r\n".encode()
    asyncio.get_running_loop().call_later(1, keep_date)


def reply_head(status: int, fields: bytes, keep_alive: bool) -> tuple[bytes, ...]:
    return _STATUS_LINES[status], _date, fields, b"\r\n" if keep_alive else b"connection: close\r\n\r\n"


class DirectExchange(Exchange):
    """The parser fills in what its head says, and the connection gives it its body."""

    unstarted: ClassVar[set["DirectExchange"]] = set()
    """Those of all connections whose head has been read, and that the gateway has yet to see."""

    is_http11: bool
    keep_alive: bool
    awaits_continue: bool
    unread: int | None
    """How much of the body has yet to arrive: 0 once it all has, and until then None if it is chunked."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.chunks: list[bytes] = []
        self.unfilled: memoryview | None = None
        self.change: asyncio.Future[None] | None = None
        self.delivered = self.abandoned = self.replied = False

    def add(self, chunk: bytes) -> None:
        if not self.replied:
            self.chunks.append(chunk)
            if self.change:
                self.wake()

    def wake(self) -> None:
        change, self.change = self.change, None
        if change and not change.done():
            change.set_result(None)

    async def _wait(self) -> None:
        if self.unread != 0:
            if self.awaits_continue:
                self.awaits_continue = False
                self.channel.write([_STATUS_LINES[100], b"\r\n"])
            self.channel.read(True)
        self.change = self.channel.loop.create_future()
        await self.change

    async def receive(self) -> tuple[bytes, bool] | None:
        while not (self.channel.lost or self.replied):
            if self.chunks or (self.unread == 0 and not self.delivered):
                return self._take(), self.unread != 0
            await self._wait()
        return None

    def whole_body(self) -> bytes | None:
        return self._take() if self.unread == 0 else None

    def _take(self) -> bytes:
        """As much of the body as has arrived."""
        body, self.chunks, self.delivered = b"".join(self.chunks), [], self.unread == 0
        return body

    def read_into(self, buffer: memoryview) -> int:
        """Have the body put in a buffer of Content-Length bytes. Returns how many have yet to arrive."""
        early, self.delivered = self._take(), True
        buffer[: len(early)] = early
        self.unfilled = buffer[len(early) :] or None
        return len(buffer) - len(early)

    async def missing(self, seconds: float) -> int:
        """Wait at most this long for the buffer to fill, and return how many bytes it still lacks."""
        if self.unfilled is not None and not self.channel.lost:
            timer = self.channel.loop.call_later(seconds, self.wake)
            await self._wait()
            timer.cancel()
        return len(self.unfilled or b"")

    def stop_reading(self) -> None:
        """Let go of the buffer. Where the next request would start is then unknown, so the connection ends."""
        self.unfilled, self.keep_alive, self.abandoned = None, False, True
        self.channel.read(False)

    def _head(self, status: int, fields: bytes) -> tuple[bytes, ...]:
        if self.awaits_continue and self.unread != 0:  # the caller may send the body anyway, or not
            self.stop_reading()
        return reply_head(status, fields, self.keep_alive)

    async def reply(self, status: int, fields: bytes, parts: Sequence[Part]) -> None:
        """In one write, which is made once the loop has served the other requests that are ready.

        A write runs through the kernel's network stack, and would leave the processor's caches cold for each of them.
        """
        channel, head = self.channel, self._head(status, fields)
        channel.write(head if self.method == "HEAD" else [*head, *parts], may_wait=bool(self.unstarted))
        if channel.drained is not None:
            await channel.drain()
        self.replied = True
        if self.change:
            self.wake()

    async def begin(self, status: int, fields: bytes, has_length: bool) -> None:
        # HTTP/1.0 has no chunks: there, the end of the connection is the end of the reply.
        self._is_chunked = self.is_http11 and not has_length
        self.channel.write(self._head(status, fields + _CHUNKED * self._is_chunked))

    async def send(self, piece: Part, is_last: bool = False) -> None:
        if self._is_chunked:
            piece = (b"%x\r\n%b\r\n" % (len(piece), bytes(piece)) if piece else b"") + _LAST_CHUNK * is_last
        if self.method != "HEAD":
            self.channel.write([piece])
        await self.channel.drain()
        if is_last:
            self.replied = True
            self.wake()
