"""Turns each primitive into kernel calls, or into a view."""

import math
from collections.abc import Sequence

from ..._native import BLOCK_FORMATS, MAP_FUNCTIONS, REDUCTIONS
from ...compiler.packing import SEGMENTED_ATTENTION
from ...core.ir import Node, Value
from ...core.sizes import Dim, Shape, larger, product, smaller
from ...ops.attention import ATTENTION, ATTENTION_BACKWARD
from ...ops.elementwise import ELEMENTWISE
from ...ops.indexing import GATHER, IOTA, SCATTER_ADD
from ...ops.layout import CONCAT, EXPAND, RESHAPE, SLICE, TRANSPOSE, UNSLICE
from ...ops.norms import NORM, NORM_BACKWARD, SOFTMAX
from ...ops.quantization import DEQUANTIZE_BLOCKS
from ...ops.reductions import CUM_SUM, REDUCE, TOP_K
from ...ops.rules import replaced
from ...ops.scatter import SCATTER, SCATTER_ELEMENTS
from ..fusions import ADD_NORM, ROTARY
from .activations import PIECEWISE
from .blocks import DEQUANTIZE_IN_EACH_CALL, PACK_BLOCKS, QUANTIZE_GROUPS
from .definitions import SCATTERED_AS
from .passes import FUSED_MATMUL
from .precisions import FORMAT_NUMBERS, INTEGER_MATMUL, QUANTIZE, QUANTIZE_WEIGHTS, ROUNDINGS
from .registry import LOWERINGS as LOWERINGS
from .registry import lowers
from .rounded_rows import HEADS_TOGETHER, MULTIPLY_QUANTIZE, round_in_latest_step
from .steps import Steps, rows_of
from .views import View

# Gradients that many tasks add to are summed in at most this many parts, and the parts in order. The count comes from
# the shapes alone, so the number of threads changes no bit.
PARTS = 16
# Past this much memory, attention makes do with as few as 4 parts.
PARTS_BYTES = 64 << 20


def _around(shape: Shape, first: int, last: int | None = None) -> Shape:
    """The sizes before, within and after the axes first..last."""
    end = (first if last is None else last) + 1
    return product(shape[:first]), product(shape[first:end]), product(shape[end:])


@lowers(RESHAPE)
def _reshape(steps: Steps, node: Node) -> None:
    x, shape = steps.view(node.inputs[0]), node.out.shape
    steps.views[node.out] = x.reshaped(shape) or steps.dense(x, shape)


@lowers(TRANSPOSE)
def _transpose(steps: Steps, node: Node) -> None:
    steps.views[node.out] = steps.view(node.inputs[0]).permuted(node.attrs["perm"])


@lowers(EXPAND)
def _expand(steps: Steps, node: Node) -> None:
    steps.views[node.out] = steps.view(node.inputs[0]).broadcast(node.out.shape)


@lowers(SLICE)
def _slice(steps: Steps, node: Node) -> None:
    steps.views[node.out] = steps.view(node.inputs[0]).sliced(node.out.shape, **node.attrs)


@lowers(UNSLICE)
def _unslice(steps: Steps, node: Node) -> None:
    part = steps.view(node.inputs[0])
    steps.copy(part, steps.zero(steps.allocate(node.out)).sliced(part.shape, **node.attrs))


@lowers(CONCAT)
def _concat(steps: Steps, node: Node) -> None:
    out, axis, rank = steps.allocate(node.out), node.attrs["axis"], node.out.rank
    start: Dim = 0
    for part in node.inputs:
        steps.copy(steps.view(part), out.sliced(part.shape, replaced((0,) * rank, axis, start), (1,) * rank))
        start += part.shape[axis]


@lowers(*ELEMENTWISE.values(), *PIECEWISE.values())
def _elementwise(steps: Steps, node: Node) -> None:
    steps.map(node.primitive.name, steps.allocate(node.out), [steps.view(x) for x in node.inputs], **node.attrs)


@lowers(IOTA)
def _iota(steps: Steps, node: Node) -> None:
    steps.call("iota", [steps.allocate(node.out)], [])


@lowers(GATHER, SCATTER_ADD)
def _gather(steps: Steps, node: Node) -> None:
    x, indices = node.inputs
    gathers = node.primitive is GATHER
    whole = _around(x.shape if gathers else node.out.shape, node.attrs["axis"])
    picked = replaced(whole, 1, indices.count)
    inputs = [steps.dense(x, whole if gathers else picked), steps.dense(indices, (indices.count,))]
    out = steps.allocate(node.out, picked if gathers else whole)
    steps.call(node.primitive.name, [out if gathers else steps.zero(out)], inputs)


@lowers(SCATTER)
def _scatter(steps: Steps, node: Node) -> None:
    x, updates, indices = node.inputs
    inputs = [steps.dense(updates, (1, *updates.shape)), steps.dense(indices)]
    out = steps.copy(steps.view(x), steps.allocate(node.out, (1, *x.shape)))
    steps.call("scatter_add", [out], inputs, REDUCTIONS.index(node.attrs["kind"]))


@lowers(SCATTER_ELEMENTS)
def _scatter_elements(steps: Steps, node: Node) -> None:
    (x, updates, indices), kind = node.inputs, SCATTERED_AS[node.attrs["reduction"]]
    whole, picked = (_around(value.shape, node.attrs["along"]) for value in (x, indices))
    places = steps.view(indices)
    if places.dtype != "int64":
        places = steps.copy(places, steps.scratch("int64", places.shape))
    inputs = [steps.dense(x, whole), steps.dense(updates, picked), steps.dense(places, picked)]
    steps.call("scatter_elements", [steps.allocate(node.out, whole)], inputs, REDUCTIONS.index(kind) if kind else -1)


def _combine(steps: Steps, kind: str, x: View, out: Value) -> None:
    """Reduces the middle one of three axes."""
    steps.call("reduce", [steps.allocate(out, replaced(x.shape, 1))], [x], REDUCTIONS.index(kind))


@lowers(REDUCE)
def _reduce(steps: Steps, node: Node) -> None:
    x, axes = steps.view(node.inputs[0]), node.attrs["axes"]
    # Kept axes that lie between reduced ones move to the front, so that the reduced ones are adjacent.
    order = sorted(range(len(x.shape)), key=lambda axis: 1 if axis in axes else 0 if axis < axes[-1] else 2)
    moved = x.permuted(order)
    shape = _around(moved.shape, order.index(axes[0]), order.index(axes[-1]))
    _combine(steps, node.attrs["kind"], steps.dense(moved, shape), node.out)


@lowers(CUM_SUM)
def _cum_sum(steps: Steps, node: Node) -> None:
    shape = _around(node.out.shape, node.attrs["axis"])
    x = steps.dense(node.inputs[0], shape)
    steps.call("cum_sum", [steps.allocate(node.out, shape)], [x], node.attrs["exclusive"], node.attrs["reverse"])


@lowers(TOP_K)
def _top_k(steps: Steps, node: Node) -> None:
    x = steps.dense(node.inputs[0], rows_of(node.inputs[0]))
    steps.call("top_k", [steps.allocate(out, rows_of(out)) for out in node.outputs], [x], node.attrs["largest"])


def _product_parameters(node: Node) -> tuple[int, int]:
    return MAP_FUNCTIONS.index(node.attrs["activation"] or "cast"), FORMAT_NUMBERS[node.attrs["format"]]


@lowers(FUSED_MATMUL)
def _matmul(steps: Steps, node: Node) -> None:
    a, b, bias, residual = node.inputs
    shape, is_strided = node.out.shape, node.attrs["format"].startswith("strided")
    added = steps.optional(residual, shape)
    inputs = [
        steps.view(a),
        steps.view(b).broadcast(shape[:-2] + b.shape[-2:]) if is_strided else steps.dense(b),
        bias and steps.dense(bias),
        added and steps.with_adjacent_columns(added),
    ]
    steps.call("matmul", [steps.allocate(node.out)], inputs, *_product_parameters(node))
    if not is_strided:
        steps.fetch_early(inputs[1])


@lowers(INTEGER_MATMUL)
def _integer_matmul(steps: Steps, node: Node) -> None:
    a, b, bias, residual = node.inputs
    added = steps.optional(residual, node.out.shape)
    inputs = [steps.dense(a, rows_of(a)), steps.dense(b), bias and steps.dense(bias), added and steps.as_rows(added)]
    out = steps.allocate(node.out, rows_of(node.out))
    steps.call("integer_matmul", [out], inputs, *_product_parameters(node), node.attrs["depth"])
    round_in_latest_step(steps, node)
    steps.fetch_early(inputs[1])


@lowers(QUANTIZE, MULTIPLY_QUANTIZE, QUANTIZE_WEIGHTS)
def _quantize(steps: Steps, node: Node) -> None:
    (x, factors, *other), is_weight = node.inputs, node.primitive is QUANTIZE_WEIGHTS
    lines = [steps.view(y).permuted((1, 0)) if is_weight else steps.as_rows(steps.view(y)) for y in (x, *other)]
    inputs = [lines[0], steps.optional(factors), *lines[1:]]
    out = steps.allocate(node.out, rows_of(node.out))
    steps.call("quantize", [out], inputs, FORMAT_NUMBERS[node.attrs["format"]], is_weight)


@lowers(QUANTIZE_GROUPS)
def _quantize_groups(steps: Steps, node: Node) -> None:
    rows, out = steps.as_rows(steps.view(node.inputs[0])), steps.allocate(node.out, rows_of(node.out))
    steps.call("quantize_groups", [out], [rows], FORMAT_NUMBERS[node.attrs["format"]])


@lowers(PACK_BLOCKS)
def _pack_blocks(steps: Steps, node: Node) -> None:
    stored = steps.dense(node.inputs[0])
    steps.call("pack_blocks", [steps.allocate(node.out)], [stored], FORMAT_NUMBERS[node.attrs["format"]])


@lowers(DEQUANTIZE_BLOCKS, DEQUANTIZE_IN_EACH_CALL)
def _dequantize_blocks(steps: Steps, node: Node) -> None:
    block = BLOCK_FORMATS[format := node.attrs["format"]]
    blocks = node.out.count // block.values
    x, out = steps.dense(node.inputs[0], (blocks, block.bytes)), steps.allocate(node.out, (blocks, block.values))
    steps.call("dequantize_blocks", [out], [x], FORMAT_NUMBERS[format])


@lowers(SOFTMAX)
def _softmax(steps: Steps, node: Node) -> None:
    rows = rows_of(node.out)
    steps.call("softmax", [steps.allocate(node.out, rows)], [steps.dense(node.inputs[0], rows)], node.attrs["log"])


@lowers(NORM, ADD_NORM)
def _norm(steps: Steps, node: Node) -> None:
    x, gain, bias, *residual = node.inputs
    rows = rows_of(x)
    inputs = [steps.dense(x, rows), gain and steps.dense(gain), bias and steps.dense(bias)]
    inputs += [steps.dense(value, rows) for value in residual]
    parameters = float(node.attrs["epsilon"]), node.attrs["centered"], steps.used(node.out)
    steps.call("norm", [steps.allocate(node.out, rows)], inputs, *parameters)
    round_in_latest_step(steps, node)


def _in_parts(steps: Steps, value: Value, parts: Dim) -> View:
    """Memory for a result that a kernel gives as `parts` terms. `_add_parts` must follow."""
    shape = (parts, *value.shape)
    return steps.allocate(value, shape) if parts == 1 else steps.scratch(value.dtype, shape)


def _add_parts(steps: Steps, values: Sequence[Value], views: Sequence[View | None]) -> None:
    for value, view in zip(values, views, strict=True):
        if view and view.shape[0] != 1:
            _combine(steps, "sum", steps.dense(view, (1, view.shape[0], value.count)), value)


@lowers(NORM_BACKWARD)
def _norm_backward(steps: Steps, node: Node) -> None:
    (x, gain, grad), (d_x, *sums) = node.inputs, node.outputs
    rows = rows_of(x)
    parts = larger(smaller((rows[0] + 15) // 16, PARTS), 1)
    terms = [_in_parts(steps, value, parts) if steps.used(value) else None for value in sums]
    inputs = [steps.dense(x, rows), gain and steps.dense(gain), steps.dense(grad, rows)]
    parameters = float(node.attrs["epsilon"]), node.attrs["centered"], parts
    steps.call("norm_backward", [steps.allocate(d_x, rows), *terms], inputs, *parameters)
    _add_parts(steps, sums, terms)


def _attention_arguments(steps: Steps, node: Node) -> tuple[list[View | None], list[float]]:
    q, k, v, mask, key_mask, key_lengths, bias = node.inputs[:7]
    scores, attrs = (*q.shape[:3], k.shape[2]), node.attrs

    def by_pair(value: Value | None) -> View | None:
        if value and node.primitive is SEGMENTED_ATTENTION and value.shape[2] != 1:  # so it is not packed
            return steps.optional(value, (node.inputs[7].shape[0], q.shape[1], attrs["longest"], attrs["longest"]))
        return steps.optional(value, scores)

    inputs = [*map(steps.view, (q, k, v)), by_pair(mask), by_pair(key_mask), steps.optional(key_lengths), by_pair(bias)]
    scale = math.nan if attrs["scale"] is None else float(attrs["scale"])
    window = attrs["left"], attrs["right"], attrs["bottom_right"]
    return inputs, [scale, float(attrs["softcap"]), *window, ROUNDINGS.index(attrs.get("rounding"))]


@lowers(ATTENTION, SEGMENTED_ATTENTION)
def _attention(steps: Steps, node: Node) -> None:
    inputs, parameters = _attention_arguments(steps, node)
    inputs += [steps.dense(segments) for segments in node.inputs[7:]]
    outputs: list[View | None] = [None] * 3
    if "rounds_for" in node.attrs:
        rows = steps.scratch(node.out.dtype, tuple(node.out.shape[axis] for axis in HEADS_TOGETHER))
        outputs[0] = rows.permuted(HEADS_TOGETHER)
    else:
        for index, value in enumerate(node.outputs):
            outputs[index] = steps.allocate_for_reader(value) if index == 0 or steps.used(value) else None
    steps.call("attention", outputs, inputs, *parameters, node.attrs.get("longest", 0))
    round_in_latest_step(steps, node)


@lowers(ATTENTION_BACKWARD)
def _attention_backward(steps: Steps, node: Node) -> None:
    inputs, parameters = _attention_arguments(steps, node)
    inputs += [steps.optional(value) for value in node.inputs[7:]]
    d_q, d_k, d_v, d_bias = node.outputs
    # With few key heads the queries are shared out too, so that even one head keeps every thread busy.
    parts = larger(smaller((d_q.shape[2] + 127) // 128, PARTS // larger(product(d_k.shape[:2]), 1)), 1)
    parts = smaller(parts, larger(PARTS_BYTES // larger(d_k.nbytes + d_v.nbytes, 1), 4))
    terms: list[View | None] = [_in_parts(steps, value, parts) for value in (d_k, d_v)]
    terms.append(_in_parts(steps, d_bias, parts if d_bias.shape[2] == 1 else 1) if steps.used(d_bias) else None)
    if terms[2]:
        steps.zero(terms[2])
    steps.call("attention_backward", [steps.allocate_for_reader(d_q), *terms], inputs, *parameters)
    _add_parts(steps, (d_k, d_v, d_bias), terms)


@lowers(ROTARY)
def _rotary(steps: Steps, node: Node) -> None:
    shape = (*node.out.shape[:-1], node.inputs[0].shape[-1])
    inputs = [steps.with_adjacent_columns(steps.view(x)).broadcast(shape) for x in node.inputs]
    steps.call("rotary", [steps.allocate(node.out)], inputs)
