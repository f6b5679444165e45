"""What the compiler asks of a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from .._native import Cancel
from ..ir import Node, Value
from ..sizes import Dim, Sizes
from ..tensors import Array

# What a graph may allow its matrix products to compute in.
PRECISIONS = ("float32", "bfloat16", "int16", "int8")


@dataclass(frozen=True)
class Stage:
    """One piece of a program's work, as `explain` and `profile` show it."""

    op: str
    node: Node
    outputs: list[Value]  # those that are made
    precision: str | None = None  # what it multiplies in, where the graph's precision has a say


class Plan(Protocol):
    """A program with real sizes, ready to run any number of times, from several threads at once."""

    peak_bytes: int
    flops: int

    def run(self, feeds: Mapping[str, Array], cancel: Cancel | None, seconds: list[float] | None) -> list[Array]:
        """The results, for row-major `feeds`. If `seconds` is a list, it gets the time of each stage."""


class Program(Protocol):
    """Compiled results, whose sizes may still be names."""

    stages: list[Stage]

    def bind(self, sizes: Sizes) -> Plan:
        """Allocates no tensors, and raises `TooLarge` if running would break the limits."""


class Backend(Protocol):
    device: str
    skips_padding: bool  # whether it runs SEGMENTED_ATTENTION

    def compile(self, results: Sequence[Value], precision: str | None, free_length: Dim | None) -> Program:
        """Inputs are the values with a name and neither a node nor known contents. `free_length` is a named size
        that may be rounded up: padding the inputs with zeros along it is proven to change no result."""

    def precision(self, wanted: str | None) -> str:
        """What float32 matrix products multiply in, when `wanted` is allowed."""


class State(Protocol):
    """Rows of bytes that plans may write, and that outlive them. A row takes memory only once it is written."""

    @property
    def array(self) -> Any:
        """What plans are fed: [rows, bytes], on the device."""

    def discard(self, row: int) -> None:
        """Gives a row's memory back. What it held is lost."""


@runtime_checkable
class StatefulBackend(Backend, Protocol):
    """A backend that also runs PAGED_ATTENTION, and so can generate."""

    def state(self, rows: int, row_bytes: int) -> State: ...
