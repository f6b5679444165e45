"""What the rest of the server asks of the store. Every method that is not async may wait for the disk."""

import asyncio
import logging
import math
import shutil
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from opserve import wire
from opserve.errors import Invalid, NotFound, OpserveError, StoreFull, TooLarge
from opserve.mapped import reading
from opserve_engine import Engine, Stored, validate

from . import drafts, listing, text, upkeep
from .compiling import check_draft, compile_stored, draft_to_stored, normalised, to_stored
from .documents import timestamp
from .drafts import Draft
from .faults import Damaged, Fault
from .files import map_file
from .folder import DataFolder
from .graph_files import Index, Summary, Version, fingerprint
from .graphs import GraphFolder, all_graphs
from .indexes import Indexes, TextListing
from .model import Model, Options, TextLoader
from .progress_log import logging_progress
from .registry import Compiled, Registry
from .tensor_file import file_of
from .tensors import Mapped, Tensors, Upload
from .weight_cache import WeightCache

T = TypeVar("T")
Waiter = Callable[[asyncio.Future[Any]], Awaitable[Any]]
# Given the index and a version that is about to join it, the index's fields to change. It may refuse by raising.
IndexChanges = Callable[[Index, Summary], dict[str, Any]]

_TIDY_SECONDS = 2

log = logging.getLogger("opserve")


class Store:
    def __init__(
        self,
        data_dir: Path,
        quota: int,
        engines: Sequence[Engine],
        cache: WeightCache | None = None,
        text_loader: TextLoader | None = None,
    ) -> None:
        self.folder = DataFolder(data_dir, quota)
        self.tensors = Tensors(self.folder)
        self._engines, self._cache, self._text_loader = engines, cache, text_loader
        self._indexes, self._text_listing = Indexes(self.folder), TextListing(self.folder)
        self._registry = Registry(engines[0].limits.weight_bytes, self._compile_version)
        # Threads of its own, so that a slow disk holds up no call that does not need it.
        self.threads = ThreadPoolExecutor(16, "opserve-store")
        self._index_readers = ThreadPoolExecutor(4, "opserve-index")  # These never wait for a writer.

    @property
    def weight_bytes(self) -> int:
        return self._registry.weight_bytes

    async def off_loop(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self.threads.submit(function, *args))

    def look_up(self, function: Callable[..., T], *args: Any) -> asyncio.Future[T]:
        """As `off_loop`, for reading that a call waits for."""
        return asyncio.wrap_future(self._index_readers.submit(function, *args))

    def graph(self, name: str) -> GraphFolder:
        return GraphFolder(self.folder, name)

    def tensor(self, ref: str) -> Stored:
        return Stored(ref, self.tensors.load(ref).array)

    async def model(self, name: str, version: int | None = None, wait: Waiter = lambda future: future) -> Model:
        """A version, by default the current one, as of this moment in any process. Usually one `stat`.

        Everything is awaited through `wait`, which may give up. A compilation then goes on for the next caller.
        """
        if index := self._indexes.unchanged(name):
            number = index.current if version is None else version
            if number in index.versions and (model := self._registry.find(index, number)):
                return model
        graph, failed = self.graph(name), None
        while True:
            found: Model | Future[Model]
            index, found = await wait(self.look_up(self._find, graph, version))
            try:
                return found if isinstance(found, Model) else await wait(_shared(found))
            except Fault:
                if index == failed:  # Otherwise the version may have been deleted while it was being read.
                    raise
                failed = index

    async def text_models(self, wait: Waiter) -> list[dict[str, Any]]:
        """The entry of each graph whose current version is a text model. Usually one `stat` for each graph."""
        return self._text_listing.unchanged() or await wait(self.look_up(self._text_listing.read))

    def _find(self, graph: GraphFolder, version: int | None) -> tuple[Index, Model | Future[Model]]:
        index = self._indexes.read(graph)
        number = graph.resolve(index, version)
        return index, self._registry.find(index, number) or self._registry.start(graph, index, number)

    def list_graphs(self) -> list[dict[str, Any]]:
        entries = listing.list_graphs(self.folder)
        for entry in entries:
            if entry["version"] and "error" not in entry:
                with suppress(Fault):  # it has just been deleted
                    entry |= self._footprint(self.graph(entry["name"]), entry["version"])
        return entries

    def _footprint(self, graph: GraphFolder, number: int) -> dict[str, Any]:
        version = graph.summary(number)
        stored, held = listing.bytes_by_dtype(version, self.tensors), self._registry.weights(graph.index(), number)
        packed = sum(map(self._cache.disk_bytes, held)) if self._cache and held else 0
        return {
            "precision": version.options.get("precision") or max(stored, key=stored.__getitem__, default=None),
            "disk_bytes": stored.total() + packed,
            "memory_bytes": None if held is None else sum(held.values()),
        }

    def spool(self, body: BinaryIO) -> wire.Array:
        """Its bytes, mapped from a file that goes when they do."""
        with self.folder.staging() as staging:
            with open(f"{staging}/body", "wb") as file:
                shutil.copyfileobj(body, file, 1 << 20)
            return map_file(file.name)[0]

    def put_tensor(self, array: wire.Array, temporary: bool) -> str:
        ref = wire.ref_of(array)

        def put() -> None:
            with self.folder.staging() as staging:
                upload = Upload(self.folder, self.tensors, staging, {ref: array})
                with self.folder.changing():
                    self.folder.charge(upload.growth())
                    upload.commit(temporary)

        self._making_room(put)
        return ref

    def join_tensors(self, refs: list[str], shape: list[int], temporary: bool) -> str:
        """Stores the numbers of these tensors, one after another, as one tensor of that shape."""
        parts = [self.tensors.load(ref).array for ref in refs]
        if len({part.dtype for part in parts}) != 1:
            raise Invalid("the tensors to join must have one dtype", "refs")
        if (count := sum(part.size for part in parts)) != math.prod(shape):
            raise Invalid(f"the tensors have {count:,} numbers, which do not fill the shape {shape}", "shape")

        def check_room() -> None:
            with self.folder.changing():
                self.folder.check_room(count * parts[0].itemsize)

        self._making_room(check_room)
        with self.folder.staging() as staging:
            with open(f"{staging}/joined", "wb") as file:
                for part in parts:
                    with reading(part):
                        file.write(wire.raw_bytes(part))
            return self.put_tensor(map_file(file.name)[0].view(parts[0].dtype).reshape(shape), temporary)

    def put_graph(
        self, name: str, sent: object, options: Options, activate: bool, force: bool = False, draft: Draft | None = None
    ) -> Summary:
        """`force` lets a version of another task become current."""
        folder = self.graph(name)

        def changes(index: Index, version: Summary) -> dict[str, Any]:
            if activate and not force:
                folder.check_task(index, version)
            return {"current": version.version} if activate else {}

        with logging_progress(name):
            graph, arrays = to_stored(sent)
            draft, more = draft_to_stored(draft) if draft else (None, {})
            return self.put_version(folder, graph, draft, arrays | more, options, changes)

    def put_version(
        self,
        folder: GraphFolder,
        graph: dict[str, Any],
        draft: Draft | None,
        arrays: dict[str, wire.Array],
        options: Options,
        changes: IndexChanges,
    ) -> Summary:
        """Takes a graph in its stored form. Nothing is kept of one that does not compile, or that `changes` refuses."""
        if "text" in graph:
            options = text.with_text_defaults(options, graph["text"])

        def put() -> Summary:
            with self.folder.staging() as staging:
                upload = Upload(self.folder, self.tensors, staging, arrays)

                def load(ref: str) -> Mapped:
                    self.tensors.renew(ref)
                    return upload.mapped.get(ref) or self.tensors.load(ref)

                if draft:
                    check_draft(graph, draft, load, self._text_loader)
                compiled = compile_stored(folder.name, graph, draft, options, self._engines, load, self._text_loader)
                stored = normalised(graph)
                with drafts.blaming_draft():
                    stored_draft = draft and draft | {"graph": normalised(draft["graph"])}
                with self.folder.changing():
                    version = self._add_version(folder, stored, stored_draft, options, compiled, upload, changes)
                    self._registry.keep(folder.index(), compiled.numbered(version.version))
                return version

        return self._making_room(put)

    def _add_version(
        self,
        folder: GraphFolder,
        graph: dict[str, Any],
        draft: Draft | None,
        options: Options,
        compiled: Compiled,
        upload: Upload,
        changes: IndexChanges,
    ) -> Summary:
        for ref in compiled.files.keys() - upload.mapped.keys():
            if self.tensors.stamp(ref) is None:
                raise NotFound(f"tensor {ref} was deleted while the graph was being compiled", "graph.constants")
        index = folder.mended_index()
        chosen = options.model_dump(exclude_defaults=True)
        identity = fingerprint(graph, chosen, draft)
        version: Summary
        if index.versions and folder.fingerprint(index.versions[-1]) == identity:
            version, texts = folder.summary(index.versions[-1]), {}
        else:
            signature, drafted = compiled.model.signature, {"draft": drafts.summary(draft)} if draft else {}
            version = Version(
                name=folder.name,
                version=index.last + 1,
                created=timestamp(),
                fingerprint=identity,
                tensors=sorted(compiled.files),
                options=chosen,
                inputs=signature.inputs,
                outputs=signature.outputs,
                text=text.summary(graph["text"]) | drafted if "text" in graph else None,
                graph=graph,
                draft=draft,
            )
            texts = {version.version: version.dump()}
        changed = changes(index, version)
        self.folder.charge(upload.growth() + sum(map(len, texts.values())))
        upload.commit(temporary=True)
        folder.add(index, texts, {}, **changed)
        return version

    def _making_room(self, write: Callable[[], T]) -> T:
        try:
            return write()
        except StoreFull:
            if not upkeep.collect(self.folder, self.tensors)["removed"]:
                raise
        return write()

    async def release(self, name: str, number: int, force: bool = False) -> Summary:
        """Make a version current, once it is known to compile."""
        graph = self.graph(name)

        def look() -> Index:
            index = graph.mended_index()
            graph.resolve(index, number)
            self._registry.drop_stale(self.folder, self.tensors)  # Its tensors may have been damaged since.
            return index

        def commit() -> Summary:
            with self.folder.changing():
                return graph.release(number, force)

        await _shared(self._registry.start(graph, await self.off_loop(look), number))
        return await self.off_loop(commit)

    def delete_graph(self, name: str, number: int | None = None) -> None:
        graph = self.graph(name)
        graph.require(graph.mended_index())
        with self.folder.changing():
            graph.delete(number)
        self._registry.drop_stale(self.folder, self.tensors)

    def _compile_version(self, graph: GraphFolder, number: int) -> Compiled:
        version, file = graph.version(number), graph.file_of(number)

        written_ns = graph.written_ns(number)

        def load(ref: str) -> Mapped:
            try:
                # Only a text model is sure to be compiled for every call, so that what those will read is known.
                return self.tensors.load_lazily(ref, written_ns) if version.text else self.tensors.load(ref)
            except NotFound:
                raise Damaged(file_of(ref), f"it is missing, and {file} uses it") from None

        try:
            options = validate(Options, version.options, "options")
            with logging_progress(graph.name):
                compiled = compile_stored(
                    graph.name, version.graph, version.draft, options, self._engines, load, self._text_loader
                )
            return compiled.numbered(number)
        except (Invalid, TooLarge) as error:  # It compiled for its writer: a newer release, or one with higher limits.
            raise Fault(file, f"holds a graph that this server cannot compile: {error.message}") from None

    def warm(self) -> list[str]:
        """Compile the current versions, and from now on keep memory in step with the folder. A fault is only logged.

        Returns the names of the graphs that have a current version.
        """
        try:
            with self.folder.changing():
                self.folder.sweep()
        except OpserveError as error:
            log.warning("the store cannot be changed", extra={"fields": {"error": error.message}})
        current: list[tuple[GraphFolder, Index]] = []
        with suppress(Fault):
            for graph in all_graphs(self.folder):
                with _logging_faults(graph):
                    if (index := graph.index()).current:
                        current.append((graph, index))
        for place, (graph, index) in enumerate(current, 1):
            if index.current and self._registry.has_room():
                fields = {"graph": graph.name, "version": index.current}
                log.info("loading graph %d of %d", place, len(current), extra={"fields": fields})
                with _logging_faults(graph):
                    self._load_unless_deleted(graph, index, index.current)
        if self._cache:
            self._cache.sweep()
        threading.Thread(target=_keep_tidy, args=[weakref.ref(self)], name="opserve-tidy", daemon=True).start()
        return [graph.name for graph, _ in current]

    def _load_unless_deleted(self, graph: GraphFolder, index: Index, number: int) -> None:
        try:
            self._registry.start(graph, index, number).result()
        except Fault:
            if graph.index() == index:  # Otherwise another process has changed the graph meanwhile.
                raise

    def verify(self) -> dict[str, Any]:
        """Read every file that results depend on, and report each one that cannot be used."""
        report = upkeep.verify(self.folder, self.tensors)
        report["problems"] += [fault.problem() for fault in self._cache.faults()] if self._cache else []
        return report

    def tidy(self) -> None:
        """Free the memory and mappings of what any process has deleted, and of files that have changed."""
        self._registry.drop_stale(self.folder, self.tensors)
        self.tensors.unmap_unused()
        self._registry.free_dropped()


def _shared(compiling: Future[Model]) -> asyncio.Future[Model]:
    """One caller's hanging up must not cancel the others' wait."""
    return asyncio.shield(asyncio.wrap_future(compiling))


@contextmanager
def _logging_faults(graph: GraphFolder) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.error("a stored graph cannot be served", extra={"fields": {"graph": graph.name, "error": str(error)}})


def _keep_tidy(reference: "weakref.ref[Store]") -> None:
    while store := reference():
        with suppress(OpserveError):
            store.tidy()
        del store
        time.sleep(_TIDY_SECONDS)
