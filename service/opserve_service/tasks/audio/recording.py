"""An uploaded file as samples. Decoders are native code that reads a stranger's bytes, so they run in a sandbox."""

import asyncio
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from opserve.errors import Invalid, TooLarge

from ...scheduler import RequestContext, Steps
from ..sandbox import Refused, Sandbox

RATE = 16_000
Samples = NDArray[np.float32]

_SANDBOX = Sandbox(Path(__file__).with_name("program.py"), seconds=10, max_bytes=1 << 30, most_idle=4)
_SAMPLE_BYTES = 4
_PADDING_SECONDS = 0.25  # that a codec may add
# A recording up to this long is decoded at once, which frees its process for the next. A longer one keeps its process.
_SHORT_SECONDS = 120
_PROCESS_BYTES = 48 << 20


class Recording:
    """Entering it finds the length, and refuses a file that is cut or too long. It does not close the file."""

    def __init__(self, file: IO[bytes], context: RequestContext, max_hours: float) -> None:
        self.seconds = 0.0
        """Its length by its packets' times, which that of the samples can differ from a little."""
        self._context, self._max_hours = context, max_hours
        self._max_seconds = max_hours * 3600 + _PADDING_SECONDS
        self._pieces = _SANDBOX.pieces(file, RATE, self._max_seconds)
        self._unread, self._decoded, self._has_ended = bytearray(), 0, False
        self._asking = threading.Lock()

    async def __aenter__(self) -> Self:
        if not find_spec("av"):
            raise Invalid('to decode audio, the server needs the extra "audio": pip install av')
        try:
            await self._context.offload_steps(self._open())
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if not self._has_ended:
            await asyncio.shield(asyncio.to_thread(self._close))

    async def read(self, count: int) -> Samples:
        """The next samples, in one channel at `RATE`. There are fewer only at the end."""
        size = count * _SAMPLE_BYTES
        while len(self._unread) < size and not self._has_ended:
            await self._context.offload(self._decode)
        samples = np.frombuffer(self._unread[:size], np.float32)
        del self._unread[:size]
        return samples

    def _open(self) -> Steps[None]:
        while not (length := self._next())["is_whole"] and length["seconds"] <= self._max_seconds:
            yield
        self.seconds = length["seconds"]
        self._check_length(self.seconds)
        is_short = self.seconds <= _SHORT_SECONDS
        self._context.reserve(int(self.seconds * RATE) * _SAMPLE_BYTES if is_short else _PROCESS_BYTES)
        while is_short and not self._has_ended and self._decoded <= _SHORT_SECONDS * RATE:
            self._decode()

    def _decode(self) -> None:
        piece = self._next() or b""
        self._has_ended = not piece
        self._unread += piece
        self._decoded += len(piece) // _SAMPLE_BYTES
        self._check_length(self._decoded / RATE)

    def _next(self) -> Any:
        try:
            with self._asking:
                return next(self._pieces, None)
        except Refused as reason:
            raise Invalid(f"the file cannot be read as audio: {reason}", "file") from None

    def _check_length(self, seconds: float) -> None:
        if seconds > self._max_seconds:
            raise TooLarge(f"the recording is over {self._max_hours:g} hours long, the server's limit", "file")

    def _close(self) -> None:
        with self._asking:
            self._pieces.close()
