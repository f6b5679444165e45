"""A graph's JSON form. Reading checks only what building needs; the server verifies the rest."""

from __future__ import annotations

import base64
import difflib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from . import wire
from .errors import Invalid

if TYPE_CHECKING:
    from .graph import Graph

_GRAPH = {"format": int, "inputs": Mapping, "constants": Mapping, "nodes": list, "outputs": list}
_INPUT = {"dtype": str, "shape": list}
_NODE = {"op": str, "name": str, "inputs": Mapping, "attrs": Mapping, "outputs": list}
_KINDS = {int: "a number", str: "text", list: "a list", Mapping: "an object"}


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


def read_into(graph: Graph, data: Any) -> None:
    if isinstance(data, str | bytes):
        data = wire.decode(data.encode() if isinstance(data, str) else data, wire.JSON)
    _check(data, "graph", _GRAPH)
    if data.get("format", 1) != 1:
        raise Invalid(f"the graph has format {data['format']}, but this release reads format 1", "format")
    for name, spec in data.get("inputs", {}).items():
        _check(spec, f"inputs.{name}", _INPUT, "dtype", "shape")
        graph.input(name, **spec)
    for name, tensor in data.get("constants", {}).items():
        with _at(f"constants.{name}"):
            graph.constant(name, tensor)
    for index, node in enumerate(data.get("nodes", [])):
        where = f"nodes[{index}]"
        _check(node, where, _NODE, "op", "outputs")
        inputs = {
            key: [_value(graph, name, f"{where}.inputs.{key}") for name in names]
            if isinstance(names, list)
            else _value(graph, names, f"{where}.inputs.{key}")
            for key, names in node.get("inputs", {}).items()
        }
        with _at(f"{where}.outputs"):
            graph.node(node["op"], inputs, node.get("attrs"), node["outputs"], node.get("name"))
    for index, name in enumerate(data.get("outputs", [])):
        graph.output(name, _value(graph, name, f"outputs[{index}]"))


@contextmanager
def _at(where: str) -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise Invalid(error.message, where) from None


def _value(graph: Graph, name: Any, where: str) -> Any:
    if not isinstance(name, str) or name not in graph:
        raise Invalid(f"{where} must name a value defined before it, but is {name!r}", where)
    return graph[name]


def _check(data: Any, where: str, fields: Mapping[str, type], *required: str) -> None:
    if not isinstance(data, Mapping):
        raise Invalid(f"{where} must be an object", where)
    for key, value in data.items():
        if key not in fields:
            close = difflib.get_close_matches(str(key), fields, 1)
            hint = f'Did you mean "{close[0]}"?' if close else f"It has {', '.join(fields)}."
            raise Invalid(f"{where} has no field {key!r}. {hint}", where)
        if not isinstance(value, list | tuple if fields[key] is list else fields[key]):
            raise Invalid(f"{where}.{key} must be {_KINDS[fields[key]]}", f"{where}.{key}")
    for key in required:
        if key not in data:
            raise Invalid(f'{where} needs the field "{key}"', where)
