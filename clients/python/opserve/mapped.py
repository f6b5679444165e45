"""Arrays that are views of files. Weights are read one after another, so that a model need not fit in memory."""

import mmap
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

_PRESENT_AND_OF_A_FILE = 0b101  # the top bits of a page's entry in /proc/self/pagemap


class MappedFile(ABC):
    """The `base` of the arrays that view one read-only file."""

    @abstractmethod
    def check(self) -> None:
        """Raises if the file is not what was written."""

    @abstractmethod
    def release(self) -> None:
        """Takes it out of this process's resident memory."""


@contextmanager
def reading(*arrays: NDArray[Any]) -> Iterator[None]:
    """For reading weights once. Their files are checked before the block, and leave resident memory after it.

    Whatever is read again comes back by itself. An array that is no view of a file is left alone.
    """
    check_files(*arrays)
    try:
        yield
    finally:
        for array in arrays:
            owner = _owner(array)
            if isinstance(owner, MappedFile):
                owner.release()
            elif isinstance(owner, np.memmap) and array.flags.forc:
                with suppress(OSError):  # only Linux can tell whether that is safe
                    _release_if_unchanged(array, owner)


def check_files(*arrays: NDArray[Any]) -> None:
    for owner in map(_owner, arrays):
        if isinstance(owner, MappedFile):
            owner.check()


def _owner(array: object) -> object:
    while isinstance(array, np.ndarray) and not (isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)):
        array = array.base
    return array


def _release_if_unchanged(array: NDArray[Any], file: "np.memmap[Any, Any]") -> None:
    """A checkpoint is mapped copy-on-write, where a page that has been written to exists nowhere else."""
    first, end = -(-array.ctypes.data // mmap.PAGESIZE), (array.ctypes.data + array.nbytes) // mmap.PAGESIZE
    if end <= first:
        return
    with open("/proc/self/pagemap", "rb") as pagemap:
        pagemap.seek(8 * first)
        entries = np.frombuffer(pagemap.read(8 * (end - first)), np.uint64)
    if np.count_nonzero(entries >> 61 == _PRESENT_AND_OF_A_FILE) == end - first:
        assert isinstance(file.base, mmap.mmap)
        start = first * mmap.PAGESIZE - np.frombuffer(file.base, np.uint8).ctypes.data
        file.base.madvise(mmap.MADV_DONTNEED, start, (end - first) * mmap.PAGESIZE)
