"""The store's JSON files. Each states its format, and those of graphs end with a checksum of their own bytes."""

import hashlib
import json
import time
from typing import Any

from .faults import Damaged, TooNew

FORMAT = 1

_LAST_SECOND = 253_402_300_799  # of the year 9999


def timestamp(seconds_from_now: float = 0) -> str:
    """A time as the store's files and replies write it."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(min(time.time() + seconds_from_now, _LAST_SECOND)))


def _seal(text: bytes) -> bytes:
    return b',"sha256":"%b"}\n' % hashlib.sha256(text).hexdigest().encode()


_SEAL_SIZE = len(_seal(b""))


def dump_sealed(fields: dict[str, Any]) -> bytes:
    text = json.dumps({"format": FORMAT, **fields}, separators=(",", ":")).encode()[:-1]
    return text + _seal(text)


def load(file: str, text: bytes) -> dict[str, Any]:
    """The fields of a file in this release's format."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        raise Damaged(file, "it is not valid JSON") from None
    found = fields.pop("format", None) if isinstance(fields, dict) else None
    if type(found) is not int or found < 1:
        raise Damaged(file, "it does not state its format")
    if found > FORMAT:
        raise TooNew(file, found, FORMAT)
    return dict(fields)


def load_sealed(file: str, text: bytes) -> dict[str, Any]:
    fields = load(file, text)  # The format comes first: a newer one may be sealed in another way.
    if not fields.pop("sha256", None) or text[-_SEAL_SIZE:] != _seal(text[:-_SEAL_SIZE]):
        raise Damaged(file, "its checksum does not match its contents")
    return fields
