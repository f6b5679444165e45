"""What runs in the sandbox, and all that imports PyAV. It imports nothing of the server's."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import av

from .length import measure
from .samples import decode

_HEADROOM = 8  # floats past this are integers that were never scaled, and no loud moment


def pieces(file: BinaryIO, rate: int, max_seconds: float) -> Iterator[dict[str, Any] | bytes]:
    """The length so far, until it is whole. Then the samples, as float32."""
    try:
        peak = yield from measure(file, max_seconds)
        yield from decode(file, rate, 1 / peak if peak > _HEADROOM else 1)
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        raise ValueError(f"it is damaged or cut off ({error.strerror})") from None
