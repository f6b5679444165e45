"""Dynamic batching: pads calls of one graph to one length, runs them as one, and cuts each one's rows back out.

Calls take part only where the compiler has proved that this changes no bit of a result. See
docs/internals/compiler.md. A run of merged calls may fail where a member alone would not, so after any failure each
member must be run by itself.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opserve.errors import Invalid, TooLarge

from ..compiler.variant import Batching
from ..core.tensors import Array
from .call import Bindable, Call


@dataclass(frozen=True, slots=True, eq=False)
class Batchable:
    """The rows of a call, or some of them. Those with equal keys may share a run."""

    key: Hashable
    rows: int
    length: int  # along the padded axis, or 1 if there is none
    _graph: Bindable
    _batching: Batching
    _inputs: dict[str, Array]

    def slice(self, start: int, stop: int) -> Batchable:
        """Views of these rows, of which there must be at least one."""
        inputs = {name: array[start:stop] for name, array in self._inputs.items()}
        return replace(self, rows=len(range(self.rows)[start:stop]), _inputs=inputs)


def batchable(call: Call) -> Batchable | None:
    """None unless the call is proved to give the same answer alone, in any batch and in slices."""
    batching = call.binding.variant.batching
    if batching is None:
        return None
    inputs: dict[str, Array] = {}
    shapes, rows, length = [], 0, 1
    for name, padded_axes in batching.inputs.items():
        if (array := call.feeds.get(name)) is None:
            continue
        if not isinstance(array, np.ndarray):
            return None
        inputs[name], rows = array, len(array)
        length = array.shape[padded_axes[0]] if padded_axes else length
        shapes.append((name, _shape(array, padded_axes, -1, -1)))
    if not (rows and length):  # an empty call reports no bad index, which in a batch it would
        return None
    return Batchable((call.graph, batching.fetches, *shapes), rows, length, call.graph, batching, inputs)


def rows_of(call: Call) -> int:
    """Those that it would bring to a batch, which is none if it cannot join one."""
    if batching := call.binding.variant.batching:
        for name in batching.inputs:
            if name in call.feeds:
                return int(call.feeds[name].shape[0])
    return 0


def merge(members: Sequence[Batchable]) -> Call | None:
    """One call for members with equal keys. None if the proof does not cover its sizes, or they are past a limit."""
    first = members[0]
    inputs = first._inputs if len(members) == 1 else {name: _padded(members, name) for name in first._inputs}
    try:
        return first._graph.bind_general(first._batching.fetches, inputs)
    except (Invalid, TooLarge):
        return None


def split(members: Sequence[Batchable], outputs: Mapping[str, Array]) -> list[dict[str, Array]]:
    """Each member's part of the outputs of their merged call."""
    parts, start = [], 0
    for member in members:
        part = {}
        for name, array in outputs.items():
            shape = _shape(array, member._batching.outputs[name], member.rows, member.length)
            part[name] = np.ascontiguousarray(array[_window(start, shape)])
        parts.append(part)
        start += member.rows
    return parts


def _padded(members: Sequence[Batchable], name: str) -> Array:
    """Padding is zero, which hides it in the mask and is a valid index in any table."""
    arrays = [member._inputs[name] for member in members]
    rows, length = sum(member.rows for member in members), max(member.length for member in members)
    whole = np.zeros(_shape(arrays[0], members[0]._batching.inputs[name], rows, length), arrays[0].dtype)
    start = 0
    for array in arrays:
        whole[_window(start, array.shape)] = array
        start += len(array)
    return whole


def _shape(like: Array, padded_axes: Sequence[int], rows: int, length: int) -> tuple[int, ...]:
    shape = [rows, *like.shape[1:]]
    for axis in padded_axes:
        shape[axis] = length
    return tuple(shape)


def _window(start: int, shape: Sequence[int]) -> tuple[slice, ...]:
    return (slice(start, start + shape[0]), *map(slice, shape[1:]))
