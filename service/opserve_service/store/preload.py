"""`--model`: brings a model's folder, or one from the Hugging Face Hub, into the store as the server starts.

A start changes what is served only if its flags, its folder or opserve's reader have changed, and then only in place of
a version that an earlier start made current. Any other version is someone's release, and stays current.
A `--draft` is part of its model's version, and follows the same rules.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

import opserve
from opserve import wire
from opserve.errors import NotFound, OpserveError, StoreFull, Unreachable
from opserve.models.loader import read_model

from .builds import build_of
from .compiling import built_to_stored
from .drafts import Draft, blaming_draft, draft_of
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

    draft_source: str | None = None
    draft_revision: str | None = None
    draft_stamp: str | None = None
    draft_unread: str | None = None

    def fields(self) -> dict[str, str | None]:
        """As text, since that release reads nothing else."""
        kept = ((key, value) for key, value in self if self.draft_source or not key.startswith("draft_"))
        return {key: None if value is None else str(value) for key, value in kept}


@dataclass
class _Part:
    """The model or its draft: the source that is asked for now, and what the last start noted."""

    source: str
    last_source: str | None
    last_revision: str | None
    last_stamp: str | None
    is_draft: bool = False

    def __post_init__(self) -> None:
        self.is_on_hub = self.source.startswith("hf://")
        self.stamp = None if self.is_on_hub else stamp_of_source(self.source)

    @property
    def has_same_files(self) -> bool:
        return self.is_on_hub or (self.stamp is not None and self.stamp == self.last_stamp)


class _Overtaken(Exception):
    """Another server has started on the same store meanwhile."""


def preload(store: Store, name: str, source: str, precision: str | None, draft: str | None = None) -> None:
    while True:
        with suppress(_Overtaken), logging_progress(name):
            return _Preload(store, name, source, precision, draft).run()


class _Preload:
    def __init__(self, store: Store, name: str, source: str, precision: str | None, draft: str | None) -> None:
        self._store, self._folder, self._precision = store, store.graph(name), precision
        self._index = self._folder.mended_index()
        self._last = last = self._last_record()
        self._model = _Part(source, last.source, last.revision, last.stamp)
        self._draft = _Part(draft, last.draft_source, last.draft_revision, last.draft_stamp, True) if draft else None
        self._parts = [part for part in (self._model, self._draft) if part]
        self._is_as_before = (last.source, last.precision, last.draft_source) == (source, precision, draft)
        self._reader = build_of(opserve)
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
            if all(part.has_same_files for part in self._parts) and self._last.reader == self._reader:
                return
            if all(part.is_on_hub for part in self._parts) and not self._is_ours(self._index.current):
                self._note(self._last.model_copy(update={"reader": self._reader}))
                return
        with self._store.folder.preloading(folder_of(self._folder.name)) as downloads:
            self._check_not_overtaken(self._folder.mended_index())
            self._read_all(downloads)

    def _read(self, part: _Part, weights: HubWeights) -> tuple[dict[str, Any], dict[str, wire.Array], str | None]:
        """Its stored form, its arrays, and the weights that it leaves unread."""
        source = self._pinned_source(part)
        log.info("reading %s", source, extra=self._log_fields())
        can_do_without = part.is_on_hub and self._is_as_before and not self._must_be_read
        read = partial(read_model, source, None, weights.open)
        model = read_without_waiting(source, read) if can_do_without else read()
        return *built_to_stored(model), weights.unread(model)

    def _read_all(self, downloads: Path) -> None:
        draft, noted = None, {}
        draft_arrays: dict[str, wire.Array] = {}
        if part := self._draft:  # It is the smaller, so a mistake in its flag shows soon.
            with blaming_draft():
                graph, draft_arrays, unread = self._read(part, HubWeights(self._store, downloads))
            draft = draft_of(graph, None if part.is_on_hub else os.path.basename(part.source))
            noted = {
                "draft_source": part.source,
                "draft_revision": graph["text"].get("revision"),
                "draft_stamp": part.stamp,
                "draft_unread": unread,
            }
        graph, arrays, unread = self._read(self._model, HubWeights(self._store, downloads))
        read = _Record(
            source=self._model.source,
            precision=self._precision,
            revision=graph["text"].get("revision"),
            fingerprint=_identity(graph, self._precision, draft),
            reader=self._reader,
            stamp=self._model.stamp,
            unread=unread,
        )
        self._keep(graph, draft, arrays | draft_arrays, read.model_copy(update=noted))

    def _keep(self, graph: dict[str, Any], draft: Draft | None, arrays: dict[str, wire.Array], read: _Record) -> None:
        last, current = self._last, self._index.current
        revisions = read.revision, read.draft_revision
        is_as_last = (read.fingerprint, *revisions) == (last.fingerprint, last.revision, last.draft_revision)
        current_revisions = self._origin(current)[1], self._origin(current, of_draft=True)[1]
        for ref in self._lost_refs & arrays.keys():
            self._store.put_tensor(arrays[ref], temporary=True)
        if is_as_last and not self._is_unreadable:
            self._note(read.model_copy(update={"version": last.version, "served": last.served}))
        elif self._holds(current, read.fingerprint) and current_revisions == revisions:
            self._note(read.model_copy(update={"version": current, "served": current}))
        else:
            options = Options(precision=self._precision)
            self._store.put_version(self._folder, graph, draft, arrays, options, partial(self._index_changes, read))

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
            if (
                record.model_copy(update={"stamp": self._last.stamp, "draft_stamp": self._last.draft_stamp})
                != self._last
            ):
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

    def _pinned_source(self, part: _Part) -> str:
        """The source, at the commit that the store has of it, unless the flag now names another revision."""
        if not part.is_on_hub:
            return part.source
        repository, revision = _repository(part.source), part.source.partition("@")[2]
        if self._is_as_before or (revision and part.source == part.last_source):
            commit = part.last_revision
        elif revision:
            commit = None
        else:
            numbers = self._index.current, self._last.version, *reversed(self._index.versions)
            origins = (self._origin(number, part.is_draft) for number in numbers)
            commit = next((commit for origin, commit in origins if origin == repository), None)
        return f"{repository}@{commit}" if commit else part.source

    def _can_serve_despite(self, error: Exception) -> bool:
        if self._must_be_read:
            return False
        if self._is_as_before:  # With the same reader, a refusal means that the folder has been changed for the worse.
            return self._last.reader != self._reader or isinstance(error, Unreachable | NotFound)
        return isinstance(error, Unreachable) and all(map(self._is_served, self._parts))

    def _is_served(self, part: _Part) -> bool:
        """Whether the current version has some copy of it."""
        if part.is_on_hub:
            return self._origin(self._index.current, part.is_draft)[0] == _repository(part.source)
        return part.source == part.last_source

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
                return _identity(version.graph, version.options.get("precision"), version.draft) == identity
        return False

    def _origin(self, number: int | None, of_draft: bool = False) -> tuple[str | None, str | None]:
        """The Hub's repository and commit that a version, or its draft, came from."""
        version = self._folder.sound_summary(number)
        text = version.text if version else None
        text = text.get("draft") if text and of_draft else text
        return (f"hf://{text['hub_id']}", text["revision"]) if text and text["hub_id"] else (None, None)

    def _has_sound_index(self) -> bool:
        with suppress(Fault):
            return bool(self._folder.index())
        return False

    def _log_fields(self, **more: object) -> dict[str, object]:
        return {"fields": {"graph": self._folder.name, "source": self._model.source, **more}}


def _repository(source: str) -> str:
    return source.partition("@")[0].rstrip("/")


def _identity(graph: dict[str, Any], precision: str | None, draft: Draft | None) -> str:
    """Equal for a version as it is read and as it is stored, at whichever commits."""
    draft = draft and draft | {"graph": _comparable(draft["graph"])}
    return fingerprint(_comparable(graph), {"precision": precision}, draft)


def _comparable(graph: dict[str, Any]) -> dict[str, Any]:
    text = {key: value for key, value in graph["text"].items() if key != "revision"}
    nodes = [{"inputs": {}} | node for node in graph["nodes"]]  # the stored form leaves out an empty one
    return graph | {"text": text, "nodes": nodes}
