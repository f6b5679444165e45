"""What the compiler asks of a backend."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from .._native import Cancel
from ..core.ir import Node, Value
from ..core.sizes import Dim, Sizes
from ..core.tensors import Array
from .calibration import Calibration

# What a graph may allow its matrix products to compute in.
PRECISIONS = ("float32", "bfloat16", "int16", "int8", "int4")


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


class State(Protocol):
    """Rows of bytes that plans may write, and that outlive them. On the CPU a row takes memory once it is written."""

    @property
    def array(self) -> Any:
        """What plans are fed: [rows, bytes], on the device. Only the backend reads more of it than its length."""

    def copy(self, source: int, target: int) -> None:
        """Copies one row to another."""

    def discard(self, row: int) -> None:
        """Gives a row's memory back, if the device can. What it held is lost."""


class Backend(Protocol):
    device: str
    max_state_bytes: int | None  # how large a state should be at most, where it takes the device's own memory

    def compile(
        self,
        results: Sequence[Value],
        precision: str | None,
        free_lengths: Sequence[Dim],
        calibration: Calibration | None = None,
    ) -> Program:
        """Inputs are the values with a name and neither a node nor known contents. `free_lengths` are named sizes
        that may be rounded up: padding the inputs with zeros along them is proven to change no result."""

    def precision(self, wanted: str | None) -> str:
        """What float32 matrix products multiply in, when `wanted` is allowed."""

    def skips_padding(self, results: Sequence[Value]) -> bool:
        """Whether it can run each attention that the results need as SEGMENTED_ATTENTION."""

    def state(self, rows: int, row_bytes: int) -> State: ...
