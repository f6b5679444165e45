"""Runs calls of nearby lengths as one plan, so that few CUDA graphs serve them all."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ..._native import Cancel
from ...errors import Invalid
from ...tensors import Array
from .plan import CudaPlan


def bucket(length: int) -> int:
    """The next multiple of 16, and past 128 the next of four steps to a doubling: 160, 192, 224, 256, 320..."""
    step = max(16, 1 << max((length - 1).bit_length() - 3, 0))
    return -(-length // step) * step


class PaddedPlan:
    """For a graph whose results are proven not to depend on padding. Padding is zero, which its mask hides."""

    def __init__(self, longer: CudaPlan, shapes: Sequence[tuple[int, ...]], exact: Callable[[], CudaPlan]) -> None:
        self._longer, self._shapes, self._exact = longer, shapes, exact
        self.peak_bytes, self.flops = longer.peak_bytes, longer.flops

    def run(self, feeds: Mapping[str, Array], cancel: Cancel | None, seconds: list[float] | None) -> list[Array]:
        padded = {name: _padded(feeds[name], shape) for name, shape in self._longer.feed_shapes.items()}
        try:
            results = self._longer.run(padded, cancel, seconds)
        except Invalid:  # perhaps only at a position that was added, such as one past the end of a table
            return self._exact().run(feeds, cancel, seconds)
        return [np.asarray(_corner(x, shape), order="C") for x, shape in zip(results, self._shapes, strict=True)]


def _corner(array: Array, shape: tuple[int, ...]) -> Array:
    return array[tuple(map(slice, shape))] if shape else array


def _padded(array: Array, shape: tuple[int, ...]) -> Array:
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    _corner(padded, array.shape)[...] = array
    return padded
