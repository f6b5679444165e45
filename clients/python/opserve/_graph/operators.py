"""Python's operators and NumPy's basic indexing, as nodes of a graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from .._arrays import TensorLike
from .._op_calls import Size, Sizes
from .._ops import Ops

# Beside the sequences of TensorLike, mypy takes sizes such as ["batch", 64] for a list of objects.
Operand: TypeAlias = "Operators | TensorLike | Sequence[Any]"
Axes: TypeAlias = int | Sequence[int] | None
V = TypeVar("V", bound="Operators")

_END = (1 << 63) - 1


class Builder(Ops[Operand, V, tuple[V, ...], list[V]]):
    """What operators need of a graph."""

    def node(self, op: str, inputs: Mapping[str, Any], attrs: Mapping[str, Any] | None = None) -> list[V]:
        raise NotImplementedError


def _binary(op: str, reflected: bool = False) -> Callable[[V, Operand], V]:
    def method(self: V, other: Operand) -> V:
        a, b = (other, self) if reflected else (self, other)
        return self.graph.node(op, {"a": a, "b": b})[0]

    return method


def _unary(op: str) -> Callable[[V], V]:
    return lambda self: self.graph.node(op, {"x": self})[0]


class Operators:
    """The base of `Value`."""

    __slots__ = ()
    __array_ufunc__ = None  # So that `array @ value` comes here.

    graph: Builder[Self]
    name: str

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", True)
    __mod__, __rmod__ = _binary("mod"), _binary("mod", True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", True)
    __matmul__, __rmatmul__ = _binary("matmul"), _binary("matmul", True)
    __and__, __rand__ = _binary("and"), _binary("and", True)
    __or__, __ror__ = _binary("or"), _binary("or", True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", True)
    __lt__, __le__ = _binary("less"), _binary("less_or_equal")
    __gt__, __ge__ = _binary("greater"), _binary("greater_or_equal")
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("not")
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Self:  # type: ignore[override]
        return self.graph.equal(self, other)

    def __ne__(self, other: Operand) -> Self:  # type: ignore[override]
        return ~(self == other)

    @property
    def T(self) -> Self:
        """The axes in reverse order."""
        return self.graph.transpose(self)

    def transpose(self, *axes: int | Sequence[int]) -> Self:
        """The axes in this order, or else in reverse."""
        return self.graph.transpose(self, perm=_listed(axes) or None)

    def reshape(self, *shape: Size | Sizes) -> Self:
        """One size may be -1, and any may be a name."""
        return self.graph.reshape(self, _listed(shape), allowzero=True)

    def astype(self, dtype: DTypeLike) -> Self:
        return self.graph.node("cast", {"x": self}, {"to": np.dtype(dtype).name})[0]

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._reduce("reduce_sum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._reduce("reduce_mean", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._reduce("reduce_max", axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Self:
        return self._reduce("reduce_min", axis, keepdims)

    def _reduce(self, op: str, axis: Axes, keepdims: bool) -> Self:
        axes = {} if axis is None else {"axes": _listed([axis]), "noop_with_empty_axes": True}
        return self.graph.node(op, {"x": self}, {**axes, "keepdims": keepdims})[0]

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no data until the graph runs; choose with `where`, and combine with & and |")

    def __iter__(self) -> NoReturn:
        raise TypeError(f"{self!r} has no length until the graph runs; index it, or use `split`")

    def __getitem__(self, key: Any) -> Self:
        """Integers, slices, None, one `...`, and one tensor of integers."""
        items = list(key) if isinstance(key, tuple) else [key]
        _check_index(items)
        cut = next((i for i, item in enumerate(items) if item is ...), len(items))
        value = self
        # The rank is unknown, so axes after `...` count from the end. Working outwards keeps the others' numbers valid.
        for i in reversed(range(cut)):
            value = value._index(items[i], sum(item is not None for item in items[:i]))
        for i in range(cut + 1, len(items)):
            value = value._index(items[i], -1 - sum(item is not None for item in items[i + 1 :]))
        return value

    def _index(self, item: Any, axis: int) -> Self:
        if item is None:
            return self.graph.unsqueeze(self, [axis])
        if not isinstance(item, slice):
            return self.graph.gather(self, item, axis=axis)
        step = 1 if item.step is None else operator.index(item.step)
        if item.start is None and item.stop is None and step == 1:
            return self
        first, last = (0, _END) if step > 0 else (_END, -_END)
        start, stop = first if item.start is None else item.start, last if item.stop is None else item.stop
        return self.graph.slice(self, [start], [stop], [axis], [step])


def _listed(arguments: Sequence[Any]) -> list[Any]:
    """NumPy takes sizes and axes one by one, or as one sequence."""
    is_sequence = len(arguments) == 1 and not isinstance(arguments[0], int | np.integer | str)
    items = arguments[0] if is_sequence else arguments
    return [int(item) if isinstance(item, np.integer) else item for item in items]


def _check_index(items: list[Any]) -> None:
    if sum(item is ... for item in items) > 1:
        raise IndexError("an index can have only one `...`")
    picks = [i for i, item in enumerate(items) if not (item is None or item is ... or isinstance(item, slice))]
    tensors = sum(not isinstance(items[i], int | np.integer) for i in picks)
    if tensors > 1 or (tensors and picks[-1] - picks[0] >= len(picks)):  # NumPy would pair them up, or move their axes.
        raise IndexError("an index can have one tensor, with any integers next to it; use `gather` or `gather_nd`")
