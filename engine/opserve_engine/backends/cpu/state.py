"""Memory that plans write and that outlives them."""

import mmap
from contextlib import suppress

import numpy as np

from opserve.errors import TooLarge


class CpuState:
    def __init__(self, rows: int, row_bytes: int) -> None:
        try:
            self._memory = mmap.mmap(-1, rows * row_bytes, mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise TooLarge(f"there is not enough memory for a KV cache of {rows * row_bytes:,} bytes") from None
        # Attention reads a few KB of each row, and with small pages would miss the TLB every time.
        with suppress(AttributeError, OSError):
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.array = np.frombuffer(self._memory, np.uint8).reshape(rows, row_bytes)

    def copy(self, source: int, target: int) -> None:
        self.array[target] = self.array[source]

    def discard(self, row: int) -> None:
        """Leaves the system's pages that the row shares with its neighbours."""
        row_bytes = self.array.shape[1]
        start, end = row * row_bytes, (row + 1) * row_bytes
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)
