"""A graph between its three forms: as it is sent, as it is stored, and compiled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opserve import Graph, wire
from opserve.errors import Invalid, NotFound
from opserve.mapped import check_files, reading
from opserve.progress import counted
from opserve_engine import CompiledGraph, Engine, GraphSpec, Stored, Untyped

from . import text
from .model import Model, Options, TextLoader
from .registry import Compiled
from .tensors import Mapped

_MOST_INLINE = 256  # Bare constants with more values than this are too slow as JSON.


def to_stored(sent: object) -> tuple[dict[str, Any], dict[str, wire.Array]]:
    """A request's graph with refs for its constants, and the arrays of those that were sent inline."""
    if not isinstance(sent, dict):
        raise Invalid("graph must be an object", "graph")
    return _with_refs(sent, wire.tensors(sent.get("constants", {}), "graph.constants"))


def built_to_stored(graph: Graph) -> tuple[dict[str, Any], dict[str, wire.Array]]:
    """The same for a graph that was built in this process. Its weights stay mapped from their files."""
    fields = graph.to_dict()
    numbers = {name: x for name, x in fields["constants"].items() if not isinstance(x, np.ndarray | wire.Ref)}
    return _with_refs(fields, fields["constants"] | wire.tensors(numbers, "graph.constants"))


def _with_refs(sent: dict[str, Any], tensors: dict[str, Any]) -> tuple[dict[str, Any], dict[str, wire.Array]]:
    """A bare constant has no dtype until a node uses it, so it stays bare: in place, or as a ref marked `bare`."""
    constants: dict[str, Any] = {}
    arrays = {}
    for name, tensor in counted("reading", tensors.items()):
        if isinstance(tensor, wire.Ref):
            constants[name] = {"ref": tensor.ref}
        elif isinstance(tensor, wire.Bare) and 0 < tensor.array.size <= _MOST_INLINE:
            constants[name] = tensor.array.tolist()
        else:
            array, mark = (tensor.array, {"bare": True}) if isinstance(tensor, wire.Bare) else (tensor, {})
            with reading(array):
                ref = wire.ref_of(array)
            arrays[ref], constants[name] = array, {"ref": ref} | mark
    graph = sent | {"constants": constants}
    if "text" in sent:
        graph["text"], tokenizer = text.to_stored(sent["text"])
        arrays |= tokenizer
    return graph, arrays


def without_text(graph: dict[str, Any]) -> dict[str, Any]:
    """What the engine compiles."""
    return {key: value for key, value in graph.items() if key != "text"}


def normalised(graph: dict[str, Any]) -> dict[str, Any]:
    """A graph that has compiled, spelled the same whether or not its defaults were written."""
    spec = GraphSpec.model_validate(without_text(graph))
    fields = {"format": spec.format} | spec.model_dump(exclude_defaults=True) | {"constants": spec.constants}
    return fields | ({"text": graph["text"]} if "text" in graph else {})


def to_sent(graph: dict[str, Any], load: Callable[[str], Mapped]) -> dict[str, Any]:
    """A stored graph as any route takes it."""
    constants = {
        name: wire.Bare(load(value["ref"]).array) if isinstance(value, dict) and "bare" in value else value
        for name, value in graph["constants"].items()
    }
    sent = graph | {"constants": constants}
    if "text" in graph:
        sent["text"] = text.to_sent(graph["text"], load(graph["text"]["tokenizer"]["ref"]).array)
    return sent


def compile_stored(
    name: str,
    graph: dict[str, Any],
    options: Options,
    engines: Sequence[Engine],
    load: Callable[[str], Mapped],
    text_loader: TextLoader | None,
) -> Compiled:
    """Its model is version 0, until `Compiled.numbered`."""
    constants, files, arrays = {}, {}, {}
    for constant, value in graph["constants"].items():
        if not isinstance(value, dict):
            constants[constant] = value
            continue
        try:
            array, files[value["ref"]] = load(value["ref"])
        except NotFound as error:
            raise NotFound(error.message, f"graph.constants.{constant}") from None
        if "bare" in value:
            check_files(array)
        constants[constant] = Untyped(array) if "bare" in value else Stored(value["ref"], array)
        arrays[value["ref"]] = array
    source = without_text(graph) | {"constants": constants}
    config, sample = None, []
    if "text" in graph:
        tokenizer, files[ref] = load(ref := graph["text"]["tokenizer"]["ref"])
        check_files(tokenizer)
        config = text.config_of(graph["text"], tokenizer)
    if config and text_loader and options.precision == "int4":
        sample = text_loader.sample(config, ref)
    compiled = {engine.device: engine.compile(source, **dict(options), sample=sample) for engine in engines}
    # Packing has checked the files that it read. These are the ones that calls read as they are.
    check_files(*(arrays[key] for each in compiled.values() for key in each.weights() if key in arrays))
    if options.batch:
        _check_rows(compiled[engines[0].device])
    model = Model(name, 0, compiled, options, None)
    return Compiled(text_loader.load(model, config, ref) if config and text_loader else model, files)


def _check_rows(graph: CompiledGraph) -> None:
    """What the option asks of the declared shapes. Whether calls really are batched is for the engine to prove."""
    rows = None
    for name, signature in (graph.inputs | graph.outputs).items():
        if (shape := signature["shape"]) is None:
            continue
        rows = rows or next(iter(shape), None)
        if not (shape and isinstance(rows, str) and shape[0] == rows and rows not in shape[1:]):
            rule = "batch needs one named size on axis 0 of every input and output, and on no other axis"
            raise Invalid(f'{rule}, but "{name}" has the shape {list(shape)}', "options.batch")
