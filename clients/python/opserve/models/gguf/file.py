"""A GGUF model's metadata and tensors, from one file or from the parts of a split one."""

import re
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from gguf import ReaderTensor

from ...errors import Invalid
from ..folder import Folder
from ..settings import Settings
from .reader import read_file

_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE | re.DOTALL)


class Metadata(Settings):
    """The keys that start with a prefix. It knows which have been looked at, so that any other can be refused."""

    def __init__(self, data: dict[str, Any], prefix: str = "") -> None:
        own = {key.removeprefix(prefix): value for key, value in data.items() if key.startswith(prefix)}
        super().__init__(own, "the file's metadata")
        self._prefix, self._known = prefix, set[str]()

    def __contains__(self, key: str) -> bool:
        self._known.add(key)
        return super().__contains__(key)

    def quoted(self, key: str) -> str:
        return super().quoted(self._prefix + key)

    def under(self, prefix: str) -> "Metadata":
        return Metadata({self._prefix + key: value for key, value in self.data.items()}, self._prefix + prefix)

    def listed(self, key: str, kind: type) -> list[Any]:
        """As `items`, but quick for a vocabulary."""
        items = self.required(key, list)
        if items and type(items[0]) is not kind:  # a list's items have one type
            raise Invalid(f"{self.quoted(key)} in {self.where} must not be a list of {type(items[0]).__name__}")
        return items

    def refuse_the_rest(self, /, *harmless: str, **defaults: Any) -> None:
        """Keys that match a pattern in `harmless` change no result, and nor do those that are as in `defaults`."""
        rest = (key for key in self.data if key not in self._known and not any(fnmatchcase(key, x) for x in harmless))
        self.expect(**{key: defaults.get(key) for key in rest})


class GgufFile(NamedTuple):
    metadata: Metadata
    tensors: dict[str, ReaderTensor]


def open_file(folder: Folder, name: str) -> GgufFile:
    """Any part of a split file stands for all of it."""
    metadata, tensors = _read(folder, name)
    if (count := metadata.get("split.count", 0)) > 1:
        metadata, tensors = _read_parts(folder, name, count)
    by_name = {tensor.name: tensor for tensor in tensors}
    if not len(by_name) == len(tensors) == metadata.get("split.tensors.count", len(tensors)):
        raise Invalid("the parts of the split file are not of one model: a tensor is missing, or comes twice")
    return GgufFile(metadata, by_name)


def _read(folder: Folder, name: str) -> tuple[Metadata, list[ReaderTensor]]:
    data, tensors = read_file(folder.path(name))
    return Metadata(data), tensors


def _read_parts(folder: Folder, name: str, count: int) -> tuple[Metadata, list[ReaderTensor]]:
    if not (part := _PART.fullmatch(name)) or int(part["count"]) != count:
        raise Invalid(f"the file is one of {count} parts, so its name must end as in -00001-of-{count:05}.gguf")
    tensors: list[ReaderTensor] = []
    for index in reversed(range(count)):  # the first has the model's metadata
        name = f"{part['stem']}-{index + 1:05}-of-{count:05}{part['suffix']}"
        try:
            metadata, own = _read(folder, name)
            if (number := metadata.required("split.no", int)) != index:
                raise Invalid(f"it holds part {number + 1}")
        except Invalid as error:
            raise Invalid(f"part {index + 1} of {count}: {error.message}") from None
        tensors += own
    return metadata, tensors
