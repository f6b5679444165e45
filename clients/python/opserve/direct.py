"""The blocking client's httpx transport for plain HTTP with no proxy.

httpx's own transport copies every byte that it sends, copies a reply several times in pieces of 64 KiB, and spends
more time on a small call than the server does. This one hands the arrays' memory to the socket, and reads a reply
straight into the buffer that its arrays will view.
"""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

import httpx

KEEP_ALIVE = 30.0  # Seconds.
_LONGEST_LINE = 1 << 16
_MOST_HEADERS = 200
_PIECE = 1 << 18


@contextmanager
def _faults(timeout: type[httpx.TimeoutException], other: type[httpx.TransportError]) -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise timeout(str(error)) from error
    except (OSError, ValueError) as error:
        raise other(str(error)) from error


class _Connection:
    def __init__(self, url: httpx.URL, timeout: float | None) -> None:
        with _faults(httpx.ConnectTimeout, httpx.ConnectError):
            self.socket = socket.create_connection((url.raw_host.decode(), url.port or 80), timeout)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")
        self.owner = os.getpid()
        self.last_used = time.monotonic()

    def is_usable(self) -> bool:
        """It is this process's own, not long idle, and the server has neither closed it nor written to it."""
        if self.owner != os.getpid() or time.monotonic() - self.last_used > KEEP_ALIVE:
            return False
        self.socket.setblocking(False)
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def send(self, request: httpx.Request) -> None:
        start = b"%b %b HTTP/1.1" % (request.method.encode(), request.url.raw_path)
        pending = b"\r\n".join([start, *map(b": ".join, request.headers.raw), b"", b""])
        for piece in cast(httpx.SyncByteStream, request.stream):
            if len(pending) + len(piece) <= _LONGEST_LINE:  # Small pieces share a packet.
                pending += piece
            else:
                self.socket.sendall(pending)
                self.socket.sendall(piece)
                pending = b""
        if pending:
            self.socket.sendall(pending)

    def line(self) -> bytes:
        line = self.reader.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise ValueError("the reply ended early")
        return line.strip()

    def fields(self) -> list[tuple[bytes, bytes]]:
        found = []
        while line := self.line():
            name, _, value = line.partition(b":")
            found.append((name.lower(), value.strip()))
            if len(found) > _MOST_HEADERS:
                raise ValueError("the reply has too many headers")
        return found

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


class Body(httpx.SyncByteStream):
    """A reply's body. Its connection goes back to the pool only once all of it has been read."""

    def __init__(self, connection: _Connection, fields: dict[bytes, bytes], pool: list[_Connection] | None) -> None:
        self._connection = connection
        self._pool = None if b"close" in fields.get(b"connection", b"").lower() else pool
        self._chunked = b"transfer-encoding" in fields
        self._left = None if self._chunked or b"content-length" not in fields else _size(fields[b"content-length"], 10)
        self.is_sized = self._left is not None

    def read_into(self, buffer: memoryview) -> None:
        assert self._left is not None
        with _faults(httpx.ReadTimeout, httpx.ReadError):
            if self._connection.reader.readinto(buffer) < len(buffer):
                raise ValueError("the reply ended early")
        self._left -= len(buffer)

    def __iter__(self) -> Iterator[bytes]:
        with _faults(httpx.ReadTimeout, httpx.ReadError):
            if self._left is not None:
                yield from self._pieces(self._left)
            elif self._chunked:
                while size := _size(self._connection.line().partition(b";")[0], 16):
                    yield from self._pieces(size)
                    self._connection.line()
                self._connection.fields()
            else:
                yield from iter(lambda: self._connection.reader.read1(_PIECE), b"")
                return
        self._left = 0

    def _pieces(self, size: int) -> Iterator[bytes]:
        while size:
            if not (piece := self._connection.reader.read1(min(size, _PIECE))):
                raise ValueError("the reply ended early")
            size -= len(piece)
            yield piece

    def close(self) -> None:
        if self._left == 0 and self._pool is not None:
            self._connection.last_used = time.monotonic()
            self._pool.append(self._connection)
        else:
            self._connection.close()


def _size(digits: bytes, base: int) -> int:
    if not digits.strip().isalnum():
        raise ValueError(f"the reply gives {digits[:20]!r} as a length")
    return int(digits, base)


class DirectTransport(httpx.BaseTransport):
    """Connections to one server. A request must state its length."""

    def __init__(self) -> None:
        self._idle: list[_Connection] = []  # Threads share it with no lock: `pop` and `append` are atomic.

    def _connection(self, request: httpx.Request) -> _Connection:
        with suppress(IndexError):
            while not (connection := self._idle.pop()).is_usable():
                connection.close()
            return connection
        return _Connection(request.url, request.extensions["timeout"]["connect"])

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        connection = self._connection(request)
        try:
            with _faults(httpx.ReadTimeout, httpx.ReadError):
                connection.socket.settimeout(request.extensions["timeout"]["read"])
                with suppress(ConnectionError):  # The server may have refused the body early, and said why.
                    connection.send(request)
                status = 100
                while status < 200:
                    version, _, rest = connection.line().partition(b" ")
                    if not version.startswith(b"HTTP/1."):
                        raise ValueError("the reply is not HTTP")
                    status, fields = int(rest[:3]), connection.fields()
                framing = {b"content-length": b"0"} if status in (204, 304) else dict(fields)
                body = Body(connection, framing, self._idle if version == b"HTTP/1.1" else None)
                return httpx.Response(status, headers=fields, stream=body, request=request)
        except BaseException:
            connection.close()
            raise

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
