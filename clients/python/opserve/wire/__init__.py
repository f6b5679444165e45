"""The wire format, shared by the SDK and the server.

Reading has two steps: `decode` turns a body into plain data, then `tensor` reads a place that must hold a tensor.
`encode` takes plain data with arrays anywhere in it. All of them call `checkpoint` between pieces of their work.
"""

from typing import Any

from . import json_body, msgpack_body
from .buffers import BufferPool
from .forms import tensor, tensors
from .npy import read_npy
from .pieces import MAX_NESTING, PIECE, Buffer
from .values import (
    DTYPES,
    MAX_RANK,
    SAFETENSORS_DTYPES,
    Array,
    Bare,
    Flat,
    Ref,
    Spec,
    Tensor,
    dtype_name,
    raw_bytes,
    ref_of,
)

__all__ = [
    "DTYPES",
    "JSON",
    "MAX_NESTING",
    "MAX_RANK",
    "MSGPACK",
    "NPY",
    "SAFETENSORS_DTYPES",
    "Array",
    "Bare",
    "Buffer",
    "BufferPool",
    "Flat",
    "Ref",
    "Spec",
    "Tensor",
    "decode",
    "decode_light",
    "dtype_name",
    "encode",
    "media_type",
    "raw_bytes",
    "read_npy",
    "ref_of",
    "reply_type",
    "tensor",
    "tensors",
]

JSON = "application/json"
MSGPACK = "application/msgpack"
NPY = "application/x-npy"

_MEDIA = {JSON: JSON, MSGPACK: MSGPACK, NPY: NPY, "application/x-msgpack": MSGPACK, "application/vnd.msgpack": MSGPACK}


def _named(header: str) -> str | None:
    return _MEDIA.get(header) or _MEDIA.get(header.partition(";")[0].strip().lower())


def media_type(content_type: str | None) -> str:
    """`MSGPACK` or `NPY` if the Content-Type header says so, else `JSON`."""
    return _named(content_type or "") or JSON


def reply_type(accept: str | None, request_type: str) -> str:
    """The request's own format, unless the Accept header names only the other."""
    own, other = (MSGPACK, JSON) if request_type == MSGPACK else (JSON, MSGPACK)
    if not accept or accept == "*/*":
        return own
    named = [_named(item) for item in accept.split(",")]
    return other if other in named and own not in named else own


def decode(body: Buffer, media: str, nesting: int = MAX_NESTING) -> Any:
    """A body as plain data. Large binary data is viewed in place, so the body must not change afterwards."""
    return msgpack_body.read(body, nesting) if media == MSGPACK else json_body.read(body, nesting)


def decode_light(body: Buffer, media: str, nesting: int = MAX_NESTING) -> Any:
    """As `decode` where that is quick enough for an event loop: a short body, or one of binary data. Else None."""
    if len(body) <= PIECE // 2:
        return decode(body, media, nesting)
    return msgpack_body.read_light(body, nesting) if media == MSGPACK else None


def encode(document: Any, media: str) -> list[bytes | memoryview]:
    """The chunks of a body. In msgpack, a large array's chunk is its own memory."""
    return msgpack_body.write(document) if media == MSGPACK else json_body.write(document)
