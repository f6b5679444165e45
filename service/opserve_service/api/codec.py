"""Bodies to plain data and plain data to replies: on the event loop if small, else on a thread."""

from functools import lru_cache
from typing import Any

import numpy as np

from opserve import wire
from opserve.errors import Unreadable

from ..http.replies import Reply
from ..http.request import Request

LIGHT_VALUES = 16 << 10  # under a millisecond to write as JSON
# Numbers written out as text or lists take about this many times the body's size while they become arrays.
DECODING_FACTOR = 4
JSON_BYTES_A_VALUE = 16
LIGHT_TOKENS = 64  # with all their log-probabilities, about a millisecond to write
_SHORT_BODY = 1 << 10


def formats(request: Request) -> tuple[str, str]:
    """The media types of the body and of the reply."""
    return _formats(request.headers.get(b"content-type"), request.headers.get(b"accept"))


@lru_cache(maxsize=64)
def _formats(content_type: bytes | None, accept: bytes | None) -> tuple[str, str]:
    media = wire.media_type((content_type or b"").decode("latin-1"))
    return media, wire.reply_type((accept or b"").decode("latin-1"), media)


async def decode(request: Request, required: bool = False) -> Any:
    """The body as plain data, with its tensors still as they were written."""
    body, media, context = await request.body(), formats(request)[0], request.context
    if media == wire.NPY:
        raise Unreadable("this route takes msgpack or JSON, but not an .npy file")
    if not body:
        if required:
            raise Unreadable("the body is empty")
        return {}
    nesting, context.is_short = request.settings.max_nesting, len(body) <= _SHORT_BODY
    document = wire.decode_light(body, media, nesting)
    if document is None:
        context.is_light = False
        context.reserve(DECODING_FACTOR * len(body))
        document = await context.offload(wire.decode, body, media, nesting)
    return document


async def encode(request: Request, document: Any) -> Reply:
    """Plain data and arrays, in the format that the caller asked for."""
    media = formats(request)[1]
    if media == wire.JSON and (values := _count_values(document)) > LIGHT_VALUES:
        request.context.reserve(JSON_BYTES_A_VALUE * values)
        return Reply(await request.context.offload(wire.encode, document, media), media)
    return Reply(wire.encode(document, media), media)


def _count_values(document: Any, depth: int = 3) -> int:
    """The values in a reply's arrays, which lie no deeper than outputs.name[i]."""
    if isinstance(document, np.ndarray):
        return document.size
    if depth == 0 or not isinstance(document, dict | list):
        return 0
    return sum(
        _count_values(item, depth - 1) for item in (document.values() if isinstance(document, dict) else document)
    )
