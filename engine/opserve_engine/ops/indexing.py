"""Ops that pick elements by position, and those that make positions and masks."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field

from opserve.errors import Invalid

from ..core.ir import Node, Primitive, Value, constant, scalar, sizes_constant
from ..core.sizes import Dim, Shape, at_most, fixed, product, same_shape
from ..core.tensors import DTypeName, Untyped
from .elementwise import add, checked_index, convert, equal, less, less_or_equal, mul, only, sub, where
from .layout import MATRIX, broadcast_to, narrow, view_as
from .record import Count, Counts, Data, Free, Index, Scalar, op
from .rules import axis_index, mismatch, replaced, require_sizes


def _gather_gradient(node: Node, grad: Value) -> list[Value | None]:
    x, indices = node.inputs
    return [scatter_add(grad, indices, x.shape, node.attrs["axis"]), None]


def _scatter_gradient(node: Node, grad: Value) -> list[Value | None]:
    return [gather(grad, node.inputs[1], **node.attrs), None]


def _gather_sizes(node: Node, x: Any, indices: Any) -> Any:
    return x.take(np.array([fixed(index) for index in indices.flat], int).reshape(indices.shape), node.attrs["axis"])


# Indices are int64, may count from the end, and are checked by the run.
GATHER = Primitive("gather", _gather_gradient, lambda node: node.out.count, _gather_sizes)
SCATTER_ADD = Primitive("scatter_add", _scatter_gradient)
# 0, 1, 2... as int64.
IOTA = Primitive("range", on_sizes=lambda node: list(range(node.out.shape[0])))


def scatter_add(updates: Value, indices: Value, shape: Shape, axis: int) -> Value:
    """Zeros of `shape`, with each update added where `gather` would have read it."""
    return SCATTER_ADD([updates, indices], updates.dtype, shape, axis=axis)


def positions(count: Dim, trailing_axes: int = 0) -> Value:
    """0 to count − 1, along an axis with that many axes of size 1 after it."""
    return view_as(IOTA([], "int64", (count,)), (count, *[1] * trailing_axes))


def row_major_position(shape: Shape, coordinates: list[Value]) -> Value:
    flat = coordinates[0]
    for dim, coordinate in zip(shape[1:], coordinates[1:], strict=False):
        flat = add(mul(flat, sizes_constant(dim)), coordinate)
    return flat


def flat_positions(shape: Shape, indices: Value, axis: int) -> Value:
    """For each index, the row-major position in `shape` of its own place, with `axis` replaced by the index."""
    places = [positions(dim, indices.rank - 1 - at) for at, dim in enumerate(indices.shape)]
    places[axis] = indices
    return row_major_position(shape, places)


@op({"x": MATRIX, "indices": [2, 0], "axis": 1})
def gather(x: Data, indices: Index, *, axis: int = 0) -> Value:
    """The slices of `x` at `indices` along `axis`, as in an embedding lookup. Negative indices count from the end, and
    one out of range is an error, unless the result is empty."""
    along = axis_index(axis, x.rank)
    return GATHER([x, convert(indices, "int64")], x.dtype, replaced(x.shape, along, *indices.shape), axis=along)


@op({"x": MATRIX, "indices": [[2], [0]], "axis": 1})
def gather_elements(x: Data, indices: Index, *, axis: int = 0) -> Value:
    """For each index, the element of `x` at the index's own place, with its position on `axis` replaced."""
    return gather(view_as(x, (x.count,)), element_positions(x, indices, axis))


def axis_of_elements(x: Value, indices: Value, axis: int) -> int:
    """`axis` counted from the front, if the indices can pick elements of `x` along it."""
    along = axis_index(axis, x.rank)
    if indices.rank != x.rank or not all(map(at_most, replaced(indices.shape, along), replaced(x.shape, along))):
        raise mismatch(f"indices must fit inside x on every axis but {axis}", x=x, indices=indices)
    return along


def element_positions(x: Value, indices: Value, axis: int) -> Value:
    """The row-major positions of the elements that `gather_elements` picks."""
    along = axis_of_elements(x, indices, axis)
    return flat_positions(x.shape, checked_index(indices, x.shape[along]), along)


@op({"x": MATRIX, "indices": [[0, 2], [1, 0]]})
def gather_nd(x: Data, indices: Index, *, batch_dims: Annotated[int, Field(ge=0)] = 0) -> Value:
    """The slices of `x` at the coordinates along the last axis of `indices`. The two share `batch_dims` axes."""
    return gather(*slices_and_positions(x, indices, batch_dims))


def slices_and_positions(x: Value, indices: Value, batch_dims: int = 0) -> tuple[Value, Value]:
    """`x` with the axes that the coordinates index joined into one, and each coordinate's position on that axis."""
    if indices.rank <= batch_dims or not same_shape(x.shape[:batch_dims], indices.shape[:batch_dims]):
        raise mismatch(f"indices must start with {batch_dims} axes of x and have one more", x=x, indices=indices)
    depth, lead = fixed(indices.shape[-1]), indices.shape[:-1]
    if not 1 <= depth <= x.rank - batch_dims:
        raise mismatch(f"a coordinate must have from 1 to {x.rank - batch_dims} numbers", x=x, indices=indices)
    coordinates = [positions(lead[axis], len(lead) - 1 - axis) for axis in range(batch_dims)] + [
        checked_index(view_as(narrow(indices, len(lead), at, 1), lead), x.shape[batch_dims + at]) for at in range(depth)
    ]
    indexed = len(coordinates)
    return view_as(x, (product(x.shape[:indexed]), *x.shape[indexed:])), row_major_position(x.shape, coordinates)


@op({"x": MATRIX, "upper": False})
def trilu(x: Data, *, k: Count = 0, upper: bool = True) -> Value:
    """Keeps the upper or lower triangle of the last two axes, from diagonal `k`, and zeroes the rest."""
    if x.rank < 2:
        raise mismatch("x must have at least two axes", x=x)
    diagonal, offset = sub(positions(x.shape[-1]), positions(x.shape[-2], 1)), _int64("k", k)
    return only(less_or_equal(offset, diagonal) if upper else less_or_equal(diagonal, offset), x)


@op({"indices": [0, 2], "depth": 3}, differentiable=False)
def one_hot(indices: Index, values: Data | None = None, *, depth: Count, axis: int = -1) -> Value:
    """A new axis of size `depth` that is `values[1]` at each index and `values[0]` elsewhere: by default float32 1 and
    0. Negative indices count from the end."""
    require_sizes("depth", [depth])
    if values and not same_shape(values.shape, (2,)):
        raise mismatch("values must be two numbers, off and on", values=values)
    along = axis_index(axis, indices.rank + 1)
    index = view_as(convert(indices, "int64"), (*indices.shape[:along], 1, *indices.shape[along:]))
    classes = positions(depth, indices.rank - along)
    hot = equal(add(index, only(less(index, scalar(0, "int64")), sizes_constant(depth))), classes)
    return where(hot, narrow(values, 0, 1, 1), narrow(values, 0, 0, 1)) if values else convert(hot, "float32")


@op({"x": MATRIX}, name="shape", differentiable=False)
def shape_of(x: Free, *, start: int = 0, end: int | None = None) -> Value:
    """The sizes of `x` from axis `start` up to `end`, as int64."""
    return sizes_constant(x.shape[start:end])


@op({"x": MATRIX}, differentiable=False)
def size(x: Free) -> Value:
    """The number of elements, as int64."""
    return sizes_constant(x.count)


@op({"shape": [2, 3], "value": 1}, differentiable=False)
def constant_of_shape(*, shape: Counts, value: Scalar = 0, dtype: DTypeName = "float32") -> Value:
    """A tensor filled with `value`."""
    require_sizes("shape", shape)
    return broadcast_to(constant(Untyped(np.array(value)).typed(dtype, "value")), shape)


@op({"limit": 5}, name="range", differentiable=False)
def range_(*, start: Count = 0, limit: Count, delta: Count = 1, dtype: DTypeName = "int64") -> Value:
    """The whole numbers from `start` up to but not including `limit`, in steps of `delta`."""
    step = fixed(delta)
    if step == 0:
        raise Invalid("delta must not be 0", "delta")
    span = limit - start if step > 0 else start - limit
    out = positions((span + abs(step) - 1) // abs(step) if at_most(0, span) else 0)
    if step != 1:
        out = mul(out, _int64("delta", step))
    return convert(out if start == 0 else add(out, _int64("start", start)), dtype)


def _int64(attr: str, number: Dim) -> Value:
    if isinstance(number, int) and not -(1 << 63) <= number < 1 << 63:
        raise Invalid(f"{attr} must fit in int64, but is {number}", attr)
    return sizes_constant(number)
