"""Reading a request's body: once, into one buffer, within the size limit, the memory budget and the stall timeout."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from opserve.errors import TooLarge, Unreadable
from opserve.wire import BufferPool

from ..scheduler import HungUp
from ..scheduler.admission import Reservation
from ..settings import Settings
from .direct import DirectExchange
from .exchange import Exchange

# An upload that brings less than this in `stall_seconds` has stalled: a byte now and then holds no memory for ever.
_PROGRESS_BYTES = 16 << 10
_INFLATE_STEP = 1 << 20


def check_size(size: int, settings: Settings) -> None:
    if size > settings.max_body_bytes:
        raise TooLarge(f"the body has over {settings.max_body_bytes:,} bytes, the server's limit")


class BodyReader:
    __slots__ = ("_exchange", "_reservation", "_settings")

    def __init__(self, exchange: Exchange, reservation: Reservation, settings: Settings) -> None:
        self._exchange = exchange
        self._reservation = reservation
        self._settings = settings

    async def read(self, pool: BufferPool) -> memoryview:
        headers = self._exchange.headers
        encoding = headers.get(b"content-encoding", b"identity").lower()
        length = headers.get(b"content-length")
        size = None if length is None else int(length[-20:])  # the parser has checked that it fits 64 bits
        if size is not None:
            check_size(size, self._settings)
        if encoding != b"identity":
            return await self._gather(_inflate(self.chunks(), encoding))
        if size is None or not isinstance(self._exchange, DirectExchange):
            return await self._gather(self.chunks())
        self._reservation.admit(size)
        return await self._fill(self._exchange, pool.take(size))

    def _stalled(self) -> Unreadable:
        return Unreadable(f"the body stopped arriving for {self._settings.stall_seconds:g} s")

    async def _fill(self, direct: DirectExchange, buffer: memoryview) -> memoryview:
        missing = direct.read_into(buffer)
        while missing:
            before, missing = missing, await direct.missing(self._settings.stall_seconds)
            if direct.channel.lost:
                raise HungUp
            if missing and before - missing < _PROGRESS_BYTES:
                direct.stop_reading()
                raise self._stalled()
        return buffer

    async def _gather(self, chunks: AsyncIterator[bytes]) -> memoryview:
        self._reservation.admit(0)
        body = bytearray()
        async for chunk in chunks:
            check_size(len(body) + len(chunk), self._settings)
            self._reservation.add(len(chunk))
            body += chunk
        return memoryview(body)

    async def chunks(self) -> AsyncIterator[bytes]:
        clock = asyncio.get_running_loop().time
        more, waited, arrived = True, 0.0, 0
        while more:
            start = clock()
            try:
                async with asyncio.timeout(self._settings.stall_seconds - waited):
                    received = await self._exchange.receive()
            except TimeoutError:
                raise self._stalled() from None
            if received is None:
                raise HungUp
            chunk, more = received
            waited, arrived = waited + clock() - start, arrived + len(chunk)
            if arrived >= _PROGRESS_BYTES:
                waited, arrived = 0, 0
            yield chunk


async def _inflate(chunks: AsyncIterator[bytes], encoding: bytes) -> AsyncIterator[bytes]:
    """A step at a time, so that a small body cannot swell past the limit, or hold up the event loop."""
    name = encoding[:40].decode("latin-1")
    if name not in ("gzip", "x-gzip", "deflate"):
        raise Unreadable(f"the Content-Encoding must be gzip or deflate, but is {name!r}")
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # either header
    async for chunk in chunks:
        while chunk:
            if inflater.eof:  # gzip members may follow one another
                inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
            try:
                yield inflater.decompress(chunk, _INFLATE_STEP)
            except zlib.error as error:
                raise Unreadable(f"the body is not valid {name}: {error}") from None
            chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            await asyncio.sleep(0)
    if not inflater.eof:
        raise Unreadable(f"the {name} body is cut off")
