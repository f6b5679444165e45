"""Random weights in GGUF's formats."""

import gguf
import numpy as np

# Where a block has its numbers in float16.
HALVES_AT = {
    "q8_0": [0],
    "q4_0": [0],
    "q4_1": [0, 2],
    "q5_0": [0],
    "q5_1": [0, 2],
    "q4_k": [0, 2],
    "q5_k": [0, 2],
    "q6_k": [208],
    "iq4_nl": [0],
    "iq4_xs": [0],
}
GGUF_FORMATS = tuple(HALVES_AT)


def random_blocks(format, *shape):
    """The bytes of a tensor of this shape. Any bytes are valid, but for scales that are not finite."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]
    rng = np.random.default_rng(shape)
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)
    for at in HALVES_AT[format]:
        blocks[..., at : at + 2] = rng.uniform(-0.01, 0.01, (*blocks.shape[:-1], 1)).astype("float16").view("uint8")
    return blocks.reshape(*shape[:-1], blocks.shape[-2] * size)
