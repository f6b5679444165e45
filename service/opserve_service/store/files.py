"""Reading, mapping and durably writing single files."""

import ctypes
import errno
import fcntl
import mmap
import os
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from opserve.mapped import MappedFile
from opserve.wire import Array, Buffer

ALIGNMENT = 64  # A cache line, and an AVX-512 vector.
_SMALLEST_MAPPED = 16 * 1024  # Linux allows a process about 65,000 mappings, so small files are not worth one.

# Files are replaced and never changed in place, so equal stamps mean equal contents.
Stamp: TypeAlias = tuple[int, int, int]

# Python's own mmap keeps a descriptor open for each mapping, and a few models hold more tensors than the usual 1,024.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_MAP_FAILED = ctypes.c_void_p(-1).value


class _Mapping(MappedFile):
    """Mapped memory as NumPy sees it. Every view keeps this object alive."""

    def __init__(
        self, address: int, size: int, on_unmapped: Callable[[], None] | None, check: Callable[[], None] | None
    ) -> None:
        self._address, self._size, self._check = address, size, check
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        weakref.finalize(self, _unmap, address, size, on_unmapped).atexit = False  # Workers compute to the very end.

    def check(self) -> None:
        if check := self._check:
            check()
            self._check = None

    def release(self) -> None:
        _libc.madvise(self._address, self._size, mmap.MADV_DONTNEED)


def _unmap(address: int, size: int, then: Callable[[], None] | None) -> None:
    _libc.munmap(address, size)
    if then:
        then()


def stamp(file: str | int) -> Stamp:
    status = os.stat(file)
    return status.st_ino, status.st_size, status.st_mtime_ns


def read_file(path: str) -> bytes:
    """A whole file, in three system calls if it is small: every call of a registered graph reads one."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        pieces = [os.read(descriptor, 4096)]
        if len(pieces[0]) == 4096:
            pieces += iter(lambda: os.read(descriptor, 1 << 20), b"")
        return b"".join(pieces)
    finally:
        os.close(descriptor)


def map_file(
    path: str,
    *,
    on_unlocked: Callable[[], None] | None = None,
    check: Callable[[], None] | None = None,
    is_read_whole: bool = False,
) -> tuple[Array, Stamp]:
    """A file's bytes, read-only and aligned. They outlive the file's deletion, for as long as any view of them does.

    With `on_unlocked`, the file has a shared lock while it is mapped: on Linux, a mapping keeps its descriptor's lock.
    `check` is put off until `opserve.mapped` is asked for it, unless the file is small enough to be read now.
    """
    with open(path, "rb") as file:
        if on_unlocked:
            fcntl.flock(file, fcntl.LOCK_SH)
        file_stamp = stamp(file.fileno())
        size = file_stamp[1]
        if size < _SMALLEST_MAPPED:
            room = np.empty(size + ALIGNMENT, np.uint8)
            data = room[-room.ctypes.data % ALIGNMENT :][:size]
            data = data[: file.readinto(data.data)]
            data.flags.writeable = False
            if check:
                check()
            return data, file_stamp
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
        if address == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    # What is read back from the disk would come in small pages, through which products stream a tenth more slowly.
    if is_read_whole and hasattr(mmap, "MADV_HUGEPAGE"):
        _libc.madvise(address, size, mmap.MADV_HUGEPAGE)
    return np.asarray(_Mapping(address, size, on_unlocked, check)), file_stamp


def write_file(path: str, pieces: Iterable[Buffer] = ()) -> None:
    """Write a file through to the disk. Its name is durable only after `sync_folder`."""
    with open(path, "wb") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())


def make_read_only(path: str) -> None:
    """For a file that will be mapped, where a write would change results at once."""
    with suppress(PermissionError):  # some file systems have no modes
        os.chmod(path, os.stat(path).st_mode & 0o555)


def publish(draft: str, path: str) -> None:
    """Gives a complete file its name, or raises FileExistsError. A rename would replace a file that this machine
    cannot see yet, as on NFS, which remembers that a name was absent."""
    try:
        os.link(draft, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        os.replace(draft, path)  # the file system has no links


def sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(path: str) -> None:
    """Make a folder and its parents, durably."""
    if not os.path.isdir(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, exist_ok=True)
        sync_folder(os.path.dirname(path))
