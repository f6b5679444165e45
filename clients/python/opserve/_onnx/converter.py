"""What a converter is: a function that adds our nodes for one ONNX node.

It takes the `Site`, then the node's inputs in order (None for one left out), then its attributes by name in snake case,
with ONNX's defaults filled in. It returns a value for each output.

The onnx package knows nothing of ONNX Runtime's own ops. Their converters state the defaults, and the type of any
result that lacks the dtype of the first floating input or the rank of the largest: see `Site.typed`.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

from onnx import TypeProto, helper

from .. import wire
from .._graph import Graph, Value
from .tensors import dtype_of, rank_of


class Source(NamedTuple):
    """A node that has been converted."""

    op_type: str
    inputs: Sequence[Any]  # a Value each, or None for one left out
    attrs: dict[str, Any]
    outputs: list[Value | None]


@dataclass(frozen=True)
class Site:
    """The node being converted, and what is known of its inputs."""

    graph: Graph
    version: int  # the opset that last changed the op
    outputs: Sequence[str]
    types: dict[Value, TypeProto]
    constants: dict[Value, wire.Array]
    sources: Mapping[Value, Source]
    superseded: set[Value]  # constants that a converter holds in another form, which go unless a node reads them

    def dtype(self, value: Value) -> str:
        return dtype_of(self.types[value])

    def rank(self, value: Value) -> int | None:
        return rank_of(self.types[value])

    def known_sizes(self, value: Value) -> list[int | None] | None:
        """Its shape as far as the file tells it, or None if not even the rank is known."""
        dims = self.types[value].tensor_type.shape.dim
        return None if self.rank(value) is None else [d.dim_value if d.HasField("dim_value") else None for d in dims]

    def broadcast_rank(self, *values: Value) -> int | None:
        ranks = [self.rank(value) for value in values]
        return None if None in ranks else max(filter(None, ranks), default=0)

    def typed(self, result: Value, dtype: str, rank: int | None) -> Value:
        code = helper.np_dtype_to_tensor_dtype(wire.DTYPES[dtype])
        self.types[result] = helper.make_tensor_type_proto(code, None if rank is None else [None] * rank)
        return result

    def source(self, value: Value, *op_types: str) -> Source | None:
        """The node that made a value, if it is of one of these types."""
        found = self.sources.get(value)
        return found if found and found.op_type in op_types else None

    def biased(self, value: Value, bias: Value | None) -> Value:
        return value if bias is None else value + bias

    def wants(self, output: int) -> bool:
        return any(self.outputs[output : output + 1])

    def cast(self, value: Value, dtype: str) -> Value:
        """One of the node's inputs in that dtype."""
        return value if self.dtype(value) == dtype else self.graph.cast(value, to=dtype)

    def size(self, value: Value, axis: int) -> Value:
        """One size of a value, as a tensor of shape [1]. The server works such arithmetic out while compiling."""
        return self.graph.shape(value, start=axis, end=axis + 1 or None)

    def if_equal(self, size: Value, other: Value, then: Value, otherwise: Value) -> Value:
        """Chooses by two sizes. Where they have one name, the server chooses once for all calls."""
        return self.graph.if_(otherwise, then, self.graph.reshape(self.graph.abs(size - other), []))


Converter: TypeAlias = Callable[..., Value | Sequence[Value | None]]
CONVERTERS: dict[str, Converter] = {}
Function = TypeVar("Function", bound=Callable[..., Any])


def converts(*op_types: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(op_types, function))
        return function

    return register
