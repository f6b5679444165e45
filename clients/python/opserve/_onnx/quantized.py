"""Converters for quantized models.

Every product becomes one of floats whose weights come from `dequantize_linear`, which the server runs on its 8-bit
kernels. Those quantize each row of activations by itself. So where a file quantizes activations while it runs, with one
scale for the whole batch, the product takes them from before that step.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import wire
from .._graph import Value
from .converter import CONVERTERS, Site, converts
from .ops import softmax
from .tensors import Unsupported, dtype_name, refuse_any
from .windows import average_pool, conv, global_pool

# Sums of products of 8-bit integers are exact in this dtype.
EXACT = "float64"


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
    return source.inputs[0] if source and all(map(operator.is_, source.outputs, (x, scale, zero_point))) else None


def _floats(at: Site, x: Value, scale: Value, zero_point: Value | None, axis: int) -> Value:
    """A matrix or a stack of them, dequantized. Each parameter is one number, one for each place on `axis`, which is
    -1 or -2, or has the axes of `x`."""
    g, other = at.graph, -3 - axis
    shaped = {value for value in (scale, zero_point) if value is not None and (at.rank(value) or 0) > 1}
    if shaped and at.rank(x) != 2:

        def spread(value: Value) -> Value:
            return value if value in shaped or axis == -1 else g.reshape(value, [-1, 1])

        steps = g.cast_like(x, scale)
        return (steps if zero_point is None else steps - g.cast_like(spread(zero_point), scale)) * spread(scale)
    parameters: list[Any] = [g.squeeze(value, [other]) if value in shaped else value for value in (scale, zero_point)]
    return g.dequantize_linear(x, *parameters, axis=axis)


def _one(at: Site, dtype: str) -> Value:
    return at.typed(at.graph.identity(np.ones((), wire.DTYPES[dtype])), dtype, 0)


def activations(at: Site, x: Value, scale: Value, zero_point: Value | None) -> Value:
    """The floats that a product's left operand stands for."""
    before = _before_quantizing(at, x, scale, zero_point)
    return _floats(at, x, scale, zero_point, -2) if before is None else before


def weights(at: Site, x: Value, scale: Value, zero_point: Value | None) -> Value:
    """The floats that a product's right operand stands for, with one scale or one for each column."""
    return _floats(at, x, scale, zero_point, -1)


@converts("MatMulInteger")
def _matmul_integer(at: Site, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    one = _one(at, EXACT)
    return at.graph.cast(_floats(at, a, one, a_zero, -2) @ _floats(at, b, one, b_zero, -1), to="int32")


@converts("ConvInteger")
def _conv_integer(
    at: Site, x: Value, filters: Value, x_zero: Value | None = None, zero: Value | None = None, **placement: Any
) -> Value:
    g, one = at.graph, _one(at, EXACT)
    sums = conv(at, g.dequantize_linear(x, one, x_zero), g.dequantize_linear(filters, one, zero, axis=0), **placement)
    return g.cast(sums, to="int32")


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
    if _before_quantizing(at, x, scale, x_zero) is not None:
        x_scale, scale = scale, x_scale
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
    return _scaled_product(at, a, b, scale, zero_point, bias, [])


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
    """Both scales multiply the result, and the optimizer writes them in whichever order the model had."""
    b_scale_is_of_a = _before_quantizing(at, a, b_scale, a_zero) is not None
    if b_scale_is_of_a or (_is_one_number(at, b_scale) and not _is_one_number(at, a_scale)):
        a_scale, b_scale = b_scale, a_scale
    late = [] if _is_one_number(at, a_scale) else [a_scale]
    left = activations(at, a, _one(at, at.dtype(a_scale)) if late else a_scale, a_zero)
    return _scaled_product(at, left, b, b_scale, b_zero, bias, late)


def _scaled_product(
    at: Site, left: Value, b: Value, scale: Value, zero_point: Value | None, bias: Value | None, late: list[Value]
) -> Value:
    """`late` are scales for the result. So is that of `b`, unless it is the same all down each column."""
    if not _is_by_column(at, scale, b):
        scale, late = _one(at, at.dtype(scale)), [*late, scale]
    if late and bias is not None:
        raise Unsupported("a bias beside scales that are not one for each column, as ONNX Runtime would scale it too")
    return at.biased(functools.reduce(at.graph.mul, late, left @ weights(at, b, scale, zero_point)), bias)


def _is_one_number(at: Site, scale: Value) -> bool:
    return at.known_sizes(scale) in ([], [1])


def _is_by_column(at: Site, scale: Value, b: Value) -> bool:
    sizes = at.known_sizes(scale)
    return sizes is not None and (len(sizes) < 2 or (len(sizes) == at.rank(b) and sizes[-2] == 1))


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
    refuse_any(channels_last=channels_last)
    if not placement:
        return global_pool("reduce_mean", at, x)
    g, out = at.graph, average_pool(at, x, **placement)
    may_hang_over = placement.get("ceil_mode") and "SAME" not in placement.get("auto_pad", "")
    if not (may_hang_over and placement.get("count_include_pad")):
        return out
    # Unlike AveragePool, this counts what hangs over the end as padding too.
    window = placement["kernel_shape"]
    zeros, axes = [0] * len(window), [*range(2, 2 + len(window))]
    longer = average_pool(at, g.pad(x, pads=zeros + window, axes=axes), **placement)
    return g.slice(longer, starts=zeros, ends=g.shape(out, start=2), axes=axes)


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

    def wide(value: Value) -> Value:
        return value if at.dtype(value) == "float32" else at.typed(at.cast(value, "float32"), "float32", at.rank(value))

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
    if scale is not None and zero_point is None:
        raise Unsupported("a scale for its result with no zero point")
    left, right = g.dequantize_linear(a, a_scale, a_zero), g.dequantize_linear(b, b_scale, b_zero, axis=1 - trans_b)
    term = None if bias is None else g.cast(bias, to="float32") * (a_scale * b_scale)
    out = g.gemm(left, right, term, alpha=alpha, beta=alpha, trans_a=bool(trans_a), trans_b=bool(trans_b))
    return out if scale is None else _requantized(at, out, scale, zero_point, a, 2)
