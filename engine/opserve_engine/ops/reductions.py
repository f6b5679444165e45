"""Ops that combine or rank the elements along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opserve.errors import Invalid

from ..core.ir import Node, Primitive, Value, scalar, sizes_constant
from ..core.sizes import Shape, Undecided, at_most, product, show
from .elementwise import absolute, add, convert, div, equal, exp, less, log, mul, only, sqrt, sub, where, widened
from .indexing import flat_positions, scatter_add
from .layout import MATRIX, broadcast_to, flip, swap, view_as
from .record import Count, Counts, Data, Float, Number, Output, op
from .rules import axis_index, axis_indices, replaced

EXAMPLE = {"x": MATRIX, "axes": [1]}


def _reduce_gradient(node: Node, grad: Value) -> list[Value]:
    [x], kind, axes = node.inputs, node.attrs["kind"], node.attrs["axes"]
    if kind == "mean":
        count = sizes_constant(product(x.shape[axis] for axis in axes))
        grad = convert(div(widened(grad), convert(count, widened(grad).dtype)), x.dtype)
    elif kind in ("max", "min"):  # equal extremes share the gradient
        hits, wide = equal(x, node.out), widened(grad)
        grad = only(hits, convert(div(wide, reduce("sum", convert(hits, wide.dtype), axes)), x.dtype))
    elif kind == "prod":  # the product of the others, without dividing by a zero
        is_zero = equal(x, scalar(0, x.dtype))
        zeros, safe = convert(is_zero, "int64"), where(is_zero, scalar(1, x.dtype), x)
        grad = only(equal(reduce("sum", zeros, axes), zeros), mul(grad, div(reduce("prod", safe, axes), safe)))
    return [broadcast_to(grad, x.shape)]


def _reduce_sizes(node: Node, x: Any) -> Any:
    combine: Any = {"sum": np.sum, "prod": np.prod}.get(node.attrs["kind"])
    if combine is None:
        raise Undecided
    return combine(x, axis=node.attrs["axes"], keepdims=True)


def _cum_sum_gradient(node: Node, grad: Value) -> list[Value]:
    return [cum_sum(grad, **node.attrs | {"reverse": not node.attrs["reverse"]})]


def _top_k_gradient(node: Node, grad: Value, _: None) -> list[Value]:
    [x] = node.inputs
    positions = flat_positions(x.shape, node.outputs[1], x.rank - 1)
    return [view_as(scatter_add(grad, positions, (x.count,), 0), x.shape)]


# The reduced axes stay, with size 1.
REDUCE = Primitive("reduce", _reduce_gradient, on_sizes=_reduce_sizes)
CUM_SUM = Primitive("cum_sum", _cum_sum_gradient)
# Along the last axis, sorted.
TOP_K = Primitive("top_k", _top_k_gradient, lambda node: 8 * node.inputs[0].count)


def reduce(kind: str, x: Value, axes: Sequence[int]) -> Value:
    if not axes:
        return x
    shape = [1 if axis in axes else dim for axis, dim in enumerate(x.shape)]
    return REDUCE([x], x.dtype, shape, kind=kind, axes=tuple(sorted(axes)))


def sum_to(x: Value, shape: Shape) -> Value:
    """Undoes broadcasting: sums `x` over the axes along which a tensor of this shape was repeated."""
    padded = (1,) * (x.rank - len(shape)) + shape
    return view_as(reduce("sum", x, [axis for axis in range(x.rank) if padded[axis] == 1 != x.shape[axis]]), shape)


def _define(name: str, doc: str, takes: Any, formula: Callable[[Value, list[int]], Value]) -> None:
    def function(
        x: takes, *, axes: Counts | None = None, keepdims: bool = True, noop_with_empty_axes: bool = False
    ) -> Value:
        picked = axis_indices(axes or ([] if noop_with_empty_axes else range(x.rank)), x.rank)
        out = convert(formula(x, picked), x.dtype)
        return out if keepdims else view_as(out, [dim for axis, dim in enumerate(x.shape) if axis not in picked])

    function.__doc__ = f"{doc} over `axes`, by default all of them."
    op(EXAMPLE, name=f"reduce_{name}")(function)


def _sum_square(x: Value, axes: list[int]) -> Value:
    wide = widened(x)
    return reduce("sum", mul(wide, wide), axes)


def _length(x: Value, axes: list[int]) -> Value:
    # Going around the root of zero gives a zero vector a zero gradient, not NaN.
    squares = _sum_square(x, axes)
    zero = scalar(0, squares.dtype)
    is_zero = equal(squares, zero)
    return where(is_zero, zero, sqrt(where(is_zero, scalar(1, squares.dtype), squares)))


def _log_sum_exp(x: Value, axes: list[int]) -> Value:
    wide = widened(x)
    peak = reduce("max", wide, axes)
    peak = only(less(absolute(peak), scalar(math.inf, wide.dtype)), peak)
    return add(log(reduce("sum", exp(sub(wide, peak)), axes)), peak)


_define("sum", "The sum", Number, lambda x, axes: reduce("sum", x, axes))
_define("mean", "The mean", Number, lambda x, axes: reduce("mean", x, axes))
_define("prod", "The product", Number, lambda x, axes: reduce("prod", x, axes))
_define("max", "The largest element", Data, lambda x, axes: reduce("max", x, axes))
_define("min", "The smallest element", Data, lambda x, axes: reduce("min", x, axes))
_define("l1", "The sum of absolute values", Number, lambda x, axes: reduce("sum", absolute(x), axes))
_define("l2", "The Euclidean length", Float, _length)
_define("sum_square", "The sum of squares", Number, _sum_square)
_define("log_sum", "The logarithm of the sum", Float, lambda x, axes: log(reduce("sum", widened(x), axes)))
_define("log_sum_exp", "The logarithm of the sum of exponentials", Float, _log_sum_exp)


@op({"x": MATRIX, "axis": 1})
def cum_sum(x: Number, *, axis: Count, exclusive: bool = False, reverse: bool = False) -> Value:
    """Running sums along `axis`. `exclusive` leaves each element out of its own sum."""
    return CUM_SUM([x], x.dtype, x.shape, axis=axis_index(axis, x.rank), exclusive=exclusive, reverse=reverse)


@op({"x": [3, 9, 4, 7], "k": 2}, indices=Output())
def top_k(x: Number, *, k: Count, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    """The `k` largest or smallest elements along `axis`, always in order, and their int64 `indices`. The earlier of
    equal elements comes first, and NaN counts as the largest."""
    along = axis_index(axis, x.rank)
    if not (at_most(0, k) and at_most(k, x.shape[along])):
        raise Invalid(f"k must be from 0 to the size of axis {axis}, but is {k} and x is {show(x.shape)}", "k")
    rows = swap(x, along)
    shape = (*rows.shape[:-1], k)
    values, indices = TOP_K.emit([rows], [(x.dtype, shape), ("int64", shape)], largest=largest)
    return swap(values, along), swap(indices, along)


def _arg_extreme(x: Value, axis: int, keepdims: bool, last: bool, largest: bool) -> Value:
    along = axis_index(axis, x.rank)
    if not at_most(1, x.shape[along]):
        raise Invalid(f"axis {axis} must not be empty, but x is {show(x.shape)}", "x")
    _, index = top_k(flip(x, along) if last else x, k=1, axis=along, largest=largest)
    if last:
        index = sub(sizes_constant(x.shape[along] - 1), index)
    return index if keepdims else view_as(index, replaced(x.shape, along))


@op({"x": MATRIX, "axis": 1}, differentiable=False)
def arg_max(x: Number, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
    """The int64 index of the largest element along `axis`. NaN counts as the largest."""
    return _arg_extreme(x, axis, keepdims, select_last_index, largest=True)


@op({"x": MATRIX, "axis": 1}, differentiable=False)
def arg_min(x: Number, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Value:
    """The int64 index of the smallest element along `axis`. NaN counts as the largest."""
    return _arg_extreme(x, axis, keepdims, select_last_index, largest=False)
