"""Replies, and how they are written: a head, then each part from the memory that it already lies in."""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, cast

from opserve import errors, wire

from .exchange import Exchange, Part

Headers = Sequence[tuple[bytes, bytes]]
ErrorForm = Callable[[errors.OpserveError], dict[str, Any]]
"""Gives an error's JSON."""

_SLICE = 4 << 20  # TLS and other ASGI hosts copy what they are given, so they get no more at a time


@dataclass(slots=True)
class Reply:
    parts: Sequence[Part] | AsyncIterator[Part]
    """An iterator needs a content-length among the headers."""
    content_type: str
    status: int = 200
    headers: Headers = ()


class WrongMethod(errors.OpserveError):
    status, code = 405, "method_not_allowed"

    def __init__(self, method: str, allowed: list[str]) -> None:
        self.allowed = ", ".join(allowed)
        super().__init__(f"this route takes {self.allowed}, but not {method[:20]}")


def json_reply(document: Any, status: int = 200) -> Reply:
    return Reply(wire.encode(document, wire.JSON), wire.JSON, status)


def error_reply(error: errors.OpserveError, form: ErrorForm = errors.OpserveError.to_json) -> Reply:
    headers = []
    if error.retry_after is not None:
        headers.append((b"retry-after", b"%d" % error.retry_after))
    if isinstance(error, errors.Unauthorized):
        headers.append((b"www-authenticate", b"Bearer"))
    if isinstance(error, WrongMethod):
        headers.append((b"allow", error.allowed.encode()))
    return Reply(wire.encode(form(error), wire.JSON), wire.JSON, error.status, headers)


def as_fields(headers: Headers) -> bytes:
    return b"".join([b"%b: %b\r\n" % header for header in headers])


def content_fields(content_type: str, size: int) -> bytes:
    return f"content-type: {content_type}\r\ncontent-length: {size}\r\n".encode()


def send_reply(reply: Reply, fields: bytes, exchange: Exchange, gone: Callable[[], bool]) -> Awaitable[None]:
    if reply.headers:
        fields += as_fields(reply.headers)
    if isinstance(parts := reply.parts, (list, tuple)):
        fields += content_fields(reply.content_type, size := sum(map(len, parts)))
        if size <= _SLICE:
            return exchange.reply(reply.status, fields, parts)
    else:
        fields += as_fields([(b"content-type", reply.content_type.encode())])
    return _send_in_slices(reply, fields, exchange, gone)


async def _send_in_slices(reply: Reply, fields: bytes, exchange: Exchange, gone: Callable[[], bool]) -> None:
    async def send_part(part: Part) -> None:
        view = memoryview(part)
        for offset in range(0, len(view), _SLICE):
            await exchange.send(view[offset : offset + _SLICE])

    await exchange.begin(reply.status, fields, has_length=True)
    if isinstance(reply.parts, Sequence):
        for part in reply.parts:
            await send_part(part)
    else:
        async with aclosing(cast(AsyncGenerator[Part, None], reply.parts)) as stream:
            async for part in stream:
                if gone():
                    return
                await send_part(part)
    await exchange.send(b"", is_last=True)
