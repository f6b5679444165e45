"""Convolution computes with the channels last, and gives a transposed view. Work on that view moves before it, where it
can join the product, and where the next convolution finds it in the order that it needs.

This runs after the patterns are recognised, since it would hide an attention's scaled and transposed keys.
"""

from collections.abc import Sequence
from typing import TypeVar

from ..core.ir import Node, Value
from ..core.sizes import at_most
from ..ops.indexing import GATHER
from ..ops.layout import CONCAT, RESHAPE, SLICE, TRANSPOSE, inverse, permute, view_as, with_rank
from ..ops.reductions import REDUCE
from ..ops.windows import WINDOWS
from .matching import number
from .rewrite import Uses, rewrite

T = TypeVar("T")


def keep_channels_last(results: Sequence[Value]) -> list[Value]:
    return rewrite(rewrite(results, _padding_into_windows), _elementwise_first, _rearranged_first)


def _padding_into_windows(node: Node, uses: Uses) -> Value | None:
    """Exports often pad in a step of their own, which windows do for nothing."""
    if node.primitive is not WINDOWS:
        return None
    [pixels], slides = node.inputs, list(node.attrs["slides"])
    view = pixels.made_by(TRANSPOSE)
    x, perm = (view.inputs[0], view.attrs["perm"]) if view else (pixels, range(pixels.rank))
    while joined := x.made_by(CONCAT):
        along, parts = joined.attrs["axis"], joined.inputs
        axis, real = (
            perm.index(along) - 1,
            [at for at, part in enumerate(parts) if number(part) != node.attrs["filler"]],
        )
        if len(real) != 1 or not 0 <= axis < len(slides) or not at_most(1, parts[real[0]].shape[along]):
            break
        x, slide = parts[real[0]], slides[axis]
        before, after = (sum(part.shape[along] for part in side) for side in (parts[: real[0]], parts[real[0] + 1 :]))
        slides[axis] = slide._replace(size=x.shape[along], before=slide.before + before, after=slide.after + after)
    if tuple(slides) == node.attrs["slides"]:
        return None
    return node.with_inputs([permute(x, perm)], slides=tuple(slides)).out


def _moved_last(items: Sequence[T]) -> tuple[T, ...]:
    """What is given for each axis, with that of the channels last."""
    return items[0], *items[2:], items[1]


def _channels_first(x: Value) -> Value:
    return permute(x, inverse(_moved_last(range(x.rank))))


def _computed_last(value: Value) -> Value | None:
    view = value.made_by(TRANSPOSE) if value.rank >= 3 else None
    source: Value | None = (
        view.inputs[0] if view and inverse(view.attrs["perm"]) == [*_moved_last(range(value.rank))] else None
    )
    return source if source and source.node and source.node.primitive is not TRANSPOSE else None


def _channels_last(value: Value, rank: int) -> Value:
    return (value.rank == rank and _computed_last(value)) or permute(with_rank(value, rank), _moved_last(range(rank)))


def _before_transpose(node: Node, inputs: Sequence[Value], **attrs: object) -> Value:
    return _channels_first(node.primitive(inputs, node.out.dtype, _moved_last(node.out.shape), **node.attrs | attrs))


def _elementwise_first(node: Node, uses: Uses) -> Value | None:
    whole = [value for value in node.inputs if value.shape == node.out.shape] if node.primitive.elementwise else []
    if not whole or not all(map(_computed_last, whole)):
        return None
    return _before_transpose(node, [_channels_last(value, node.out.rank) for value in node.inputs])


def _rearranged_first(node: Node, uses: Uses) -> Value | None:
    """What networks do between convolutions: they join and split channels, resize, and pool over whole images."""
    primitive, attrs, rank = node.primitive, node.attrs, node.out.rank
    if primitive is CONCAT and any(map(_computed_last, node.inputs)):
        parts = [_channels_last(part, rank) for part in node.inputs]
        return _before_transpose(node, parts, axis=_moved_last(range(rank)).index(attrs["axis"]))
    if primitive not in (SLICE, GATHER, REDUCE, RESHAPE) or not (x := _computed_last(node.inputs[0])):
        return None
    if primitive is SLICE:
        return _before_transpose(node, [x], starts=_moved_last(attrs["starts"]), steps=_moved_last(attrs["steps"]))
    if rank < 3 or node.out.shape[:2] != node.inputs[0].shape[:2]:
        return None
    if primitive is GATHER and attrs["axis"] >= 2:
        return _before_transpose(node, [x, node.inputs[1]], axis=attrs["axis"] - 1)
    # With a named number of channels, the order of a sum would depend on whether that is 1.
    if primitive is REDUCE and attrs["axes"][0] >= 2 and isinstance(x.shape[-1], int):
        return _before_transpose(node, [x], axes=tuple(axis - 1 for axis in attrs["axes"]))
    return _channels_first(view_as(x, _moved_last(node.out.shape))) if primitive is RESHAPE else None
