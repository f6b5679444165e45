"""Index tensors that merely count along their axes. Exported models gather with them where a view would do."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..core.ir import Node, Value, scalar
from ..core.sizes import Dim, Shape, at_most, never_negative, product
from ..ops.elementwise import ELEMENTWISE
from ..ops.indexing import GATHER, IOTA
from ..ops.layout import EXPAND, RESHAPE, SLICE, TRANSPOSE, broadcast_to, inverse, narrow, permute, view_as
from ..ops.rules import replaced
from .matching import long_axes
from .rewrite import Rule, Uses

# Real index arithmetic is a few ops deep, and far from overflowing int64.
MAX_DEPTH, MAX_NUMBER = 40, 1 << 31


class Ramp(NamedTuple):
    """The element at (i, j, ...) is first + i·steps[0] + j·steps[1] + ... None of these is negative, and the step
    along an axis of size 1 is 0."""

    first: Dim
    steps: tuple[Dim, ...]

    @property
    def is_flat(self) -> bool:
        return all(step == 0 for step in self.steps)

    def spread(self, rank: int) -> tuple[Dim, ...]:
        return (0,) * (rank - len(self.steps)) + self.steps

    def last(self, shape: Shape) -> Dim:
        return self.first + sum(step * (size - 1) for step, size in zip(self.steps, shape, strict=True))


class Ramps:
    """Finds the ramp that a value is, if any, once for each value."""

    def __init__(self) -> None:
        self._found: dict[Value, Ramp | None] = {}

    def of(self, value: Value, depth: int = 0) -> Ramp | None:
        if value.dtype != "int64" or depth > MAX_DEPTH:
            return None
        if value not in self._found:
            ramp = self._of_node(value.node, depth + 1) if value.node else _of_constant(value)
            if ramp and all(map(_is_modest, (ramp.first, *ramp.steps))):
                steps = (0 if size == 1 else step for step, size in zip(ramp.steps, value.shape, strict=True))
                self._found[value] = Ramp(ramp.first, tuple(steps))
        return self._found.setdefault(value, None)

    def _of_node(self, node: Node, depth: int) -> Ramp | None:
        primitive, out = node.primitive, node.out
        if primitive is IOTA:
            return Ramp(0, (1,))
        if not primitive.view and primitive.name not in ("add", "mul", "checked_index"):
            return None
        ramps = [ramp for value in node.inputs if (ramp := self.of(value, depth))]
        if len(ramps) < len(node.inputs):
            return None
        x, (a, b) = node.inputs[0], (ramps[0], ramps[-1])
        if primitive is ELEMENTWISE["add"]:
            steps = (left + right for left, right in zip(a.spread(out.rank), b.spread(out.rank), strict=True))
            return Ramp(a.first + b.first, tuple(steps))
        if primitive is ELEMENTWISE["mul"]:
            ramp, by = (a, b) if b.is_flat else (b, a)
            return Ramp(a.first * b.first, tuple(s * by.first for s in ramp.spread(out.rank))) if by.is_flat else None
        if primitive is ELEMENTWISE["checked_index"]:
            return a if at_most(a.last(x.shape) + 1, node.attrs["size"]) else None
        return _through_view(node, a)


def _is_modest(dim: Dim) -> bool:
    factors = [dim] if isinstance(dim, int) else dim.terms.values()
    return never_negative(dim) and max(factors) < MAX_NUMBER


def _of_constant(value: Value) -> Ramp | None:
    known = value.known
    if known is None or known.size == 0:
        return None
    if known.dtype == object:
        return Ramp(known.item(), (0,) * known.ndim) if known.size == 1 else None
    first = int(known.flat[0])
    steps = [int(known.take([size > 1], axis).flat[0]) - first for axis, size in enumerate(known.shape)]
    if not all(map(_is_modest, (first, *steps))):
        return None
    counted = first + sum(map(np.multiply, steps, np.indices(known.shape, sparse=True)))
    return Ramp(first, tuple(steps)) if np.array_equal(known, counted) else None


def _through_view(node: Node, ramp: Ramp) -> Ramp | None:
    [x], out = node.inputs, node.out
    if node.primitive is EXPAND:
        return Ramp(ramp.first, ramp.spread(out.rank))
    if node.primitive is TRANSPOSE:
        return Ramp(ramp.first, tuple(ramp.steps[axis] for axis in node.attrs["perm"]))
    if node.primitive is SLICE:
        skipped = sum(step * start for step, start in zip(ramp.steps, node.attrs["starts"], strict=True))
        return Ramp(ramp.first + skipped, tuple(a * b for a, b in zip(ramp.steps, node.attrs["steps"], strict=True)))
    if node.primitive is RESHAPE and (pairs := long_axes(x.shape, out.shape)) is not None:
        return Ramp(ramp.first, tuple(ramp.steps[pairs[axis]] if axis in pairs else 0 for axis in range(out.rank)))
    return None


def ramp_rule() -> Rule:
    """A rule for one pass: gathering with a ramp is a view, and a ramp is never below its first element."""
    ramps = Ramps()

    def rule(node: Node, uses: Uses) -> Value | None:
        if node.primitive is GATHER:
            ramp = ramps.of(node.inputs[1])
            return ramp and _gathered(node, ramp)
        strict = node.primitive is ELEMENTWISE["less"]
        if not strict and node.primitive is not ELEMENTWISE["less_or_equal"]:
            return None
        # `bound <= ramp` always holds, and `ramp < bound` never does.
        bound, ramp = map(ramps.of, node.inputs[::-1] if strict else node.inputs)
        settled = bound and ramp and bound.is_flat and never_negative(ramp.first - bound.first)
        return broadcast_to(scalar(not strict, "bool"), node.out.shape) if settled else None

    return rule


def _gathered(node: Node, ramp: Ramp) -> Value | None:
    (x, indices), axis = node.inputs, node.attrs["axis"]
    order = _nesting(ramp, indices.shape)
    if order is None or not at_most(ramp.last(indices.shape) + 1, x.shape[axis]):
        return None
    sizes = [1 if ramp.steps[at] == 0 else indices.shape[at] for at in order]
    nested = view_as(narrow(x, axis, ramp.first, product(sizes)), replaced(x.shape, axis, *sizes))
    perm = [*range(axis), *(axis + at for at in inverse(order)), *range(axis + len(order), nested.rank)]
    return broadcast_to(permute(nested, perm), node.out.shape)


def _nesting(ramp: Ramp, shape: Shape) -> Sequence[int] | None:
    """The order of the axes in which the ramp counts up by one, if there is one. Flat axes keep their places."""
    moving = [axis for axis, step in enumerate(ramp.steps) if step != 0]
    inner_first: list[int] = []
    for _ in moving:
        span = product(shape[axis] for axis in inner_first)
        inner_first += [axis for axis in moving if ramp.steps[axis] == span and axis not in inner_first][:1]
    if len(inner_first) < len(moving):
        return None
    return [inner_first.pop() if axis in moving else axis for axis in range(len(shape))]
