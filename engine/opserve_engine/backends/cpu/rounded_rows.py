"""Has the step that makes an integer product's rows round them too, while they are still in cache."""

from collections.abc import Sequence
from dataclasses import replace

from ...compiler.matching import operands
from ...compiler.rewrite import Uses, count_uses, rewrite
from ...core.ir import Node, Value, schedule
from ...ops.layout import RESHAPE, TRANSPOSE, view_as
from ...ops.norms import NORM
from ..fusions import ADD_NORM
from .precisions import FORMAT_NUMBERS, INTEGER_MATMUL, QUANTIZE
from .steps import Steps, rows_of
from .views import Buffer, View, row_major

# QUANTIZE of a product, from (x, factors?, other).
MULTIPLY_QUANTIZE = replace(QUANTIZE, name="mul+quantize")
# Attention makes [batch, heads, time, features], and a row holds all heads. This order is its own inverse.
HEADS_TOGETHER = (0, 2, 1, 3)


def round_rows_early(results: Sequence[Value]) -> list[Value]:
    """Such a step gets one more output, and the QUANTIZE that it stands in for as its `rounds_for`. This follows
    folding, so that the factors of that QUANTIZE are constants."""
    nodes = schedule(results)
    if not any(node.primitive is QUANTIZE for node in nodes):
        return list(results)
    counts = count_uses(nodes, results)
    rounds_for = {maker: node for node in nodes if node.primitive is QUANTIZE and (maker := _maker(node, counts))}
    absorbed, originals = set(rounds_for.values()), iter(nodes)

    def rule(node: Node, uses: Uses) -> Value | Sequence[Value] | None:
        if quantize := rounds_for.get(original := next(originals)):
            types = [*((out.dtype, out.shape) for out in node.outputs), ("int32", rows_of(quantize.out))]
            return node.primitive.emit(node.inputs, types, **node.attrs, rounds_for=quantize)
        if original in absorbed:
            return view_as(_made_through_views(node.inputs[0])[0].outputs[-1], node.out.shape)
        return _with_product(node, uses) if node.primitive is QUANTIZE else None

    return rewrite(results, rule)


def _made_through_views(value: Value) -> list[Node]:
    """The node that makes it, and then the reshapes and transposes in their order."""
    chain = []
    while value.node:
        chain.append(value.node)
        if value.node.primitive not in (RESHAPE, TRANSPOSE):
            break
        value = value.node.inputs[0]
    return chain[::-1]


def _maker(quantize: Node, uses: Uses) -> Node | None:
    """The step that can round in its place."""
    x, factors = quantize.inputs
    if not (chain := _made_through_views(x)) or (factors and factors.known is None):
        return None
    maker, *views = chain
    is_attention = maker.attrs.get("rounding") in ("int16", "int8")
    if maker.primitive not in (NORM, ADD_NORM):  # only they can give their floats as well
        is_product = maker.primitive is INTEGER_MATMUL and not maker.inputs[3]
        if not (is_attention or is_product) or any(uses[node.out] > 1 for node in chain):
            return None
    order = HEADS_TOGETHER if is_attention else range(maker.out.rank)
    shape = tuple(maker.out.shape[axis] for axis in order)
    seen: View | None = View(Buffer(0), x.dtype, shape, row_major(shape)).permuted(order)
    for node in views:
        is_transpose = node.primitive is TRANSPOSE
        seen = seen and (seen.permuted(node.attrs["perm"]) if is_transpose else seen.reshaped(node.out.shape))
    depth = shape[-1] * shape[-2] if is_attention else shape[-1]
    return maker if seen and seen.is_dense and depth == x.shape[-1] else None


def _with_product(quantize: Node, uses: Uses) -> Value | None:
    x, factors = quantize.inputs
    sides = operands(x, "mul")
    if not sides or uses[x] > 1 or any((side.dtype, side.shape) != (x.dtype, x.shape) for side in sides):
        return None
    return MULTIPLY_QUANTIZE([sides[0], factors, sides[1]], "int32", quantize.out.shape, **quantize.attrs)


def round_in_latest_step(steps: Steps, node: Node) -> None:
    """Adds what native/kernels/rounded_rows.h describes, if the node rounds its rows."""
    if quantize := node.attrs.get("rounds_for"):
        step = steps.steps[-1]
        step.outputs = [steps.allocate(node.outputs[-1]), *step.outputs]
        step.inputs = [steps.optional(quantize.inputs[1]), *step.inputs]
        step.parameters = [FORMAT_NUMBERS[quantize.attrs["format"]], *step.parameters]
