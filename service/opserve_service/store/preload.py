"""`--model`: brings a model's folder, or one from the Hugging Face Hub, into the store as the server starts.

A start changes what is served only if its flags, its folder or opserve's reader have changed, and then only in place of
a version that an earlier start made current. Any other version is someone's release, and stays current.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import BaseModel, ConfigDict

import opserve
from opserve import wire
from opserve.errors import NotFound, OpserveError, StoreFull, Unreachable
from opserve.models.loader import read_model

from .builds import build_of
from .compiling import built_to_stored
from .faults import Fault
from .folder_stamps import stamp_of_source
from .graph_files import Index, Summary, fingerprint, folder_of
from .hub import read_without_waiting
from .hub_weights import HubWeights
from .model import Options
from .progress_log import logging_progress
from .store import Store

log = logging.getLogger("opserve")


class _Record(BaseModel):
    """An index's `preloaded`: what the last start asked for, and what came of it."""

    model_config = ConfigDict(frozen=True)

    source: str | None = None
    precision: str | None = None
    revision: str | None = None  # the Hub's commit
    fingerprint: str | None = None
    # The first release that had `--model` wrote none of these.
    reader: str | None = None
    version: int | None = None  # the one that holds what was read
    served: int | None = None  # the one that a start last made current
    stamp: str | None = None  # of a folder's files, before they were read
    unread: str | None = None  # see `HubWeights`

    def fields(self) -> dict[str, str | None]:
        """As text, since that release reads nothing else."""
        return {key: None if value is None else str(value) for key, value in self}


class _Overtaken(Exception):
    """Another server has started on the same store meanwhile."""


def preload(store: Store, name: str, source: str, precision: str | None) -> None:
    while True:
        with suppress(_Overtaken), logging_progress(name):
            return _Preload(store, name, source, precision).run()


class _Preload:
    def __init__(self, store: Store, name: str, source: str, precision: str | None) -> None:
        self._store, self._folder, self._source, self._precision = store, store.graph(name), source, precision
        self._index = self._folder.mended_index()
        self._last = last = self._last_record()
        self._is_on_hub = source.startswith("hf://")
        self._is_as_before = (last.source, last.precision) == (source, precision)
        self._reader = build_of(opserve)
        self._stamp = None if self._is_on_hub else stamp_of_source(source)
        stored, current = map(self._folder.sound_summary, (last.version, self._index.current))
        self._is_unreadable = last.version in self._index.versions and not stored  # a deleted one is not missed
        self._lost_refs = set(self._lost_tensors(stored)) if stored else set()
        # Whether calls would fail without that.
        self._must_be_read = not current or not self._lost_refs.isdisjoint(current.tensors)

    def run(self) -> None:
        try:
            self._bring_up_to_date()
        except _Overtaken:
            raise
        except Exception as error:
            if not self._can_serve_despite(error):
                raise
            fields, is_expected = self._log_fields(error=str(error)), isinstance(error, OpserveError | OSError)
            log.warning("serving the model that the store has", exc_info=not is_expected, extra=fields)
        self._say_if_not_current()

    def _bring_up_to_date(self) -> None:
        if self._is_as_before and not (self._is_unreadable or self._lost_refs):
            has_same_files = self._is_on_hub or (self._stamp and self._stamp == self._last.stamp)
            if has_same_files and self._last.reader == self._reader:
                return
            if self._is_on_hub and not self._is_ours(self._index.current):
                self._note(self._last.model_copy(update={"reader": self._reader}))
                return
        with self._store.folder.preloading(folder_of(self._folder.name)) as downloads:
            self._check_not_overtaken(self._folder.mended_index())
            self._read(HubWeights(self._store, downloads))

    def _read(self, weights: HubWeights) -> None:
        source = self._pinned_source()
        log.info("reading %s", source, extra=self._log_fields())
        can_do_without = self._is_on_hub and self._is_as_before and not self._must_be_read
        read = partial(read_model, source, None, weights.open)
        model = read_without_waiting(source, read) if can_do_without else read()
        assert model.text
        self._keep(*built_to_stored(model), model.text.revision, weights.unread(model))

    def _keep(
        self, graph: dict[str, Any], arrays: dict[str, wire.Array], revision: str | None, unread: str | None
    ) -> None:
        last, current = self._last, self._index.current
        read = _Record(
            source=self._source,
            precision=self._precision,
            revision=revision,
            fingerprint=_identity(graph, self._precision),
            reader=self._reader,
            stamp=self._stamp,
            unread=unread,
        )
        for ref in self._lost_refs & arrays.keys():
            self._store.put_tensor(arrays[ref], temporary=True)
        if (read.fingerprint, revision) == (last.fingerprint, last.revision) and not self._is_unreadable:
            self._note(read.model_copy(update={"version": last.version, "served": last.served}))
        elif self._holds(current, read.fingerprint) and self._origin(current)[1] == revision:
            self._note(read.model_copy(update={"version": current, "served": current}))
        else:
            options = Options(precision=self._precision)
            self._store.put_version(self._folder, graph, arrays, options, partial(self._index_changes, read))

    def _index_changes(self, read: _Record, index: Index, version: Summary) -> dict[str, Any]:
        self._check_not_overtaken(index)
        # An index that is damaged no longer says which version was released, so it may have been the newest.
        incumbent = index.current or (None if self._has_sound_index() else max(index.versions, default=None))
        is_free = incumbent in (None, version.version) or self._is_ours(incumbent)
        activates = is_free and not self._folder.task_lost(index, version)
        current = version.version if activates else index.current
        record = read.model_copy(update={"version": version.version, "served": current if is_free else None})
        return {"current": current, "preloaded": record.fields()}

    def _note(self, record: _Record) -> None:
        if record.fields() == self._index.preloaded:
            return
        try:
            with self._store.folder.changing():
                self._check_not_overtaken(index := self._folder.index())
                self._folder.add(index, {}, {}, preloaded=record.fields())
        except StoreFull:  # A stamp only saves time, and a store that cannot be written is still served.
            if record.model_copy(update={"stamp": self._last.stamp}) != self._last:
                raise

    def _check_not_overtaken(self, index: Index) -> None:
        if index.preloaded != self._index.preloaded:
            raise _Overtaken

    def _lost_tensors(self, version: Summary) -> Iterator[str]:
        written_ns = self._folder.written_ns(version.version)
        for ref in version.tensors:
            try:
                self._store.tensors.load_lazily(ref, written_ns)
            except (NotFound, Fault):
                yield ref

    def _last_record(self) -> _Record:
        record = _Record.model_validate(self._index.preloaded or {})
        if record.fingerprint and not record.reader:
            own = (number for number in reversed(self._index.versions) if self._holds(number, record.fingerprint))
            record = record.model_copy(update={"version": next(own, None)})
        # An import may have brought the record, and left out its damaged version.
        return record if self._index.current or record.version in self._index.versions else _Record()

    def _pinned_source(self) -> str:
        """The source, at the commit that the store has of it, unless the flag now names another revision."""
        if not self._is_on_hub:
            return self._source
        repository, revision = _repository(self._source), self._source.partition("@")[2]
        if self._is_as_before or (revision and self._source == self._last.source):
            commit = self._last.revision
        elif revision:
            commit = None
        else:
            origins = map(self._origin, (self._index.current, self._last.version, *reversed(self._index.versions)))
            commit = next((commit for origin, commit in origins if origin == repository), None)
        return f"{repository}@{commit}" if commit else self._source

    def _can_serve_despite(self, error: Exception) -> bool:
        if self._must_be_read:
            return False
        if self._is_as_before:  # With the same reader, a refusal means that the folder has been changed for the worse.
            return self._last.reader != self._reader or isinstance(error, Unreachable | NotFound)
        return isinstance(error, Unreachable) and self._origin(self._index.current)[0] == _repository(self._source)

    def _say_if_not_current(self) -> None:
        index = self._folder.mended_index()
        version = self._folder.sound_summary(_Record.model_validate(index.preloaded or {}).version)
        if version and version.version != index.current:
            force = " --force" if self._folder.task_lost(index, version) else ""
            log.log(
                logging.INFO if version.version == self._last.version else logging.WARNING,
                "--model is stored but is not current; to serve it, run `%s`",
                f"opserve activate {version.name} {version.version}{force}",
                extra=self._log_fields(version=version.version, current=index.current),
            )

    def _is_ours(self, number: int | None) -> bool:
        return number is not None and number in (self._last.version, self._last.served)

    def _holds(self, number: int | None, identity: str | None) -> bool:
        with suppress(Fault):
            version = self._folder.version(number) if number else None
            if version and version.text:
                return _identity(version.graph, version.options.get("precision")) == identity
        return False

    def _origin(self, number: int | None) -> tuple[str | None, str | None]:
        """The Hub's repository and commit that a version came from."""
        version = self._folder.sound_summary(number)
        if version and version.text and version.text["hub_id"]:
            return f"hf://{version.text['hub_id']}", version.text["revision"]
        return None, None

    def _has_sound_index(self) -> bool:
        with suppress(Fault):
            return bool(self._folder.index())
        return False

    def _log_fields(self, **more: object) -> dict[str, object]:
        return {"fields": {"graph": self._folder.name, "source": self._source, **more}}


def _repository(source: str) -> str:
    return source.partition("@")[0].rstrip("/")


def _identity(graph: dict[str, Any], precision: str | None) -> str:
    """Equal for a graph as it is read and as it is stored, at whichever commit."""
    text = {key: value for key, value in graph["text"].items() if key != "revision"}
    nodes = [{"inputs": {}} | node for node in graph["nodes"]]  # the stored form leaves out an empty one
    return fingerprint(graph | {"text": text, "nodes": nodes}, {"precision": precision})
