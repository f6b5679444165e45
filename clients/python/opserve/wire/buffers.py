"""Memory for bodies. Touching fresh pages costs about as much as reading a body, so buffers are reused."""

import mmap
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

_SMALLEST = 128 << 10  # below this, malloc reuses memory by itself
_HUGE_PAGE = 2 << 20


class BufferPool:
    """A buffer comes back when the last view of it is gone. Threads share a pool with no lock, which a fork or a
    finalizer could find held: each step on `_idle` is atomic, and only the thread that pops a block has it."""

    def __init__(self, max_idle_bytes: int) -> None:
        self._max_idle_bytes = max_idle_bytes
        self._idle: dict[int, mmap.mmap] = {}  # by id, oldest first
        self._lent: dict[int, tuple[weakref.ref[Any], mmap.mmap]] = {}  # by the id of the reference to its owner

    @property
    def idle_bytes(self) -> int:
        return sum(map(len, self._idle.copy().values()))

    def take(self, size: int) -> memoryview:
        if size < _SMALLEST:
            return memoryview(bytearray(size))
        step = 1 << (size.bit_length() - 3)  # four sizes to each doubling
        capacity = -(-size // step) * step
        block = self._reuse(capacity) or _allocate(capacity)
        owner = np.frombuffer(block, np.uint8, size)
        if capacity <= self._max_idle_bytes:
            reference = weakref.ref(owner, self._give)
            self._lent[id(reference)] = reference, block
        return owner.data

    def _reuse(self, capacity: int) -> mmap.mmap | None:
        for key, block in reversed(self._idle.copy().items()):  # the latest is the likeliest to be in cache
            if len(block) == capacity and self._idle.pop(key, None) is block:
                return block
        return None

    def _give(self, reference: "weakref.ref[Any]") -> None:
        _, block = self._lent.pop(id(reference))
        self._idle[id(block)] = block
        excess = self.idle_bytes - self._max_idle_bytes
        for key in self._idle.copy() if excess > 0 else ():
            excess -= len(self._idle.pop(key, b""))
            if excess <= 0:
                break


def _allocate(capacity: int) -> mmap.mmap:
    block = mmap.mmap(-1, capacity, access=mmap.ACCESS_COPY)
    if capacity >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a kernel built without them
            block.madvise(mmap.MADV_HUGEPAGE)
    return block
