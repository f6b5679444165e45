"""The dtypes and shapes of a graph that is still being built. Each node is traced once, by its op's own rules."""

from collections.abc import Mapping, Sequence
from typing import Any

from opserve.errors import Invalid

from ..core.ir import Value
from ..core.messages import path
from ..core.origin import Origin
from ..core.sizes import Atom, Dim, Size, Undecided, assuming, spelled
from ..core.tensors import Array, Stored, Untyped
from ..core.validation import validate
from .data_sizes import DataDependentSize
from .graph import InputSpec, find_op, parse_node
from .trace import Tracer


class Inference:
    def __init__(self) -> None:
        self._size_names: dict[str, Dim] = {}
        self._constants: dict[str, Stored | Untyped] = {}
        self._tracer = Tracer({}, self._size_names, self._constants, DataDependentSize.symbols)

    def __contains__(self, name: str) -> bool:
        return name in self._tracer.values or name in self._constants

    def add_input(self, name: str, spec: Mapping[str, Any]) -> None:
        declared = validate(InputSpec, spec, path("inputs", name))
        self._size_names |= {size: Size.of(Atom(size)) for size in declared.shape if isinstance(size, str)}
        shape = tuple(self._size_names[size] if isinstance(size, str) else size for size in declared.shape)
        self._tracer.values[name] = Value(declared.dtype, shape, name=name)

    def add_constant(self, name: str, array: Array, is_bare: bool) -> None:
        self._constants[name] = Untyped(array) if is_bare else Stored(name, array)

    def add_nodes(self, nodes: Mapping[int, Mapping[str, Any]]) -> None:
        """They are given by their place in the graph, in its order."""
        parsed = []
        for index, node in nodes.items():
            origin = Origin(node["op"], node.get("name") or node["outputs"][0], path("nodes", index))
            op = find_op(node["op"], path(origin.where, "op"))
            parsed.append(parse_node(op, node["inputs"], node.get("attrs", {}), node["outputs"], origin))
        try:
            with assuming():
                self._tracer.run(parsed)
        except Undecided as error:
            raise Invalid(f"the shape is known only in a call, since {error}") from None

    def type_of(self, name: str) -> tuple[str, Sequence[int | str]]:
        value = self._tracer.value(name)
        return value.dtype, spelled(value.shape)
