"""A GGUF file's tensors, under the names and in the order that they had in their checkpoint."""

import numpy as np
from gguf import MODEL_ARCH, ReaderTensor, TensorNameMap

from ... import wire
from ...errors import Invalid
from ...mapped import reading
from ..checkpoint import Checkpoint, Weight
from .reader import BLOCK_FORMATS, FLOATS

_MOST_NUMBERS = 4096  # one for each pair of a head's features


class GgufCheckpoint(Checkpoint):
    has_outputs_first = has_whole_gains = True

    def __init__(self, tensors: dict[str, ReaderTensor], architecture: MODEL_ARCH, depth: int) -> None:
        if 4 * depth > len(tensors):
            raise Invalid(f"the file has {len(tensors)} tensors, too few for a model of {depth:,} layers")
        self._weights = {name: _weight(tensor) for name, tensor in tensors.items()}
        self.is_quantised = any(weight.block_format for weight in self._weights.values())
        self._names = TensorNameMap(architecture, depth)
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

    def unpair_rows(self, head_size: int) -> None:
        """Puts each head's even rows before its odd ones. This copies them, but leaves nothing to do at each token."""
        for name, weight in self._weights.items():
            if name.endswith(("attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias")):
                if head_size % 2 or weight.shape[0] % head_size or (weight.block_format and not weight.shape[1:]):
                    raise Invalid(f"{name} is {list(weight.shape)}, which is no rows for heads of {head_size} features")
                pairs = weight.data.reshape(weight.shape[0] // head_size, head_size // 2, 2, -1)
                with reading(weight.data):
                    self._weights[name] = weight._replace(data=pairs.swapaxes(1, 2).reshape(weight.data.shape))

    def refuse_unread(self) -> None:
        if self._unread:
            raise Invalid(f"the tensor {min(self._unread)[:80]} is not supported: this architecture has no use for it")

    def _own_name(self, name: str) -> str:
        return self._names.get_name(name, try_suffixes=[".weight", ".bias"]) or ""


def _weight(tensor: ReaderTensor) -> Weight:
    kind, shape = tensor.tensor_type.name, tuple(reversed(tensor.shape.tolist()))
    if kind in BLOCK_FORMATS:
        return Weight(tensor.data, shape, BLOCK_FORMATS[kind])
    return Weight(np.require(tensor.data.view(wire.DTYPES[FLOATS[kind]]), requirements="A"), shape)
