"""What a call returns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from . import wire
from ._graph import Value


def owned(value: Any, where: str) -> Any:
    """A reply's tensor, or list of them, as writable and aligned arrays. A large one stays in the reply's buffer."""
    if isinstance(value, list):
        return [owned(item, where) for item in value]
    array = wire.tensor(value, where)
    assert isinstance(array, np.ndarray)
    return array if array.flags.behaved else array.copy()


def _arrays(reply: Mapping[str, Any], field: str) -> dict[str, wire.Array]:
    return {name: owned(value, f"{field}.{name}") for name, value in (reply.get(field) or {}).items()}


class Result(Mapping[str, wire.Array]):
    """A call's outputs by name; from `grad`, its gradients by name."""

    def __init__(self, reply: Mapping[str, Any], request_id: str | None, keyed_by: str = "outputs") -> None:
        self.outputs = _arrays(reply, "outputs")
        self.grads = _arrays(reply, "grads") if "grads" in reply else {}
        self.version: int | None = reply.get("version")
        self.profile: list[dict[str, Any]] | None = reply.get("profile")
        self.request_id = request_id
        self._arrays = self.outputs if keyed_by == "outputs" else self.grads

    def __getitem__(self, name: str | Value) -> wire.Array:
        return self._arrays[name.name if isinstance(name, Value) else name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __repr__(self) -> str:
        return f"Result({self._arrays!r})"
