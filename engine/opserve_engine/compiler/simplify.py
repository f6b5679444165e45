"""Rewrites that make a graph smaller on any backend, and bring it to the forms that `patterns` looks for."""

from collections.abc import Hashable, Sequence

from ..ir import Node, Value
from ..ops.elementwise import ELEMENTWISE, mul
from ..ops.layout import EXPAND, RESHAPE, TRANSPOSE, broadcast_to, permute, swap, view_as
from ..ops.rules import common_shape
from .matching import number
from .rewrite import Rule, Uses, rewrite


def simplify(results: Sequence[Value]) -> list[Value]:
    return rewrite(results, _join_views, _broadcast_last, _plain_arithmetic, _repeats())


def _join_views(node: Node, uses: Uses) -> Value | None:
    if not node.primitive.view:
        return None
    [x], shape = node.inputs, node.out.shape
    inner = x.made_by(node.primitive)
    if node.primitive is RESHAPE:
        if inner or x.shape == shape:
            return view_as(inner.inputs[0] if inner else x, shape)
        return _matrix_transpose(x, node.out)
    if node.primitive is EXPAND and inner:
        return broadcast_to(inner.inputs[0], shape)
    if node.primitive is TRANSPOSE and inner:
        return permute(inner.inputs[0], [inner.attrs["perm"][axis] for axis in node.attrs["perm"]])
    return None


def _matrix_transpose(x: Value, out: Value) -> Value | None:
    """PyTorch swaps the last two axes by flattening the others, swapping and unflattening, which would copy."""
    swapped = x.made_by(TRANSPOSE)
    flattened = swapped and swapped.attrs["perm"] == (0, 2, 1) and swapped.inputs[0].made_by(RESHAPE)
    if not flattened or out.rank < 3:
        return None
    source: Value = flattened.inputs[0]
    kept = source.shape[-2:] == flattened.out.shape[-2:] and out.shape[-2:] == x.shape[-2:]
    return view_as(swap(source), out.shape) if kept else None


def _broadcast_last(node: Node, uses: Uses) -> Value | None:
    """Elementwise work is done before broadcasting, so a padding mask that is spread over all queries stays one row."""
    if not node.primitive.elementwise or not any(value.made_by(EXPAND) for value in node.inputs):
        return None
    inputs = [value.node.inputs[0] if value.made_by(EXPAND) else value for value in node.inputs]
    shape = common_shape(*(value.shape for value in inputs))
    assert shape is not None
    return broadcast_to(node.primitive(inputs, node.out.dtype, shape, **node.attrs), node.out.shape)


def _plain_arithmetic(node: Node, uses: Uses) -> Value | None:
    if node.primitive is ELEMENTWISE["pow"] and (exponent := number(node.inputs[1])) in (2, 3):
        x = node.inputs[0]
        return broadcast_to(mul(x, x) if exponent == 2 else mul(mul(x, x), x), node.out.shape)
    if node.primitive is ELEMENTWISE["mul"]:
        for x, factor in (node.inputs, node.inputs[::-1]):
            if number(factor) == 1:
                return broadcast_to(x, node.out.shape)
    return None


def _repeats() -> Rule:
    """A rule that computes equal nodes once."""
    seen: dict[Hashable, Node] = {}

    def rule(node: Node, uses: Uses) -> Sequence[Value] | None:
        inputs = tuple(value and (value.key or _sizes_of(value) or value) for value in node.inputs)
        first = seen.setdefault((node.primitive, inputs, node.out.dtype, node.out.shape, *node.attrs.items()), node)
        return None if first is node else first.outputs

    return rule


def _sizes_of(value: Value) -> Hashable:
    known = value.known
    return known is not None and known.dtype == object and (value.dtype, value.shape, *known.flat)
