"""A model's weights, as views of its memory-mapped files."""

import json
from abc import ABC, abstractmethod
from posixpath import join
from typing import ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np
import safetensors

from .. import wire
from ..errors import Invalid
from .folder import Folder
from .settings import unsupported

_FLOATS = {"F32": "float32", "F64": "float64", "F16": "float16", "BF16": "bfloat16"}
_PICKLED = "pytorch_model.bin", "pytorch_model.bin.index.json"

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


class SafetensorsCheckpoint(Checkpoint):
    def __init__(self, folder: Folder, directory: str, stated: str | None = None) -> None:
        """`stated` is the name of its file or of its index, if that is not the usual one."""
        self._entries: dict[str, tuple[str, list[int], wire.Array]] = {}  # a dtype, a shape and the bytes
        for name in _file_names(folder, directory, stated):
            self._map(folder, name)

    def names(self) -> set[str]:
        return set(self._entries)

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Weight:
        dtype, shape, data = self._entries[name]
        if dtype not in _FLOATS:
            raise unsupported(f"The dtype {dtype} of the weight {name}", "Use the unquantized model, with a precision.")
        # Early files do not align their tensors, and only those are copied.
        floats = np.require(data.view(wire.DTYPES[_FLOATS[dtype]]).reshape(shape), requirements="A")
        return Weight(floats, floats.shape)

    def _map(self, folder: Folder, name: str) -> None:
        """The library checks the file, but would copy each tensor."""
        path = folder.path(name)
        try:
            safetensors.safe_open(path, "numpy")
        except (safetensors.SafetensorError, OSError) as error:
            cause = "Its download may have been cut short, or it may be a Git LFS pointer."
            raise Invalid(f"{name} is not a whole safetensors file ({error}). {cause}") from None
        file = np.asarray(np.memmap(path, np.uint8, "c"))  # copy on write, so that a weight can be changed in place
        start = 8 + int.from_bytes(file[:8].tobytes(), "little")
        for key, entry in json.loads(file[8:start].tobytes()).items():
            if key != "__metadata__":
                self._entries[key] = entry["dtype"], entry["shape"], file[start:][slice(*entry["data_offsets"])]


def _file_names(folder: Folder, directory: str, stated: str | None) -> list[str]:
    whole = join(directory, (stated or "model.safetensors").removesuffix(".index.json"))
    if not (stated or "").endswith(".index.json") and whole in folder:
        return [whole]
    if f"{whole}.index.json" in folder:
        shards = folder.settings(f"{whole}.index.json").section("weight_map")
        return sorted({join(directory, shards.required(name, str)) for name in shards.data})
    if any(join(directory, name) in folder for name in _PICKLED):
        advice = "Load the model with its own library and save it again, which writes model.safetensors."
        raise unsupported(f"{join(directory, _PICKLED[0])}, a pickle that can run code,", advice)
    raise unsupported(f"A model with no {whole}")
