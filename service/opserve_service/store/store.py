"""What the rest of the server asks of the store. Every method that is not async may wait for the disk."""

import asyncio
import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from opserve import wire
from opserve.errors import NotFound, OpserveError, StoreFull
from opserve_engine import Engine, EngineError, Stored, validate

from ..model import Model
from . import upkeep
from .compiling import compile_stored, normalised, to_stored
from .faults import Damaged, Fault
from .folder import Folder
from .graph_files import Index, Summary, Version, fingerprint
from .graphs import GraphFolder, all_graphs
from .registry import Compiled, Registry
from .schemas import Options
from .tensor_file import file_of
from .tensors import Mapped, Tensors, Upload

T = TypeVar("T")

_TIDY_SECONDS = 5

log = logging.getLogger("opserve")


class Store:
    def __init__(self, data_dir: Path, quota: int, engines: Sequence[Engine]) -> None:
        self.folder = Folder(data_dir, quota)
        self.tensors = Tensors(self.folder)
        self._engines = engines
        self._registry = Registry(engines[0].limits.memory_bytes, self._compile_version)
        # Threads of its own, so that a slow disk holds up no call that does not need it.
        self._threads = ThreadPoolExecutor(16, "opserve-store")

    async def off_loop(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._threads.submit(function, *args))

    def graph(self, name: str) -> GraphFolder:
        return GraphFolder(self.folder, name)

    def tensor(self, ref: str) -> Stored:
        return Stored(ref, self.tensors.load(ref).array)

    async def model(self, name: str, version: int | None = None, seconds: float | None = None) -> Model:
        """A version, by default the current one, as of this moment in any process. Usually one small read.

        Raises TimeoutError if it takes more than `seconds` to find and compile.
        """
        graph = self.graph(name)
        index = graph.written_index()
        number = index and index.choose(version)
        if index and number and (model := self._registry.find(index, number)):
            return model
        async with asyncio.timeout(seconds):
            while True:
                number = index and index.choose(version)
                if not (index and number):  # Saying why not may take a look around.
                    index = await self.off_loop(graph.index)
                    number = await self.off_loop(graph.resolve, index, version)
                try:
                    return await self._registry.get(graph, index, number)
                except Fault:
                    stale, index = index, graph.written_index()
                    if index == stale:  # Otherwise the version may have been deleted while it was being read.
                        raise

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

    def put_graph(self, name: str, sent: object, options: Options, activate: bool) -> Summary:
        """Nothing is kept of a graph that does not compile."""
        folder = self.graph(name)
        graph, arrays = to_stored(sent)

        def put() -> Summary:
            with self.folder.staging() as staging:
                upload = Upload(self.folder, self.tensors, staging, arrays)

                def load(ref: str) -> Mapped:
                    self.tensors.renew(ref)
                    return upload.mapped.get(ref) or self.tensors.load(ref)

                compiled = compile_stored(name, graph, options, self._engines, load)
                stored = normalised(graph)
                with self.folder.changing():
                    version = self._add_version(folder, stored, options, compiled, upload, activate)
                    self._registry.keep(folder.index(), compiled.numbered(version.version))
                return version

        return self._making_room(put)

    def _add_version(
        self,
        folder: GraphFolder,
        graph: dict[str, Any],
        options: Options,
        compiled: Compiled,
        upload: Upload,
        activate: bool,
    ) -> Summary:
        for ref in compiled.files.keys() - upload.mapped.keys():
            if self.tensors.stamp(ref) is None:
                raise NotFound(f"tensor {ref} was deleted while the graph was being compiled", "graph.constants")
        index = folder.mended_index()
        chosen = options.model_dump(exclude_defaults=True)
        identity = fingerprint(graph, chosen)
        version: Summary
        if index.versions and folder.fingerprint(index.versions[-1]) == identity:
            version, texts = folder.summary(index.versions[-1]), {}
        else:
            signature = next(iter(compiled.model.compiled.values()))
            version = Version(
                name=folder.name,
                version=index.last + 1,
                created=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
                fingerprint=identity,
                tensors=sorted(compiled.files),
                options=chosen,
                inputs=signature.inputs,
                outputs=signature.outputs,
                graph=graph,
            )
            texts = {version.version: version.dump()}
        self.folder.charge(upload.growth() + sum(map(len, texts.values())))
        upload.commit(temporary=True)
        folder.add(index, texts, version.version if activate else index.current, {})
        return version

    def _making_room(self, write: Callable[[], T]) -> T:
        try:
            return write()
        except StoreFull:
            if not upkeep.collect(self.folder, self.tensors)["removed"]:
                raise
        return write()

    async def release(self, name: str, number: int) -> Summary:
        """Make a version current, once it is known to compile."""
        graph = self.graph(name)

        def look() -> Index:
            index = graph.mended_index()
            graph.resolve(index, number)
            self._registry.drop_stale(self.folder, self.tensors)  # Its tensors may have been damaged since.
            return index

        def commit() -> Summary:
            with self.folder.changing():
                return graph.release(number)

        await self._registry.get(graph, await self.off_loop(look), number)
        return await self.off_loop(commit)

    def delete_graph(self, name: str, number: int | None = None) -> None:
        graph = self.graph(name)
        graph.require(graph.mended_index())
        with self.folder.changing():
            graph.delete(number)
        self._registry.drop_stale(self.folder, self.tensors)

    def _compile_version(self, graph: GraphFolder, number: int) -> Compiled:
        version, file = graph.version(number), graph.file_of(number)

        def load(ref: str) -> Mapped:
            try:
                return self.tensors.load(ref)
            except NotFound:
                raise Damaged(file_of(ref), f"it is missing, and {file} uses it") from None

        try:
            options = validate(Options, version.options, "options")
            return compile_stored(graph.name, version.graph, options, self._engines, load).numbered(number)
        except EngineError as error:  # It compiled for whoever wrote it: a newer release, or one with higher limits.
            raise Fault(file, f"holds a graph that this server cannot compile: {error.message}") from None

    def warm(self) -> None:
        """Compile the current versions, and from now on keep memory in step with the folder. A fault is only logged."""
        try:
            with self.folder.changing():
                self.folder.sweep()
        except OpserveError as error:
            log.warning("the store cannot be changed", extra={"fields": {"error": error.message}})
        with suppress(Fault):
            for graph in all_graphs(self.folder):
                self._warm(graph)
        threading.Thread(target=_keep_tidy, args=[weakref.ref(self)], name="opserve-tidy", daemon=True).start()

    def _warm(self, graph: GraphFolder) -> None:
        try:
            index = graph.index()
            if index.current and self._registry.has_room():
                self._registry.start(graph, index, index.current).result()
        except Exception as error:
            log.error("a stored graph cannot be served", extra={"fields": {"graph": graph.name, "error": str(error)}})

    def tidy(self) -> None:
        """Free the memory and mappings of what any process has deleted, and of files that have changed."""
        self._registry.drop_stale(self.folder, self.tensors)
        self.tensors.unmap_changed()
        self._registry.free_dropped()


def _keep_tidy(reference: "weakref.ref[Store]") -> None:
    while store := reference():
        with suppress(OpserveError):
            store.tidy()
        del store
        time.sleep(_TIDY_SECONDS)
