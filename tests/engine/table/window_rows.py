"""The rows of convolution, pooling and resizing."""

from itertools import product

import numpy as np
from numpy import inf, nan

from .case import FLOATS, Drawn, Given, case

IMAGE = Drawn(2, 3, 7, 10)
PLACEMENTS = [
    {"strides": [2, 3], "pads": [1, 0, 2, 1]},
    {"dilations": [2, 3]},
    {"strides": [2, 2], "auto_pad": "SAME_UPPER"},
    {"strides": [1, 3], "dilations": [1, 2], "auto_pad": "SAME_LOWER"},
]


def convolutions():
    yield from (case("conv", x=IMAGE, filters=Drawn(5, 3, 3, 2), bias=Drawn(5), **attrs) for attrs in PLACEMENTS)
    yield case("conv", x=Drawn(2, 19, 67), filters=Drawn(35, 19, 3), pads=[1, 1])
    yield case("conv", x=Drawn(1, 3, 8, 12), filters=Drawn(70, 3, 4, 4), strides=[4, 4], auto_pad="VALID")
    yield case("conv", x=IMAGE, filters=Drawn(5, 3, 1, 1))
    yield case("conv", x=Drawn(1, 2, 3, 4, 5), filters=Drawn(3, 2, 2, 3, 2), pads=[0, 1, 0, 0, 0, 1])
    yield case("conv", x=Drawn(2, 6, 9), filters=Drawn(12, 2, 4), bias=Drawn(12), group=3, strides=[2])
    yield case("conv", x=Drawn(2, 35, 4, 5), filters=Drawn(35, 1, 3, 3), bias=Drawn(35), group=35, pads=[1] * 4)
    yield from (case("conv", x=IMAGE, filters=Drawn(3, 1, 3, 2), group=3, **attrs) for attrs in PLACEMENTS[:2])
    yield case("conv", x=Drawn(2, 66, 5), filters=Drawn(99, 2, 4), group=33)
    yield case("conv", x=Drawn(0, 2, 5), filters=Drawn(3, 2, 4))
    yield case("conv", x=Drawn(2, 0, 5), filters=Drawn(3, 0, 4), bias=Drawn(3))
    yield case("conv", x=Given([[[1, nan, 2, 3, inf, 4, 5]]]), filters=Given([[[1, -1]]]), pads=[1, 1])


def pools():
    for op in ("max_pool", "average_pool"):
        yield from (case(op, x=IMAGE, kernel_shape=[3, 2], **attrs) for attrs in PLACEMENTS)
        yield case(op, x=IMAGE, kernel_shape=[2, 2], strides=[2, 4], pads=[1, 0, 1, 0], ceil_mode=True)
        yield case(op, x=Drawn(2, 35, 9), kernel_shape=[4], strides=[3], ceil_mode=True)
        yield case(op, x=Drawn(0, 2, 3, 4, 5), kernel_shape=[1, 2, 3])
        yield case(op, FLOATS, x=Given([[[-inf, 1, nan, 2, 3, inf]]]), kernel_shape=[2], pads=[1, 1])
    yield case(
        "average_pool",
        x=IMAGE,
        kernel_shape=[3, 3],
        strides=[2, 2],
        pads=[1] * 4,
        ceil_mode=True,
        count_include_pad=True,
    )


def resizes():
    alignments = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
    for mode, alignment in product(("nearest", "linear", "cubic"), alignments):
        dtypes, attrs = ("float32", "float64"), {"mode": mode, "coordinate_transformation_mode": alignment}
        yield case("resize", dtypes, x=IMAGE, sizes=[1, 16, 4], axes=[1, 2, -1], **attrs)
    for alignment in alignments[:2]:
        attrs = {"mode": "linear", "coordinate_transformation_mode": alignment}
        yield case("resize", FLOATS, x=IMAGE, scales=np.array([1.7, 0.65]), sizes=[11, 6], axes=[2, 3], **attrs)
    for rounding in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"):
        attrs = {"nearest_mode": rounding, "coordinate_transformation_mode": "asymmetric"}
        yield case("resize", x=Drawn(3, 5), sizes=[3, 20], **attrs)
    yield case("resize", FLOATS, x=IMAGE, sizes=[2, 3, 9, 4], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=True)
    yield from (
        case("resize", FLOATS, x=IMAGE, sizes=[2, 3, 9, 4], mode=mode, antialias=True) for mode in ("linear", "cubic")
    )
    yield case("resize", x=IMAGE, sizes=[0], axes=[2])


def window_rows():
    return [*convolutions(), *pools(), *resizes()]
