"""Ops that write elements by position into a copy of a tensor: the inverses of the gathers."""

from typing import Literal, TypeAlias

from ..core.ir import Node, Primitive, Value, scalar, sizes_constant
from ..core.sizes import product, same_shape, show
from ..core.tensors import FLOATS
from .elementwise import add, convert, div, equal, mod, mul, only, sub, where, widened
from .indexing import axis_of_elements, element_positions, gather, positions, slices_and_positions
from .layout import MATRIX, concat, filled, view_as
from .record import Data, Index, op
from .rules import mismatch

Reduction: TypeAlias = Literal["none", "add", "mul", "max", "min", "mean"]


def _gradient(node: Node, grad: Value) -> list[Value | None]:
    (x, updates, indices), kind = node.inputs, node.attrs["kind"]
    wide = widened(grad)

    def count(in_x: Value, in_updates: Value) -> Value:
        return _combined("sum", convert(in_x, wide.dtype), convert(in_updates, wide.dtype), indices)

    if kind == "sum":
        grads = [wide, gather(wide, indices)]
    elif kind == "prod":  # the product of the others, without dividing by a zero
        x_zero, update_zero = (equal(value, scalar(0, x.dtype)) for value in (x, updates))
        one = scalar(1, wide.dtype)
        x_safe, update_safe = where(x_zero, one, widened(x)), where(update_zero, one, widened(updates))
        zeros, total = count(x_zero, update_zero), mul(wide, _combined("prod", x_safe, update_safe, indices))
        grads = [
            only(equal(zeros, convert(x_zero, wide.dtype)), div(total, x_safe)),
            only(
                equal(gather(zeros, indices), convert(update_zero, wide.dtype)),
                div(gather(total, indices), update_safe),
            ),
        ]
    else:  # equal extremes share the gradient
        x_wins, update_wins = equal(x, node.out), equal(updates, gather(node.out, indices))
        share = div(wide, count(x_wins, update_wins))
        grads = [only(x_wins, share), only(update_wins, gather(share, indices))]
    return [*(convert(value, grad.dtype) for value in grads), None]


# (x [rows, width], updates [count, width], indices [count]) -> x with each update combined into its row by the
# reduction `kind`, in order. x is floating or int64.
SCATTER = Primitive("scatter", _gradient, lambda node: node.out.count + node.inputs[1].count)


def _combined(kind: str, x: Value, updates: Value, indices: Value) -> Value:
    dtype = x.dtype if x.dtype in FLOATS else "int64"
    return convert(SCATTER([convert(x, dtype), convert(updates, dtype), indices], dtype, x.shape, kind=kind), x.dtype)


def _scatter(x: Value, updates: Value, indices: Value, reduction: Reduction) -> Value:
    """Along the first axis of `x`."""
    rows, width, count = x.shape[0], product(x.shape[1:]), indices.count
    x, updates, indices = view_as(x, (rows, width)), view_as(updates, (count, width)), view_as(indices, (count,))
    if reduction == "mean":
        wide = widened(x) if x.dtype in FLOATS else convert(x, "int64")
        sums = _combined("sum", wide, convert(updates, wide.dtype), indices)
        counts = _combined("sum", filled(1, wide.dtype, (rows, 1)), filled(1, wide.dtype, (count, 1)), indices)
        return convert(div(sums if x.dtype in FLOATS else sub(sums, mod(sums, counts)), counts), x.dtype)
    if reduction != "none":
        kinds = {"add": "max", "mul": "min"} if x.dtype == "bool" else {"add": "sum", "mul": "prod"}
        return _combined(kinds.get(reduction, reduction), x, updates, indices)
    # Each row is read from the last of those that claim its place, which is the same on every device.
    claims = add(positions(count, 1), sizes_constant(rows))
    sources = _combined("max", positions(rows, 1), claims, indices)
    return gather(concat([x, updates], axis=0), view_as(sources, (rows,)))


def _by_flat_positions(node: Node) -> Value:
    (x, updates, indices), attrs = node.inputs, node.attrs
    places = element_positions(x, indices, attrs["along"])
    return view_as(_scatter(view_as(x, (x.count,)), updates, places, attrs["reduction"]), x.shape)


# (x, updates, indices) -> as the op has it, `along` an axis
SCATTER_ELEMENTS = Primitive("scatter_elements", flops=SCATTER.flops, definition=_by_flat_positions)


@op({"x": MATRIX, "indices": [[2], [0]], "updates": [[7], [8]], "axis": 1}, family="indexing")
def scatter_elements(x: Data, indices: Index, updates: Data, *, axis: int = 0, reduction: Reduction = "none") -> Value:
    """`x` with each update written where `gather_elements` would read it, or combined with what is there by
    `reduction`. Of several updates written to one place, the last stays. A "mean" of integers is rounded down."""
    if not same_shape(indices.shape, updates.shape):
        raise mismatch("updates must have the shape of indices", indices=indices, updates=updates)
    along = axis_of_elements(x, indices, axis)
    return SCATTER_ELEMENTS([x, updates, indices], x.dtype, x.shape, along=along, reduction=reduction)


@op({"x": MATRIX, "indices": [[0, 2], [1, 0]], "updates": [7, 8]}, family="indexing")
def scatter_nd(x: Data, indices: Index, updates: Data, *, reduction: Reduction = "none") -> Value:
    """`x` with each slice of `updates` written where `gather_nd` would read it, or combined with what is there by
    `reduction`. Of several slices written to one place, the last stays."""
    slices, places = slices_and_positions(x, indices)
    if not same_shape(updates.shape, shape := places.shape + slices.shape[1:]):
        raise mismatch(f"updates must be {show(shape)}, a slice of x for each coordinate", x=x, updates=updates)
    return view_as(_scatter(slices, updates, places, reduction), x.shape)
