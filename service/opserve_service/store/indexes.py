"""Remembers the graphs' indexes, so that a call usually needs no thread to learn which version is current."""

import os
import sys
import time
from contextlib import suppress

from .files import Stamp, stamp
from .folder import DataFolder
from .graph_files import Index
from .graphs import GraphFolder

# File times are coarse and inodes are reused, so a younger file could be replaced by one with the same stamp.
SETTLED_SECONDS = 2


class Indexes:
    """Only on a local disk, where Linux answers `stat` from memory. Over NFS that may block, or be out of date."""

    def __init__(self, folder: DataFolder) -> None:
        self._folder = folder
        self._known: dict[str, tuple[str, Stamp, Index]] = {}

    def read(self, graph: GraphFolder) -> Index:
        """It may wait for the disk."""
        self._known.pop(graph.name, None)
        path = self._folder.path(graph.index_file)
        before = _settled_stamp(path)
        index = graph.index()
        if before:
            self._known[graph.name] = path, before, index
        return index

    def unchanged(self, name: str) -> Index | None:
        """What `read` would give, if that is known."""
        with suppress(KeyError, OSError):
            path, before, index = self._known[name]
            return index if stamp(path) == before else None
        return None


def _settled_stamp(path: str) -> Stamp | None:
    with suppress(OSError):
        *_, modified_ns = found = stamp(path)
        is_local = sys.platform == "linux" and os.major(os.stat(path).st_dev) != 0
        return found if is_local and time.time() - modified_ns / 1e9 > SETTLED_SECONDS else None
    return None
