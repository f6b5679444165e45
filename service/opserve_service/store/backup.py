"""Export: the store at one moment, as a tar file that is laid out like the data folder."""

import json
import tarfile
import time
from collections.abc import Iterator

from opserve import wire

from . import documents, tensor_file
from .faults import Fault, unreadable
from .files import map_file
from .folder import MANIFEST, MANIFEST_TEXT, DataFolder
from .graphs import all_graphs
from .tensors import Tensors, mark_of
from .upkeep import sound_versions

REPORT = "export.json"  # The last member, so an archive that has it is whole.
MOST_PROBLEMS = 100

# The report is padded to a fixed size, so that the archive's length is known before its tensors have been checked.
_REPORT_BYTES = 128 * 1024
_PIECE = 1 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)


class Snapshot:
    """Every file, mapped under the lock. That takes no disk space, and writers wait for no download."""

    def __init__(self, folder: DataFolder, tensors: Tensors) -> None:
        self._time = int(time.time())
        self._faults: list[Fault] = []
        self._files: dict[str, memoryview] = {MANIFEST: memoryview(MANIFEST_TEXT)}
        self._tensors: dict[str, tuple[str, wire.Array]] = {}
        with folder.unchanging():
            for ref in tensors.refs():
                file = tensor_file.file_of(ref)
                if (data := self._add(folder, file)) is not None:
                    self._tensors[file] = ref, data
                    if tensors.is_temporary(ref):
                        self._files[mark_of(ref)] = memoryview(b"")
            for graph in all_graphs(folder):
                sound_versions(graph, tensors, self._faults)
                for file in graph.files():
                    self._add(folder, file)
        sizes = {file: len(data) for file, data in self._files.items()} | {REPORT: _REPORT_BYTES}
        self.size = len(_END) + sum(len(self._head(*file)) + file[1] + _padding(file[1]) for file in sizes.items())

    def _add(self, folder: DataFolder, file: str) -> wire.Array | None:
        try:
            data, _ = map_file(folder.path(file))
        except FileNotFoundError:  # If anything needs it, that is among the faults already.
            return None
        except OSError as error:
            self._faults.append(unreadable(file, error))
            return None
        self._files[file] = data.data
        return data

    def _head(self, file: str, size: int) -> bytes:
        member = tarfile.TarInfo(file)
        member.size, member.mtime = size, self._time
        return member.tobuf()

    def pieces(self) -> Iterator[bytes]:
        """The archive. Each step reads the disk, and hands over a copy, so the event loop never touches a mapping."""
        pending = bytearray()
        for file, data in self._members():
            pending += self._head(file, len(data))
            for start in range(0, len(data), _PIECE):
                pending += data[start : start + _PIECE]
                if len(pending) >= _PIECE:
                    yield bytes(pending)
                    pending.clear()
            pending += bytes(_padding(len(data)))
        yield bytes(pending) + _END

    def _members(self) -> Iterator[tuple[str, memoryview]]:
        for file, data in self._files.items():
            try:
                if file in self._tensors:
                    tensor_file.checked_view(*self._tensors[file])
            except Fault as fault:
                self._faults.append(fault)
            yield file, data
        problems = [fault.problem() for fault in self._faults[:MOST_PROBLEMS]]
        report = json.dumps({"format": documents.FORMAT, "problems": problems}).encode()
        yield REPORT, memoryview(report.ljust(_REPORT_BYTES))


def _padding(size: int) -> int:
    return -size % tarfile.BLOCKSIZE
