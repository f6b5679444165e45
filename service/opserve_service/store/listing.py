"""What the store holds, as replies. A file that cannot be used gives its entry an `error`, and spoils no other."""

from collections import Counter
from contextlib import suppress
from typing import Any

from opserve.errors import NotFound

from .compiling import to_sent
from .faults import Fault
from .folder import DataFolder
from .graph_files import Index, Summary, Version
from .graphs import GraphFolder, all_graphs
from .tensors import Tensors


def _describe(version: Summary) -> dict[str, Any]:
    fields = {key: getattr(version, key) for key in ("version", "inputs", "outputs", "options", "created")}
    return fields | ({"text": version.text} if version.text else {})


def list_tensors(tensors: Tensors) -> list[dict[str, Any]]:
    entries = []
    for ref in tensors.refs():
        try:
            with suppress(NotFound):
                entries.append({"ref": ref} | tensors.describe(ref))
        except Fault as fault:
            entries.append({"ref": ref, "error": fault.message})
    return entries


def list_graphs(folder: DataFolder) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for graph in all_graphs(folder):
        try:
            index = graph.index()
            # A version that is gone by now was current a moment ago, so look again.
            while not (current := _version_entry(graph, index.current) if index.current else {"version": None}):
                index = graph.index()
            if index.versions:
                entries.append({"name": graph.name, "versions": index.versions} | current)
        except Fault as fault:
            entries.append({"name": graph.name, "version": None, "versions": [], "error": fault.message})
    return entries


def bytes_by_dtype(version: Summary, tensors: Tensors) -> Counter[str]:
    """Of those of its tensors that can be read."""
    sizes = Counter[str]()
    for ref in version.tensors:
        with suppress(NotFound, Fault):
            tensor = tensors.describe(ref)
            sizes[tensor["dtype"]] += tensor["bytes"]
    return sizes


def list_versions(graph: GraphFolder) -> dict[str, Any]:
    return _versions(graph, graph.require(graph.index()))


def list_all_versions(folder: DataFolder) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for graph in all_graphs(folder):
        try:
            entries.append(_versions(graph, graph.index()))
        except Fault as fault:
            entries.append({"name": graph.name, "versions": [{"error": fault.message}]})
    return entries


def _versions(graph: GraphFolder, index: Index) -> dict[str, Any]:
    versions = [entry for number in index.versions if (entry := _version_entry(graph, number))]
    return {"name": graph.name, "current": index.current, "versions": versions}


def _version_entry(graph: GraphFolder, number: int) -> dict[str, Any]:
    """Empty for a version that has just been deleted."""
    try:
        return _describe(graph.summary(number))
    except Fault as fault:
        return {"version": number, "error": fault.message} if number in graph.index().versions else {}


def _definition(version: Version, tensors: Tensors) -> dict[str, Any]:
    """As a registration takes it."""
    fields = {"graph": to_sent(version.graph, tensors.load)}
    if draft := version.draft:
        fields["draft"] = draft | {"graph": to_sent(draft["graph"], tensors.load)}
    return fields


def read_version(graph: GraphFolder, asked: int | None, tensors: Tensors, with_graph: bool) -> dict[str, Any]:
    while True:
        number = graph.resolve(graph.index(), asked)
        try:
            fields = {"name": graph.name} | _describe(graph.summary(number))
            return fields | (_definition(graph.version(number), tensors) if with_graph else {})
        except Fault:
            if number in graph.index().versions:
                raise
