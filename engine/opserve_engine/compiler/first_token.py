"""A head that reads the [CLS] token alone needs only the keys and values of the others in the last layer."""

from collections.abc import Sequence

from ..core.ir import Node, Value, schedule
from ..core.origin import on_behalf_of
from ..core.sizes import Dim, Size, at_most, product
from ..core.tensors import FLOATS
from ..ops.attention import ATTENTION
from ..ops.indexing import GATHER
from ..ops.layout import RESHAPE, SLICE, narrow
from ..ops.rules import replaced
from .matching import number
from .rows import axis_maps


def narrow_to_first_token(results: Sequence[Value], mask: Value) -> list[Value]:
    """Values that are only read at the first position along the mask's length are only computed there."""
    if mask.rank != 2 or not isinstance(length := mask.shape[1], Size):
        return list(results)
    nodes = schedule(results)
    # The axis of each value along which only index 0 is read, or None if more is.
    read: dict[Value, int | None] = dict.fromkeys(results)
    narrowed: dict[Node, list[int | None]] = {}  # with that axis of each input
    for node in reversed(nodes):
        axis = None if any(value in read for value in node.outputs[1:]) else read[node.out]
        axes = None if axis is None else _input_axes(node, axis)
        if axes:
            narrowed[node] = axes
        for value, own in zip(node.inputs, axes or _picked_axes(node, length), strict=True):
            read[value] = own if read.get(value, own) == own else None

    new: dict[Value, Value] = {}
    for node in nodes:
        inputs = [new.get(value, value) for value in node.inputs]
        with on_behalf_of(node.origin):
            if node in narrowed and (axis := read[node.out]) is not None:
                inputs = [
                    x if own is None else narrow(x, own, 0, 1) for x, own in zip(inputs, narrowed[node], strict=True)
                ]
                types = [(value.dtype, replaced(value.shape, axis, 1)) for value in node.outputs]
                new[node.out] = node.primitive.emit(inputs, types, **node.attrs)[0]
                new[node.out].name = node.out.name
            elif tuple(inputs) != node.inputs:
                new.update(zip(node.outputs, node.with_inputs(inputs).outputs, strict=True))
    return [new.get(value, value) for value in results]


def _picked_axes(node: Node, length: Dim) -> list[int | None]:
    """For each input, the axis of positions if the node takes only the first of them."""
    axes: list[int | None] = [None] * len(node.inputs)
    if node.primitive in (SLICE, GATHER) and length in node.inputs[0].shape:
        axis = node.inputs[0].shape.index(length)
        if node.primitive is SLICE:
            is_first = (node.attrs["starts"][axis], node.out.shape[axis]) == (0, 1)
        else:
            is_first = (node.attrs["axis"], number(node.inputs[1])) == (axis, 0)
        axes[0] = axis if is_first and at_most(1, length) else None
    return axes


def _input_axes(node: Node, axis: int) -> list[int | None] | None:
    """For each input, the axis that becomes `axis` of the result. None if the node must be computed whole."""
    shape = node.out.shape
    if node.primitive is GATHER or node.out.dtype not in FLOATS:  # a bad index or a zero divisor stays an error
        return None
    if node.primitive is RESHAPE:
        old = node.inputs[0].shape
        own = old.index(shape[axis]) if shape[axis] in old else None
        return [own] if own is not None and product(old[:own]) == product(shape[:axis]) else None
    if node.primitive is ATTENTION and (
        axis != 2 or any(x and x.shape[2:3] not in ((), (1,)) for x in node.inputs[3:])
    ):
        return None  # the padding proof needs a mask that differs by query whole
    maps = axis_maps(node)
    if maps is None or not any(axis in becomes for becomes in maps):
        return None
    return [
        becomes.index(axis) if x and axis in becomes and x.shape[becomes.index(axis)] != 1 else None
        for x, becomes in zip(node.inputs, maps, strict=True)
    ]
