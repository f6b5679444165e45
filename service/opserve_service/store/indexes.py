"""Remembers the graphs' indexes, so that a call usually needs no thread to learn which model it means."""

import os
import sys
import time
from contextlib import suppress
from typing import Any

from .files import Stamp, stamp
from .folder import GRAPHS, DataFolder
from .graph_files import Index
from .graphs import GraphFolder, all_graphs
from .listing import list_graphs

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


class TextListing:
    """The entries of the graphs whose current version is a text model, for a call that gives a Hub id or no name."""

    def __init__(self, folder: DataFolder) -> None:
        self._folder = folder
        self._known: tuple[dict[str, Stamp | None], list[dict[str, Any]]] | None = None

    def read(self) -> list[dict[str, Any]]:
        """It may wait for the disk."""
        before = {(path := self._folder.path(GRAPHS)): _settled_stamp(path)}
        indexes = (self._folder.path(graph.index_file) for graph in all_graphs(self._folder))
        before |= {index: _settled_stamp(index) for index in indexes}
        entries = list_graphs(self._folder)
        models = [entry for entry in entries if "text" in entry]
        is_lasting = all(before.values()) and not any("error" in entry for entry in entries)
        self._known = (before, models) if is_lasting else None
        return models

    def unchanged(self) -> list[dict[str, Any]] | None:
        """What `read` would give, if that is known."""
        with suppress(OSError):
            if (known := self._known) and all(stamp(path) == before for path, before in known[0].items()):
                return known[1]
        return None


def _settled_stamp(path: str) -> Stamp | None:
    with suppress(OSError):
        *_, modified_ns = found = stamp(path)
        is_local = sys.platform == "linux" and os.major(os.stat(path).st_dev) != 0
        return found if is_local and time.time() - modified_ns / 1e9 > SETTLED_SECONDS else None
    return None
