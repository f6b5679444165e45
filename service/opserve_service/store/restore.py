"""Import: an exported archive is unpacked into a store of its own, checked, and then merged into the live one."""

import os
import re
import tarfile
import zlib
from dataclasses import dataclass, field
from typing import IO, Any

from opserve.errors import InUse, StoreFull, Unreadable

from . import documents
from .backup import MOST_PROBLEMS, REPORT
from .faults import Damaged, Fault, TooNew
from .files import read_file, write_file
from .folder import MANIFEST, TEMPORARY, TENSORS, DataFolder
from .graph_files import Index
from .graphs import GraphFolder, all_graphs, is_graph_file
from .tensor_file import file_of
from .tensors import Tensors
from .upkeep import sound_versions

_PIECE = 1 << 20
_TENSOR_FILE = re.compile(rf"{TENSORS}/[0-9a-f]{{64}}\.safetensors|{TEMPORARY}/[0-9a-f]{{64}}")


def restore(folder: DataFolder, tensors: Tensors, archive: IO[bytes]) -> dict[str, Any]:
    """Add what the store lacks, mend what is damaged, and remove nothing. Importing again is harmless."""
    with folder.staging() as staging:
        faults = _unpack(archive, staging, folder.quota)
        source = DataFolder(staging)
        theirs = Tensors(source)
        for ref in theirs.refs():
            try:
                theirs.check(ref)
            except Fault as fault:
                faults.append(fault)
                source.remove(file_of(ref))
        refs = theirs.refs()
        damaged = {ref for ref in refs if not tensors.is_sound(ref, afresh=True)}
        sound = {graph: sound_versions(graph, theirs, faults) for graph in all_graphs(source)}
        with folder.changing():
            merges = [merge for graph in sound if (merge := _plan(graph, sound[graph], folder, faults))]
            drafts = {ref: source.path(file_of(ref)) for ref in refs if ref in damaged or not tensors.stamp(ref)}
            texts = [text for merge in merges for text in merge.versions.values()]
            folder.charge(tensors.growth(drafts) + sum(map(len, texts)))
            for ref in refs:
                tensors.adopt(ref, drafts.get(ref), theirs.is_temporary(ref))
            tensors.sync()
            for merge in merges:
                merge.graph.add(merge.index, merge.versions, merge.deleted, current=merge.current)
    return {"tensors": len(drafts), "versions": len(texts), "problems": [fault.problem() for fault in faults]}


@dataclass
class _Merge:
    graph: GraphFolder
    index: Index
    current: int | None
    versions: dict[int, bytes] = field(default_factory=dict)
    deleted: dict[int, str] = field(default_factory=dict)


def _plan(source: GraphFolder, sound: list[int], folder: DataFolder, faults: list[Fault]) -> _Merge | None:
    """What to write for one graph. Raises, before anything is written, if a number would change its meaning."""
    graph = GraphFolder(folder, source.name)
    try:
        theirs, ours = source.mended_index(), graph.mended_index()
    except TooNew as fault:
        if fault.problem() not in (known.problem() for known in faults):
            faults.append(fault)
        return None
    merge = _Merge(
        graph, ours if ours.current else ours.model_copy(update={"preloaded": theirs.preloaded}), ours.current
    )
    tombstones = graph.tombstones()
    for number in sound:
        if number in ours.versions:
            try:
                taken_by = graph.version(number).fingerprint
            except Damaged:
                taken_by = "unknown"
            except Fault as fault:
                faults.append(fault)
                continue
        else:
            taken_by = tombstones.get(number, "unknown")
        if taken_by not in ("unknown", source.fingerprint(number)):
            raise InUse(
                f'version {number} of "{graph.name}" is or was another graph in this store, and numbers are never '
                "reused; nothing was imported. Import into an empty data folder"
            )
        if number not in ours.versions or taken_by == "unknown":
            merge.versions[number] = source.read(source.file_of(number))
    if merge.current is None and theirs.current in sound:  # An import never undoes a release.
        merge.current = theirs.current
    # The numbers of versions that were left out stay taken, as those of deleted ones do.
    spent = source.tombstones() | {number: source.fingerprint(number) for number in theirs.versions}
    merge.deleted = {number: spent[number] for number in spent.keys() - {*sound, *ours.versions, *tombstones}}
    return merge


class _Member(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> tarfile.TarInfo:
        """tarfile's hook for subclasses. It would read an extended header of any size into memory."""
        if self.type not in (tarfile.REGTYPE, tarfile.AREGTYPE) and self.size > _PIECE:
            raise tarfile.ReadError("a header is too long")
        return super()._proc_member(archive)  # type: ignore[misc, no-any-return]


def _unpack(stream: IO[bytes], staging: str, quota: int) -> list[Fault]:
    """Write the plain files that have a store's own names under `staging`, and report any other member."""
    strays: list[Fault] = []
    room = quota + _PIECE  # The manifest and the report are not counted in a store.
    try:
        with tarfile.open(fileobj=stream, mode="r|*", bufsize=1 << 16, tarinfo=_Member) as archive:
            for member in archive:
                if member.isdir():
                    continue
                file = member.name.removeprefix("./")
                known = file in (MANIFEST, REPORT) or _TENSOR_FILE.fullmatch(file) or is_graph_file(file)
                room -= max(member.size, 1)
                if room < 0:
                    raise StoreFull(f"the archive holds more than the store's quota of {quota:,} bytes")
                if known and member.isreg() and not member.issparse():
                    _extract(archive, member, f"{staging}/{file}")
                elif len(strays) < MOST_PROBLEMS:
                    strays.append(Fault(ascii(file[:200])[1:-1], "is not one that a store has, and was left out"))
                else:
                    raise Unreadable("`opserve store export` did not make this archive; nothing was imported")
        if not all(os.path.exists(f"{staging}/{file}") for file in (MANIFEST, REPORT)):
            raise Unreadable("the archive is cut off, or `opserve store export` did not make it; nothing was imported")
        documents.load(MANIFEST, read_file(f"{staging}/{MANIFEST}"))
    except (tarfile.TarError, EOFError, zlib.error, RecursionError) as error:
        raise Unreadable(f"the archive is cut off, or is not a tar file ({error}); nothing was imported") from None
    except Fault as fault:
        raise Unreadable(f"the archive cannot be imported: {fault.message}") from None
    return strays


def _extract(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str) -> None:
    data = archive.extractfile(member)
    assert data is not None
    os.makedirs(os.path.dirname(path), exist_ok=True)
    write_file(path, iter(lambda: data.read(_PIECE), b""))
