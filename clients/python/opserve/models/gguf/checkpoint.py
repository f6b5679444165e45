"""A GGUF file's tensors, under the names and in the order that they had in their checkpoint."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

import numpy as np
from gguf import MODEL_ARCH_NAMES, ReaderTensor, TensorNameMap

from ... import wire
from ...errors import Invalid
from ...mapped import reading
from ..checkpoint import Checkpoint, Weight
from .reader import BLOCK_FORMATS, FLOATS

_MOST_NUMBERS = 4096  # one for each pair of a head's features
_ARCHITECTURES = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}


class GgufCheckpoint(Checkpoint):
    has_outputs_first = has_whole_gains = True

    def __init__(self, tensors: dict[str, ReaderTensor], architecture: str, depth: int) -> None:
        if 4 * depth > len(tensors):
            raise Invalid(f"the file has {len(tensors)} tensors, too few for a model of {depth:,} layers")
        self._weights = {name: _weight(tensor) for name, tensor in tensors.items()}
        self.is_quantised = any(weight.block_format for weight in self._weights.values())
        self._depth, self._names = depth, TensorNameMap(_ARCHITECTURES[architecture], depth)
        self._renamed: dict[str, str] = {}
        self._unread = set(tensors) - {"output.weight"}  # which an embedder has no use for

    def __contains__(self, name: str) -> bool:
        return self._own_name(name) in self._weights

    def __getitem__(self, name: str) -> Weight:
        self._unread.discard(own := self._own_name(name))
        return self._weights[own]

    def numbers(self, name: str) -> list[float]:
        """Of a tensor that holds a setting. Empty if there is none."""
        if name not in self._weights:
            return []
        self._unread.discard(name)
        data, shape, block_format = self._weights[name]
        if block_format or len(shape) != 1 or shape[0] > _MOST_NUMBERS:
            raise Invalid(f"the tensor {name} must be a short list of floats")
        return list(map(float, data))

    def rename(self, names: Mapping[str, str]) -> None:
        """The file's names by the checkpoint's, where the `gguf` package has another or none.

        "{}" is a layer's number, and ".weight" and ".bias" may be left out of both.
        """
        self._renamed |= {x.format(index): y.format(index) for x, y in names.items() for index in range(self._depth)}

    def rewrite(self, pattern: str, undo: Callable[[str, Weight], Weight]) -> None:
        """Takes back what the converter did to the tensors whose names in the file match."""
        for name, weight in self._weights.items():
            if fnmatchcase(name, pattern):
                with reading(weight.data):
                    self._weights[name] = undo(name, weight)

    def pass_over(self, pattern: str) -> None:
        """For tensors that change no result, and so may stay unread."""
        self._unread = {name for name in self._unread if not fnmatchcase(name, pattern)}

    def unpair_rows(self, head_size: int) -> None:
        """Puts each head's even rows before its odd ones. This copies them, but leaves nothing to do at each token."""

        def unpaired(name: str, weight: Weight) -> Weight:
            if head_size % 2 or weight.shape[0] % head_size or (weight.block_format and not weight.shape[1:]):
                raise Invalid(f"{name} is {list(weight.shape)}, which is no rows for heads of {head_size} features")
            pairs = weight.data.reshape(weight.shape[0] // head_size, head_size // 2, 2, -1)
            return weight._replace(data=pairs.swapaxes(1, 2).reshape(weight.data.shape))

        self.rewrite("*.attn_[qk].*", unpaired)

    def refuse_unread(self) -> None:
        if self._unread:
            raise Invalid(f"the tensor {min(self._unread)[:80]} is not supported: this architecture has no use for it")

    def _own_name(self, name: str) -> str:
        layer, dot, kind = (bare := name.removeprefix("model.")).rpartition(".")
        if bare in self._renamed:
            return self._renamed[bare]
        if layer in self._renamed:
            return self._renamed[layer] + dot + kind
        return self._names.get_name(name, try_suffixes=[".weight", ".bias"]) or ""


def _weight(tensor: ReaderTensor) -> Weight:
    kind, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist()))
    if kind in BLOCK_FORMATS:
        return Weight(tensor.data, shape, BLOCK_FORMATS[kind])
    return Weight(np.require(tensor.data.view(wire.DTYPES[FLOATS[kind]]), requirements="A"), shape)
