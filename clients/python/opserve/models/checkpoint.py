"""A model's weights, as views of its memory-mapped files."""

from abc import ABC, abstractmethod
from posixpath import join
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from .. import wire
from ..errors import Invalid
from .folder import Folder
from .settings import unsupported
from .weight_files import Stored, read_pickle, read_safetensors, torch_for

ADAPTER = "adapter."  # before the names of an adapter's weights
_FLOATS = "float32", "float64", "float16", "bfloat16"
_USUAL, _INDEX = "model.safetensors", ".index.json"
_PICKLES = {_USUAL: ["pytorch_model.bin"], "adapter_model.safetensors": ["adapter_model.bin"]}  # in their place

BlockFormat: TypeAlias = Literal["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]


class Weight(NamedTuple):
    data: wire.Array  # its floats, or the bytes of each row's blocks
    shape: tuple[int, ...]
    block_format: BlockFormat | None = None


class Checkpoint(ABC):
    has_outputs_first: ClassVar[bool] = False  # in every matrix, even in a family that stores them the other way
    has_whole_gains: ClassVar[bool] = False  # even in a family that stores a norm's gain less 1

    @abstractmethod
    def __contains__(self, name: str) -> bool: ...

    @abstractmethod
    def __getitem__(self, name: str) -> Weight: ...

    def refuse_unread(self) -> None:  # noqa: B027
        """Once the graph is built, where a weight that it has left out would show that the model was misread."""


class FolderCheckpoint(Checkpoint):
    """A shard is opened when one of its weights is read, so one that holds only a vision tower is never downloaded."""

    def __init__(self, folder: Folder, directory: str, stated: str | None = None) -> None:
        """`stated` is the name of its file or of its index, if that is not the usual one."""
        self._folder = folder
        self._opened: dict[str, dict[str, Stored]] = {}
        if not (name := _first_file(folder, directory, stated)):
            raise unsupported(f"A model with no {join(directory, (stated or _USUAL).removesuffix(_INDEX))}")
        self._is_pickled = name.removesuffix(_INDEX).endswith(".bin")
        if self._is_pickled:
            torch_for(name.removesuffix(_INDEX))  # before the download
        if name.endswith(_INDEX):
            shards = folder.settings(name).section("weight_map")
            self._files = {key: join(directory, shards.required(key, str)) for key in shards.data}
        else:
            self._files = dict.fromkeys(self._open(name), name)

    def names(self) -> set[str]:
        return set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Weight:
        if name not in (tensors := self._open(self._files[name])):
            raise Invalid(f"{self._files[name]} lacks the weight {name}, which its index says that it has")
        dtype, shape, data = tensors[name]
        if dtype not in _FLOATS:
            raise unsupported(f"The dtype {dtype} of the weight {name}", "Use the unquantized model, with a precision.")
        # Early files do not align their tensors, and only those are copied.
        return Weight(np.require(data.view(wire.DTYPES[dtype]).reshape(shape), requirements="A"), shape)

    def _open(self, name: str) -> dict[str, Stored]:
        if name not in self._opened:
            self._opened[name] = (read_pickle if self._is_pickled else read_safetensors)(self._folder.path(name), name)
        return self._opened[name]


def has_weights(folder: Folder, directory: str) -> bool:
    return _first_file(folder, directory, None) is not None


def _first_file(folder: Folder, directory: str, stated: str | None) -> str | None:
    """The file of all the weights, or the index of their shards."""
    wholes = [stated or _USUAL, *_PICKLES.get(stated or _USUAL, ())]
    names = (join(directory, whole + ending) for whole in wholes for ending in ("", _INDEX))
    return next((name for name in names if name in folder), None)
