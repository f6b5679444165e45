"""Packs a floating product's right operand, as more graph."""

from ...core.ir import Value
from ...core.sizes import fixed
from ...ops.elementwise import ELEMENTWISE
from ...ops.layout import pad, permute, view_as


def in_panels(b: Value, width: int, dtype: str, together: int) -> Value:
    """`together` neighbours along the depth lie side by side."""
    depth, columns = map(fixed, b.shape)
    padded = pad(b, pads=[0, 0, -depth % together, -columns % width])
    grouped = view_as(padded, (padded.shape[0] // together, together, padded.shape[1] // width, width))
    panels = permute(grouped, (2, 0, 3, 1))
    copied = ELEMENTWISE["cast"]([panels], dtype, panels.shape)
    copied.name = b.name
    return copied
