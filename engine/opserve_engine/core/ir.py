"""The compiler's form of a graph: typed values, made by nodes of a few primitives. Nodes never change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from opserve.context import checkpoint
from opserve.errors import Invalid, TooLarge

from .origin import Origin, current_origin
from .sizes import Dim, Shape, Size, Undecided, at_most, product, show
from .tensors import DTYPE_NAMES, DTYPES, FLOATS, MAX_RANK, Array

# Constants of up to this many elements are known by their contents, and take part in size arithmetic.
SMALL = 64


@dataclass(eq=False, slots=True)
class Value:
    """An input (it has a `name` alone), a constant (it is `known`), or the result of a `node`."""

    dtype: str
    shape: Shape
    node: Node | None = None
    name: str | None = None
    known: Array | None = None  # of dtype object when it holds named sizes
    key: str | None = None  # equal for constants with equal contents; None when they hold named sizes

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Dim:
        return product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.count * DTYPES[self.dtype].itemsize

    def made_by(self, primitive: Primitive) -> Node | None:
        return self.node if self.node and self.node.primitive is primitive else None


@dataclass(eq=False, slots=True)
class Node:
    primitive: Primitive
    inputs: tuple[Any, ...]  # a Value each, or None for an optional input
    attrs: dict[str, Any]
    origin: Origin
    outputs: tuple[Value, ...] = ()

    @property
    def out(self) -> Value:
        return self.outputs[0]

    def with_inputs(self, inputs: Sequence[Value | None], **attrs: Any) -> Node:
        node = Node(self.primitive, tuple(inputs), self.attrs | attrs, self.origin)
        node.outputs = tuple(Value(value.dtype, value.shape, node, value.name) for value in self.outputs)
        return node


def elements_touched(node: Node) -> Dim:
    return node.out.count + (node.inputs[0].count if node.inputs else 0)


@dataclass(eq=False, slots=True)
class Primitive:
    """Something that every backend can run. Ops check their arguments and then emit these."""

    name: str
    # (node, a gradient or None for each output) -> a gradient or None for each input, which may still be broadcast
    gradient: Callable[..., Sequence[Value | None]] | None = None
    flops: Callable[[Node], Dim] = elements_touched
    # (node, an object array for each input) -> the result: how it acts on small integer tensors while compiling
    on_sizes: Callable[..., Any] | None = None
    elementwise: bool = False
    view: bool = False
    folds: bool = True  # whether it runs while compiling if its inputs are constants
    # node -> its result from other primitives, which gives its gradient, and serves backends that have no kernel for it
    definition: Callable[[Node], Value] | None = None

    def __call__(self, inputs: Sequence[Value | None], dtype: str, shape: Sequence[Dim], /, **attrs: Any) -> Value:
        [out] = self.emit(inputs, [(dtype, shape)], **attrs)
        if self.on_sizes and _small_integers(out) and all(map(_holds_sizes, inputs)):
            # What cannot be settled here, a division by zero included, is left for the run to do or to report.
            with suppress(Undecided, ArithmeticError, IndexError):
                arrays = (value.known.astype(object) for value in inputs if value and value.known is not None)
                return sizes_constant(self.on_sizes(out.node, *arrays), dtype)
        return out

    def emit(
        self, inputs: Sequence[Value | None], types: Iterable[tuple[str, Sequence[Dim]]], /, **attrs: Any
    ) -> tuple[Value, ...]:
        checkpoint()
        node = Node(self, tuple(inputs), attrs, current_origin())
        node.outputs = tuple(Value(dtype, checked_shape(shape), node) for dtype, shape in types)
        return node.outputs


def checked_shape(shape: Sequence[Dim]) -> Shape:
    if len(shape) > MAX_RANK:
        raise Invalid(f"a tensor may have at most {MAX_RANK} axes, but this needs {len(shape)}")
    if product(dim for dim in shape if isinstance(dim, int) and dim) >> 56:  # type: ignore[operator]
        raise TooLarge(f"a tensor of shape {show(shape)} is too large")
    return tuple(shape)


def _small_integers(value: Value) -> bool:
    return value.dtype not in FLOATS and all(isinstance(dim, int) for dim in value.shape) and value.count <= SMALL  # type: ignore[operator]


def _holds_sizes(value: Value | None) -> bool:
    return value is not None and value.known is not None and _small_integers(value)


def small_key(array: Array) -> str:
    """The key of a constant that is small enough to stand for itself."""
    return f"{DTYPE_NAMES[array.dtype]}{array.shape}{array.tobytes().hex()}"


def constant(array: Array, key: str | None = None) -> Value:
    """`key` stands for the contents of an array too large to stand for itself."""
    if key is None or array.size <= SMALL:
        key = small_key(array)
    return Value(DTYPE_NAMES[array.dtype], checked_shape(array.shape), known=array, key=key)


def sizes_constant(dims: Any, dtype: str = "int64") -> Value:
    """A small integer tensor that may hold named sizes."""
    array = np.array(dims, dtype=object)
    if not any(isinstance(dim, Size) for dim in array.flat):
        return constant(array.astype(DTYPES[dtype], order="C"))
    if dtype not in ("int32", "int64"):
        raise Undecided
    # Sizes do not wrap around as integers do, so they stand for integers only within the dtype's range.
    limits = np.iinfo(dtype)
    if not all(at_most(limits.min, dim) and at_most(dim, limits.max) for dim in array.flat):
        raise Undecided
    return Value(dtype, array.shape, known=array)


def scalar(number: float, dtype: str) -> Value:
    with np.errstate(over="ignore"):
        return constant(np.array(number, DTYPES[dtype]))


def schedule(values: Iterable[Value], given: Iterable[Value] = ()) -> list[Node]:
    """The nodes that `values` need besides those of `given`, each after those that it reads."""
    order: list[Node] = []
    seen = {value.node for value in given}
    stack = [(value.node, False) for value in reversed(list(values)) if value.node]
    while stack:
        node, ready = stack.pop()
        if ready:
            checkpoint()
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((value.node, False) for value in reversed(node.inputs) if value and value.node)
    return order
