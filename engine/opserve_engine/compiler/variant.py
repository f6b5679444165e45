"""What a call asks the compiler for, and what the compiler makes of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..core.ir import Value, schedule
from .backend import Program


class Fetches(NamedTuple):
    """The outputs and gradients that a call asks for. A graph is compiled separately for each choice of them."""

    outputs: tuple[str, ...] | None = None
    of: str | None = None
    wrt: tuple[str, ...] = ()


@dataclass(frozen=True)
class Batching:
    """Stands for a proof that calls may be batched along axis 0. Each input and output has the axes that are padded."""

    fetches: Fetches
    inputs: dict[str, tuple[int, ...]]
    outputs: dict[str, tuple[int, ...]]


def weights_of(program: Program) -> dict[str, int]:
    """The bytes of each constant that the program reads, in the form in which it is held, by its key."""
    read = [value for stage in program.stages for value in stage.node.inputs if value]
    read += [value for node in schedule(read) for value in node.inputs if value]
    return {value.key: value.known.nbytes for value in read if value.key and value.known is not None}


@dataclass(frozen=True, eq=False)
class Variant:
    """A graph compiled for one choice of outputs, gradients and replaced constants."""

    program: Program
    results: list[Value]
    outputs: dict[str, int | slice]  # places among the results
    grads: dict[str, int | slice] | None
    precision: str
    notes: list[str]
    batching: Batching | None
    ignores_padding: bool  # whether its results are proved not to depend on the padding

    @cached_property
    def weights(self) -> dict[str, int]:
        return weights_of(self.program)

    @cached_property
    def weight_bytes(self) -> int:
        return sum(self.weights.values())
