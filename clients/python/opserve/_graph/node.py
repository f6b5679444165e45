"""A node of a graph under construction, and the line of the user's program that made it."""

import linecache
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

V = TypeVar("V")

_SDK_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep


def _calling_line() -> tuple[str, int]:
    frame = sys._getframe(3)  # past this, the node's own `__init__`, and the graph
    while frame.f_back and frame.f_code.co_filename.startswith(_SDK_FOLDER):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


@dataclass
class Node(Generic[V]):
    op: str
    inputs: dict[str, V | list[V]]
    attrs: dict[str, Any]
    outputs: list[V]
    name: str | None
    made_at: tuple[str, int] = field(default_factory=_calling_line)
    """A file and a line. They are never sent or saved."""

    @property
    def operands(self) -> list[V]:
        return [item for given in self.inputs.values() for item in (given if isinstance(given, list) else [given])]

    @property
    def source(self) -> str:
        file, line = self.made_at
        return f"{file}:{line}: {linecache.getline(file, line).strip()}".removesuffix(": ")

    def to_dict(self, name_of: Callable[[V], str]) -> dict[str, Any]:
        return {
            "op": self.op,
            **({"name": self.name} if self.name else {}),
            "inputs": {
                key: list(map(name_of, given)) if isinstance(given, list) else name_of(given)
                for key, given in self.inputs.items()
            },
            **({"attrs": self.attrs} if self.attrs else {}),
            "outputs": list(map(name_of, self.outputs)),
        }
