"""Fits a graph's dtypes to the kernels, which compute in float32, float64 or int64.

What a graph computes in float16 or bfloat16 is computed and kept in float32, and is rounded only by the op `cast` and
where it is an output. What already is a half stays one for as long as it is only moved, even past a cast to float32,
so weights keep their size.
"""

from collections.abc import Callable, Sequence
from functools import cache

from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Value
from ...core.origin import on_behalf_of
from ...core.tensors import FLOATS, HALVES
from ...ops.elementwise import ELEMENTWISE, convert
from ...ops.experts import EXPERT_MATMUL
from ...ops.indexing import GATHER
from ...ops.layout import CONCAT, EXPAND, TRANSPOSE, UNSLICE
from ...ops.products import MATMUL
from ...ops.reductions import CUM_SUM, TOP_K
from .passes import FUSED_MATMUL
from .precisions import QUANTIZE_WEIGHTS

_CAST = ELEMENTWISE["cast"]
# Other ops emit casts too, but only to give their result its dtype.
_ROUNDING_OPS = {"cast", "cast_like"}
_HELD_BY_FLOAT32 = HALVES | {"float32"}


def widen(results: Sequence[Value]) -> list[Value]:
    converted = cache(_converted)

    def rule(node: Node, uses: Uses) -> Value | Sequence[Value] | None:
        if node.primitive in (CUM_SUM, TOP_K) and node.out.dtype not in FLOATS:
            return _in_int64(node)
        if not any(value and value.dtype in HALVES for value in (*node.inputs, *node.outputs)):
            return None
        return _without_rounding(node) if node.primitive is _CAST else _in_float32(node, converted)

    outputs = []
    for wide, result in zip(rewrite(results, rule), results, strict=True):
        outputs.append(output := converted(wide, result.dtype) if wide.dtype != result.dtype else wide)
        if output is not wide:
            output.name = result.name
    return outputs


def _in_int64(node: Node) -> list[Value] | None:
    [x] = node.inputs
    if x.dtype == "int64":
        return None
    outputs = node.primitive.emit([_converted(x, "int64")], [("int64", y.shape) for y in node.outputs], **node.attrs)
    return [convert(new, old.dtype) for new, old in zip(outputs, node.outputs, strict=True)]


def _without_rounding(cast: Node) -> Value | None:
    x: Value = cast.inputs[0]
    if cast.out.dtype not in _HELD_BY_FLOAT32:
        return None
    if cast.out.dtype in HALVES and cast.origin.op in _ROUNDING_OPS:
        return x if x.dtype == cast.out.dtype else None
    return x if x.dtype in _HELD_BY_FLOAT32 else convert(x, "float32")


def _in_float32(node: Node, converted: Callable[[Value, str], Value]) -> Sequence[Value]:
    primitive, inputs = node.primitive, list(node.inputs)
    if primitive.view or primitive in (GATHER, CONCAT, UNSLICE):
        held = {value.dtype for value in inputs} & FLOATS
        return primitive.emit(inputs, [(held.pop() if len(held) == 1 else "float32", node.out.shape)], **node.attrs)
    # An elementwise kernel widens all of its operands as it reads them, and a product its weights.
    for index, value in enumerate(() if primitive.elementwise or primitive is QUANTIZE_WEIGHTS else inputs):
        if value and value.dtype in HALVES and not (primitive in (MATMUL, FUSED_MATMUL, EXPERT_MATMUL) and index == 1):
            inputs[index] = converted(value, "float32")
    types = [("float32" if value.dtype in HALVES else value.dtype, value.shape) for value in node.outputs]
    return primitive.emit(inputs, types, **node.attrs)


def _converted(value: Value, dtype: str) -> Value:
    """Converts beneath a broadcast or a transpose, where there is least to convert and it lies in order."""
    node = value.node
    if node and node.primitive in (EXPAND, TRANSPOSE):
        return node.primitive([convert(node.inputs[0], dtype)], dtype, value.shape, **node.attrs)
    return convert(value, dtype)


def round_in_place(results: Sequence[Value]) -> list[Value]:
    """An elementwise step whose result is only rounded stores the halves itself. This comes last, as `widen` would
    take that rounding for one that nobody asked for."""

    def rule(node: Node, uses: Uses) -> Value | None:
        if node.primitive is not _CAST or node.out.dtype not in HALVES:
            return None
        [x] = node.inputs
        if x.dtype != "float32" or uses[x] > 1 or not x.node or not x.node.primitive.elementwise:
            return None
        with on_behalf_of(x.node.origin):
            rounded: Value = x.node.primitive(x.node.inputs, node.out.dtype, x.shape, **x.node.attrs)
        return rounded

    return rewrite(results, rule)
