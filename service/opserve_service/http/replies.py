"""Replies, and how they are written: a head, then each part from the memory that it already lies in."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, cast

from starlette.types import Send

from opserve import errors, wire

from .exchange import Exchange

Part = bytes | memoryview
Headers = list[tuple[bytes, bytes]]
ErrorForm = Callable[[errors.OpserveError], dict[str, Any]]
"""Gives an error's JSON."""

_SMALL = 64 << 10  # joining this much costs less than another write
_SLICE = 4 << 20  # TLS and other ASGI hosts copy what they are given, so they get no more at a time


@dataclass(slots=True)
class Reply:
    parts: Sequence[Part] | AsyncIterator[Part]
    """An iterator needs a content-length among the headers."""
    content_type: str
    status: int = 200
    headers: Headers = field(default_factory=list)


class WrongMethod(errors.OpserveError):
    status, code = 405, "method_not_allowed"

    def __init__(self, method: str, allowed: list[str]) -> None:
        self.allowed = ", ".join(allowed)
        super().__init__(f"this route takes {self.allowed}, but not {method[:20]}")


def json_reply(document: Any, status: int = 200) -> Reply:
    return Reply(wire.encode(document, wire.JSON), wire.JSON, status)


def error_reply(error: errors.OpserveError, form: ErrorForm = errors.OpserveError.to_json) -> Reply:
    reply = json_reply(form(error), error.status)
    if error.retry_after is not None:
        reply.headers.append((b"retry-after", b"%d" % error.retry_after))
    if isinstance(error, errors.Unauthorized):
        reply.headers.append((b"www-authenticate", b"Bearer"))
    if isinstance(error, WrongMethod):
        reply.headers.append((b"allow", error.allowed.encode()))
    return reply


async def send_reply(
    reply: Reply, headers: Headers, send: Send, direct: Exchange | None, gone: Callable[[], bool]
) -> None:
    parts = reply.parts
    headers += [*reply.headers, (b"content-type", reply.content_type.encode())]
    if isinstance(parts, (list, tuple)):
        size = sum(map(len, parts))
        if not (reply.headers and any(name == b"content-length" for name, _ in reply.headers)):
            headers.append((b"content-length", b"%d" % size))
        if direct and size <= _SLICE:
            await direct.reply(reply.status, headers, parts if size > _SMALL else [b"".join(parts)])
            return
    await _send_in_slices(reply, headers, send, direct is not None, gone)


async def _send_in_slices(
    reply: Reply, headers: Headers, send: Send, takes_views: bool, gone: Callable[[], bool]
) -> None:
    async def send_part(part: Part) -> None:
        view = memoryview(part)
        for offset in range(0, len(view), _SLICE):
            piece = view[offset : offset + _SLICE]
            await send(
                {"type": "http.response.body", "body": piece if takes_views else bytes(piece), "more_body": True}
            )

    await send({"type": "http.response.start", "status": reply.status, "headers": headers})
    if isinstance(reply.parts, Sequence):
        for part in reply.parts:
            await send_part(part)
    else:
        async with aclosing(cast(AsyncGenerator[Part, None], reply.parts)) as stream:
            async for part in stream:
                if gone():
                    return
                await send_part(part)
    await send({"type": "http.response.body", "body": b""})
