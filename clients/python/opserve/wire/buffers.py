"""Memory for request bodies. Touching fresh pages costs about as much as reading a body, so buffers are reused."""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

_SMALLEST = 128 << 10  # below this, malloc reuses memory by itself
_HUGE_PAGE = 2 << 20


class BufferPool:
    """Only the event loop takes. A buffer comes back, from any thread, when the last view of it is gone."""

    def __init__(self, max_idle_bytes: int) -> None:
        self._max_idle_bytes = max_idle_bytes
        self._returned: deque[mmap.mmap] = deque()
        self._idle: list[mmap.mmap] = []

    @property
    def idle_bytes(self) -> int:
        return sum(map(len, self._idle))

    def take(self, size: int) -> memoryview:
        if size < _SMALLEST:
            return memoryview(bytearray(size))
        step = 1 << (size.bit_length() - 3)  # four sizes to each doubling
        capacity = -(-size // step) * step
        block = self._reuse(capacity) or _allocate(capacity)
        owner = np.frombuffer(block, np.uint8, size)
        if capacity <= self._max_idle_bytes:
            weakref.finalize(owner, self._returned.append, block).atexit = False
        return owner.data

    def _reuse(self, capacity: int) -> mmap.mmap | None:
        self.trim()
        for index in reversed(range(len(self._idle))):  # the latest is the likeliest to be in cache
            if len(self._idle[index]) == capacity:
                return self._idle.pop(index)
        return None

    def trim(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
        excess = self.idle_bytes - self._max_idle_bytes
        while excess > 0:
            excess -= len(self._idle.pop(0))


def _allocate(capacity: int) -> mmap.mmap:
    block = mmap.mmap(-1, capacity, flags=mmap.MAP_PRIVATE)
    if capacity >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            block.madvise(mmap.MADV_HUGEPAGE)
    return block
