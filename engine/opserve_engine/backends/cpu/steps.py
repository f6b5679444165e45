"""Collects the kernel calls of a program, and keeps track of where each value lies."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..._native import MAP_FUNCTIONS
from ...compiler.rewrite import count_uses
from ...core.ir import Node, Value, scalar
from ...core.sizes import Dim, Shape, product
from ...core.tensors import DTYPES
from ...ops.layout import TRANSPOSE, inverse
from .views import Buffer, View, row_major


@dataclass
class CpuStep:
    """One kernel call. Each kernel's file in native/ says what its operands and parameters are."""

    kernel: str
    outputs: Sequence[View | None]
    inputs: Sequence[View | None]
    parameters: Sequence[Dim | float]
    node: Node


def rows_of(value: Value | View) -> Shape:
    """Its shape as a matrix that keeps the last axis."""
    return product(value.shape[:-1]), value.shape[-1]


class Steps:
    def __init__(self, nodes: Sequence[Node], results: Sequence[Value]) -> None:
        self.steps: list[CpuStep] = []
        self.views: dict[Value, View] = {}
        self.node: Node  # the one being lowered
        self._last_with_weights: CpuStep | None = None
        self._uses = count_uses(nodes, results)
        self._transposed = {node.inputs[0]: node.attrs["perm"] for node in nodes if node.primitive is TRANSPOSE}

    def call(
        self, kernel: str, outputs: Sequence[View | None], inputs: Sequence[View | None], *parameters: Dim | float
    ) -> None:
        self.steps.append(CpuStep(kernel, outputs, inputs, parameters, self.node))

    def fetch_early(self, weights: View | None) -> None:
        """The latest step's weights come from main memory, so the last one that had any starts on them as it ends."""
        if earlier := self._last_with_weights:
            earlier.inputs = [*earlier.inputs, weights]
        self._last_with_weights = self.steps[-1]

    def map(self, function: str, out: View, inputs: Sequence[View], size: Dim = 0) -> None:
        self.call("map", [out], [view.broadcast(out.shape) for view in inputs], MAP_FUNCTIONS.index(function), size)

    def copy(self, source: View, target: View | None = None) -> View:
        target = target or self.scratch(source.dtype, source.shape)
        self.map("cast", target, [source])
        return target

    def zero(self, target: View) -> View:
        return self.copy(self.view(scalar(0, target.dtype)), target)

    def scratch(self, dtype: str, shape: Shape) -> View:
        return View(Buffer(product(shape) * DTYPES[dtype].itemsize), dtype, shape, row_major(shape))

    def used(self, value: Value) -> bool:
        return self._uses[value] > 0

    def allocate(self, value: Value, shape: Shape | None = None) -> View:
        """New row-major memory for `value`, seen in `shape`."""
        view = self.views[value] = self.scratch(value.dtype, value.shape)
        return view if shape is None else View(view.buffer, view.dtype, shape, row_major(shape))

    def allocate_for_reader(self, value: Value) -> View:
        """New memory for a kernel that writes with any strides: laid out so that a transpose after it is free."""
        perm = self._transposed.get(value, range(value.rank))
        view = self.scratch(value.dtype, tuple(value.shape[axis] for axis in perm)).permuted(inverse(perm))
        self.views[value] = view
        return view

    def view(self, value: Value) -> View:
        if value not in self.views:
            view = self.allocate(value)
            if value.known is None:
                view.buffer.feed = value.name
            elif value.known.dtype != object:
                view.buffer.constant = value.known
            else:
                sizes = self.scratch("int64", value.shape)
                self.call("literal", [sizes], [], *value.known.flat)
                self.copy(sizes, view)
        return self.views[value]

    def optional(self, value: Value | None, shape: Shape | None = None) -> View | None:
        """The view of an optional input, broadcast to `shape`."""
        if value is None:
            return None
        return self.view(value) if shape is None else self.view(value).broadcast(shape)

    def dense(self, source: Value | View, shape: Shape | None = None) -> View:
        """The elements in row-major order without gaps, copied if they do not lie so, and seen in `shape`."""
        view = self.view(source) if isinstance(source, Value) else source
        view = view if view.is_dense else self.copy(view)
        shape = view.shape if shape is None else shape
        return View(view.buffer, view.dtype, shape, row_major(shape), view.offset)

    def with_adjacent_columns(self, view: View) -> View:
        return view if view.strides[-1] == 1 else self.dense(view)

    def as_rows(self, view: View) -> View:
        """A matrix whose columns are adjacent."""
        rows = view.reshaped(rows_of(view))
        return rows if rows and rows.strides[1] == 1 else self.dense(view, rows_of(view))

    def result(self, value: Value) -> View:
        """A buffer that holds `value` and nothing else."""
        view = self.view(value)
        if not (view.buffer.is_scratch and view.is_dense and view.offset == 0 and view.buffer.nbytes == value.nbytes):
            view = self.copy(view)
        view.buffer.is_result = True
        return view
