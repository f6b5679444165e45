"""Resampling by interpolation, one axis at a time: a gather of each result's neighbours, and their weighted sum."""

from typing import Annotated, Literal, TypeAlias

from opserve.errors import Invalid

from ..core.ir import Value, scalar, sizes_constant
from ..core.sizes import Dim, at_most, larger, same_shape, show
from ..core.tensors import FLOATS
from .elementwise import (
    absolute,
    add,
    and_,
    ceil,
    convert,
    div,
    floor,
    less,
    maximum,
    minimum,
    mul,
    neg,
    only,
    plus,
    sub,
    times,
    where,
    widened,
)
from .indexing import gather, positions
from .layout import filled, narrow, view_as
from .record import Counts, Data, Finite, Takes, op
from .reductions import reduce
from .rules import axis_indices, mismatch, replaced, require_sizes

Scales: TypeAlias = Annotated[Value, Takes("scales", FLOATS, "floating", shared=False)]
Alignment: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def _sources(size: Dim, count: Dim, scale: Value | None, alignment: Alignment) -> tuple[Value, Value]:
    """Where each of `count` results lies among `size` elements, and by what factor the axis grows."""
    dtype = scale.dtype if scale else "float64"
    old, new, place = (convert(x, dtype) for x in (sizes_constant(size), sizes_constant(count), positions(count)))

    def shrunk(x: Value) -> Value:
        return div(x, scale) if scale else div(mul(x, old), new)  # dividing last keeps whole numbers whole

    if alignment == "align_corners":
        source = div(mul(place, plus(old, -1)), maximum(plus(new, -1), scalar(1, dtype)))
    else:
        source = shrunk(place) if alignment == "asymmetric" else plus(shrunk(plus(place, 0.5)), -0.5)
    if alignment == "half_pixel_symmetric":
        source = add(source, times(sub(old, shrunk(new)), 0.5))
    if alignment == "pytorch_half_pixel":
        source = only(less(scalar(1, dtype), new), source)
    return source, scale or div(new, old)


def _rounded(source: Value, rounding: Rounding) -> Value:
    if rounding.startswith("round"):
        return ceil(plus(source, -0.5)) if rounding == "round_prefer_floor" else floor(plus(source, 0.5))
    return floor(source) if rounding == "floor" else ceil(source)


def _take(x: Value, places: Value, axis: int) -> Value:
    """Places past an edge read the element on that edge."""
    indices = maximum(convert(places, "int64"), sizes_constant(0))
    return gather(x, minimum(indices, sizes_constant(x.shape[axis] - 1)), axis=axis)


def _triangle(distance: Value) -> Value:
    return maximum(plus(neg(distance), 1), scalar(0, distance.dtype))


def _cubic(distance: Value, a: float) -> Value:
    """Keys' kernel, in factors: it is zero at 1 and at 2."""
    past_one, past_two = plus(distance, -1), plus(distance, -2)
    near = mul(past_one, plus(mul(plus(times(distance, a + 2), -1), distance), -1))
    far = times(mul(past_one, mul(past_two, past_two)), a)
    zero = scalar(0, distance.dtype)
    return where(less(past_one, zero), near, only(less(past_two, zero), far))


@op({"x": [[1, 2], [3, 4]], "sizes": [2, 4], "mode": "linear"}, family="windows")
def resize(
    x: Data,
    scales: Scales | None = None,
    *,
    sizes: Counts,
    axes: Counts | None = None,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Alignment = "half_pixel",
    nearest_mode: Rounding = "round_prefer_floor",
    cubic_coeff_a: Finite = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
) -> Value:
    """`x` interpolated to `sizes` along `axes`, by default all of them. Where the sizes were rounded from factors,
    `scales` holds those factors, which then place the results. Only "nearest" takes integers."""
    picked = axis_indices(range(x.rank) if axes is None else axes, x.rank)
    require_sizes("sizes", sizes)
    if len(sizes) != len(picked):
        raise Invalid(f"sizes needs one size for each of {len(picked)} axes, but is {show(sizes)}", "sizes")
    if scales and not same_shape(scales.shape, (len(picked),)):
        raise mismatch(f"scales must hold one factor for each of {len(picked)} axes", scales=scales)
    if mode != "nearest" and x.dtype not in FLOATS:
        raise Invalid(f'x must be floating for the mode "{mode}", but is {x.dtype}', "x")
    out = x if mode == "nearest" else widened(x)
    for index, (axis, count) in enumerate(zip(picked, sizes, strict=True)):
        size = x.shape[axis]
        if count == size and not scales:
            continue
        if not at_most(1, count):
            out = filled(0, out.dtype, replaced(out.shape, axis, 0))
            continue
        if not at_most(1, size):
            raise Invalid(f"an empty axis cannot grow, but x is {show(x.shape)} and sizes is {show(sizes)}", "x")
        scale = scales and widened(view_as(narrow(scales, 0, index, 1), ()))
        source, growth = _sources(size, count, scale, coordinate_transformation_mode)
        if mode == "nearest":
            out = _take(out, _rounded(source, nearest_mode), axis)
            continue
        # Against aliasing, the kernel is stretched by as much as the axis shrinks, which `count` shows within one.
        stretch = larger((size + count - 1) // count + bool(scales), 1) if antialias else 1
        reach, dtype = stretch * (1 if mode == "linear" else 2), source.dtype
        source = view_as(source, (count, 1))
        neighbours = add(floor(source), convert(add(positions(2 * reach), sizes_constant(1 - reach)), dtype))
        distance = absolute(sub(neighbours, source))
        if antialias:
            distance = mul(distance, minimum(growth, scalar(1, dtype)))
        weights = _triangle(distance) if mode == "linear" else _cubic(distance, cubic_coeff_a)
        if exclude_outside:
            end = convert(sizes_constant(size), dtype)
            weights = only(and_(less(scalar(-1, dtype), neighbours), less(neighbours, end)), weights)
        weights = convert(div(weights, reduce("sum", weights, [1])), out.dtype)
        terms = mul(_take(out, neighbours, axis), view_as(weights, weights.shape + (1,) * (x.rank - 1 - axis)))
        out = view_as(reduce("sum", terms, [axis + 1]), replaced(out.shape, axis, count))
    return convert(out, x.dtype)
