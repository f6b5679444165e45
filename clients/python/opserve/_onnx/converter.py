"""What a converter is: a function that adds our nodes for one ONNX node.

It takes the `Site`, then the node's inputs in order (None for one left out), then its attributes by name in snake case,
with ONNX's defaults filled in. It returns a value for each output.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from onnx import TypeProto

from .. import wire
from .._graph import Graph, Value
from .tensors import dtype_of, rank_of


@dataclass(frozen=True)
class Site:
    """The node being converted, and what is known of its inputs."""

    graph: Graph
    version: int  # the opset that last changed the op
    outputs: Sequence[str]
    types: Mapping[Value, TypeProto]
    constants: Mapping[Value, wire.Array]

    def dtype(self, value: Value) -> str:
        return dtype_of(self.types[value])

    def rank(self, value: Value) -> int | None:
        return rank_of(self.types[value])

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])

    def cast(self, value: Value, dtype: str) -> Value:
        """One of the node's inputs in that dtype."""
        return value if self.dtype(value) == dtype else self.graph.cast(value, to=dtype)

    def size(self, value: Value, axis: int) -> Value:
        """One size of a value, as a tensor of shape [1]. The server works such arithmetic out while compiling."""
        return self.graph.shape(value, start=axis, end=axis + 1 or None)


Converter: TypeAlias = Callable[..., Value | Sequence[Value | None]]
CONVERTERS: dict[str, Converter] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


def converts(op_type: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS[op_type] = function
        return function

    return register
