"""GGUF files of random weights in the shapes of real models, with SmolLM2's tokenizer and so its vocabulary."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from .checkpoints import SMOLLM2_135M
from .gguf_files import add_tokenizer
from .prepared import prepared

VOCABULARY = 49_152
EMBEDDINGS, HEAD = "token_embd.weight", "output.weight"
_POOL = (1 << 24) - 32  # no multiple of a row, so that no two rows are alike
_BLOCK = 32
_TYPES = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, list: gguf.GGUFValueType.ARRAY}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class RandomModel:
    name: str
    architecture: str
    metadata: Mapping[str, Any]  # the keys under the architecture's name
    # The shape of a matrix, with its outputs first, or else the numbers of a tensor that stays in float32.
    tensors: Mapping[str, Shape | NDArray[np.float32]]
    state_bytes: int = 0  # that each token reads and writes, besides keys and values

    def file(self, format: str) -> Path:
        """BF16, Q8_0 or Q4_0. All have the same weights, but for rounding."""
        key = hashlib.sha256(repr(self).encode()).hexdigest()[:8]
        return prepared(f"{self.architecture}-{key}/{format}.gguf", lambda file: self._write(file, format))

    def bytes_for_a_token(self, bytes_a_weight: float) -> float:
        """Embeddings are read whole only where they are also the head."""
        weights = self._weights_for_a_token()
        floats = sum(x.nbytes for x in self.tensors.values() if isinstance(x, np.ndarray))
        read = sum(weights.values()) - weights[EMBEDDINGS] * (HEAD in weights)
        return read * bytes_a_weight + floats + self.state_bytes

    def flops_for_a_prompt_token(self) -> float:
        """Of its products with matrices. Only the last token needs those after the last attention."""
        last = f"blk.{self.metadata['block_count'] - 1}."
        spared = (EMBEDDINGS, HEAD, f"{last}ffn_", f"{last}attn_output", f"{last}shortconv.out", f"{last}ssm_out")
        return 2 * sum(count for name, count in self._weights_for_a_token().items() if not name.startswith(spared))

    def _weights_for_a_token(self) -> dict[str, float]:
        chosen = self.metadata.get("expert_used_count", 1) / self.metadata.get("expert_count", 1)
        matrices = {name: shape for name, shape in self.tensors.items() if isinstance(shape, tuple)}
        return {name: math.prod(shape) * (chosen if "_exps" in name else 1) for name, shape in matrices.items()}

    def _write(self, file: Path, format: str) -> None:
        """Each matrix is another window on one pool of random numbers. The matrices are small beside embeddings that
        are no head, or the model would be so chaotic that int4 kept it in int8."""
        writer, kind = gguf.GGUFWriter(file, self.architecture), gguf.GGMLQuantizationType[format]
        for key, value in self.metadata.items():
            writer.add_key_value(f"{self.architecture}.{key}", value, _TYPES[type(value)])
        add_tokenizer(writer, SMOLLM2_135M.folder)
        values, size = gguf.GGML_QUANT_SIZES[kind]
        for name, x in self.tensors.items():
            if isinstance(x, tuple):
                writer.add_tensor_info(name, x, np.dtype(np.float16), math.prod(x) // values * size, kind)
            else:
                writer.add_tensor_info(name, x.shape, x.dtype, x.nbytes)
        for start in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_ti_data_to_file):
            start()
        for index, (name, x) in enumerate(self.tensors.items()):
            if isinstance(x, tuple):
                pool = _pool(kind, 0.64 if name == EMBEDDINGS and HEAD in self.tensors else 0.01)
                x = np.resize(np.roll(pool, index, 0), (math.prod(x) // _BLOCK, pool.shape[1]))
            writer.write_tensor_data(x)
        writer.close()


@cache
def _pool(kind: gguf.GGMLQuantizationType, deviation: float) -> NDArray[np.uint8]:
    floats = deviation * np.random.default_rng(0).standard_normal((_POOL // _BLOCK, _BLOCK), np.float32)
    return gguf.quantize(floats, kind).view(np.uint8)


def ones(*shape: int) -> NDArray[np.float32]:
    return np.ones(shape, np.float32)


def normal(*shape: int, seed: int, deviation: float = 0.02) -> NDArray[np.float32]:
    return deviation * np.random.default_rng(seed).standard_normal(shape, np.float32)
