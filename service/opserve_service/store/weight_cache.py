"""Packed weights as files that every process maps, so that a machine holds them once.

The files hold nothing that cannot be made again. Any of them may be deleted at any time: a mapping outlives its name.
"""

import hashlib
import os
import re
import secrets
import shutil
import time
import weakref
import zlib
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

import opserve_engine
from opserve import wire
from opserve_engine import _native

from .files import map_file, publish

_FILE_NAME = re.compile(r"[0-9a-f]{64}\.(packed|[0-9a-f]{16}\.draft)")
_CHECKSUM_BYTES = 4
_SPARE_DISK_BYTES = 256 << 20  # the store's own writes come first
_ORPHAN_SECONDS = 600  # a younger file may belong to a process that is still loading


class WeightCache:
    """A file is the array's bytes and their CRC-32. It is removed when a process has no more use for it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._mapped: weakref.WeakValueDictionary[str, wire.Array] = weakref.WeakValueDictionary()

    def get(self, key: str) -> wire.Array | None:
        """The bytes that were put under this key, by any process that runs this very build."""
        path = self._path(key)
        try:
            data, _ = map_file(str(path))
        except OSError:
            return None
        contents = data[:-_CHECKSUM_BYTES]
        if data[-_CHECKSUM_BYTES:].tobytes() != _checksum(contents):
            _remove(path)
            return None
        self._mapped[path.name] = data
        weakref.finalize(data, _remove, path).atexit = False  # a restart finds its weights packed
        return contents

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
            with suppress(FileExistsError):  # another process was first, and both then map its file
                publish(str(draft), str(path))
        except OSError:
            return None
        finally:
            _remove(draft)
        return self.get(key)

    def sweep(self) -> None:
        """Removes what earlier processes left, and this one has no use for."""
        with suppress(OSError):
            for path in self._folder.iterdir():
                if _FILE_NAME.fullmatch(path.name) and path.name not in self._mapped:
                    with suppress(FileNotFoundError):
                        if time.time() - path.stat().st_mtime > _ORPHAN_SECONDS:
                            path.unlink()

    def _path(self, key: str) -> Path:
        return self._folder / f"{hashlib.sha256(_build() + key.encode()).hexdigest()}.packed"


@cache
def _build() -> bytes:
    """Stands for the engine's code, since another build may pack the same weights in another way."""
    digest = hashlib.sha256()
    for file in [*sorted(Path(opserve_engine.__file__).parent.rglob("*.py")), Path(_native.__file__)]:
        digest.update(file.read_bytes())
    return digest.digest()


def _checksum(data: np.ndarray) -> bytes:
    return zlib.crc32(data.data).to_bytes(_CHECKSUM_BYTES, "little")


def _remove(path: Path) -> None:
    with suppress(OSError):
        os.unlink(path)
