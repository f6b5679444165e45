"""The blocking client's transport for plain HTTP with no proxy.

httpx's own transport copies every byte that it sends, copies a reply several times in pieces of 64 KiB, and spends
more time on a small call than the server does. This one hands the arrays' memory to the socket, and reads a reply
straight into the buffer that its arrays will view.
"""

import math
import socket
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress

import httpx

from .endpoint import Endpoint
from .exchange import CONNECT_TIMEOUT, KEEP_ALIVE, Attempt

_LONGEST_LINE = 1 << 16
_MOST_HEADERS = 200
_PIECE = 1 << 18


@contextmanager
def _as_httpx_faults() -> Iterator[None]:
    try:
        yield
    except TimeoutError as error:
        raise httpx.ReadTimeout(str(error)) from error
    except (OSError, ValueError) as error:
        raise httpx.ReadError(str(error)) from error


class _Connection:
    def __init__(self, url: httpx.URL, timeout: float) -> None:
        try:
            self.socket = socket.create_connection((url.raw_host.decode(), url.port or 80), timeout)
        except (OSError, ValueError) as error:
            raise httpx.ConnectError(str(error)) from error
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.reader = self.socket.makefile("rb")
        self.last_used = time.monotonic()

    def is_usable(self) -> bool:
        """It has not long been idle, and the server has neither closed it nor written to it."""
        if time.monotonic() - self.last_used > KEEP_ALIVE:
            return False
        self.socket.setblocking(False)
        try:
            self.socket.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def send(self, head: bytes, body: Attempt) -> None:
        pending = head
        for piece in body:
            if len(pending) + len(piece) <= _LONGEST_LINE:  # Small pieces share a packet.
                pending += piece
            else:
                self.socket.sendall(pending)
                self.socket.sendall(piece)
                pending = b""
        if pending:
            self.socket.sendall(pending)

    def line(self) -> str:
        line = self.reader.readline(_LONGEST_LINE)
        if not line.endswith(b"\n"):
            raise ValueError("the reply ended early")
        return line.strip().decode("latin-1")

    def fields(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for _ in range(_MOST_HEADERS):
            name, colon, value = self.line().partition(":")
            if not (name or colon):
                return found
            found[name.lower()] = value.strip()
        raise ValueError("the reply has too many headers")

    def head(self) -> tuple[int, dict[str, str], bool]:
        """The reply's status and fields, and whether the connection outlasts it."""
        status = 100
        while status < 200:
            version, _, rest = self.line().partition(" ")
            if not version.startswith("HTTP/1."):
                raise ValueError("the reply is not HTTP")
            status, fields = int(rest[:3]), self.fields()
        if status in (204, 304):
            fields["content-length"] = "0"
        return status, fields, version == "HTTP/1.1" and "close" not in fields.get("connection", "").lower()

    def pieces(self, size: int) -> Iterator[bytes]:
        while size:
            if not (piece := self.reader.read1(min(size, _PIECE))):
                raise ValueError("the reply ended early")
            size -= len(piece)
            yield piece

    def body(self, fields: dict[str, str], size: int | None) -> Iterator[bytes]:
        with _as_httpx_faults():
            if size is not None:
                yield from self.pieces(size)
            elif "transfer-encoding" in fields:
                while size := _size(self.line().partition(";")[0], 16):
                    yield from self.pieces(size)
                    self.line()
                self.fields()
            else:
                yield from iter(lambda: self.reader.read1(_PIECE), b"")

    def carry_out(self, head: bytes, attempt: Attempt) -> Generator[bytes, None, bool]:
        """Sends the request, and gives the attempt its whole reply or else yields b"" and then a streamed one's bytes.

        Returns whether the connection can be used again.
        """
        with _as_httpx_faults():
            with suppress(ConnectionError):  # The server may have refused the body early, and said why.
                self.send(head, attempt)
            status, fields, lasts = self.head()
            is_chunked = "transfer-encoding" in fields
            size = None if is_chunked or "content-length" not in fields else _size(fields["content-length"], 10)
            is_streamed = attempt.is_streamed(status)
            if size is not None and not (is_streamed or attempt.request.download or "content-encoding" in fields):
                attempt.begin(status, fields)
                for room in attempt.rooms():
                    if self.reader.readinto(room) != len(room):
                        raise ValueError("the reply ended early")
                return lasts
        # A download's own faults, such as a full disk, are not the connection's.
        attempt.begin(status, fields)
        coding = {b"content-encoding": fields.get("content-encoding", "identity").encode("latin-1")}
        body = httpx.Response(status, headers=coding, content=self.body(fields, size)).iter_bytes()
        if is_streamed:
            yield b""
            yield from body
        else:
            for data in body:
                attempt.receive(data)
        return lasts and (is_chunked or size is not None)

    def close(self) -> None:
        self.reader.close()
        self.socket.close()


def _size(digits: str, base: int) -> int:
    if not digits.strip().isalnum():
        raise ValueError(f"the reply gives {digits[:20]!r} as a length")
    return int(digits, base)


def _lines(fields: dict[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in fields.items()])


class DirectTransport:
    """Connections to one server. Its faults are httpx's, so that they are retried alike."""

    def __init__(self, endpoint: Endpoint) -> None:
        url = endpoint.url
        self._url, self._prefix = url, url.raw_path.decode().rstrip("/")
        self._fields = _lines({"host": url.netloc.decode(), **endpoint.headers})
        self._idle: list[_Connection] = []  # Threads share it with no lock: `pop` and `append` are atomic.

    def _connection(self, seconds: float) -> _Connection:
        with suppress(IndexError):
            while not (connection := self._idle.pop()).is_usable():
                connection.close()
            return connection
        return _Connection(self._url, min(seconds, CONNECT_TIMEOUT))

    def carry_out(self, attempt: Attempt) -> None:
        body = self._exchange(attempt)
        if next(body, None) is not None:
            attempt.body = body

    def _exchange(self, attempt: Attempt) -> Generator[bytes, None, None]:
        request, seconds = attempt.request, attempt.seconds_left()
        head = f"{request.method} {self._prefix}{request.path} HTTP/1.1\r\n{self._fields}{_lines(attempt.headers)}\r\n"
        connection, lasts = self._connection(seconds), False
        try:
            connection.socket.settimeout(None if seconds == math.inf else seconds)
            lasts = yield from connection.carry_out(head.encode(), attempt)
        finally:
            connection.last_used = time.monotonic()
            self._idle.append(connection) if lasts else connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
