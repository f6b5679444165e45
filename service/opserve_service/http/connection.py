"""HTTP/1.1 for uvicorn, parsed by zttp, with bodies that go from the socket to the kernels and back uncopied.

uvicorn's own protocols copy a request body three times and a reply twice. This one offers the app an ASGI extension,
DIRECT_IO: `read_into` has the operating system fill the app's buffer, and `reply` and `send` take views of arrays.
"""

import asyncio
import json
import re
import secrets
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any, cast
from urllib.parse import unquote

import zttp
from starlette.types import Message, Scope
from uvicorn import Config
from uvicorn.server import ServerState

DIRECT_IO = "opserve.direct_io"

# What is not read straight into the app's buffer lands here, and is parsed before any other connection is read.
_INBOX = memoryview(bytearray(256 << 10))
# The start of a body comes with its head and is copied, so that read is short.
_SMALL = 16 << 10
_HEAD_INBOX = _INBOX[:_SMALL]
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_TLS_HANDSHAKE = 0x16
_BLANK_LINE = b"\r\n\r\n"
_CHUNKED, _LAST_CHUNK = (b"transfer-encoding", b"chunked"), b"0\r\n\r\n"
_ABSOLUTE_URL = re.compile(rb"https?://([^/@]+)(/.*)?", re.IGNORECASE).fullmatch
_ASGI = {"version": "3.0", "spec_version": "2.3"}
# At shutdown, a request that is already on its way gets this long to arrive.
_PARTING_SECONDS = 0.25


class Exchange:
    """One request and its reply. A reply with no Content-Length is sent in chunks."""

    def __init__(self, connection: "Connection", head: zttp.Request, length: bytes | None) -> None:
        self.connection = connection
        self.is_http11 = head.http_version == b"1.1"
        self.keep_alive = connection.keep_alive and self.is_http11 and not connection.parser.should_close()
        self.head_only = head.method == b"HEAD"
        self.awaits_continue = head.expect_continue and self.is_http11
        self.unread = None if length is None else int(length[-20:])  # the parser has checked that it fits 64 bits
        """How much of the body has yet to arrive. None if it is chunked."""
        self.chunks: list[bytes] = []
        self.unfilled: memoryview | None = None
        self.more_body = not head.end_stream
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
                self.connection.write(_STATUS_LINES[100] + b"\r\n")
            self.connection.read(True)
        self.change = self.connection.loop.create_future()
        await self.change

    async def receive(self) -> Message:
        while not (self.connection.lost or self.replied):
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
        if self.unfilled is not None and not self.connection.lost:
            timer = self.connection.loop.call_later(seconds, self.wake)
            await self._wait()
            timer.cancel()
        return len(self.unfilled or b"")

    def stop_reading(self) -> None:
        """Let go of the buffer. Where the next request would start is then unknown, so the connection ends."""
        self.unfilled, self.keep_alive, self.abandoned = None, False, True
        self.connection.read(False)

    def _head(self, status: int, headers: list[tuple[bytes, bytes]]) -> bytes:
        if self.more_body and self.awaits_continue:  # the caller may send the body anyway, or not
            self.stop_reading()
        return self.connection.head(status, headers, self.keep_alive)

    async def reply(self, status: int, headers: list[tuple[bytes, bytes]], parts: Sequence[bytes | memoryview]) -> None:
        """A whole reply in one write, which is made once the loop has served the other requests that are ready.

        A write runs through the kernel's network stack, and would leave the processor's caches cold for each of them.
        """
        await asyncio.sleep(0)
        self.connection.write(self._head(status, headers), *(() if self.head_only else parts))
        if self.connection.drained is not None:
            await self.connection.drain()
        self.replied = True
        self.wake()

    async def send(self, message: Message) -> None:
        connection = self.connection
        if message["type"] == "http.response.start":
            headers = message["headers"]
            # HTTP/1.0 has no chunks: there, the end of the connection is the end of the reply.
            self.is_chunked = self.is_http11 and all(name != b"content-length" for name, _ in headers)
            connection.write(self._head(message["status"], [*headers, _CHUNKED] if self.is_chunked else headers))
            return
        body, is_last = message["body"], not message.get("more_body")
        if self.is_chunked:
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + _LAST_CHUNK * is_last
        connection.write(b"" if self.head_only else body)
        await connection.drain()
        if is_last:
            self.replied = True
            self.wake()


class Connection(asyncio.BufferedProtocol):
    def __init__(
        self, config: Config, server_state: ServerState, app_state: dict[str, Any], _loop: Any, stall_seconds: float
    ) -> None:
        self.config = config
        self.server = server_state
        self.stall_seconds = stall_seconds
        self.loop = asyncio.get_running_loop()
        self.parser = zttp.Connection(zttp.SERVER)
        self._parsed_tail = b""  # the last bytes that the parser got of the current request
        self._pipelined = b""
        self.exchange: Exchange | None = None
        self.keep_alive = not server_state.lame_duck
        self.reading = True
        self.lost = False
        self.drained: asyncio.Future[None] | None = None
        self.idle_since: float | None = self.loop.time()
        self._begun: asyncio.Future[tuple[Scope, Exchange] | None] = self.loop.create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.server.connections.add(cast(Any, self))
        self.scope: Scope = {
            "type": "http",
            "asgi": _ASGI,
            "scheme": "https" if self.config.ssl else "http",
            "server": transport.get_extra_info("sockname")[:2],
            "client": (transport.get_extra_info("peername") or ())[:2] or None,
            "root_path": "",
        }
        self._close_if_idle(self.config.timeout_keep_alive)
        task = self.loop.create_task(self._serve())
        self.server.tasks.add(task)
        task.add_done_callback(self.server.tasks.discard)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self.server.connections.discard(cast(Any, self))
        self.timer.cancel()
        self.resume_writing()
        if not self._begun.done():
            self._begun.set_result(None)
        if self.exchange is not None:
            self.exchange.wake()
            self.exchange = None

    def _close_if_idle(self, seconds: float) -> None:
        """One timer for the connection's life. A head that trickles in, or a body being discarded, counts as idle."""
        left = seconds if self.idle_since is None else self.idle_since + seconds - self.loop.time()
        if seconds == _PARTING_SECONDS and self.transport.get_write_buffer_size():
            left = seconds  # the end of a reply is still on its way, and the drain has a limit of its own
        if left > 0:
            self.timer = self.loop.call_later(left, self._close_if_idle, seconds)
        else:
            self.transport.abort()

    def retire(self, within: float = 0) -> None:
        """Make the next reply the last, however soon uvicorn wants it. It calls this when a drain begins."""
        self.keep_alive = False
        if self.exchange is not None:
            self.exchange.keep_alive = False

    def shutdown(self) -> None:
        """Called by uvicorn once it has stopped accepting."""
        self.retire()
        self.timer.cancel()
        self.timer = self.loop.call_later(_PARTING_SECONDS, self._close_if_idle, _PARTING_SECONDS)

    def read(self, wanted: bool) -> None:
        if wanted != self.reading and not self.transport.is_closing():
            self.reading = wanted
            self.transport.resume_reading() if wanted else self.transport.pause_reading()

    def get_buffer(self, sizehint: int) -> memoryview:
        return _HEAD_INBOX if self.exchange is None else self.exchange.unfilled or _INBOX

    def buffer_updated(self, nbytes: int) -> None:
        exchange = self.exchange
        if exchange is not None and exchange.unfilled is not None:
            exchange.unfilled = exchange.unfilled[nbytes:] or None
            if exchange.unfilled is None:
                self._end_of_request(exchange)
        elif exchange is None and not self._parsed_tail and _INBOX[0] == _TLS_HANDSHAKE:
            # The parser would wait for the end of its line.
            self._refuse("this port speaks plain HTTP, but the request is TLS")
        else:
            self._receive(bytes(_INBOX[:nbytes]))

    def _receive(self, data: bytes) -> None:
        """Deals out bytes to the request that they belong to. Each request has a parser of its own."""
        at = 0
        while at < len(data) and not self.transport.is_closing():
            exchange = self.exchange
            if exchange is not None and not exchange.more_body:
                self._pipelined = (self._pipelined + data[at:]).lstrip(b"\r\n")
                self.read(not self._pipelined)  # a pipelined request waits for its turn
                return
            if exchange is not None and exchange.unread:
                piece = data[at : at + exchange.unread]
                at, exchange.unread = at + len(piece), exchange.unread - len(piece)
                exchange.add(piece)
                if not exchange.unread:
                    self._end_of_request(exchange)
            else:
                try:
                    at = self._parse(data, at)
                except zttp.RemoteProtocolError as error:
                    self._refuse(f"the request is not valid HTTP/1.1: {error}")
        exchange = self.exchange
        if exchange is not None and exchange.more_body and sum(map(len, exchange.chunks)) > _SMALL // 2:
            self.read(False)

    def _parse(self, data: bytes, at: int) -> int:
        """Parses up to the next blank line, where a head or a chunked body may end. Returns how far it got."""
        tail = self._parsed_tail
        if not tail and data[at] in b"\r\n":  # some clients end a body with a line break that they do not count
            return len(data) - len(data[at:].lstrip(b"\r\n"))
        if tail and (found := (tail + data[at : at + 3]).find(_BLANK_LINE)) >= 0:
            end = at + found + 4 - len(tail)
        else:
            end = found + 4 if (found := data.find(_BLANK_LINE, at)) >= 0 else len(data)
        self._parsed_tail = (tail + data[max(at, end - 3) : end])[-3:]
        event: zttp.Event = self.parser.receive_event(data[at:end])
        exchange = self.exchange
        if type(event) is zttp.Request:
            self._begin(event)
        elif exchange is not None:
            while type(event) is zttp.Data:
                exchange.add(event.data)
                event = self.parser.next_event()
            if type(event) is zttp.EndOfMessage:
                self._end_of_request(exchange)
        return end

    def _begin(self, head: zttp.Request) -> None:
        fields = cast(zttp.HeaderBlock, head.headers)
        self.exchange = exchange = Exchange(self, head, fields.get(b"content-length"))
        self.idle_since = None
        if head.end_stream:
            self._end_of_request(exchange)
        path, headers = head.path, fields.to_list(lowercase_names=True)
        if path[:1] != b"/" and (url := _ABSOLUTE_URL(path)):  # as sent to a proxy, and then the URL's host counts
            path, headers = url[2] or b"/", [*(field for field in headers if field[0] != b"host"), (b"host", url[1])]
        scope = {
            **self.scope,
            "http_version": head.http_version.decode(),
            "method": head.method.decode(),
            "path": unquote(path.decode("latin-1")),
            "raw_path": path,
            "query_string": head.query,
            "headers": headers,
            "extensions": {DIRECT_IO: exchange},
        }
        self._begun.set_result((scope, exchange))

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
        try:
            await self.config.loaded_app(scope, exchange.receive, exchange.send)
        finally:
            self.idle_since = self.loop.time()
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

    def _end_of_request(self, exchange: Exchange) -> None:
        self.parser, self._parsed_tail = zttp.Connection(zttp.SERVER), b""
        exchange.more_body = False
        exchange.wake()
        if self.idle_since is not None:  # the reply went first
            self._next(exchange)

    def _next(self, exchange: Exchange) -> None:
        if not exchange.keep_alive:
            self.transport.close()
        elif not self.lost:
            self.exchange = None
            self.read(True)
            data, self._pipelined = self._pipelined, b""
            self._receive(data)

    def _refuse(self, message: str) -> None:
        if self.exchange is None or not self.exchange.replied:
            body = json.dumps({"error": message, "code": "unreadable", "where": None}).encode()
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            headers.append((b"x-request-id", secrets.token_hex(8).encode()))
            self.write(self.head(400, headers, keep_alive=False) + body)
        self.transport.close()

    def head(self, status: int, headers: list[tuple[bytes, bytes]], keep_alive: bool) -> bytes:
        fields = b"\r\n".join(map(b": ".join, self.server.default_headers + headers))
        return _STATUS_LINES[status] + fields + (b"\r\n\r\n" if keep_alive else b"\r\nconnection: close\r\n\r\n")

    def write(self, *parts: bytes | memoryview) -> None:
        if not self.transport.is_closing():
            self.transport.writelines(filter(None, parts))

    def pause_writing(self) -> None:
        self.drained = self.loop.create_future()

    def resume_writing(self) -> None:
        if self.drained is not None:
            self.drained.set_result(None)
            self.drained = None

    async def drain(self) -> None:
        """Wait until the caller has taken what was written, and hang up on one that has stopped reading."""
        while self.drained is not None:
            unsent = self.transport.get_write_buffer_size()
            await asyncio.wait([self.drained], timeout=self.stall_seconds)
            if self.drained is not None and self.transport.get_write_buffer_size() >= unsent:
                self.transport.abort()
                return
