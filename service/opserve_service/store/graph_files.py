"""The two kinds of file in a graph's folder, and the folder's name."""

import hashlib
import json
import re
from functools import lru_cache
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from opserve.errors import Invalid

from ..settings import GRAPH_NAME
from . import documents
from .faults import Damaged

_FOLDER = re.compile(r"([a-z0-9][a-z0-9_.-]{0,127})\+([0-9a-f]{1,32})")


@lru_cache(maxsize=4096)
def folder_of(name: str) -> str:
    """The only way from a name to a path: the name in lower case, then a bit for each letter that was upper case.

    So `Bert` and `bert` stay apart where file names ignore case.
    """
    if not GRAPH_NAME.fullmatch(name):
        rule = 'up to 128 letters, digits, "_", "-" and ".", and starts with a letter or digit'
        raise Invalid(f"a graph's name is {rule}, but this is {name[:140]!r}", "name")
    return f"{name.lower()}+{sum(1 << at for at, letter in enumerate(name) if letter.isupper()):x}"


@lru_cache(maxsize=1 << 14)
def name_of(folder: str) -> str | None:
    """None for a folder that is not a graph's."""
    if not (match := _FOLDER.fullmatch(folder)):
        return None
    name = "".join(letter.upper() if int(match[2], 16) >> at & 1 else letter for at, letter in enumerate(match[1]))
    return name if folder_of(name) == folder else None


class _File(BaseModel):
    model_config = ConfigDict(frozen=True, extra="allow")  # Fields that a later release added survive a rewrite.

    name: str

    def dump(self) -> bytes:
        return documents.dump_sealed(dict(self))


class Index(_File):
    """index.json: which versions exist. Replacing it is what registers, releases and deletes."""

    id: str  # Tells this graph from one of the same name and numbers, should the folder be swapped under a server.
    current: int | None
    last: int  # The highest number ever given.
    versions: tuple[int, ...]
    preloaded: dict[str, str | None] | None = None  # What `--model` last asked for, and what that was then.


class Summary(_File):
    """All of a version but its graph."""

    version: int
    created: str
    fingerprint: str
    tensors: list[str]
    options: dict[str, Any]
    inputs: dict[str, Any]
    outputs: dict[str, Any]
    text: dict[str, Any] | None = None
    """A text model's task, limit and origin, and under `draft` those of a draft that it has."""

    @property
    def task(self) -> str | None:
        return self.text["task"] if self.text else None


class Version(Summary):
    """<number>.json, which never changes."""

    graph: dict[str, Any]
    draft: dict[str, Any] | None = None  # Beside the graph, so that a release that knows no drafts still serves that.

    def dump(self) -> bytes:
        return documents.dump_sealed({key: value for key, value in self if value or key != "draft"})


def fingerprint(graph: dict[str, Any], options: dict[str, Any], draft: dict[str, Any] | None = None) -> str:
    """Equal for equal versions, in whatever order their fields were written."""
    try:
        text = json.dumps([graph, options, *([draft] if draft else [])], sort_keys=True, separators=(",", ":"))
    except TypeError:
        raise Invalid("a graph may hold binary data only in its constants", "graph") from None
    return hashlib.sha256(text.encode()).hexdigest()[:32]


_Kind = TypeVar("_Kind", bound=_File)


def parse(kind: type[_Kind], file: str, text: bytes, **expected: Any) -> _Kind:
    fields = documents.load_sealed(file, text)
    if any(fields.get(key) != value for key, value in expected.items()):
        raise Damaged(file, "it belongs to another graph or version")
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise Damaged(file, f"its field {error.errors()[0]['loc'][0]} is missing or wrong") from None


@lru_cache(maxsize=1024)
def parse_index(file: str, text: bytes, name: str) -> Index:
    return parse(Index, file, text, name=name)
