"""Ops between floats and the integers that stand for them."""

from typing import Annotated, Literal, TypeAlias

import numpy as np
from pydantic import Field

from .._native import BLOCK_FORMATS
from ..core.ir import Primitive, Value, scalar
from ..core.sizes import fixed, same, same_shape, show
from .elementwise import add, convert, div, maximum, minimum, mul, round_, sub, widened
from .layout import broadcast_to, narrow, view_as
from .record import Bytes, Float, Index, op
from .rules import axis_index, mismatch, replaced

BlockSize: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 31)]
GgufFormat: TypeAlias = Literal["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs"]
PlainFormat: TypeAlias = Literal[
    "u4_16_f16", "u4_16_f32", "u4_32_f16", "u4_32_f32", "u4_128_f32", "u8_16_f32", "u8_32_f32"
]

# [..., bytes] -> [..., values], in whole blocks of this `format`.
DEQUANTIZE_BLOCKS = Primitive("dequantize_blocks")


def _spread(name: str, value: Value, x: Value, axis: int, block_size: int) -> Value:
    """A scale or zero point in a shape that broadcasts to `x`."""
    if all(dim == 1 for dim in value.shape):
        return view_as(value, ())
    along = axis_index(axis, x.rank)
    size = x.shape[along]
    if not block_size:
        if value.rank != 1 or not same(value.shape[0], size):
            raise mismatch(f"{name} must be one number, or one for each place on axis {axis}", x=x, **{name: value})
        return view_as(value, (size, *[1] * (x.rank - 1 - along)))
    blocks = (size + block_size - 1) // block_size
    if not same_shape(value.shape, shape := replaced(x.shape, along, blocks)):
        raise mismatch(f"{name} must be {show(shape)}, with one number for each block", x=x, **{name: value})
    repeated = broadcast_to(
        view_as(value, replaced(shape, along, blocks, 1)), replaced(shape, along, blocks, block_size)
    )
    return narrow(view_as(repeated, replaced(shape, along, blocks * block_size)), along, 0, size)


@op({"x": [-1, 0.26, 40], "scale": 0.1, "zero_point": 10}, family="elementwise", differentiable=False)
def quantize_linear(
    x: Float,
    scale: Float,
    zero_point: Index | None = None,
    *,
    to: Literal["uint8", "int8", "int16"] = "uint8",
    axis: int = 1,
    block_size: BlockSize = 0,
) -> Value:
    """round(x / scale) + zero_point, held within the dtype `to`. The inverse of `dequantize_linear`."""
    steps = round_(div(widened(x), _spread("scale", widened(scale), x, axis, block_size)))
    if zero_point:
        steps = add(steps, _spread("zero_point", convert(zero_point, steps.dtype), x, axis, block_size))
    limits = np.iinfo(to)
    return convert(minimum(maximum(steps, scalar(limits.min, steps.dtype)), scalar(limits.max, steps.dtype)), to)


@op({"x": [0, 13, 255], "scale": 0.1, "zero_point": 10}, family="elementwise")
def dequantize_linear(
    x: Index, scale: Float, zero_point: Index | None = None, *, axis: int = 1, block_size: BlockSize = 0
) -> Value:
    """(x − zero_point) · scale. The two are each one number, or one for each place on `axis`, or have the shape of `x`
    with one number for each `block_size` places on `axis`. In a graph with no precision of its own, a matrix product
    whose constant weights come from this op runs in int8."""
    wide = widened(scale)
    steps = convert(x, wide.dtype)
    if zero_point:
        steps = sub(steps, _spread("zero_point", convert(zero_point, wide.dtype), x, axis, block_size))
    return convert(mul(steps, _spread("scale", wide, x, axis, block_size)), scale.dtype)


@op({"x": [0, 60, *range(16)], "format": "q4_0"}, family="elementwise", differentiable=False)
def dequantize_blocks(x: Bytes, *, format: Literal[GgufFormat, PlainFormat], exact: bool = False) -> Value:
    """The float32 values of rows that are quantized in blocks, and held along the last axis as a GGUF file holds them.
    A block of `u4_32_f16` and its like has a float16 scale, a zero point in a byte, and 32 codes of 4 bits, low bits
    first. A matrix product with the transpose of such a constant reads it with no second rounding. In a graph with no
    precision of its own, that product rounds its other operand to int8, unless `exact` is set."""
    block = BLOCK_FORMATS[format]
    if not x.rank or fixed(x.shape[-1]) % block.bytes:
        raise mismatch(f"the last axis must hold whole blocks of {format}, which have {block.bytes} bytes", x=x)
    values = fixed(x.shape[-1]) // block.bytes * block.values
    return DEQUANTIZE_BLOCKS([x], "float32", (*x.shape[:-1], values), format=format, exact=exact)
