"""Where a value lies: a buffer, and the offset and strides of its elements there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...core.sizes import Dim, Shape, exact_quotient, product
from ...core.tensors import DTYPES, Array


@dataclass(eq=False)
class Buffer:
    """Scratch memory, unless it holds a feed, a constant or a result."""

    nbytes: Dim
    feed: str | None = None
    constant: Array | None = None
    is_result: bool = False
    is_state: bool = False  # a feed that steps write

    @property
    def is_scratch(self) -> bool:
        return self.feed is None and self.constant is None and not self.is_result


def row_major(shape: Shape) -> Shape:
    strides: list[Dim] = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    dtype: str
    shape: Shape
    strides: Shape  # in elements, like the offset
    offset: Dim = 0

    def _runs(self) -> list[tuple[Dim, Dim]]:
        """The (length, stride) of each run of axes that could be one axis, innermost first."""
        runs: list[tuple[Dim, Dim]] = []
        for size, stride in zip(reversed(self.shape), reversed(self.strides), strict=True):
            if size == 1:
                continue
            if runs and runs[-1][0] * runs[-1][1] == stride:
                runs[-1] = (runs[-1][0] * size, runs[-1][1])
            else:
                runs.append((size, stride))
        return runs

    @property
    def nbytes(self) -> Dim:
        return product(self.shape) * DTYPES[self.dtype].itemsize

    @property
    def is_dense(self) -> bool:
        runs = self._runs()
        return not runs or (len(runs) == 1 and runs[0][1] == 1)

    def reshaped(self, shape: Shape) -> View | None:
        """The same elements in row-major order, if strides can reach them."""
        if self.is_dense or product(shape) == 0:
            return replace(self, shape=shape, strides=row_major(shape))
        runs, strides = self._runs(), []
        for size in reversed(shape):
            length, stride = runs[0] if runs else (1, 0)
            if (rest := exact_quotient(length, size)) is None:
                return None
            strides.append(stride)
            runs[:1] = [] if rest == 1 else [(rest, stride * size)]
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def permuted(self, perm: Sequence[int]) -> View:
        shape, strides = (tuple(values[axis] for axis in perm) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def broadcast(self, shape: Shape) -> View:
        own = (0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def sliced(self, shape: Shape, starts: Sequence[Dim], steps: Sequence[int]) -> View:
        offset = self.offset + sum(start * stride for start, stride in zip(starts, self.strides, strict=True))
        strides = tuple(stride * step for stride, step in zip(self.strides, steps, strict=True))
        return View(self.buffer, self.dtype, shape, strides, offset)
