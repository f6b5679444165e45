"""Converters for quantized models.

Every product becomes one of floats whose weights come from `dequantize_linear`, which the server runs on its 8-bit
kernels. Those quantize each row of activations by itself. So where a file quantizes activations while it runs, with one
scale for the whole batch, the product takes them from before that step.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._graph import Value
from .converter import CONVERTERS, Site, converts
from .ops import softmax
from .tensors import Unsupported, dtype_name
from .windows import average_pool, conv, global_pool


# `saturate` concerns only 8-bit floats.
@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(
    at: Site,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtype_name(precision) if precision else at.dtype(scale)
    to = at.dtype(zero_point) if zero_point is not None else dtype_name(output_dtype) if output_dtype else "uint8"
    inputs = {"x": at.cast(x, dtype), "scale": at.cast(scale, dtype)}
    inputs |= {} if zero_point is None else {"zero_point": zero_point}
    [out] = at.graph.node("quantize_linear", inputs, {"to": to, "axis": axis, "block_size": block_size})
    return at.typed(out, to, at.rank(x))


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(
    at: Site,
    x: Value,
    scale: Value,
    zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    scale = at.cast(scale, dtype_name(output_dtype)) if output_dtype else scale
    return at.graph.dequantize_linear(x, scale, zero_point, axis=axis, block_size=block_size)


@converts("DynamicQuantizeLinear")
def _dynamic_quantize(at: Site, x: Value) -> list[Value]:
    g = at.graph
    low, high = g.min(g.reduce_min(x, keepdims=False), 0), g.max(g.reduce_max(x, keepdims=False), 0)
    scale = g.where(high == low, np.float32(1), (high - low) / 255)
    zero_point = g.quantize_linear(-low, scale)
    return [g.quantize_linear(x, scale, zero_point), scale, zero_point]


def _before_quantizing(at: Site, x: Value, scale: Value, zero_point: Value | None) -> Value | None:
    source = at.source(x, "DynamicQuantizeLinear")
    return source.inputs[0] if source and source.outputs == [x, scale, zero_point] else None


def activations(at: Site, x: Value, scale: Value, zero_point: Value | None) -> Value:
    """The floats that a product's left operand stands for."""
    before = _before_quantizing(at, x, scale, zero_point)
    return at.graph.dequantize_linear(x, scale, zero_point, axis=-2) if before is None else before


def weights(at: Site, x: Value, scale: Value, zero_point: Value | None) -> Value:
    """The floats that a product's right operand stands for, with one scale or one for each column."""
    return at.graph.dequantize_linear(x, scale, zero_point, axis=-1)


def _centered(at: Site, x: Value, zero_point: Value | None, axis: int) -> Value:
    """In float64, whose sums of such integers are exact."""
    if zero_point is not None and (at.rank(zero_point) or 0) > 1:
        return at.cast(x, "float64") - at.cast(zero_point, "float64")
    return at.graph.dequantize_linear(x, np.float64(1), zero_point, axis=axis)


@converts("MatMulInteger")
def _matmul_integer(at: Site, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return at.graph.cast(_centered(at, a, a_zero, -2) @ _centered(at, b, b_zero, -1), to="int32")


@converts("ConvInteger")
def _conv_integer(
    at: Site, x: Value, filters: Value, x_zero: Value | None = None, zero: Value | None = None, **placement: Any
) -> Value:
    sums = conv(at, _centered(at, x, x_zero, 1), _centered(at, filters, zero, 0), **placement)
    return at.graph.cast(sums, to="int32")


@converts("Mul")
def _mul(at: Site, a: Value, b: Value) -> Value:
    product = _dynamic_product(at, a, b)
    return a * b if product is None else product


def _dynamic_product(at: Site, sums: Value, scales: Value) -> Value | None:
    """Cast(MatMulInteger or ConvInteger) · (the scale from DynamicQuantizeLinear · the weights' scale)."""
    cast, scaling = at.source(sums, "Cast"), at.source(scales, "Mul")
    product = cast and at.source(cast.inputs[0], "MatMulInteger", "ConvInteger")
    if not (product and scaling):
        return None
    (x, stored), (x_scale, scale) = product.inputs[:2], scaling.inputs
    x_zero, zero = [*product.inputs[2:], None, None][:2]
    before, is_conv = _before_quantizing(at, x, x_scale, x_zero), product.op_type == "ConvInteger"
    if before is None or at.rank(scale) not in (0, 1) or (is_conv and at.rank(scale)):
        return None
    if is_conv:
        return conv(at, before, at.graph.dequantize_linear(stored, scale, zero, axis=0), **product.attrs)
    return before @ weights(at, stored, scale, zero)


@converts("Gather")
def _gather(at: Site, x: Value, indices: Value, *, axis: int) -> Value:
    """A quantized table stays so: only the rows that are read become floats."""
    table = at.source(x, "DequantizeLinear")
    if table and table.inputs[0] in at.constants and at.rank(table.inputs[1]) == 0:
        return _dequantize(at, at.graph.gather(table.inputs[0], indices, axis=axis), *table.inputs[1:], **table.attrs)
    return at.graph.gather(x, indices, axis=axis)


@converts("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_quantize_matmul(
    at: Site, a: Value, b: Value, scale: Value, zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    return at.biased(a @ weights(at, b, scale, zero_point), bias)


@converts("com.microsoft.MatMulIntegerToFloat")
def _matmul_integer_to_float(
    at: Site,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    return at.biased(activations(at, a, a_scale, a_zero) @ weights(at, b, b_scale, b_zero), bias)


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(
    at: Site,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    g = at.graph
    if groups is not None or bits not in (2, 4, 8) or (zero_points is not None and at.dtype(zero_points) != "uint8"):
        raise Unsupported("other than 2, 4 or 8 bits in consecutive blocks with integer zero points")

    def unpacked(packed: Value, count: int) -> Value:
        """[n, count] from bytes that hold their first number in their lowest bits."""
        packed = g.reshape(packed, [n, -1, 1])
        parts = [g.mod(packed / (1 << shift), 1 << bits) for shift in range(0, 8, bits)] if bits < 8 else [packed]
        return g.reshape(g.concat(parts, axis=2), [n, -1])[:, :count]

    blocks = -(-k // max(block_size, 1))
    zero = np.uint8(1 << bits - 1) if zero_points is None else unpacked(zero_points, blocks)
    rows = g.dequantize_linear(unpacked(b, k), g.reshape(scales, [n, blocks]), zero, axis=1, block_size=block_size)
    return at.typed(at.biased(g.matmul(a, rows, transpose_b=True), bias), at.dtype(a), at.rank(a))


def _requantized(at: Site, out: Value, scale: Value, zero_point: Value | None, like: Value, rank: int | None) -> Value:
    to = at.dtype(like if zero_point is None else zero_point)
    inputs = {"x": out, "scale": scale} | ({} if zero_point is None else {"zero_point": zero_point})
    return at.typed(at.graph.node("quantize_linear", inputs, {"to": to})[0], to, rank)


def _between_integers(function: Callable[..., Value], at: Site, *inputs: Any, **attrs: Any) -> Value:
    """A QLinear op. It takes each operand with its scale and zero point, and then those of its result."""
    count = len(inputs) - 1 if len(inputs) % 3 == 1 else len(inputs) - 2
    operands, scale, zero_point = inputs[:count], inputs[count], (*inputs, None)[count + 1]
    floats = [at.graph.dequantize_linear(*operands[first : first + 3]) for first in range(0, len(operands), 3)]
    out = function(at, *floats, **attrs)
    return _requantized(at, out, scale, zero_point, operands[0], at.broadcast_rank(*operands[::3]))


def _average(at: Site, x: Value, *, channels_last: int = 0, **placement: Any) -> Value:
    if channels_last:
        raise Unsupported("channels last")
    return average_pool(at, x, **placement) if placement else global_pool("reduce_mean", at, x)


_BETWEEN_INTEGERS: dict[str, Callable[..., Value]] = {
    "Add": lambda at, a, b: a + b,
    "Mul": lambda at, a, b: a * b,
    "Sigmoid": lambda at, x: at.graph.sigmoid(x),
    "LeakyRelu": lambda at, x, alpha=0.01: at.graph.leaky_relu(x, alpha=alpha),
    "Softmax": lambda at, x, opset, axis=-1: softmax(at, x, axis=axis, opset=opset),
    "AveragePool": _average,
    "GlobalAveragePool": _average,
}
for _op, _function in _BETWEEN_INTEGERS.items():
    CONVERTERS[f"com.microsoft.QLinear{_op}"] = functools.partial(_between_integers, _function)


@converts("com.microsoft.QLinearConcat")
def _qlinear_concat(at: Site, scale: Value, zero_point: Value, *parts: Any, axis: int) -> Value:
    return _between_integers(lambda at, *floats: at.graph.concat([*floats], axis=axis), at, *parts, scale, zero_point)


@converts("com.microsoft.QLinearWhere")
def _qlinear_where(at: Site, condition: Value, *operands: Any) -> Value:
    chosen = _between_integers(lambda at, a, b: at.graph.where(condition, a, b), at, *operands)
    return at.typed(chosen, at.dtype(operands[0]), at.broadcast_rank(condition, *operands[::3]))


@converts("QLinearMatMul")
def _qlinear_matmul(at: Site, *inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero_point = inputs
    wide = functools.partial(at.cast, dtype="float32")
    product = activations(at, a, wide(a_scale), a_zero) @ weights(at, b, wide(b_scale), b_zero)
    return _requantized(at, product, wide(scale), zero_point, a, None)


@converts("QLinearConv")
def _qlinear_conv(at: Site, *inputs: Value, **placement: Any) -> Value:
    g = at.graph
    x, x_scale, x_zero, filters, filter_scale, filter_zero, scale, zero_point, *bias = inputs
    floats = g.dequantize_linear(x, x_scale, x_zero), g.dequantize_linear(filters, filter_scale, filter_zero, axis=0)
    out = conv(at, *floats, *(g.dequantize_linear(one, x_scale * filter_scale, axis=0) for one in bias), **placement)
    return _requantized(at, out, scale, zero_point, x, at.rank(x))


@converts("com.microsoft.QGemm")
def _qgemm(
    at: Site,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero_point: Value | None = None,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
) -> Value:
    g = at.graph
    left, right = g.dequantize_linear(a, a_scale, a_zero), g.dequantize_linear(b, b_scale, b_zero, axis=1 - trans_b)
    term = None if bias is None else g.cast(bias, to="float32") * (a_scale * b_scale)
    out = g.gemm(left, right, term, alpha=alpha, beta=alpha, trans_a=bool(trans_a), trans_b=bool(trans_b))
    return out if scale is None else _requantized(at, out, scale, zero_point, a, 2)
