"""Finds values' dtypes and shapes. The ops' rules are the engine's alone, so a node's result needs that installed."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from .. import wire
from ..errors import Invalid
from .node import Node
from .operators import Operators

V = TypeVar("V", bound=Operators)


class Types(Generic[V]):
    """It is given a graph's own collections. They may grow, but no entry may change."""

    def __init__(
        self, inputs: Mapping[V, Mapping[str, Any]], constants: Mapping[V, Any], nodes: Sequence[Node[V]]
    ) -> None:
        try:
            from opserve_engine import Inference
        except ImportError:
            advice = "install the server's package, or call `client.explain`"
            raise Invalid(f"the SDK alone knows the shapes and dtypes only of inputs and arrays; {advice}") from None
        self._inference = Inference()
        self._inputs, self._constants, self._nodes = inputs, constants, nodes
        self._makers: dict[V, int] = {}
        self._indexed = 0
        self._names: dict[V, str] = {}
        self._taken: set[str] = set()

    def of(self, value: V) -> tuple[str, Sequence[int | str]]:
        for index in range(self._indexed, len(self._nodes)):
            self._makers |= dict.fromkeys(self._nodes[index].outputs, index)
        self._indexed = len(self._nodes)
        for declared, spec in self._inputs.items():  # an attr may use any input's size names
            if self._name(declared) not in self._inference:
                self._inference.add_input(self._name(declared), spec)
        needed, stack = set[int](), [value]
        while stack:
            if (name := self._name(each := stack.pop())) in self._inference:
                continue
            if isinstance(constant := self._constants.get(each), wire.Ref):
                raise Invalid(f"only the server knows the shape of the stored tensor {name!r}; call `client.explain`")
            if constant is not None:
                array = constant.array if isinstance(constant, wire.Bare) else np.asarray(constant)
                self._inference.add_constant(name, array, is_bare=not isinstance(constant, np.ndarray))
            elif (index := self._makers[each]) not in needed:
                needed.add(index)
                stack += self._nodes[index].operands
        self._inference.add_nodes({index: self._nodes[index].to_dict(self._name) for index in sorted(needed)})
        return self._inference.type_of(self._name(value))

    def _name(self, value: V) -> str:
        """The one that it had when first seen, as a graph may give it another."""
        if value not in self._names:
            name = value.name
            while name in self._taken:
                name += "'"
            self._names[value] = name
            self._taken.add(name)
        return self._names[value]
