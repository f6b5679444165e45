"""The versions that this process has compiled. The index on disk, checked on every call, says which one to use."""

import gc
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from opserve.errors import OpserveError

from .files import Stamp
from .folder import DataFolder
from .graph_files import Index
from .graphs import GraphFolder
from .model import Model
from .tensors import Tensors

MOST_MODELS = 256
IDLE_SECONDS = 600  # How long a version that is not current stays compiled after its last call.

_Key: TypeAlias = tuple[str, str, int]  # Name, the index's id, version.


@dataclass(slots=True)
class Compiled:
    model: Model
    files: dict[str, Stamp]
    """The tensors that it maps, by ref."""
    used: float = field(default_factory=time.monotonic)

    @property
    def weights(self) -> dict[str, int]:
        """The bytes of each array that its plans read, by a key that is equal where versions share one."""
        graphs = (graph for model in (self.model, self.model.draft) if model for graph in model.compiled.values())
        return {key: size for graph in graphs for key, size in graph.weights().items()}

    def numbered(self, version: int) -> "Compiled":
        return replace(self, model=replace(self.model, version=version))


class Registry:
    """Bounded in count and in bytes of weights. The least recently called go first, to be compiled on demand."""

    def __init__(self, most_bytes: int | None, compile_version: Callable[[GraphFolder, int], Compiled]) -> None:
        self._most_bytes, self._compile_version = most_bytes, compile_version
        self.weight_bytes = 0
        self._has_evicted = False
        self._compiled: dict[_Key, Compiled] = {}
        self._compiling: dict[_Key, Future[Model]] = {}
        self._lock = threading.Lock()
        self._dropped: list[_Key] = []  # Models that the last call has let go of.
        self._is_collection_due = False
        self._threads = ThreadPoolExecutor(2, "opserve-compile")

    def find(self, index: Index, number: int) -> Model | None:
        if not (compiled := self._compiled.get((index.name, index.id, number))):
            return None
        compiled.used = time.monotonic()
        return compiled.model

    def weights(self, index: Index, number: int) -> dict[str, int] | None:
        """None for a version that is not compiled. Asking does not count as a use."""
        compiled = self._compiled.get((index.name, index.id, number))
        return compiled.weights if compiled else None

    def start(self, graph: GraphFolder, index: Index, number: int) -> Future[Model]:
        """Compile a version, once however many calls are waiting for it."""
        key = index.name, index.id, number
        with self._lock:
            if key not in self._compiling:
                self._compiling[key] = self._threads.submit(self._compile, graph, index, number)
            return self._compiling[key]

    def _compile(self, graph: GraphFolder, index: Index, number: int) -> Model:
        try:
            return self.find(index, number) or self.keep(index, self._compile_version(graph, number))
        finally:
            with self._lock:
                del self._compiling[index.name, index.id, number]

    def keep(self, index: Index, compiled: Compiled) -> Model:
        key = index.name, index.id, compiled.model.version
        with self._lock:
            known = self._compiled.get(key)
            if known and known.files == compiled.files:
                return known.model
            self._compiled[key] = compiled
            weakref.finalize(compiled.model, self._dropped.append, key)
            self._evict(key)
        return compiled.model

    def has_room(self) -> bool:
        return len(self._compiled) < MOST_MODELS and not self._has_evicted

    def _evict(self, kept: _Key | None = None) -> None:
        while True:
            weights = {key: size for compiled in self._compiled.values() for key, size in compiled.weights.items()}
            self.weight_bytes = sum(weights.values())
            is_over_budget = self._most_bytes is not None and self.weight_bytes > self._most_bytes
            if len(self._compiled) <= 1 or not (is_over_budget or len(self._compiled) > MOST_MODELS):
                return
            del self._compiled[min(self._compiled.keys() - {kept}, key=lambda old: self._compiled[old].used)]
            self._has_evicted = True

    def drop_stale(self, folder: DataFolder, tensors: Tensors) -> None:
        """Forget versions that are deleted, or idle and not current, or whose tensors' files changed."""
        for key, compiled in self._compiled.copy().items():
            name, index_id, number = key
            with suppress(OpserveError):
                index = GraphFolder(folder, name).index()
                wanted = number == index.current or time.monotonic() - compiled.used < IDLE_SECONDS
                exists = index.id == index_id and number in index.versions
                if wanted and exists and all(tensors.stamp(ref) == stamp for ref, stamp in compiled.files.items()):
                    continue
            with self._lock:
                if self._compiled.get(key) is compiled:
                    del self._compiled[key]
        with self._lock:
            self._evict()  # A version's weights grow when a call needs them in a new form, as a gradient does.

    def free_dropped(self) -> None:
        """A model leaves cycles that hold its weights, and an idle process would never collect them. A generator lets
        go of its decoder a moment later, so the next call collects too."""
        was_due, self._is_collection_due = self._is_collection_due, bool(self._dropped)
        if was_due or self._is_collection_due:
            self._dropped.clear()
            gc.collect()
