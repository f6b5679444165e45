"""Ops that move or re-read elements without changing them. Most are views, and cost nothing."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from opserve.errors import Invalid

from ..core.ir import Node, Primitive, Value, scalar
from ..core.sizes import Dim, Size, at_most, fixed, larger, note_guess, product, same, same_shape, show, smaller
from .record import Count, Counts, Data, op
from .rules import axis_index, axis_indices, common_shape, mismatch, replaced, require_sizes

MATRIX = [[1, 2, 3], [4, 5, 6]]


def _view(name: str, gradient: Any, on_sizes: Any) -> Primitive:
    return Primitive(name, gradient, lambda node: 0, on_sizes, view=True)


def _slice_sizes(node: Node, x: Any) -> Any:
    ranges = zip(node.attrs["starts"], node.attrs["steps"], node.out.shape, strict=True)
    return x[np.ix_(*(fixed(start) + step * np.arange(fixed(count)) for start, step, count in ranges))]


def _concat_gradient(node: Node, grad: Value) -> list[Value]:
    axis, parts = node.attrs["axis"], []
    start: Dim = 0
    for part in node.inputs:
        parts.append(narrow(grad, axis, start, part.shape[axis]))
        start += part.shape[axis]
    return parts


RESHAPE = _view(
    "reshape", lambda node, grad: [view_as(grad, node.inputs[0].shape)], lambda node, x: x.reshape(node.out.shape)
)
TRANSPOSE = _view(
    "transpose",
    lambda node, grad: [permute(grad, inverse(node.attrs["perm"]))],
    lambda node, x: x.transpose(node.attrs["perm"]),
)
EXPAND = _view("expand", lambda node, grad: [grad], lambda node, x: np.broadcast_to(x, node.out.shape))
SLICE = _view(
    "slice", lambda node, grad: [UNSLICE([grad], grad.dtype, node.inputs[0].shape, **node.attrs)], _slice_sizes
)
# Zeros, but for the slice that holds its input.
UNSLICE: Primitive = Primitive(
    "slice_backward", lambda node, grad: [SLICE([grad], grad.dtype, node.inputs[0].shape, **node.attrs)]
)
CONCAT = Primitive("concat", _concat_gradient, on_sizes=lambda node, *parts: np.concatenate(parts, node.attrs["axis"]))


def inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


def view_as(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else RESHAPE([x], x.dtype, shape)


def with_rank(x: Value, rank: int) -> Value:
    return view_as(x, (1,) * (rank - x.rank) + x.shape)


def permute(x: Value, perm: Sequence[int]) -> Value:
    if list(perm) == sorted(perm):
        return x
    return TRANSPOSE([x], x.dtype, [x.shape[axis] for axis in perm], perm=tuple(perm))


def swap(x: Value, a: int = -2, b: int = -1) -> Value:
    perm = list(range(x.rank))
    perm[a], perm[b] = perm[b], perm[a]
    return permute(x, perm)


def broadcast_to(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else EXPAND([x], x.dtype, shape)


def filled(number: float, dtype: str, shape: Sequence[Dim]) -> Value:
    return broadcast_to(scalar(number, dtype), shape)


def narrow(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    if start == 0 and step == 1 and count == x.shape[axis]:
        return x
    starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
    return SLICE([x], x.dtype, replaced(x.shape, axis, count), starts=starts, steps=steps)


def flip(x: Value, axis: int) -> Value:
    return narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


@op({"x": MATRIX})
def identity(x: Data) -> Value:
    """`x` itself."""
    return x


@op({"x": MATRIX, "shape": [3, -1]})
def reshape(x: Data, *, shape: Counts, allowzero: bool = False) -> Value:
    """The same elements in another shape. One size may be -1 (whatever fits), and a 0 keeps the size of `x` on that
    axis unless `allowzero`."""
    dims = list(shape)
    for axis, dim in enumerate(shape):
        keeps = not allowzero and axis < x.rank
        if keeps and dim == 0:
            dims[axis] = x.shape[axis]
        elif isinstance(dim, Size):
            at_most(1 if keeps and dim != x.shape[axis] else 0, dim)
    rest = [dim for dim in dims if dim != -1]
    if len(rest) < len(dims) - 1 or not all(at_most(0, dim) for dim in rest):
        raise Invalid(f"shape may hold one -1 and no other negative size, but is {show(shape)}", "shape")
    if -1 in dims and product(rest) != 0:
        dims[dims.index(-1)] = x.count // product(rest)
    if -1 in dims or not same(product(dims), x.count):
        raise Invalid(f"x is {show(x.shape)}, which does not fit the shape {show(shape)}", "shape")
    return view_as(x, dims)


@op({"x": MATRIX, "axis": 0})
def flatten(x: Data, *, axis: int = 1) -> Value:
    """A matrix whose rows are the axes before `axis`, and whose columns are the rest."""
    cut = axis if axis == x.rank else axis_index(axis, x.rank)
    return view_as(x, (product(x.shape[:cut]), product(x.shape[cut:])))


@op({"x": [[1, 2, 3]], "axes": [0]})
def squeeze(x: Data, *, axes: Counts | None = None) -> Value:
    """Removes axes of size 1: those in `axes`, or else all of them."""
    if axes is None:
        note_guess(*x.shape)
        axes = [axis for axis, dim in enumerate(x.shape) if dim != 0 and not at_most(2, dim)]
    dropped = axis_indices(axes, x.rank)
    if not all(same(x.shape[axis], 1) for axis in dropped):
        raise Invalid(f"axes {show(axes)} must have size 1, but x is {show(x.shape)}", "axes")
    return view_as(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@op({"x": [1, 2, 3], "axes": [0]})
def unsqueeze(x: Data, *, axes: Counts) -> Value:
    """Inserts axes of size 1, at these positions of the result."""
    rank, dims = x.rank + len(axes), iter(x.shape)
    added = set(axis_indices(axes, rank))
    return view_as(x, [1 if axis in added else next(dims) for axis in range(rank)])


@op({"x": MATRIX})
def transpose(x: Data, *, perm: list[int] | None = None) -> Value:
    """Reorders the axes: by `perm`, or else in reverse."""
    order = list(reversed(range(x.rank))) if perm is None else axis_indices(perm, x.rank, "perm")
    if len(order) != x.rank:
        raise Invalid(f"perm must name every axis, but is {perm} and x is {show(x.shape)}", "perm")
    return permute(x, order)


@op({"x": [1, 2, 3], "shape": [2, 3]})
def expand(x: Data, *, shape: Counts) -> Value:
    """`x` broadcast against `shape`."""
    require_sizes("shape", shape)
    target = common_shape(x.shape, tuple(shape))
    if target is None:
        raise Invalid(f"x must broadcast with the shape {show(shape)}, but is {show(x.shape)}", "shape")
    return broadcast_to(x, target)


@op({"x": MATRIX, "repeats": [1, 2]})
def tile(x: Data, *, repeats: Counts) -> Value:
    """Repeats `x` along each axis."""
    require_sizes("repeats", repeats)
    if len(repeats) != x.rank:
        raise Invalid(f"repeats needs one count an axis, but is {show(repeats)} and x is {show(x.shape)}", "repeats")
    for axis, times in enumerate(repeats):
        if times != 1:
            shape, before, rest = x.shape, product(x.shape[:axis]), product(x.shape[axis:])
            copies = broadcast_to(view_as(x, (before, 1, rest)), (before, times, rest))
            x = view_as(copies, replaced(shape, axis, times * shape[axis]))
    return x


def _clamped(index: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """A slice's start or end, counted from the front and brought within low..high."""
    if isinstance(index, Size):
        at_most(0, index)
        return index if at_most(index, high) else high
    if abs(index) >= 1 << 56:  # no axis is this long, so it means "to the end"
        return low if index < 0 and at_most(low, high) else high
    position = index + size if index < 0 else index
    # An axis is seldom shorter than a small index, and assuming so keeps `x[:, :1]` of a plain size.
    if isinstance(size, Size) and abs(index) <= 4:
        at_most(low, position)
        at_most(position, high)
        return position
    return smaller(larger(position, low), high)


@op({"x": MATRIX, "starts": [1], "ends": [3], "axes": [1]}, name="slice")
def slice_(x: Data, *, starts: Counts, ends: Counts, axes: Counts | None = None, steps: Counts | None = None) -> Value:
    """Slices several axes, the first ones by default. Negative positions count from the end, and all are clamped."""
    picked = axis_indices(range(len(starts)) if axes is None else axes, x.rank)
    strides = [1] * len(starts) if steps is None else [fixed(step) for step in steps]
    if not len(starts) == len(ends) == len(picked) == len(strides):
        lengths = f"{len(starts)}, {len(ends)}, {len(picked)} and {len(strides)}"
        raise Invalid(f"starts, ends, axes and steps must be equally long, but have {lengths} items", "ends")
    if 0 in strides:
        raise Invalid(f"a step must not be 0, but steps is {strides}", "steps")
    for axis, start, end, step in zip(picked, starts, ends, strides, strict=True):
        size = x.shape[axis]
        last = size if step > 0 else size - 1
        first = _clamped(start, size, 0, last)
        stop = _clamped(end, size, 0 if step > 0 else -1, last)
        span = stop - first if step > 0 else first - stop
        count = (span + abs(step) - 1) // abs(step) if at_most(0, span) else 0
        if isinstance(count, int):
            note_guess(size, start, end)
        x = narrow(x, axis, first, count, 1 if count in (0, 1) else step)
    return x


@op({"x": [MATRIX, MATRIX], "axis": 0})
def concat(x: list[Data], *, axis: int) -> Value:
    """Joins a list of tensors along `axis`."""
    first = x[0]
    along = axis_index(axis, first.rank)
    for index, part in enumerate(x):
        if part.rank != first.rank or not same_shape(replaced(part.shape, along), replaced(first.shape, along)):
            rule = f"the shapes may differ only on axis {axis}"
            raise mismatch(rule, **{"x[0]": first, f"x[{index}]": part})
    if len(x) == 1:
        return first
    return CONCAT(x, first.dtype, replaced(first.shape, along, sum(part.shape[along] for part in x)), axis=along)


@op({"x": MATRIX, "axis": 1, "split": [1, 2]})
def split(
    x: Data,
    *,
    axis: int = 0,
    split: Counts | None = None,
    num_outputs: Annotated[int, Field(ge=1, le=4096)] | None = None,
) -> list[Value]:
    """Cuts `x` along `axis`, into the sizes in `split` or into `num_outputs` equal parts, the last maybe smaller."""
    along = axis_index(axis, x.rank)
    size = x.shape[along]
    if num_outputs is not None and split is None:
        each = (size + num_outputs - 1) // num_outputs
        split = [*[each] * (num_outputs - 1), size - each * (num_outputs - 1)]
    elif num_outputs is not None or not split:
        raise Invalid("give either split or num_outputs", "split")
    if not all(at_most(0, count) for count in split) or not same(sum(split), size):
        raise Invalid(f"x is {show(x.shape)}, and axis {axis} cannot be cut into {show(split)}", "split")
    parts: list[Value] = []
    start: Dim = 0
    for count in split:
        parts.append(narrow(x, along, start, count))
        start += count
    return parts


@op({"x": MATRIX, "pads": [0, 1, 0, 1]})
def pad(
    x: Data,
    constant_value: Data | None = None,
    *,
    pads: Counts,
    axes: Counts | None = None,
    mode: Literal["constant", "edge", "reflect", "wrap"] = "constant",
) -> Value:
    """Pads with `constant_value`, or zero, or by `mode` with elements of `x`. `pads` holds the count before each axis,
    then the count after each; a negative count cuts."""
    picked = axis_indices(range(x.rank) if axes is None else axes, x.rank)
    if len(pads) != 2 * len(picked):
        raise Invalid(f"pads needs two counts for each of {len(picked)} axes, but is {show(pads)}", "pads")
    if constant_value and not same(constant_value.count, 1):
        raise mismatch("constant_value must be one number", constant_value=constant_value)
    filler = view_as(constant_value, ()) if constant_value else scalar(0, x.dtype)
    for axis, *counts in zip(picked, pads, pads[len(picked) :], strict=False):
        length = x.shape[axis] + sum(counts)
        if not at_most(0, length):
            raise Invalid(f"pads {show(pads)} cut more than there is: x is {show(x.shape)}", "pads")
        added = [count if at_most(0, count) else 0 for count in counts]
        cut = added[0] - counts[0]
        before, after = (
            broadcast_to(filler, replaced(x.shape, axis, count))
            if mode == "constant" or count == 0
            else _margin(narrow(x, axis, cut, length - sum(added)), axis, count, mode, is_after)
            for count, is_after in zip(added, (False, True), strict=True)
        )
        x = concat([part for part in (before, x, after) if part is x or part.shape[axis] != 0], axis=axis)
        x = narrow(x, axis, cut, length)
    return x


def _margin(x: Value, axis: int, count: Dim, mode: str, is_after: bool) -> Value:
    size = x.shape[axis]
    if not at_most({"edge": 1, "reflect": count + 1, "wrap": count}[mode], size):
        raise Invalid(f'x is {show(x.shape)}, and axis {axis} is too short to pad by {count} in mode "{mode}"', "pads")
    if mode == "edge":
        return broadcast_to(narrow(x, axis, size - 1 if is_after else 0, 1), replaced(x.shape, axis, count))
    if mode == "reflect":
        return narrow(x, axis, size - 2 if is_after else count, count, -1)
    return narrow(x, axis, 0 if is_after else size - count, count)


@op({"then": [1, 2], "otherwise": MATRIX, "condition": 1}, name="if")
def if_(then: Data, otherwise: Data, *, condition: Count) -> Value:
    """`then` unless `condition` is 0, and else `otherwise`, which may have another shape. In a graph, nodes that only
    the other one needs are neither checked nor run."""
    return then if fixed(condition) else otherwise
