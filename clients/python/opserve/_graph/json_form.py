"""A graph's JSON form. Reading checks only what building needs; the server verifies the rest."""

import base64
import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import orjson

from .. import wire
from ..errors import Invalid

_GRAPH = {
    "format": int,
    "inputs": Mapping,
    "constants": Mapping,
    "nodes": list,
    "outputs": list,
    "text": Mapping,
    "loose_sizes": bool,
}
_INPUT = {"dtype": str, "shape": list}
_NODE = {"op": str, "name": str, "inputs": Mapping, "attrs": Mapping, "outputs": list}
_KINDS = {bool: "true or false", int: "a number", str: "text", list: "a list", Mapping: "an object"}


def spelled(graph: dict[str, Any]) -> dict[str, Any]:
    constants = {
        name: {
            "dtype": wire.dtype_name(tensor.dtype),
            "shape": tensor.shape,
            "base64": base64.b64encode(wire.raw_bytes(tensor)).decode(),
        }
        if isinstance(tensor, np.ndarray)
        else tensor
        for name, tensor in graph["constants"].items()
    }
    data: dict[str, Any] = orjson.loads(b"".join(wire.encode(graph | {"constants": constants}, wire.JSON)))
    return data


def read(data: Any) -> Mapping[str, Any]:
    """The data of a graph that can be built: its fields have their types, and each name is defined once, before use."""
    graph: Mapping[str, Any] = (
        wire.decode(data.encode() if isinstance(data, str) else data, wire.JSON)
        if isinstance(data, str | bytes)
        else data
    )
    _check(graph, "graph", _GRAPH)
    if graph.get("format", 1) != 1:
        raise Invalid(f"the graph has format {graph['format']}, but this release reads format 1", "format")
    defined: set[str] = set()
    for name, spec in graph.get("inputs", {}).items():
        _check(spec, f"inputs.{name}", _INPUT, "dtype", "shape")
        _define(defined, [name], f"inputs.{name}")
    for name in graph.get("constants", {}):
        _define(defined, [name], f"constants.{name}")
    for index, node in enumerate(graph.get("nodes", [])):
        where = f"nodes[{index}]"
        _check(node, where, _NODE, "op", "outputs")
        for key, names in node.get("inputs", {}).items():
            _use(defined, names if isinstance(names, list) else [names], f"{where}.inputs.{key}")
        _define(defined, node["outputs"], f"{where}.outputs")
    for index, name in enumerate(graph.get("outputs", [])):
        _use(defined, [name], f"outputs[{index}]")
    return graph


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence that offers the name that was probably meant, or nothing."""
    return "".join(f'Did you mean "{close}"?' for close in difflib.get_close_matches(name, names, 1))


def _define(defined: set[str], names: Iterable[Any], where: str) -> None:
    for name in names:
        if not isinstance(name, str) or not name:
            raise Invalid(f"a value's name must be text, but is {name!r}", where)
        if name in defined:
            raise Invalid(f"the graph already has a value named {name!r}", where)
        defined.add(name)


def _use(defined: set[str], names: Iterable[Any], where: str) -> None:
    for name in names:
        if not isinstance(name, str) or name not in defined:
            raise Invalid(f"{where} must name a value defined before it, but is {name!r}", where)


def _check(data: Any, where: str, fields: Mapping[str, type], *required: str) -> None:
    if not isinstance(data, Mapping):
        raise Invalid(f"{where} must be an object", where)
    for key, value in data.items():
        if key not in fields:
            hint = nearest(str(key), fields) or f"It has {', '.join(fields)}."
            raise Invalid(f"{where} has no field {key!r}. {hint}", where)
        if not isinstance(value, list | tuple if fields[key] is list else fields[key]):
            raise Invalid(f"{where}.{key} must be {_KINDS[fields[key]]}", f"{where}.{key}")
    for key in required:
        if key not in data:
            raise Invalid(f'{where} needs the field "{key}"', where)
