"""Runs calls of nearby lengths as one plan, so that few CUDA graphs serve them all."""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from opserve.errors import Invalid

from ..._native import Cancel
from ...core.sizes import Size, Sizes
from ...core.tensors import Array
from .plan import CudaPlan, Feeds
from .state import CudaState


def bucket(length: int) -> int:
    """The next of 1, 2, 4, 8 and the multiples of 16, and past 128 of four steps to a doubling: 160, 192, 224..."""
    power = 1 << (length - 1).bit_length()
    step = max(min(power, 16), power // 8)
    return -(-length // step) * step


def rounded_up(sizes: Sizes, lengths: Sequence[Size], assumptions: Collection[Size]) -> Sizes:
    """Each length in turn goes up to its bucket, or as far as the assumptions allow: say to the end of a table of
    positions. Raises `Undecided` if they cannot be evaluated."""
    given = {atom: size for atom, size in sizes.items() if atom.function is None}
    for length in lengths:
        [(name,)] = length.terms
        size = bucket(given[name])
        while (
            size > given[name] and (lack := -min(map(Sizes(given | {name: size}).evaluate, assumptions), default=0)) > 0
        ):
            size -= lack
        given[name] = max(size, given[name])
    return Sizes(given)


class PaddedPlan:
    """For results that are proven not to depend on padding. Padding is zero: a hidden token, or an empty chunk."""

    def __init__(self, longer: CudaPlan, shapes: Sequence[tuple[int, ...]], exact: Callable[[], CudaPlan]) -> None:
        self._longer, self._shapes, self._exact = longer, shapes, exact
        self.peak_bytes, self.flops = longer.peak_bytes, longer.flops

    def run(self, feeds: Feeds, cancel: Cancel | None, seconds: list[float] | None) -> list[Array]:
        padded = {name: _padded(feeds[name], shape) for name, shape in self._longer.feed_shapes.items()}
        try:
            results = self._longer.run(padded, cancel, seconds)
        except Invalid:  # perhaps only at a position that was added, such as one past the end of a table
            return self._exact().run(feeds, cancel, seconds)
        return [np.asarray(_corner(x, shape), order="C") for x, shape in zip(results, self._shapes, strict=True)]


def _corner(array: Array, shape: tuple[int, ...]) -> Array:
    return array[tuple(map(slice, shape))] if shape else array


def _padded(array: Array | CudaState, shape: tuple[int, ...]) -> Array | CudaState:
    if isinstance(array, CudaState) or array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    _corner(padded, array.shape)[...] = array
    return padded
