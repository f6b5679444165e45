"""The stored tensors. An empty file in `temporary/` marks one that may be collected, and dates it."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from opserve import wire
from opserve.errors import NotFound
from opserve.mapped import reading
from opserve.progress import counted
from opserve_engine import Cache

from . import tensor_file
from .faults import Damaged, Fault, unreadable
from .files import Stamp, make_read_only, map_file, stamp, write_file
from .folder import TEMPORARY, TENSORS, DataFolder
from .tensor_file import digest_of, file_of

_MOST_CHECKED, _MOST_RECENT = 1 << 16, 4096
_SMALLEST_CHECKED_LATE = 1 << 20
_FILE_NAME = re.compile(r"([0-9a-f]{64})\.safetensors")


class Mapped(NamedTuple):
    array: wire.Array
    stamp: Stamp


def mark_of(ref: str) -> str:
    return f"{TEMPORARY}/{digest_of(ref)}"


class Tensors:
    def __init__(self, folder: DataFolder) -> None:
        self._folder = folder
        self._checked: Cache[Stamp] = Cache(_MOST_CHECKED)  # The files that matched their refs.
        self._in_use: WeakValueDictionary[tuple[str, Stamp], wire.Array] = WeakValueDictionary()
        self._recent: Cache[wire.Array] = Cache(_MOST_RECENT)  # So that calls with the same refs map them once.

    def refs(self) -> list[str]:
        matches = map(_FILE_NAME.fullmatch, self._folder.entries(TENSORS))
        return [f"sha256:{match[1]}" for match in matches if match]

    def stamp(self, ref: str) -> Stamp | None:
        """None if there is no such tensor."""
        with suppress(NotFound), self._reading(ref) as path:
            return stamp(path)
        return None

    def load(self, ref: str) -> Mapped:
        """A tensor, mapped. Its contents are checked when it is first used, and again if its file changes."""
        file_stamp = self.stamp(ref)
        if file_stamp is None or file_stamp != self._checked.get(ref):
            return self.remember(ref, self.check(ref))
        array = self._in_use.get((ref, file_stamp))
        return self.remember(ref, self._map(ref, file_stamp) if array is None else Mapped(array, file_stamp))

    def load_lazily(self, ref: str, sound_at_ns: int) -> Mapped:
        """As `load`, for a reader that goes through `opserve.mapped`, and may find that it needs no more than a shape.

        A large file that has not been written since it was known to be sound is hashed only once it is read.
        """
        before = self.stamp(ref)
        if not before or before[1] < _SMALLEST_CHECKED_LATE or before[2] >= sound_at_ns:
            return self.load(ref)

        def check() -> None:
            if self.stamp(ref) != before or self.load(ref).stamp != before:
                raise Fault(file_of(ref), "was changed while it was in use")

        with self._reading(ref) as path:
            data, file_stamp = map_file(path, check=check)
        return Mapped(tensor_file.view(ref, data), file_stamp)

    def remember(self, ref: str, mapped: Mapped) -> Mapped:
        """Note a mapping that is known to match its ref."""
        self._checked.put(ref, mapped.stamp)
        self._in_use[ref, mapped.stamp] = self._recent.put(ref, mapped.array)
        return mapped

    def check(self, ref: str) -> Mapped:
        """A tensor, read and hashed afresh."""
        try:
            return self._map(ref, None)
        except (NotFound, Fault) as fault:
            self._checked.discard(ref)
            if isinstance(fault, Damaged):
                with suppress(OSError):  # A disk's decay leaves the file's time, by which `load_lazily` would trust it.
                    os.utime(self._folder.path(file_of(ref)))
            raise

    def _map(self, ref: str, checked: Stamp | None) -> Mapped:
        with self._reading(ref) as path:
            data, file_stamp = map_file(path)
        view = tensor_file.view if file_stamp == checked else tensor_file.checked_view
        return Mapped(view(ref, data), file_stamp)

    def is_sound(self, ref: str, *, afresh: bool = False) -> bool:
        with suppress(NotFound, Fault):
            return bool(self.check(ref) if afresh else self.load(ref))
        return False

    def describe(self, ref: str) -> dict[str, Any]:
        with self._reading(ref) as path, open(path, "rb") as file:
            size = stamp(file.fileno())[1]
            spec, offset = tensor_file.read_header(ref, file.read(tensor_file.LONGEST_HEADER), size)
        return {"dtype": spec.dtype, "shape": spec.shape, "bytes": size - offset, "temporary": self.is_temporary(ref)}

    def is_temporary(self, ref: str) -> bool:
        return os.path.exists(self._folder.path(mark_of(ref)))

    def renew(self, ref: str) -> None:
        """Start a temporary tensor's day again."""
        with suppress(OSError):
            os.utime(self._folder.path(mark_of(ref)))

    def temporary_ages(self) -> dict[str, float]:
        """The seconds since each temporary tensor was last sent or asked for."""
        refs = filter(tensor_file.REF.fullmatch, (f"sha256:{entry}" for entry in self._folder.entries(TEMPORARY)))
        return {ref: max(0, time.time() - os.path.getmtime(self._folder.path(mark_of(ref)))) for ref in refs}

    def unmap_unused(self) -> None:
        """From now on a file stays mapped only while a graph or a call holds it. The disk frees it only after that."""
        self._recent = Cache(_MOST_RECENT)

    @contextmanager
    def _reading(self, ref: str) -> Iterator[str]:
        try:
            yield self._folder.path(file_of(ref))
        except (FileNotFoundError, NotADirectoryError):
            raise NotFound(f"there is no tensor {ref}; upload it with POST /v1/tensors") from None
        except OSError as error:
            raise unreadable(file_of(ref), error) from None

    # The rest are for the holder of `DataFolder.changing`.

    def adopt(self, ref: str, draft: str | None, temporary: bool) -> None:
        """Move a complete file into place or, with no draft, keep the one that is there. Follow with `sync`."""
        if not temporary:
            self._folder.remove(mark_of(ref))
        elif self.stamp(ref) is None:
            Path(self._folder.path(mark_of(ref))).touch()
        else:
            self.renew(ref)  # A tensor that was sent to stay never becomes temporary.
        if draft:
            make_read_only(draft)
            os.replace(draft, self._folder.path(file_of(ref)))

    def remove(self, ref: str) -> None:
        """Follow with `sync`."""
        self._folder.remove(file_of(ref))
        self._folder.remove(mark_of(ref))
        self._recent.discard(ref)

    def sync(self) -> None:
        self._folder.sync(TEMPORARY)
        self._folder.sync(TENSORS)

    def growth(self, drafts: Mapping[str, str]) -> int:
        """The bytes that these drafts would add. Repairing a damaged file is free."""
        return sum(os.path.getsize(draft) for ref, draft in drafts.items() if self.stamp(ref) is None)


class Upload:
    """Arrays by ref, written to a staging folder and usable from there, that join the store together or not at all."""

    def __init__(self, folder: DataFolder, tensors: Tensors, staging: str, arrays: Mapping[str, wire.Array]) -> None:
        self._tensors, self._staging = tensors, staging
        self._drafts: dict[str, str] = {}
        self.mapped: dict[str, Mapped] = {}
        with folder.changing():
            folder.check_room(sum(array.nbytes for ref, array in arrays.items() if tensors.stamp(ref) is None))
        for ref, array in counted("storing", arrays.items()):
            try:
                self.mapped[ref] = tensors.check(ref)
            except (NotFound, Fault):
                self._write(ref, array)

    def _write(self, ref: str, array: wire.Array) -> None:
        draft = self._drafts[ref] = f"{self._staging}/{digest_of(ref)}"
        with reading(array):
            write_file(draft, [tensor_file.header(array), wire.raw_bytes(array)])
        data, file_stamp = map_file(draft)
        self.mapped[ref] = Mapped(tensor_file.view(ref, data), file_stamp)

    # The rest are for the holder of `DataFolder.changing`, in this order.

    def growth(self) -> int:
        for ref in self.mapped.keys() - self._drafts.keys():
            if self._tensors.stamp(ref) is None:  # Deleted since it was found.
                self._write(ref, self.mapped[ref].array)
        return self._tensors.growth(self._drafts)

    def commit(self, temporary: bool) -> None:
        for ref, mapped in self.mapped.items():
            self._tensors.adopt(ref, self._drafts.get(ref), temporary)
            self._tensors.remember(ref, mapped)  # A rename keeps the stamp, so its first use need not hash it again.
        self._tensors.sync()
