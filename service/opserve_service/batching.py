"""Joining calls of one graph along axis 0: pad them to one length, run once, and cut each one's rows back out."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve import wire
from opserve_engine import CompiledGraph

from .model import Model

# Padding costs memory, and arithmetic wherever it is not skipped, so a batch holds at most this many times its
# real positions.
_MAX_PADDED = 3


@dataclass(frozen=True, slots=True)
class Rows:
    """A call that may be joined with those that have an equal key."""

    key: Hashable
    count: int
    length: int
    """Its size along the padded axis, or 1 where there is none."""
    graph: CompiledGraph
    padded: str | None
    """The name of the size that may differ within a batch."""
    inputs: dict[str, wire.Array]
    outputs: list[str] | None


def joinable(model: Model, graph: CompiledGraph, inputs: Mapping[str, Any], outputs: list[str] | None) -> Rows | None:
    """The rows of a call that has been bound, which checks the inputs that its outputs need. It may lack the others."""
    if not (model.batch and inputs) or not all(name in graph.outputs for name in outputs or ()):
        return None
    arrays = {name: value if isinstance(value, np.ndarray) else value.array for name, value in sorted(inputs.items())}
    counts = {array.shape[:1] for array in arrays.values()}
    ranks_match = all(0 < array.ndim == len(graph.inputs[name]["shape"]) for name, array in arrays.items())
    if len(counts) > 1 or not (ranks_match and all(array.size for array in arrays.values())):
        return None
    padded = _padded_size(model, graph) if model.padding_mask in arrays else None
    shapes = tuple(
        (name, *_with_size(array.shape, graph.inputs[name]["shape"], padded, -1)[1:]) for name, array in arrays.items()
    )
    length = arrays[model.padding_mask].shape[1] if padded and model.padding_mask else 1
    return Rows((model, shapes, tuple(outputs or ())), counts.pop()[0], length, graph, padded, arrays, outputs)


def _padded_size(model: Model, graph: CompiledGraph) -> str | None:
    """The name of the mask's length, if the declared shapes show where to cut every output."""
    shape = graph.inputs[model.padding_mask]["shape"] if model.padding_mask else []
    if len(shape) != 2 or not isinstance(shape[1], str) or shape[0] == shape[1]:
        return None
    names = {size for spec in graph.inputs.values() for size in spec["shape"]}
    for spec in graph.outputs.values():
        if spec["shape"] is None or not all(isinstance(size, int) or size in names for size in spec["shape"]):
            return None
    return shape[1]


def _with_size(shape: Sequence[int], declared: Sequence[int | str], name: str | None, size: int) -> tuple[int, ...]:
    if name is None:
        return tuple(shape)
    return tuple(size if symbol == name else actual for actual, symbol in zip(shape, declared, strict=True))


def _window(start: int, shape: Sequence[int]) -> tuple[slice, ...]:
    return (slice(start, start + shape[0]), *map(slice, shape[1:]))


def fits(batch: Sequence[Rows], rows: Rows, max_rows: int) -> bool:
    if rows.key != batch[0].key:
        return False
    members = [*batch, rows]
    count, real = sum(each.count for each in members), sum(each.count * each.length for each in members)
    return count <= max_rows and count * max(each.length for each in members) <= _MAX_PADDED * real


def join(batch: Sequence[Rows]) -> dict[str, wire.Array]:
    """Padding is zero, which hides it in the mask and is a valid index in any table."""
    longest = max(batch, key=lambda rows: rows.length)
    count = sum(rows.count for rows in batch)
    joined = {}
    for name, widest in longest.inputs.items():
        joined[name] = whole = np.zeros((count, *widest.shape[1:]), wire.DTYPES[longest.graph.inputs[name]["dtype"]])
        start = 0
        for rows in batch:
            whole[_window(start, rows.inputs[name].shape)] = rows.inputs[name]
            start += rows.count
    return joined


def split(batch: Sequence[Rows], outputs: Mapping[str, wire.Array]) -> list[dict[str, wire.Array]] | None:
    """Each call's outputs, or None if one does not have a row for each row that went in."""
    count = sum(rows.count for rows in batch)
    if any(array.shape[:1] != (count,) for array in outputs.values()):
        return None
    parts, start = [], 0
    for rows in batch:
        part = {}
        for name, array in outputs.items():
            shape = _with_size(array.shape, rows.graph.outputs[name]["shape"], rows.padded, rows.length)
            part[name] = np.ascontiguousarray(array[_window(start, (rows.count, *shape[1:]))])
        parts.append(part)
        start += rows.count
    return parts
