"""Converters for ONNX's ops. Most have a twin among ours, with the same attributes.

Mul and Gather are in quantized.py, since they may be the last step of a quantized product or lookup.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import wire
from .._graph import Value
from .converter import CONVERTERS, Converter, Site, converts
from .tensors import Unsupported, dtype_name

# Our names for the inputs, and the ops that take them. Where older opsets have an attribute, it has the same name.
_TWINS = {
    "x": "Abs ArgMax ArgMin Ceil Cos Erf Exp Flatten Floor Gelu IsInf IsNaN LeakyRelu Log LpNormalization Neg "
    "Not Reciprocal Relu Round Shape Sigmoid Sign Sin Size Softplus Sqrt Swish Tanh Transpose",
    "a b": "Add And Div Equal Greater GreaterOrEqual Less LessOrEqual MatMul Mod Or Sub Xor",
    "x axes": "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare Squeeze Unsqueeze",
    "x indices": "GatherElements GatherND",
    "x indices updates": "ScatterElements ScatterND",
    "x pads constant_value axes": "Pad",
    "x shape": "Expand Reshape",
    "x k": "TopK Trilu",
    "x axis": "CumSum",
    "x repeats": "Tile",
    "x min max": "Clip",
    "x starts ends axes steps": "Slice",
    "condition a b": "Where",
    "x cos_cache sin_cache position_ids": "RotaryEmbedding",
}
_ONE_WORD = {"IsNaN": "is_nan", "MatMul": "matmul"}


def snake_case(name: str) -> str:
    return _ONE_WORD.get(name) or re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()


def _twin(op: str, names: Sequence[str]) -> Converter:
    def convert(at: Site, *inputs: Value | None, **attrs: Any) -> list[Value]:
        if len(inputs) > len(names):
            raise Unsupported(f"{len(inputs)} inputs")
        given = {name: value for name, value in zip(names, inputs, strict=False) if value is not None}
        return at.graph.node(op, given, attrs, len(at.outputs))

    return convert


CONVERTERS.update(
    (op_type, _twin(snake_case(op_type), names.split())) for names, ops in _TWINS.items() for op_type in ops.split()
)


@converts("Max")
def _max(at: Site, *inputs: Value) -> Value:
    return functools.reduce(at.graph.max, inputs)


@converts("Min")
def _min(at: Site, *inputs: Value) -> Value:
    return functools.reduce(at.graph.min, inputs)


@converts("Sum")
def _sum(at: Site, *inputs: Value) -> Value:
    return functools.reduce(at.graph.add, inputs)


@converts("Mean")
def _mean(at: Site, *inputs: Value) -> Value:
    return _sum(at, *inputs) / len(inputs)


@converts("Pow")
def _pow(at: Site, base: Value, exponent: Value) -> Value:
    dtype = at.dtype(base)
    if _holds(dtype, at, exponent):
        return at.graph.pow(base, at.cast(exponent, dtype))
    wide = "float64" if "float" in dtype + at.dtype(exponent) else "int64"
    power = at.graph.pow(at.cast(base, wide), at.cast(exponent, wide))
    return power if wide == dtype else at.graph.cast(power, to=dtype)


def _holds(dtype: str, at: Site, exponent: Value) -> bool:
    """Whether an exponent is the same in the base's dtype. In float16, for one, 2049 becomes even."""
    if at.dtype(exponent) == dtype:
        return True
    if exponent not in at.constants or ("float" in at.dtype(exponent) and "float" not in dtype):
        return False
    known = at.constants[exponent]
    with np.errstate(all="ignore"):
        return bool(known.astype(wire.DTYPES[dtype]).tolist() == known.tolist())


# `saturate` and `round_mode` concern only 8-bit floats.
@converts("Cast")
def _cast(at: Site, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    out = at.cast(x, dtype := dtype_name(to))
    if x in at.constants and at.constants[x].size <= wire.MAX_RANK and dtype in ("float32", "float64"):
        at.constants[out] = at.constants[x].astype(dtype)  # as the float16 converter leaves a Resize's scales
    return out


@converts("Identity")
def _identity(at: Site, x: Value) -> Value:
    out = at.graph.identity(x)
    if x in at.constants:  # PyTorch stores equal constants once
        at.constants[out] = at.constants[x]
    return out


@converts("CastLike")
def _cast_like(at: Site, x: Value, target: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return at.cast(x, at.dtype(target))


@converts("Concat")
def _concat(at: Site, *parts: Value, axis: int) -> Value:
    return at.graph.concat(list(parts), axis=axis)


@converts("Split")
def _split(at: Site, x: Value, sizes: Value | None = None, **attrs: Any) -> list[Value]:
    if sizes is None and "split" not in attrs:
        attrs["num_outputs"] = len(at.outputs)
    return at.graph.node("split", {"x": x} if sizes is None else {"x": x, "split": sizes}, attrs, len(at.outputs))


@converts("ConstantOfShape")
def _constant_of_shape(at: Site, shape: Value, *, value: wire.Array | None = None) -> Value:
    return at.graph.expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape=shape)


@converts("Range")
def _range(at: Site, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    g, dtype = at.graph, at.dtype(start)
    if "float" not in dtype:
        return g.range(start=start, limit=limit, delta=delta, dtype=dtype)
    wide = dtype if dtype == "float64" else dtype_name(stash_type)
    start, limit, delta = (at.cast(value, wide) for value in (start, limit, delta))
    count = g.relu(g.cast(g.ceil((limit - start) / delta), to="int64"))
    return g.cast(start + g.range(limit=count, dtype=wide) * delta, to=dtype)


@converts("OneHot")
def _one_hot(at: Site, indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    return at.graph.one_hot(at.cast(indices, "int64"), values=values, depth=at.cast(depth, "int64"), axis=axis)


@converts("Dropout")
def _dropout(
    at: Site, x: Value, share: Value | None = None, training: Value | None = None, *, ratio: float = 0, seed: int = 0
) -> list[Value | None]:
    if training is not None and at.constants.get(training, True):
        raise Unsupported("training mode")
    return [x, at.graph.expand(True, shape=at.graph.shape(x)) if at.wants(1) else None]


@converts("Gemm")
def _gemm(
    at: Site, a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, trans_a: int, trans_b: int
) -> Value:
    g, c = at.graph, c if beta else None
    if at.version < 29 or at.rank(a) == 2:
        return g.gemm(a, b, c, alpha=alpha, beta=beta, trans_a=bool(trans_a), trans_b=bool(trans_b))
    product = g.matmul(a, b, transpose_a=bool(trans_a), transpose_b=bool(trans_b)) * alpha
    return product if c is None else product + c * beta


def softmax(at: Site, x: Value, *, axis: int = -1, opset: int | None = None, op: str = "softmax") -> Value:
    g = at.graph
    if (opset or at.version) >= 13 or axis == -1:
        return g.node(op, {"x": x}, {"axis": axis})[0]
    # Older opsets take all the axes from `axis` on as one.
    return g.reshape(g.node(op, {"x": g.flatten(x, axis=axis)})[0], shape=g.shape(x), allowzero=True)


CONVERTERS["Softmax"] = softmax
CONVERTERS["LogSoftmax"] = functools.partial(softmax, op="log_softmax")


def axes_from(at: Site, x: Value, axis: int) -> list[int] | Value:
    if axis < 0:
        return list(range(max(axis, -wire.MAX_RANK - 1), 0))
    return at.graph.range(start=axis, limit=at.graph.size(at.graph.shape(x)))


@converts("LayerNormalization")
def _layer_norm(
    at: Site, x: Value, gain: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int
) -> list[Value]:
    g, axes = at.graph, axes_from(at, x, axis)
    out = g.layer_norm(x, gain, bias, axes=axes, epsilon=epsilon)
    if not any(at.outputs[1:]):
        return [out]
    wide = at.cast(x, dtype_name(stash_type))
    mean = g.reduce_mean(wide, axes=axes)
    centered = wide - mean
    return [out, mean, 1 / g.sqrt(g.reduce_mean(centered * centered, axes=axes) + epsilon)]


@converts("RMSNormalization")
def _rms_norm(at: Site, x: Value, gain: Value, *, axis: int, epsilon: float, stash_type: int) -> Value:
    g, axes = at.graph, axes_from(at, x, axis)
    if at.dtype(x) == at.dtype(gain):
        return g.rms_norm(x, gain, axes=axes, epsilon=epsilon)
    return g.cast_like(g.rms_norm(x, axes=axes, epsilon=epsilon), gain) * gain
