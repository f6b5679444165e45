"""Products with chosen experts.

Constant experts are held as one wide matrix, in any format that a plain product has. So while formats are chosen, their
product is spelt as a plain one by all experts, of which the chosen columns are picked. Then the two become one step.
"""

from collections.abc import Sequence

from ..._native import MAP_FUNCTIONS
from ...compiler.experts import parts_of, side_by_side
from ...compiler.fold import constant_results
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Primitive, Value, schedule
from ...core.sizes import Dim, product
from ...ops.experts import EXPERT_MATMUL, EXPERT_OUTER
from ...ops.layout import permute, view_as
from ...ops.products import MATMUL
from ...ops.quantization import DEQUANTIZE_BLOCKS
from .blocks import DEQUANTIZE_IN_EACH_CALL
from .passes import ACTIVATIONS
from .precisions import FORMAT_NUMBERS
from .registry import lowers
from .steps import Steps
from .views import View

# (a product by all `count` experts [..., 1 or k, count · N], experts [..., k]) -> [..., k, N].
_PICK = Primitive("pick", folds=False)
# activation(EXPERT_MATMUL), from (a, b, experts, more parts of b...). With a packed `format`, a and b are as a plain
# product over this `depth` has them. Otherwise b is in `parts_of` these `counts`.
GROUPED_MATMUL = Primitive("expert_matmul", flops=lambda node: node.out.count * 2 * node.attrs["depth"], folds=False)


def as_plain_products(results: Sequence[Value]) -> list[Value]:
    nodes = schedule(results)
    if not any(node.primitive is EXPERT_MATMUL for node in nodes):
        return list(results)
    constants, _ = constant_results(nodes)

    def rule(node: Node, uses: Uses) -> Value | None:
        if node.primitive is not EXPERT_MATMUL or node.inputs[1] not in constants or node.inputs[1].count == 0:
            return None
        a, b, experts = node.inputs
        if blocks := b.made_by(DEQUANTIZE_BLOCKS):
            floats = DEQUANTIZE_IN_EACH_CALL(blocks.inputs, b.dtype, b.shape, **blocks.attrs)
            return node.with_inputs([a, floats, experts]).out
        matrix = side_by_side(b)
        by_all = MATMUL([a, matrix], a.dtype, (*a.shape[:-1], matrix.shape[1]))
        return _PICK([by_all, experts], a.dtype, node.out.shape, **node.attrs)

    return rewrite(results, rule)


def group_by_expert(results: Sequence[Value]) -> list[Value]:
    if not any(node.primitive in (EXPERT_MATMUL, _PICK) for node in schedule(results)):
        return list(results)
    return rewrite(results, _grouped, _with_activation)


def _grouped(node: Node, uses: Uses) -> Value | None:
    def grouped(a: Value, b: Value, *more: Value, **attrs: object) -> Value:
        inputs = [a, b, node.inputs[-1], *more]
        return GROUPED_MATMUL(inputs, node.out.dtype, node.out.shape, **node.attrs, **attrs, activation=None)

    def strided(a: Value, stack: Value, format: str) -> Value:
        parts, counts, transposed = parts_of(stack)
        return grouped(a, *parts, format=format, depth=a.shape[-1], counts=tuple(counts), transposed=transposed)

    if node.primitive is EXPERT_MATMUL:
        return strided(node.inputs[0], node.inputs[1], "strided")
    if node.primitive is not _PICK:
        return None
    plain = node.inputs[0].node
    (a, b, *_), format = plain.inputs, plain.attrs["format"]
    if format.startswith("strided"):
        return strided(a, permute(view_as(b, (b.shape[0], node.attrs["count"], node.out.shape[-1])), (1, 0, 2)), format)
    return grouped(a, b, format=format, depth=plain.attrs.get("depth", a.shape[-1]))


def _with_activation(node: Node, uses: Uses) -> Value | None:
    own = node.inputs[0].made_by(GROUPED_MATMUL) if node.primitive in ACTIVATIONS else None
    if not own or uses[own.out] > 1 or own.attrs["activation"]:
        return None
    out: Value = own.with_inputs(own.inputs, activation=node.primitive.name).out
    out.name = None  # it now stands for the result of `node`
    return out


def _by_token(steps: Steps, value: Value, kept_axes: int) -> View:
    return steps.dense(value, (product(value.shape[:-kept_axes]), *value.shape[-kept_axes:]))


@lowers(GROUPED_MATMUL)
def _grouped_matmul(steps: Steps, node: Node) -> None:
    (a, b, experts, *more), attrs = node.inputs, node.attrs
    rows, chosen = _by_token(steps, a, 2), _by_token(steps, experts, 1)
    out = steps.allocate(node.out, (*chosen.shape, node.out.shape[-1]))
    activation = MAP_FUNCTIONS.index(attrs["activation"] or "cast")

    def multiply(weights: View, first: Dim, count: Dim) -> None:
        order = steps.scratch("int64", (2 * experts.count + count + 1,))
        parameters = activation, FORMAT_NUMBERS[attrs["format"]], attrs["depth"], attrs["count"], first
        steps.call("expert_matmul", [out, order], [rows, weights, chosen], *parameters)

    if "counts" not in attrs:
        multiply(steps.dense(b), 0, attrs["count"])
        steps.fetch_early(None)  # which of them are needed is not known before
        return
    first: Dim = 0
    for part, count in zip([b, *more], attrs["counts"], strict=True):
        depth, columns = attrs["depth"], out.shape[-1]
        shape = (count, columns, depth) if attrs["transposed"] else (count, depth, columns)
        matrices = steps.view(part).reshaped(shape) or steps.dense(part, shape)
        multiply(matrices.permuted((0, 2, 1)) if attrs["transposed"] else matrices, first, count)
        first += count


@lowers(EXPERT_OUTER)
def _expert_outer(steps: Steps, node: Node) -> None:
    (a, grad, experts), (count, depth, columns) = node.inputs, node.out.shape
    inputs = [_by_token(steps, a, 2), _by_token(steps, grad, 2), _by_token(steps, experts, 1)]
    order = steps.scratch("int64", (experts.count + count,))
    pairs = steps.scratch(a.dtype, (experts.count, depth + columns))
    steps.call("expert_outer", [steps.allocate(node.out), order, pairs], inputs)
