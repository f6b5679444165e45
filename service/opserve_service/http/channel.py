"""A socket's flow of bytes: reading that can be paused, and writing that waits for its reader."""

import asyncio
from collections.abc import Sequence
from typing import cast

from .exchange import Part

_SMALL = 64 << 10  # joining this much costs less than writing it in parts
_held: list[tuple[asyncio.Transport, bytes]] = []


def _flush() -> None:
    for transport, data in _held:
        if not transport.is_closing():
            transport.write(data)
    _held.clear()


class Channel(asyncio.BufferedProtocol):
    def __init__(self, stall_seconds: float) -> None:
        self.loop = asyncio.get_running_loop()
        self.lost = False
        self.drained: asyncio.Future[None] | None = None
        """There is one while the caller is behind with its reading."""
        self._stall_seconds = stall_seconds
        self._reading = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost = True
        self.resume_writing()

    def read(self, wanted: bool) -> None:
        if wanted != self._reading and not self.transport.is_closing():
            self._reading = wanted
            self.transport.resume_reading() if wanted else self.transport.pause_reading()

    def write(self, parts: Sequence[Part], may_wait: bool = False) -> None:
        """If it is small and `may_wait`, it goes out with any channel's next write, or the event loop's next turn."""
        if sum(map(len, parts)) > _SMALL:
            _flush()
            if not self.transport.is_closing():
                self.transport.writelines(filter(None, parts))
            return
        _held.append((self.transport, b"".join(parts)))
        if not may_wait:
            _flush()
        elif len(_held) == 1:
            self.loop.call_soon(_flush)

    def close(self) -> None:
        _flush()
        self.transport.close()

    def eof_received(self) -> None:
        _flush()

    def pause_writing(self) -> None:
        self.drained = self.loop.create_future()

    def resume_writing(self) -> None:
        if self.drained is not None:
            self.drained.set_result(None)
            self.drained = None

    async def drain(self) -> None:
        """Wait until the caller has taken what was written, and hang up on one that has stopped reading."""
        while self.drained is not None:
            unsent = self.transport.get_write_buffer_size()
            await asyncio.wait([self.drained], timeout=self._stall_seconds)
            if self.drained is not None and self.transport.get_write_buffer_size() >= unsent:
                self.transport.abort()
                return
