"""How a typed op method's arguments become the op's inputs and attrs, for clients and graphs alike."""

import inspect
import keyword
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias, TypedDict

import numpy as np

Size: TypeAlias = int | str
Sizes: TypeAlias = Sequence[Size]


class Options(TypedDict, total=False):
    """What a remote op call takes beside the op's own arguments."""

    device: str | None
    timeout_ms: float | None


@dataclass
class OpCall:
    op: str
    inputs: dict[str, Any] = field(default_factory=dict)
    lists: set[str] = field(default_factory=set)  # the inputs that hold a list of tensors
    attrs: dict[str, Any] = field(default_factory=dict)
    outputs: Sequence[str] = ("out",)  # empty when only the reply will tell
    as_tuple: bool = False

    def add(self, name: str, value: Any, role: str) -> None:
        """File an argument by its role: "input", "list", "attr", or "sizes" (an attr that may be a tensor)."""
        if value is None:
            return
        if role == "attr" or (role == "sizes" and isinstance(value, int | np.integer | str | Sequence)):
            self.attrs[name] = _plain(value)
        else:
            self.inputs[name] = value
            if role == "list":
                self.lists.add(name)

    def returned(self, results: Mapping[str, Any]) -> Any:
        values = tuple(results[name] for name in self.outputs or results)
        return values if self.as_tuple or len(values) > 1 else values[0]


def method_name(op: str) -> str:
    return f"{op}_" if keyword.iskeyword(op) else op


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


@cache
def _parameters(method: Any) -> list[tuple[str, str, Any]]:
    """The name, role and default of each parameter. The generated annotations say which role it has."""
    found = []
    for parameter in list(inspect.signature(method).parameters.values())[1:-1]:
        kinds = parameter.annotation.split(" | ")
        role = (
            "list" if "Sequence[In]" in kinds else "input" if kinds[0] == "In" else "sizes" if "In" in kinds else "attr"
        )
        found.append((parameter.name, role, parameter.default))
    return found


class OpMethods:
    """The base of the generated methods."""

    def _perform(self, call: OpCall, options: Mapping[str, Any]) -> Any:
        raise NotImplementedError

    def _apply(self, op: str, arguments: dict[str, Any], outputs: str = "out", as_tuple: bool = False) -> Any:
        """`outputs` lists the op's results. One written `name:x` exists only when the argument x is given and true."""
        call = OpCall(op, as_tuple=as_tuple)
        for name, role, default in _parameters(getattr(type(self), method_name(op))):
            if arguments[name] is not default:
                call.add(name, arguments[name], role)
        results = (output.partition(":") for output in outputs.split())
        call.outputs = [name for name, _, when in results if not when or when in call.inputs or call.attrs.get(when)]
        return self._perform(call, arguments["options"])
