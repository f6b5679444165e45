"""Rewrites that make a graph smaller on any backend, and bring it to the forms that `patterns` looks for."""

from collections.abc import Hashable, Sequence
from functools import cache

from opserve.context import checkpoint

from ..core.ir import Node, Value
from ..core.sizes import Dim, Shape, at_most
from ..ops.attention import ATTENTION
from ..ops.elementwise import ELEMENTWISE, convert, mul
from ..ops.layout import CONCAT, EXPAND, RESHAPE, SLICE, TRANSPOSE, broadcast_to, permute, swap, view_as, with_rank
from ..ops.norms import SOFTMAX
from ..ops.rules import common_shape, replaced
from .matching import long_axes, number, operands, unexpanded
from .ramps import ramp_rule
from .rewrite import Rule, Uses, rewrite

# A pass does not look again at the nodes that its rules make. Exported masks take three or four.
MAX_PASSES = 6


def simplify(results: Sequence[Value]) -> list[Value]:
    rules = (_join_views, _broadcast_last, _plain_arithmetic, _softmax_in_place, _compact_masks)
    simpler = list(results)
    for _ in range(MAX_PASSES):
        before, simpler = simpler, rewrite(simpler, *rules, _parts_of_concats(), ramp_rule(), _common_subexpressions())
        if simpler == before:
            break
    return simpler


def _join_views(node: Node, uses: Uses) -> Value | None:
    if not node.primitive.view:
        return None
    [x], shape = node.inputs, node.out.shape
    inner = x.made_by(node.primitive)
    if node.primitive is RESHAPE:
        if inner or x.shape == shape:
            return view_as(inner.inputs[0] if inner else x, shape)
        return _matrix_transpose(x, node.out) or _reshape_first(x, node.out)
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


def _reshape_first(x: Value, out: Value) -> Value | None:
    """Axes of size 1 are added before a broadcast, and before an input becomes a mask."""
    pairs = long_axes(x.shape, out.shape)
    if pairs is None:
        return None
    if x.made_by(EXPAND):
        source = unexpanded(x)
        sizes = (1,) * (x.rank - source.rank) + source.shape
        shape = [sizes[pairs[axis]] if axis in pairs else 1 for axis in range(out.rank)]
        return broadcast_to(view_as(source, shape), out.shape)
    for source in operands(x, "cast"):
        if x.dtype == "bool" and not source.node:
            return convert(view_as(source, out.shape), "bool")
    return None


def _parts_of_concats() -> Rule:
    """A rule for one pass: a slice may be exactly one of the joined parts, as when coordinates are stacked and then
    taken apart."""

    @cache
    def parts_by_place(joined: Node) -> dict[tuple[Shape, Shape], Value]:
        axis, parts = joined.attrs["axis"], {}
        start: Dim = 0
        for part in joined.inputs:
            checkpoint()
            parts[replaced((0,) * part.rank, axis, start), part.shape] = part
            start += part.shape[axis]
        return parts

    def rule(node: Node, uses: Uses) -> Value | None:
        joined = node.inputs[0].made_by(CONCAT) if node.primitive is SLICE else None
        if not joined or set(node.attrs["steps"]) != {1}:
            return None
        return parts_by_place(joined).get((node.attrs["starts"], node.out.shape))

    return rule


def _softmax_in_place(node: Node, uses: Uses) -> Value | None:
    """Softmax before ONNX's opset 13 flattens the leading axes, which would hide an attention."""
    flattened = node.inputs[0].made_by(RESHAPE) if node.primitive is SOFTMAX else None
    if not flattened or (x := flattened.inputs[0]).shape[-1:] != node.out.shape[-1:]:
        return None
    return view_as(SOFTMAX([x], x.dtype, x.shape, **node.attrs), node.out.shape)


def _compact_masks(node: Node, uses: Uses) -> Sequence[Value] | None:
    """Attention broadcasts its masks and bias itself, and skips keys that one row of them hides from every query."""
    if node.primitive is not ATTENTION:
        return None
    q, k, v, mask, key_mask, key_lengths, bias = node.inputs
    mask, bias = (value and with_rank(unexpanded(value), 4) for value in (mask, bias))
    inputs = (q, k, v, None if mask and number(mask) == 1 else mask, key_mask, key_lengths, bias)
    return None if inputs == node.inputs else node.with_inputs(inputs).outputs


def _broadcast_last(node: Node, uses: Uses) -> Value | None:
    """Elementwise work is done before broadcasting, so a padding mask that is spread over all queries stays one row."""
    if not node.primitive.elementwise or not any(value.made_by(EXPAND) for value in node.inputs):
        return None
    inputs = [unexpanded(value) for value in node.inputs]
    shape = common_shape(*(value.shape for value in inputs))
    assert shape is not None
    # Where nothing would be computed, nothing may be: it could fail, or multiply a gradient of zero by a NaN.
    added = zip((1,) * (node.out.rank - len(shape)) + shape, node.out.shape, strict=True)
    if not all(at_most(1, dim) for before, dim in added if before == 1):
        return None
    return broadcast_to(node.primitive(inputs, node.out.dtype, shape, **node.attrs), node.out.shape)


def _plain_arithmetic(node: Node, uses: Uses) -> Value | None:
    if node.primitive is ELEMENTWISE["pow"] and (exponent := number(node.inputs[1])) in (2, 3):
        x = node.inputs[0]
        return broadcast_to(mul(x, x) if exponent == 2 else mul(mul(x, x), x), node.out.shape)
    if node.primitive is ELEMENTWISE["mul"] or (node.primitive is ELEMENTWISE["min"] and node.out.dtype == "bool"):
        for x, factor in (node.inputs, node.inputs[::-1]):
            if number(factor) == 1:
                return broadcast_to(x, node.out.shape)
    return None


def _common_subexpressions() -> Rule:
    """Common-subexpression elimination: a rule for one pass, which computes equal nodes once."""
    seen: dict[Hashable, Node] = {}

    def rule(node: Node, uses: Uses) -> Sequence[Value] | None:
        inputs = tuple(value and (value.key or _sizes_of(value) or value) for value in node.inputs)
        first = seen.setdefault((node.primitive, inputs, node.out.dtype, node.out.shape, *node.attrs.items()), node)
        return None if first is node else first.outputs

    return rule


def _sizes_of(value: Value) -> Hashable:
    known = value.known
    return known is not None and known.dtype == object and (value.dtype, value.shape, *known.flat)
