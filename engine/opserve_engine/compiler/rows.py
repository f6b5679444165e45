"""Proves that each row of a graph's results depends on that row of its inputs alone, which dynamic batching needs.

The number of rows is a named size, so a value's shape shows which axis holds them. Every node must carry that axis from
its inputs to its results without working along it. A value that has no such axis is then the same in every batch.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from opserve.context import checkpoint

from ..core.ir import Node, Value, schedule
from ..core.messages import quoted
from ..core.sizes import Dim, Size, exact_quotient, mentions, never_negative, product, show
from ..ops.attention import ATTENTION
from ..ops.distances import DISTANCE_BIAS
from ..ops.elementwise import ELEMENTWISE
from ..ops.experts import EXPERT_MATMUL
from ..ops.indexing import GATHER, IOTA
from ..ops.layout import CONCAT, EXPAND, RESHAPE, SLICE, TRANSPOSE, inverse, permute, view_as
from ..ops.norms import NORM, SOFTMAX
from ..ops.products import MATMUL
from ..ops.quantization import DEQUANTIZE_BLOCKS
from ..ops.recurrent import CAUSAL_CONV, DELTA_RULE
from ..ops.reductions import CUM_SUM, REDUCE, TOP_K, reduce
from ..ops.windows import WINDOWS
from .matching import holds_size, working_axes
from .rewrite import Uses, rewrite

# For each axis of an input, the axis of the result that it becomes, or None if the node works along it.
AxisMap: TypeAlias = Sequence[int | None]


class Unproved(Exception):
    """Says which node or output stands in the way of a proof."""


class Rows(NamedTuple):
    """Where a value keeps its rows. A reshape may have merged them with other axes: index i along `axis` then belongs
    to row i // inner, modulo the number of rows."""

    axis: int
    inner: Dim = 1


class Offsets(NamedTuple):
    """Indices that are `stride` times the number of their row, plus something from 0 to `largest`. That is how a
    lookup within each row is spelt, once the rows are flattened."""

    stride: Dim
    largest: Dim


def prove_rows_independent(inputs: Iterable[Value], results: Sequence[Value], batch: Size) -> None:
    """Raises `Unproved` unless they are. The inputs have `batch` on axis 0 and on no other."""
    proof = _Proof(inputs, batch)
    for node in schedule(results):
        checkpoint()
        if reason := proof.objection(node):
            raise Unproved(f"{node.origin} {reason}")
    for value in results:
        if proof.rows.get(value) != Rows(0) or value.shape[0] != batch or proof.numbers_rows(value):
            raise Unproved(f"the output {quoted(value.name)} ({show(value.shape)}) is not made row by row")


def fix_order_of_sums(results: Sequence[Value], length: Dim | None) -> list[Value]:
    """Rearranges the reductions whose order, and so whose rounding, would follow the batch's size or its length."""

    def rule(node: Node, uses: Uses) -> Value | None:
        if node.primitive is not REDUCE:
            return None
        [x], axes = node.inputs, node.attrs["axes"]
        # Padding must come after every real term, not between them.
        reduced = sorted(axes, key=lambda axis: x.shape[axis] != length)
        # The kernel sums a last axis in another order, and an axis is last when those after it have size 1.
        after = [dim for dim in x.shape[axes[-1] + 1 :] if dim != 1]
        if tuple(reduced) == axes and not (after and all(isinstance(dim, Size) for dim in after)):
            return None
        kept = [axis for axis in range(x.rank) if axis not in axes]
        return view_as(reduce(node.attrs["kind"], permute(x, kept + reduced), range(len(kept), x.rank)), node.out.shape)

    return rewrite(results, rule)


class _Proof:
    def __init__(self, inputs: Iterable[Value], batch: Size) -> None:
        self._batch = batch
        self.rows = dict.fromkeys(inputs, Rows(0))
        self._offsets: dict[Value, Offsets] = {}

    def numbers_rows(self, value: Value) -> bool:
        return value in self._offsets and self._offsets[value].stride != 0

    def objection(self, node: Node) -> str | None:
        batch, inputs = self._batch, [value for value in node.inputs if value]
        offsets = self._find_offsets(node)
        if offsets:
            self._offsets[node.out] = offsets
        if any(holds_size(value, batch) for value in inputs) or (
            mentions(tuple(node.attrs.values()), batch) and not self.numbers_rows(node.out)
        ):
            return "computes with the number of rows"
        if not offsets and any(map(self.numbers_rows, inputs)) and not self._looks_within_rows(node):
            return "computes with a row's place in the batch"
        if not any(value in self.rows for value in inputs) and not mentions([x.shape for x in node.outputs], batch):
            return None
        for value in node.outputs:
            axes = [axis for axis, dim in enumerate(value.shape) if mentions(dim, batch)]
            if len(axes) != 1 or not (rows := self._carried(node, axes[0])):
                return "works across rows"
            self.rows[value] = rows
        return None

    def _carried(self, node: Node, axis: int) -> Rows | None:
        """Where the result keeps its rows, if they are those of the inputs."""
        dim = node.out.shape[axis]
        each = exact_quotient(dim, self._batch)
        if each is None or mentions(each, self._batch):
            return None
        if node.primitive is IOTA:
            return Rows(0) if each == 1 else None
        if node.primitive is RESHAPE:
            return self._reshaped(node, axis, each)
        if node.primitive is EXPAND and node.inputs[0] not in self.rows:
            return Rows(axis, each)
        maps = axis_maps(node)
        if maps is None:
            return None
        found = set()
        for value, becomes in list(zip(node.inputs, maps, strict=False))[self._looks_within_rows(node) :]:
            if rows := self.rows.get(value):
                if becomes[rows.axis] != axis or value.shape[rows.axis] != dim:
                    return None
                found.add(Rows(axis, rows.inner))
            elif value and axis in becomes and value.shape[becomes.index(axis)] != 1:
                return None  # it is only assumed to be as long as the batch, and each row would get a part of its own
        return found.pop() if len(found) == 1 else None

    def _reshaped(self, node: Node, axis: int, each: Dim) -> Rows | None:
        """Rows must lie as far apart in row-major order as they did."""
        [x], after = node.inputs, product(node.out.shape[axis + 1 :])
        if not (rows := self.rows.get(x)):
            return None
        stride = rows.inner * product(x.shape[rows.axis + 1 :])
        for inner in (each, 1, exact_quotient(stride, after)):
            if inner is not None and inner * after == stride and exact_quotient(each, inner) is not None:
                return Rows(axis, inner)
        return None

    def _looks_within_rows(self, node: Node) -> bool:
        if node.primitive is not GATHER or not self.numbers_rows(node.inputs[1]):
            return False
        (x, indices), axis = node.inputs, node.attrs["axis"]
        stride, largest = self._offsets[indices]
        flattened = self.rows.get(x) == Rows(axis, stride) and x.shape[axis] == self._batch * stride
        return flattened and never_negative(stride - 1 - largest)

    def _find_offsets(self, node: Node) -> Offsets | None:
        if node.out.dtype != "int64":
            return None
        primitive, batch = node.primitive, self._batch
        if primitive is IOTA:
            return Offsets(1, 0) if node.out.shape[0] == batch else Offsets(0, node.out.shape[0] - 1)
        known = [self._offsets.get(value) or _of_number(value) for value in node.inputs if value]
        a, b = known[0], known[-1]
        if primitive is ELEMENTWISE["checked_index"]:
            if self.numbers_rows(node.inputs[0]):
                return a if a == Offsets(1, 0) and node.attrs["size"] == batch else None
            return Offsets(0, node.attrs["size"] - 1)
        if not (a and b):
            return None
        if primitive is ELEMENTWISE["add"]:
            return Offsets(a.stride + b.stride, a.largest + b.largest)
        if primitive is ELEMENTWISE["mul"]:
            for offsets, factor in ((a, _of_number(node.inputs[1])), (b, _of_number(node.inputs[0]))):
                if factor:
                    return Offsets(offsets.stride * factor.largest, offsets.largest * factor.largest)
        return a if primitive in (RESHAPE, TRANSPOSE, EXPAND) else None


def _of_number(value: Value) -> Offsets | None:
    known = value.known
    is_number = known is not None and known.size == 1 and value.dtype == "int64" and never_negative(known.item())
    return Offsets(0, known.item()) if known is not None and is_number else None


def axis_maps(node: Node) -> Sequence[AxisMap] | None:
    """One for each input, or None for a primitive of which nothing is proved."""
    primitive, rank = node.primitive, node.out.rank
    if primitive.elementwise or primitive is EXPAND:
        return [range(rank - value.rank, rank) for value in node.inputs]
    if primitive is TRANSPOSE:
        return [inverse(node.attrs["perm"])]
    if primitive is GATHER:
        axis, end = node.attrs["axis"], node.attrs["axis"] + node.inputs[1].rank
        return [[*range(axis), None, *range(end, rank)], range(axis, end)]
    if primitive is WINDOWS:
        return [[0, *[None] * (rank - 3), rank - 1]]
    if primitive is MATMUL:
        return [[*range(rank - 1), None], [*range(node.inputs[1].rank - 2), None, rank - 1]]
    if primitive is EXPERT_MATMUL:
        return [[*range(rank - 1), None], [None, None, None], range(rank - 1)]
    if primitive is DISTANCE_BIAS:
        return [(0, 1, None, None)] * 2 + [(1, None, None)] * 2
    if primitive is ATTENTION:
        by_query = (0, 1, 2 if node.attrs["left"] < 0 and node.attrs["right"] < 0 else None, None)
        by_key = (0, 1, None, None)
        return [by_query, by_key, by_key, by_query, by_query, (0,), by_query]
    if primitive is CAUSAL_CONV:
        return [(0, None, 2), (None, 2)]
    if primitive is DELTA_RULE:
        return [(0, *[None] * (value.rank - 1)) if value else () for value in node.inputs]
    if primitive in (SLICE, CONCAT, REDUCE, CUM_SUM, TOP_K, SOFTMAX, NORM, DEQUANTIZE_BLOCKS):
        worked = working_axes(node)
        kept = [None if axis in worked else axis for axis in range(rank)]
        return [kept, [None], [None]] if primitive is NORM else [kept] * len(node.inputs)
    return None
