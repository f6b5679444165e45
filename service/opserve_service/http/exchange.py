"""A request's body and its reply, which go from the socket to the kernels and back uncopied.

uvicorn's own protocols copy a request body three times and a reply twice. An exchange is offered to the app as an ASGI
extension, DIRECT_IO: `read_into` has the operating system fill the app's buffer, and `reply` and `send` take views of
arrays.
"""

import asyncio
from collections.abc import Sequence
from email.utils import formatdate
from http import HTTPStatus
from typing import ClassVar

from starlette.types import Message, Scope

from .channel import Channel

DIRECT_IO = "opserve.direct_io"

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_CHUNKED, _LAST_CHUNK = (b"transfer-encoding", b"chunked"), b"0\r\n\r\n"
_DATE: list[tuple[bytes, bytes]] = []


def keep_date() -> None:
    """Renews the Date header every second from now on, so that no reply has to read the clock."""
    _DATE[:] = [(b"date", formatdate(usegmt=True).encode())]
    asyncio.get_running_loop().call_later(1, keep_date)


def reply_head(status: int, headers: list[tuple[bytes, bytes]], keep_alive: bool) -> bytes:
    fields = b"\r\n".join(map(b": ".join, _DATE + headers))
    return _STATUS_LINES[status] + fields + (b"\r\n\r\n" if keep_alive else b"\r\nconnection: close\r\n\r\n")


class Exchange:
    """One request and its reply. A reply with no Content-Length is sent in chunks."""

    unstarted: ClassVar[set["Exchange"]] = set()
    """Those of all connections whose head has been read, and that the app has yet to see."""

    def __init__(
        self, channel: Channel, scope: Scope, length: int | None, keep_alive: bool, awaits_continue: bool
    ) -> None:
        self.channel = channel
        self.is_http11 = is_http11 = scope["http_version"] == "1.1"
        self.keep_alive = keep_alive and is_http11
        self.head_only = scope["method"] == "HEAD"
        self.awaits_continue = awaits_continue and is_http11
        self.unread = length
        """How much of the body has yet to arrive. None if it is chunked."""
        self.chunks: list[bytes] = []
        self.unfilled: memoryview | None = None
        self.more_body = length != 0
        self.delivered = False
        self.abandoned = False
        self.replied = False
        self.change: asyncio.Future[None] | None = None

    def add(self, chunk: bytes) -> None:
        if not self.replied:
            self.chunks.append(chunk)
            self.wake()

    def wake(self) -> None:
        if self.change is not None and not self.change.done():
            self.change.set_result(None)

    async def _wait(self) -> None:
        if self.more_body:
            if self.awaits_continue:
                self.awaits_continue = False
                self.channel.write(_STATUS_LINES[100] + b"\r\n")
            self.channel.read(True)
        self.change = self.channel.loop.create_future()
        await self.change

    async def receive(self) -> Message:
        while not (self.channel.lost or self.replied):
            if self.chunks or not (self.more_body or self.delivered):
                return {"type": "http.request", "body": self.take(), "more_body": self.more_body}
            await self._wait()
        return {"type": "http.disconnect"}

    def take(self) -> bytes:
        """As much of the body as has arrived."""
        body, self.chunks, self.delivered = b"".join(self.chunks), [], not self.more_body
        return body

    def read_into(self, buffer: memoryview) -> int:
        """Have the body put in a buffer of Content-Length bytes. Returns how many have yet to arrive."""
        early, self.delivered = self.take(), True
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

    def _head(self, status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
        if self.more_body and self.awaits_continue:  # the caller may send the body anyway, or not
            self.stop_reading()
        return reply_head(status, headers, self.keep_alive)

    async def reply(self, status: int, headers: list[tuple[bytes, bytes]], parts: Sequence[bytes | memoryview]) -> None:
        """A whole reply in one write, which is made once the loop has served the other requests that are ready.

        A write runs through the kernel's network stack, and would leave the processor's caches cold for each of them.
        """
        if Exchange.unstarted:
            await asyncio.sleep(0)
        self.channel.write(self._head(status, headers), *(() if self.head_only else parts))
        if self.channel.drained is not None:
            await self.channel.drain()
        self.replied = True
        self.wake()

    async def send(self, message: Message) -> None:
        channel = self.channel
        if message["type"] == "http.response.start":
            headers = message["headers"]
            # HTTP/1.0 has no chunks: there, the end of the connection is the end of the reply.
            self.is_chunked = self.is_http11 and all(name != b"content-length" for name, _ in headers)
            channel.write(self._head(message["status"], [*headers, _CHUNKED] if self.is_chunked else headers))
            return
        body, is_last = message["body"], not message.get("more_body")
        if self.is_chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + _LAST_CHUNK * is_last
        channel.write(b"" if self.head_only else body)
        await channel.drain()
        if is_last:
            self.replied = True
            self.wake()
