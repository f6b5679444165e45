"""HTTP/1.1 with no I/O, for the direct transports: a request as pieces to send, and a reply as steps to carry out."""

import re
import zlib
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeAlias, TypeVar

import httpx

from .. import wire
from .endpoint import Endpoint
from .exchange import Attempt

T = TypeVar("T")

Steps: TypeAlias = Generator[memoryview | bytes | None, Any, T]
"""Each is None, to be sent whatever arrives next; a view to receive into, to be sent the count of bytes; or a piece of
a streamed reply, for the caller."""

_PACKET = 1 << 16
_LONGEST_HEAD = 1 << 18
_HEAD_END, _LINE_END = re.compile(rb"\n\r?\n").search, re.compile(rb"\n").search


class Requests:
    """Writes requests to one server."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._prefix = endpoint.url.raw_path.decode().rstrip("/")
        self._fields = _lines({"host": endpoint.url.netloc.decode(), **endpoint.headers})

    def pieces(self, attempt: Attempt) -> Iterator[wire.Buffer]:
        """Small ones share a packet, and a large one is its array's own memory."""
        request = attempt.request
        head = f"{request.method} {self._prefix}{request.path} HTTP/1.1\r\n{self._fields}{_lines(attempt.headers)}\r\n"
        pending = head.encode()
        for piece in attempt:
            if len(pending) + len(piece) <= _PACKET:
                pending += piece
            else:
                yield from filter(None, (pending, piece))
                pending = b""
        if pending:
            yield pending


class ReplyReader:
    """Reads one reply for its attempt."""

    __slots__ = ("_at", "_attempt", "_data", "lasts")

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._data, self._at = attempt, b"", 0
        self.lasts = False
        """Whether the reply is all read, and its connection can be used again."""

    def steps(self) -> Steps[None]:
        """A streamed reply's first piece is b"", which says that its head has come."""
        attempt, status = self._attempt, 100
        while status < 200:
            status, fields, lasts = _parse_head((yield from self._up_to(_HEAD_END)))
        is_chunked = "transfer-encoding" in fields
        size = None if is_chunked or "content-length" not in fields else _size(fields["content-length"], 10)
        is_streamed = attempt.is_streamed(status)
        attempt.begin(status, fields)
        if size is None or is_streamed or attempt.request.download or "content-encoding" in fields:
            if is_streamed:
                yield b""
            yield from self._in_pieces(size, is_chunked, _decoder(fields), is_streamed)
        else:
            early = memoryview(self._data)[self._at : self._at + size]
            self._at += len(early)
            for room in attempt.rooms(early):
                while room:
                    if not (count := (yield room)):
                        raise _ended_early()
                    room = room[count:]
        self.lasts = lasts and (is_chunked or size is not None) and self._at == len(self._data)

    def _up_to(self, find_end: Callable[[bytes, int], re.Match[bytes] | None]) -> Steps[str]:
        while not (end := find_end(self._data, self._at)):
            if len(self._data) - self._at > _LONGEST_HEAD:
                raise httpx.ReadError("a line or the head of the reply is too long")
            if not (more := (yield None)):
                raise _ended_early()
            self._data, self._at = self._data[self._at :] + more, 0
        start, self._at = self._at, end.end()
        return self._data[start : end.start()].decode("latin-1")

    def _in_pieces(
        self, size: int | None, is_chunked: bool, decode: Callable[[bytes], bytes], is_streamed: bool
    ) -> Steps[None]:
        def deliver(left: int | None) -> Steps[None]:
            """So many bytes or, with no size, all until the connection ends."""
            while left != 0:
                if self._at == len(self._data):
                    self._data, self._at = (yield None), 0
                if not (piece := self._data[self._at : left and self._at + left]):
                    if left:
                        raise _ended_early()
                    return
                self._at, left = self._at + len(piece), left and left - len(piece)
                if is_streamed:
                    yield decode(piece)
                else:
                    self._attempt.receive(decode(piece))

        if not is_chunked:
            yield from deliver(size)
            return
        while size := _size((yield from self._up_to(_LINE_END)).partition(";")[0], 16):
            yield from deliver(size)
            yield from self._up_to(_LINE_END)
        self._at -= 1  # With the last line's end, no trailers look like the end of a head.
        yield from self._up_to(_HEAD_END)


def _parse_head(head: str) -> tuple[int, dict[str, str], bool]:
    """The status and fields, and whether the connection outlasts the reply."""
    first, *lines = head.split("\n")
    if not (first.startswith("HTTP/1.") and len(first) >= 12 and first[9:12].isdecimal()):
        raise httpx.ReadError("the reply is not HTTP")
    status, fields = int(first[9:12]), {}
    for line in lines:
        name, _, value = line.partition(":")
        fields[name.lower()] = value.strip()
    if status in (204, 304):
        fields["content-length"] = "0"
    return status, fields, first[7] == "1" and "close" not in fields.get("connection", "").lower()


def _decoder(fields: dict[str, str]) -> Callable[[bytes], bytes]:
    """Requests ask for no coding, but some proxies compress all the same."""
    coding = fields.get("content-encoding", "identity").lower()
    if coding == "identity":
        return bytes
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip or deflate

    def inflate(data: bytes) -> bytes:
        try:
            return inflater.decompress(data)
        except zlib.error as error:
            raise httpx.ReadError(f"the reply's Content-Encoding, {coding[:20]!r}, cannot be read: {error}") from None

    return inflate


def _size(digits: str, base: int) -> int:
    try:
        if digits.strip().isalnum():
            return int(digits, base)
    except ValueError:
        pass
    raise httpx.ReadError(f"the reply gives {digits[:20]!r} as a length")


def _ended_early() -> httpx.ReadError:
    return httpx.ReadError("the reply ended early")


def _lines(fields: dict[str, str]) -> str:
    return "".join([f"{name}: {value}\r\n" for name, value in fields.items()])
