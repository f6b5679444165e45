"""Random weights in the formats of `dequantize_blocks`, and what they stand for."""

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
PLAIN = "u4_16_f16", "u4_16_f32", "u4_32_f16", "u4_32_f32", "u4_128_f32", "u8_16_f32", "u8_32_f32"
FORMATS = (*HALVES_AT, *PLAIN)


def plain_block(format):
    bits, values, scale_bits = (int(part.lstrip("uf")) for part in format.split("_"))
    return bits, np.dtype([("scale", f"float{scale_bits}"), ("zero", "u1"), ("codes", "u1", values * bits // 8)])


def block_sizes(format):
    """Its values and its bytes."""
    if format in PLAIN:
        return int(format.split("_")[1]), plain_block(format)[1].itemsize
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format.upper()]]


def random_blocks(format, *shape, fill=None):
    """The bytes of a tensor of this shape, all of which but the scales may be given."""
    (values, size), rng = block_sizes(format), np.random.default_rng(shape)
    blocks = rng.integers(0, 256, (*shape[:-1], shape[-1] // values, size), np.uint8)
    if fill is not None:
        blocks[:] = fill
    if format in PLAIN:
        bits, block = plain_block(format)
        blocks.view(block)["zero"] >>= 8 - bits
    for at in HALVES_AT.get(format, [0]):
        scales = rng.uniform(-0.01, 0.01, (*blocks.shape[:-1], 1)).astype("f4" if "f32" in format else "f2")
        blocks[..., at : at + scales.itemsize] = scales.view("uint8")
    return blocks.reshape(*shape[:-1], blocks.shape[-2] * size)


def dequantized(x, format):
    if format not in PLAIN:
        return gguf.dequantize(x, gguf.GGMLQuantizationType[format.upper()])
    bits, block = plain_block(format)
    blocks = np.ascontiguousarray(x).view(block)
    codes = np.stack([blocks["codes"] % 16, blocks["codes"] // 16], -1) if bits == 4 else blocks["codes"]
    steps = codes.reshape(*blocks.shape, -1).astype("float32") - blocks["zero"][..., None]
    return (steps * blocks["scale"][..., None]).reshape(*x.shape[:-1], -1)
