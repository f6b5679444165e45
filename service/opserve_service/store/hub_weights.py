"""The weights of a `--model` from the Hugging Face Hub, of which the store's copy is the only one that it makes.

What the Hub's cache has is read there, and left alone. The rest is downloaded to a folder that goes once the model is
stored. To read the same commit again, the stored version stands in for its checkpoint: its constants have those names.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from opserve import Graph
from opserve.errors import NotFound
from opserve.models.checkpoint import Checkpoint, FolderCheckpoint, Weight
from opserve.models.folder import Folder

from .faults import Fault
from .graphs import all_graphs
from .store import Store

if TYPE_CHECKING:
    from opserve.models.hub import HubFolder  # slow to import


class HubWeights:
    def __init__(self, store: Store, downloads: Path) -> None:
        self._store, self._downloads = store, downloads
        self._names: set[str] | None = None  # all that the checkpoint has

    def open(self, folder: Folder, directory: str, stated: str | None) -> Checkpoint:
        if not folder.revision:
            return FolderCheckpoint(folder, directory, stated)

        downloading = partial(cast("HubFolder", folder).downloading_to, self._downloads)

        @cache
        def files() -> FolderCheckpoint:
            with downloading():
                return FolderCheckpoint(folder, directory, stated)

        def fetch(name: str) -> Weight:
            checkpoint = files()
            with downloading():
                return checkpoint[name]

        refs, self._names = self._stored(folder.revision) or ({}, files().names())
        return _StoredCheckpoint(self._store, refs, self._names, fetch)

    def unread(self, model: Graph) -> str | None:
        """For the index: the names of the weights that the graph leaves out, which a later reader may want."""
        return None if self._names is None else json.dumps(sorted(self._names - model.constants.keys()))

    def _stored(self, commit: str) -> tuple[dict[str, str], set[str]] | None:
        """The refs of what any `--model` or `--draft` has read at that commit, and the names of all its weights."""
        for graph in all_graphs(self._store.folder):
            with suppress(Fault):
                record = graph.index().preloaded or {}
                for prefix in ("", "draft_"):
                    unread, number = record.get(f"{prefix}unread"), record.get("version")
                    if unread and number and record.get(f"{prefix}revision") == commit:
                        version = graph.version(int(number))
                        constants = (version.draft["graph"] if prefix and version.draft else version.graph)["constants"]
                        refs = {name: x["ref"] for name, x in constants.items() if isinstance(x, dict)}
                        return refs, {*refs, *json.loads(unread)}
        return None


class _StoredCheckpoint(Checkpoint):
    """Its files are fetched only for a weight that the store lacks."""

    def __init__(self, store: Store, refs: dict[str, str], names: set[str], fetch: Callable[[str], Weight]) -> None:
        self._store, self._refs, self._names, self._fetch = store, refs, names, fetch

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Weight:
        if name in self._refs:
            with suppress(NotFound, Fault):
                array = self._store.tensors.load(self._refs[name]).array
                return Weight(array, array.shape)
        return self._fetch(name)
