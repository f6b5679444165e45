"""One graph's folder: `index.json`, a file for each version, and an empty tombstone for each deleted one."""

import os
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

from opserve.errors import InUse, NotFound
from opserve_engine import nearest, similar

from .faults import Damaged, Fault, unreadable
from .files import Stamp, make_folder, read_file, stamp
from .folder import GRAPHS, DataFolder
from .graph_files import Index, Summary, Version, folder_of, name_of, parse, parse_index

_VERSION = re.compile(r"([1-9][0-9]{0,17})\.json")
_TOMBSTONE = re.compile(r"([1-9][0-9]{0,17})\.deleted-([0-9a-f]{32}|unknown)")
_REF = re.compile(rb"sha256:[0-9a-f]{64}")


def all_graphs(folder: DataFolder) -> list["GraphFolder"]:
    """Deleted graphs too: their folders stay, to remember the numbers that were given."""
    return [GraphFolder(folder, name) for name in map(name_of, folder.entries(GRAPHS)) if name]


def is_graph_file(file: str) -> bool:
    match file.split("/"):
        case [parent, folder, entry] if parent == GRAPHS and name_of(folder):
            return entry == "index.json" or bool(_VERSION.fullmatch(entry) or _TOMBSTONE.fullmatch(entry))
    return False


class GraphFolder:
    def __init__(self, folder: DataFolder, name: str) -> None:
        self.folder, self.name = folder, name
        self.place = f"{GRAPHS}/{folder_of(name)}"
        self.index_file = f"{self.place}/index.json"

    def file_of(self, number: int) -> str:
        return f"{self.place}/{number}.json"

    def read(self, file: str) -> bytes:
        try:
            return read_file(self.folder.path(file))
        except OSError as error:
            raise unreadable(file, error) from None

    def written_index(self) -> Index | None:
        """The index as it is now, or None where none was written. Unchanged bytes are not parsed again."""
        try:
            return parse_index(self.index_file, read_file(self.folder.path(self.index_file)), self.name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise unreadable(self.index_file, error) from None

    def index(self) -> Index:
        """Blank for a name that was never registered."""
        if index := self.written_index():
            return index
        if self._numbers_on_disk() or self.tombstones():  # The index is written first, so it is there by now.
            return parse_index(self.index_file, self.read(self.index_file), self.name)
        return self._index_from_files()

    def mended_index(self) -> Index:
        """In place of a damaged index, what the other files say: everything but which version is current."""
        try:
            return self.index()
        except Damaged:
            return self._index_from_files()

    def _index_from_files(self) -> Index:
        deleted, present = self.tombstones().keys(), self._numbers_on_disk()
        versions, last = tuple(sorted(present - deleted)), max(present | deleted, default=0)
        return Index(name=self.name, id=secrets.token_hex(8), current=None, last=last, versions=versions)

    def _matching(self, pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        return filter(None, map(pattern.fullmatch, self.folder.entries(self.place)))

    def _numbers_on_disk(self) -> set[int]:
        return {int(match[1]) for match in self._matching(_VERSION)}

    def tombstones(self) -> dict[int, str]:
        """The fingerprint of each deleted version, which tells restoring it from reusing its number."""
        return {int(match[1]): match[2] for match in self._matching(_TOMBSTONE)}

    def tombstone_of(self, number: int, fingerprint: str) -> str:
        return f"{self.place}/{number}.deleted-{fingerprint}"

    def exists(self) -> bool:
        with suppress(Fault):
            return bool(self.index().versions)
        return True

    def require(self, index: Index) -> Index:
        if not index.versions:
            names = similar(self.name, filter(None, map(name_of, self.folder.entries(GRAPHS))))
            known = islice((name for name in names if GraphFolder(self.folder, name).exists()), 1)
            raise NotFound(f'there is no graph "{self.name}".{nearest(self.name, known)}')
        return index

    def resolve(self, index: Index, number: int | None) -> int:
        """The version that a call for `number`, or else for the current one, gets."""
        self.require(index)
        number = index.current if number is None else number
        if number is None:
            raise NotFound(f'graph "{self.name}" has no current version; activate one, or ask for one by its number')
        if number not in index.versions:
            some = ", ".join(map(str, index.versions[-10:]))
            raise NotFound(f'graph "{self.name}" has no version {number}; its newest are {some}', "version")
        return number

    def version(self, number: int) -> Version:
        file = self.file_of(number)
        return parse(Version, file, self.read(file), name=self.name, version=number)

    def summary(self, number: int) -> Summary:
        return _summary(self.folder, self.name, number, self._stamp(number))

    def written_ns(self, number: int) -> int:
        """When a version was written, by the clock that dates its tensors."""
        return self._stamp(number)[2]

    def _stamp(self, number: int) -> Stamp:
        try:
            return stamp(self.folder.path(self.file_of(number)))
        except OSError as error:
            raise unreadable(self.file_of(number), error) from None

    def sound_summary(self, number: int | None) -> Summary | None:
        """None for a version that is missing or cannot be read."""
        with suppress(Fault):
            return self.summary(number) if number else None
        return None

    def fingerprint(self, number: int) -> str:
        return version.fingerprint if (version := self.sound_summary(number)) else "unknown"

    def task_lost(self, index: Index, version: Summary) -> str | None:
        """The current version's task, if `version` has another or none: every call for that task would fail."""
        current = self.sound_summary(index.current)
        return current.task if current and current.task != version.task else None

    def check_task(self, index: Index, version: Summary) -> None:
        if lost := self.task_lost(index, version):
            other = f"has the task {version.task}" if version.task else "is not a text model"
            raise InUse(
                f'"{self.name}" serves the task {lost}, but this version {other}, so calls for {lost} would fail. '
                "Give it another name, or make it current with --force (`force` in the SDK and over HTTP)"
            )

    def files(self) -> list[str]:
        """The files that belong to the graph: where its index cannot say, all that are there."""
        try:
            numbers = self.index().versions
        except Fault:
            return [f"{self.place}/{entry}" for entry in self.folder.entries(self.place)]
        tombstones = [self.tombstone_of(*deleted) for deleted in self.tombstones().items()]
        return [self.index_file, *map(self.file_of, numbers), *tombstones]

    def refs_by_file(self) -> Iterator[tuple[str, set[str]]]:
        """The tensors in use. They are found as text, so a damaged file or a newer release's keeps its own too."""
        for file in self.files():
            with suppress(Damaged):
                yield file, {ref.decode() for ref in _REF.findall(self.read(file))}

    # The rest are for the holder of `DataFolder.changing`.

    def add(self, index: Index, versions: Mapping[int, bytes], deleted: Mapping[int, str], **changes: Any) -> None:
        """Write the files of versions and the tombstones of `deleted`, then the index, with `changes` to its fields."""
        make_folder(self.folder.path(self.place))
        if not index.last and not self._has_blank_or_damaged_index():
            # Now a version with no index beside it means damage, and never a crash.
            self.folder.create(self.index_file, index.dump())
        self.sweep()
        try:
            for number, text in versions.items():
                (self.folder.create if number > index.last else self.folder.replace)(self.file_of(number), text)
            self._bury(deleted)
            numbers = tuple(sorted({*index.versions, *versions}))
            self._commit(index, versions=numbers, last=max([index.last, *numbers, *deleted]), **changes)
        finally:
            self.sweep()
        self.folder.keep_reserve()

    def _has_blank_or_damaged_index(self) -> bool:
        with suppress(Damaged):
            index = self.written_index()
            return index is not None and not index.last
        return True

    def release(self, number: int, force: bool) -> Summary:
        index = self.mended_index()
        version = self.summary(self.resolve(index, number))
        if not force:
            self.check_task(index, version)
        self.folder.even_if_full(lambda: self._commit(index, current=number))
        return version

    def delete(self, number: int | None) -> None:
        """Delete one version, or all."""
        index = self.require(self.mended_index())
        if number is not None and self.resolve(index, number) == index.current:
            raise InUse(f'version {number} of "{self.name}" is current; activate another first, or delete the graph')
        numbers = {number} if number else set(index.versions)
        self.folder.even_if_full(lambda: self._unlist(index, numbers))
        self.sweep()

    def _unlist(self, index: Index, numbers: Collection[int]) -> None:
        self._bury({number: self.fingerprint(number) for number in numbers})
        versions = tuple(number for number in index.versions if number not in numbers)
        forgotten = {} if index.current in versions else {"current": None, "preloaded": None}
        self._commit(index, versions=versions, **forgotten)

    def _bury(self, fingerprints: Mapping[int, str]) -> None:
        for deleted in fingerprints.items():
            Path(self.folder.path(self.tombstone_of(*deleted))).touch()

    def sweep(self) -> None:
        """Remove the files that the index contradicts, which a deletion or an interrupted change leaves."""
        with suppress(Fault):
            listed = set(self.index().versions)
            for number in self._numbers_on_disk() - listed:
                self.folder.remove(self.file_of(number))
            for number, fingerprint in self.tombstones().items():
                if number in listed:
                    self.folder.remove(self.tombstone_of(number, fingerprint))

    def _commit(self, index: Index, **changes: Any) -> None:
        write = self.folder.replace if os.path.exists(self.folder.path(self.index_file)) else self.folder.create
        write(self.index_file, index.model_copy(update=changes).dump())


@lru_cache(maxsize=4096)
def _summary(folder: DataFolder, name: str, number: int, _: Stamp) -> Summary:
    version = GraphFolder(folder, name).version(number)
    return Summary.model_validate({field: getattr(version, field) for field in Summary.model_fields})
