"""Packed weights as files that every process maps, so that a machine holds them once.

The files hold nothing that cannot be made again. On a local disk a mapping outlives its file's name, but over NFS it
does not. So a process locks the files that it maps, and only a file that nobody has locked is removed.
"""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import opserve_engine
from opserve import wire

from .builds import build_of
from .faults import Damaged, Fault, unreadable
from .files import make_read_only, map_file, publish

# Names with no build before them are from a release that locks nothing, so whether they are in use cannot be known.
_FILE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.(packed|[0-9a-f]{16}\.draft)")
_CHECKSUM_BYTES = 4
_SPARE_DISK_BYTES = 256 << 20  # the store's own writes come first
_ORPHAN_SECONDS = 600  # a younger file may belong to a process that is still loading


class WeightCache:
    """A file is the array's bytes and their CRC-32. The last process to let go removes it, but not by exiting."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()

    def get(self, key: str) -> wire.Array | None:
        """The bytes that were put under this key, by any process that runs this very build."""
        path = self._path(key)
        try:
            data, _ = map_file(str(path), on_unlocked=partial(_remove_if_unused, path), is_read_whole=True)
        except OSError:
            return None
        if not _is_whole(data):
            _remove(path)
            return None
        return data[:-_CHECKSUM_BYTES] if path.exists() else None  # it may have gone while this waited for its lock

    def put(self, key: str, data: wire.Array) -> wire.Array | None:
        """The same bytes, shared. None if the disk cannot take them, and the process must keep its own copy."""
        path = self._path(key)
        draft = path.with_suffix(f".{secrets.token_hex(8)}.draft")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._folder).free < data.nbytes + _SPARE_DISK_BYTES:
                return None
            with draft.open("wb") as file:  # not synced: the checksum finds what a power cut leaves
                file.writelines([data.data, _checksum(data)])
            make_read_only(str(draft))
            with suppress(FileExistsError):  # another process was first, and both then map its file
                publish(str(draft), str(path))
        except OSError:
            return None
        finally:
            _remove(draft)
        return self.get(key)

    def disk_bytes(self, key: str) -> int:
        with suppress(OSError):
            return self._path(key).stat().st_size
        return 0

    def sweep(self) -> None:
        """Removes what earlier processes left, and no running one has mapped."""
        for path in self._files():
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _ORPHAN_SECONDS:
                    _remove_if_unused(path)

    def faults(self) -> Iterator[Fault]:
        """A damaged file stays, so that it is reported for as long as processes may be computing with it."""
        remedy = "restart the servers that use it, which pack the weights again"
        for path in (path for path in self._files() if path.suffix == ".packed"):
            try:
                if not _is_whole(map_file(str(path), on_unlocked=lambda: None)[0]):
                    yield Damaged(str(path), f"its checksum does not match its contents; {remedy}")
            except FileNotFoundError:
                continue
            except OSError as error:
                yield unreadable(str(path), error)

    def _files(self) -> list[Path]:
        with suppress(OSError):
            return sorted(path for path in self._folder.iterdir() if _FILE_NAME.fullmatch(path.name))
        return []

    def _path(self, key: str) -> Path:
        """Another build of the engine may pack the same weights in another way."""
        return self._folder / f"{build_of(opserve_engine)}-{hashlib.sha256(key.encode()).hexdigest()}.packed"


def _checksum(data: wire.Array) -> bytes:
    return zlib.crc32(data.data).to_bytes(_CHECKSUM_BYTES, "little")


def _is_whole(file: wire.Array) -> bool:
    return file[-_CHECKSUM_BYTES:].tobytes() == _checksum(file[:-_CHECKSUM_BYTES])


def _remove_if_unused(path: Path) -> None:
    with suppress(OSError), _opened_for_writing(path) as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.unlink(path)


def _opened_for_writing(path: Path) -> BinaryIO:
    """NFS gives an exclusive lock to no other kind of descriptor."""
    with suppress(PermissionError):
        path.chmod(path.stat().st_mode | stat.S_IWUSR)
    try:
        return path.open("r+b")
    finally:
        make_read_only(str(path))


def _remove(path: Path) -> None:
    with suppress(OSError):
        os.unlink(path)
