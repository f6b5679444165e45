"""One HTTP exchange and its retries, with no I/O, so that the blocking and the async client share all of it.

A call is a flow: a generator of effects. A driver carries each out, and sends back its result or throws its error in.
"""

import math
import random
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self, TypeAlias, TypeVar
from urllib.parse import quote

import httpx

from .. import wire
from ..errors import BY_STATUS, Busy, Deadline, Invalid, OpserveError, Unavailable, Unreachable, Unreadable
from .endpoint import Endpoint

T = TypeVar("T")

SLICE = 1 << 20  # Bytes between checks of the deadline. It also keeps httpx's copy of what it sends in the cache.
CONNECT_TIMEOUT = 10.0
KEEP_ALIVE = 30.0  # Seconds for which an idle connection is kept.
CUT_OFF_RETRIES = 2  # A call that was cut off may itself have crashed the server.
GRACE = 1.0  # Seconds past `timeout_ms` in which the server's own answer may still arrive.

# A streamed reply's bytes as they arrive. Closing it early hangs up, which stops the server's work.
Body: TypeAlias = Generator[bytes, None, None] | AsyncGenerator[bytes, None]

_REPLIES = wire.BufferPool(128 << 20)


@dataclass(slots=True)
class ApiRequest:
    method: str
    path: str
    document: Any = None
    timeout_ms: float | None = None  # Replaces the client's timeout, and goes to the server in the document.
    patient: bool = False  # No timeout at all.
    upload: tuple[str, int, Iterable[wire.Buffer]] | None = None  # A body's media type, size and pieces, for each try.
    on_sent: Callable[[int], Any] | None = None  # Told how much of the body the current attempt has sent.
    download: Callable[[int], Callable[[bytes], None]] | None = None  # From a good reply's size to its writer.
    streams: bool = False  # A good reply's body is left on its connection, as `Reply.body`.

    @classmethod
    def call(cls, path: str, fields: Mapping[str, Any], streams: bool = False) -> Self:
        """A POST of the fields that are not None. Any `timeout_ms` among them is the request's own."""
        document = {key: value for key, value in fields.items() if value is not None}
        return cls("POST", path, document, document.pop("timeout_ms", None), streams=streams)


@dataclass(slots=True)
class Reply:
    document: dict[str, Any]
    request_id: str | None
    body: Body | None = None


class Attempt(httpx.SyncByteStream, httpx.AsyncByteStream):
    """One try at a request: the source of its body, and the keeper of its reply."""

    body: Body | None = None
    # A whole reply's body lies at the start of one buffer, which its large tensors then share.
    _buffer, _filled = memoryview(b""), 0

    def __init__(self, request: ApiRequest, deadline: float) -> None:
        self.request = request
        self._deadline = deadline
        self._chunks: Iterable[wire.Buffer] = ()
        size = 0
        self.headers: dict[str, str] = {}
        if request.upload:
            self.headers["content-type"], size, self._chunks = request.upload
        elif (document := request.document) is not None:
            if request.timeout_ms is not None:
                document = document | {"timeout_ms": max(1, math.ceil((self.seconds_left() - GRACE) * 1000))}
            self.headers["content-type"] = wire.MSGPACK
            self._chunks = wire.encode(document, wire.MSGPACK)
            size = sum(map(len, self._chunks))
        if request.method in ("POST", "PUT"):
            self.headers["content-length"] = str(size)

    def seconds_left(self) -> float:
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise httpx.TimeoutException("timed out")
        return left

    def _slices(self, buffer: memoryview) -> Iterator[memoryview]:
        for start in range(0, len(buffer), SLICE):
            self.seconds_left()
            yield buffer[start : start + SLICE]

    def __iter__(self) -> Iterator[Any]:
        sent = 0
        for chunk in self._chunks:
            for piece in self._slices(memoryview(chunk)) if len(chunk) > SLICE else (chunk,):
                yield piece
                sent += len(piece)
                if self.request.on_sent:
                    self.request.on_sent(sent)

    async def __aiter__(self) -> AsyncIterator[Any]:
        for piece in self:
            yield piece

    def is_streamed(self, status: int) -> bool:
        """Whether the transport should set `body`, and read no further."""
        return self.request.streams and 200 <= status < 300

    def begin(self, status: int, fields: Mapping[str, str]) -> None:
        """Takes the reply's head, with its names in lower case."""
        self._status, self._fields, self._is_good = status, fields, 200 <= status < 300
        self._size = int(fields.get("content-length", 0))
        self._download = self.request.download(self._size) if self.request.download and self._is_good else None

    def rooms(self, early: memoryview) -> Iterable[memoryview]:
        """Takes the start of the body, and gives the rest of its buffer in pieces, for the transport to fill."""
        self._filled = self._size
        if len(early) == self._size:
            self._buffer = early
            return ()
        self._buffer = _REPLIES.take(self._size)
        self._buffer[: len(early)] = early
        return self._slices(self._buffer[len(early) :])

    def receive(self, data: bytes) -> None:
        self.seconds_left()
        if self._download:
            self._download(data)
            return
        start, end = self._filled, self._filled + len(data)
        if end > len(self._buffer):  # It outgrows its stated size only if a proxy has compressed or chunked it.
            written, self._buffer = self._buffer, _REPLIES.take(self._size if end <= self._size else 2 * end)
            self._buffer[:start] = written[:start]
        self._buffer[start:end], self._filled = data, end

    def reply(self, endpoint: Endpoint) -> Reply:
        """The decoded reply, or the error that it holds."""
        status, fields = self._status, self._fields
        request_id = fields.get("x-request-id")
        if self.body or self._download:
            return Reply({}, request_id, self.body)
        try:
            document = wire.decode(self._buffer[: self._filled], wire.media_type(fields.get("content-type")))
        except Unreadable:
            document = None
        if isinstance(document, dict) and self._is_good:
            return Reply(document, request_id)
        cut_off, document = status == 502, in_our_form(document)
        if not (isinstance(document, dict) and isinstance(document.get("error"), str)):
            cut_off |= status == 500  # What Ray's proxy answers when a replica dies.
            answer = f"{status} {httpx.codes.get_reason_phrase(status)}"
            document = {"error": f"{endpoint} answered {answer}, not as an opserve server does"}
        kind = Unreachable if cut_off else BY_STATUS.get(status, OpserveError)
        wait = fields.get("retry-after", "")
        retry_after = float(wait) if wait.isdecimal() else None
        error = kind(document["error"], document.get("where"), request_id=request_id, retry_after=retry_after)
        error.status, error.code = status, document.get("code", error.code)
        raise error


def in_our_form(document: Any) -> Any:
    """The text routes give their errors in OpenAI's form."""
    if isinstance(document, dict) and isinstance(error := document.get("error"), dict):
        return {"error": error.get("message"), "code": error.get("code"), "where": error.get("param")}
    return document


Effect: TypeAlias = Attempt | float | Callable[[], Any]  # An exchange, seconds to wait, or blocking work.
Flow: TypeAlias = Generator[Effect, Any, T]


@lru_cache(maxsize=256, typed=True)
def path(*segments: object) -> str:
    """A route under /v1. No name can make it another route."""
    for segment in map(str, segments):
        if segment in ("", ".", "..") or "/" in segment:
            raise Invalid(f"{segment!r} is not a valid name")
    return "/".join(["/v1", *(quote(str(segment), safe=":") for segment in segments)])


def _causes(error: BaseException | None) -> Iterable[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def exchange(request: ApiRequest, endpoint: Endpoint, timeout: float | None, retries: int) -> Flow[Reply]:
    """Try a request until it is answered, its retries are spent, or its time is."""
    if request.timeout_ms is not None:
        if not 0 < request.timeout_ms < math.inf:
            raise Invalid(f"timeout_ms must be above 0, but is {request.timeout_ms}", "timeout_ms")
        limit, grace = request.timeout_ms / 1000, GRACE
    else:
        limit, grace = math.inf if request.patient or timeout is None else timeout, 0
    deadline = time.monotonic() + limit
    faults = cuts = 0
    pause = 0.05
    while True:
        error: OpserveError
        try:
            attempt = Attempt(request, deadline + grace)
            yield attempt
            return attempt.reply(endpoint)
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as fault:
            if time.monotonic() >= deadline:
                raise Deadline(f"cannot connect to {endpoint} within {limit:g} s") from None
            error = Unreachable(f"cannot connect to {endpoint}: {str(fault) or 'timed out'}")
            if any(type(cause) in (ssl.SSLError, ssl.SSLCertVerificationError) for cause in _causes(fault)):
                raise error from fault
        except httpx.TimeoutException:
            raise Deadline(f"{endpoint} did not answer within {limit:g} s") from None
        except (httpx.TransportError, Unreachable) as fault:
            error = Unreachable(f"the connection to {endpoint} was cut: {str(fault) or type(fault).__name__}")
            cuts += 1
        except (Busy, Unavailable) as refusal:
            error = refusal
        except OpserveError as refusal:
            if cuts and request.method == "DELETE" and refusal.status == 404:
                return Reply({}, refusal.request_id)  # The attempt that was cut off had done it.
            raise
        faults += not isinstance(error, Busy)  # A full queue is a healthy server's answer: only time limits that.
        wait = (error.retry_after or 0) + pause * random.uniform(0.5, 1)  # Jitter keeps refused callers apart.
        if not retries or faults > retries or cuts > CUT_OFF_RETRIES or time.monotonic() + wait >= deadline:
            raise error
        yield wait
        pause = min(2 * pause, 2.0)
