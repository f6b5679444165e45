"""Convolution and pooling, which slide a window over the axes of [batch, channels, ...] after the second.

One primitive lays each window out as a row, with the channels last, and a product or a reduction does the rest. So
constant filters are weights like any others: packed once, and held in the graph's precision.
"""

import math
from collections.abc import Sequence
from functools import reduce as fold
from typing import Annotated, Literal, NamedTuple, TypeAlias

import numpy as np
from pydantic import Field

from opserve.errors import Invalid

from ..core.ir import Node, Primitive, Value, scalar, sizes_constant
from ..core.sizes import Dim, Shape, at_most, larger, product, same, same_shape, show
from ..core.tensors import FLOATS
from .elementwise import add, and_, convert, div, less, less_or_equal, mul, where, widened
from .indexing import gather, positions, row_major_position
from .layout import concat, filled, narrow, permute, swap, view_as
from .products import matmul
from .record import Float, Number, op
from .reductions import reduce
from .rules import mismatch, require_rank

Lengths: TypeAlias = list[Annotated[int, Field(ge=1, lt=1 << 31)]]
Pads: TypeAlias = list[Annotated[int, Field(ge=0, lt=1 << 31)]]
AutoPad: TypeAlias = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]

SIGNAL = [[[1, 2, 3, 4]]]
# Up to this many groups each get a product of their own, whose filters can be packed. More share a batched one.
_MOST_SEPARATE_GROUPS = 32


class Slide(NamedTuple):
    """How the window moves along one axis."""

    size: Dim
    taps: Dim
    stride: int
    dilation: int
    before: Dim
    after: Dim
    windows: Dim
    ceil_mode: bool

    @property
    def overhangs(self) -> bool:
        return self.before != 0 or self.after != 0 or self.ceil_mode


def _slides(
    x: Value,
    kernel: Shape,
    strides: Lengths | None,
    pads: Pads | None,
    dilations: Lengths | None,
    auto_pad: AutoPad,
    ceil_mode: bool = False,
) -> list[Slide]:
    require_rank("[batch, channels] and one to three more axes", 3, 4, 5, x=x)
    axes = x.rank - 2
    for name, given, each in (
        ("kernel_shape", kernel, 1),
        ("strides", strides, 1),
        ("pads", pads, 2),
        ("dilations", dilations, 1),
    ):
        if given is not None and len(given) != each * axes:
            raise Invalid(f"{name} must have {each * axes} items, as x is {show(x.shape)}, but is {show(given)}", name)
    if auto_pad != "NOTSET" and any(pads or ()):
        raise Invalid("give either pads or auto_pad", "pads")
    slides = []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], kernel, strict=True)):
        stride, dilation = (given[axis] if given else 1 for given in (strides, dilations))
        span = (taps - 1) * dilation + 1
        before: Dim = pads[axis] if pads else 0
        after: Dim = pads[axes + axis] if pads else 0
        if auto_pad.startswith("SAME"):
            count = (size + stride - 1) // stride
            total = larger((count - 1) * stride + span - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        else:
            count = (size + before + after - span + stride + (stride - 1) * ceil_mode) // stride
            if ceil_mode and not _starts_inside(count, stride, size + before, span - after):
                count -= 1
        if not (at_most(1, taps) and at_most(1, count)):
            raise Invalid(f"a window of {show(kernel)} does not fit in x, which is {show(x.shape)}", "x")
        slides.append(Slide(size, taps, stride, dilation, before, after, count, ceil_mode))
    return slides


def _starts_inside(count: Dim, stride: int, end: Dim, reach: Dim) -> bool:
    """Whether the last window starts before the padding that follows `end`. One that reaches a stride past it must."""
    return (isinstance(reach, int) and reach >= stride) or at_most((count - 1) * stride + 1, end)


def _coordinates(slides: Sequence[Slide]) -> list[Value]:
    """Where each tap of each window lies on each axis. They broadcast to [*windows, *taps]."""
    axes, coordinates = len(slides), []
    for axis, slide in enumerate(slides):
        starts = mul(positions(slide.windows, 2 * axes - 1 - axis), sizes_constant(slide.stride))
        offsets = mul(positions(slide.taps, axes - 1 - axis), sizes_constant(slide.dilation))
        coordinates.append(add(add(starts, sizes_constant(-slide.before)), offsets))
    return coordinates


def _within(coordinate: Value, start: Dim, end: Dim) -> Value:
    return and_(less_or_equal(sizes_constant(start), coordinate), less(coordinate, sizes_constant(end)))


def _gathered_windows(node: Node) -> Value:
    [x], slides = node.inputs, node.attrs["slides"]
    batch, *sizes, channels = x.shape
    pixels, coordinates = view_as(x, (batch, product(sizes), channels)), _coordinates(slides)
    places = row_major_position(tuple(sizes), coordinates)
    if any(slide.overhangs for slide in slides):  # one more pixel stands for all of the padding
        pixels = concat([pixels, filled(node.attrs["filler"], x.dtype, (batch, 1, channels))], axis=1)
        inside = fold(and_, (_within(coordinate, 0, size) for coordinate, size in zip(coordinates, sizes, strict=True)))
        places = where(inside, places, sizes_constant(product(sizes)))
    return gather(pixels, view_as(places, node.out.shape[1:-1]), axis=1)


# x [batch, ..., channels] -> [batch, *windows, taps, channels], with `filler` wherever a window hangs over an edge. It
# has one of the `slides` for each of its `axes`.
WINDOWS = Primitive("windows", flops=lambda node: node.out.count, definition=_gathered_windows)


def _windows(x: Value, slides: list[Slide], filler: float = 0) -> Value:
    """WINDOWS of x [batch, channels, ...]."""
    pixels = permute(x, [0, *range(2, x.rank), 1])
    shape = (x.shape[0], *(slide.windows for slide in slides), product(slide.taps for slide in slides), x.shape[1])
    if all(slide.taps == slide.stride == 1 and not slide.overhangs for slide in slides):
        return view_as(pixels, shape)
    return WINDOWS([pixels], x.dtype, shape, slides=tuple(slides), filler=filler, axes=tuple(range(1, x.rank - 1)))


def _channels_first(x: Value) -> Value:
    return permute(x, [0, x.rank - 1, *range(1, x.rank - 1)])


@op({"x": SIGNAL, "filters": [[[1, -1]], [[1, 1]]], "bias": [0, 10]})
def conv(
    x: Float,
    filters: Float,
    bias: Float | None = None,
    *,
    strides: Lengths | None = None,
    pads: Pads | None = None,
    dilations: Lengths | None = None,
    group: Annotated[int, Field(ge=1, lt=1 << 31)] = 1,
    auto_pad: AutoPad = "NOTSET",
) -> Value:
    """Convolution, without flipping, of `x` [B,C,...] with `filters` [O,C/group,...] over one to three axes, plus
    `bias` [O]. `pads` holds the count of zeros before each axis, then the count after each."""
    if filters.rank != x.rank:
        raise mismatch("x and filters must have the same rank", x=x, filters=filters)
    slides = _slides(x, filters.shape[2:], strides, pads, dilations, auto_pad)
    outputs, inputs = filters.shape[:2]
    if not (same(inputs * group, x.shape[1]) and same(outputs // group * group, outputs)):
        raise mismatch(
            f"the filters must divide into {group} groups that share out the channels of x", x=x, filters=filters
        )
    if bias and not same_shape(bias.shape, (outputs,)):
        raise mismatch("bias must hold one value for each filter", filters=filters, bias=bias)
    each, depth = outputs // group, product(filters.shape[1:])
    places = (x.shape[0], *(slide.windows for slide in slides))
    weights, wide = view_as(permute(filters, [*range(2, x.rank), 1, 0]), (depth, outputs)), widened(x)
    if group != 1 and inputs == each == 1:  # depthwise, whose products would have one column each
        out = _over_taps("sum", mul(_windows(wide, slides), widened(weights)))
    elif group <= _MOST_SEPARATE_GROUPS:
        parts = []
        for index in range(group):
            rows = view_as(_windows(narrow(wide, 1, index * inputs, inputs), slides), (*places, depth))
            parts.append(matmul(rows, widened(narrow(weights, 1, index * each, each))))
        out = concat(parts, axis=-1)
    else:
        windows = _windows(wide, slides)
        grouped = view_as(windows, (product(places), windows.shape[-2], group, inputs))
        rows = view_as(permute(grouped, [2, 0, 1, 3]), (group, product(places), depth))
        out = matmul(rows, widened(swap(view_as(weights, (depth, group, each)), 0, 1)))
        out = view_as(swap(out, 0, 1), (*places, outputs))
    return _channels_first(convert(add(out, widened(bias)) if bias else out, x.dtype))


def _over_taps(kind: str, windows: Value) -> Value:
    return view_as(reduce(kind, windows, [windows.rank - 2]), (*windows.shape[:-2], windows.shape[-1]))


@op({"x": SIGNAL, "kernel_shape": [2], "strides": [2]})
def max_pool(
    x: Number,
    *,
    kernel_shape: Lengths,
    strides: Lengths | None = None,
    pads: Pads | None = None,
    dilations: Lengths | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
) -> Value:
    """The largest element in each window of `x` [B,C,...]. With `ceil_mode`, the last window may hang over the end."""
    slides = _slides(x, tuple(kernel_shape), strides, pads, dilations, auto_pad, ceil_mode)
    lowest = -math.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min
    return _channels_first(_over_taps("max", _windows(x, slides, lowest)))


@op({"x": SIGNAL, "kernel_shape": [2], "strides": [2]})
def average_pool(
    x: Float,
    *,
    kernel_shape: Lengths,
    strides: Lengths | None = None,
    pads: Pads | None = None,
    dilations: Lengths | None = None,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Value:
    """The mean of each window of `x` [B,C,...], as `max_pool` places them. Padding counts, as zeros, only with
    `count_include_pad`."""
    slides = _slides(x, tuple(kernel_shape), strides, pads, dilations, auto_pad, ceil_mode)
    sums = _over_taps("sum", _windows(widened(x), slides))
    counts = scalar(1, sums.dtype)
    for axis, (slide, coordinate) in enumerate(zip(slides, _coordinates(slides), strict=True)):
        start, end = (-slide.before, slide.size + slide.after) if count_include_pad else (0, slide.size)
        counted = reduce("sum", convert(_within(coordinate, start, end), sums.dtype), [len(slides)])
        counts = mul(counts, view_as(counted, (slide.windows, *[1] * (len(slides) - axis))))
    return _channels_first(convert(div(sums, counts), x.dtype))
