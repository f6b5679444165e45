"""A request's body as a file, for a thread to read."""

import asyncio
import io
from typing import Any

from ...http.request import Request


def body_file(request: Request) -> io.BufferedReader:
    return io.BufferedReader(_Body(request), 1 << 20)


class _Body(io.RawIOBase):
    def __init__(self, request: Request) -> None:
        self._chunks, self._loop = request.stream(), asyncio.get_running_loop()
        self._patience = 2 * request.settings.stall_seconds  # Only a loop that has stopped takes this long.
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    async def _next(self) -> bytes:
        async for chunk in self._chunks:
            if chunk:
                return chunk
        return b""

    def readinto(self, buffer: Any) -> int:
        if not self._rest:
            self._rest = memoryview(asyncio.run_coroutine_threadsafe(self._next(), self._loop).result(self._patience))
        size = min(len(buffer), len(self._rest))
        buffer[:size], self._rest = self._rest[:size], self._rest[size:]
        return size
