"""A graph between its three forms: as it is sent, as it is stored, and compiled."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opserve import Graph, wire
from opserve.errors import Invalid, NotFound
from opserve.mapped import check_files, reading
from opserve.progress import counted
from opserve_engine import CompiledGraph, Engine, GraphSpec, Stored, Untyped

from . import drafts, text
from .drafts import Draft, blaming_draft
from .files import Stamp
from .model import Model, Options, TextLoader
from .registry import Compiled
from .tensors import Mapped

_MOST_INLINE = 256  # Bare constants with more values than this are too slow as JSON.


def to_stored(sent: object) -> tuple[dict[str, Any], dict[str, wire.Array]]:
    """A request's graph with refs for its constants, and the arrays of those that were sent inline."""
    if not isinstance(sent, dict):
        raise Invalid("graph must be an object", "graph")
    return _with_refs(sent, wire.tensors(sent.get("constants", {}), "graph.constants"))


def draft_to_stored(sent: Draft) -> tuple[Draft, dict[str, wire.Array]]:
    with blaming_draft():
        graph, arrays = to_stored(sent["graph"])
    return sent | {"graph": graph}, arrays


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
    draft: Draft | None,
    options: Options,
    engines: Sequence[Engine],
    load: Callable[[str], Mapped],
    text_loader: TextLoader | None,
) -> Compiled:
    """Its model is version 0, until `Compiled.numbered`."""
    source = _Source(graph, load)
    config, files = source.config, source.files

    def compiled(source: _Source, options: Options, engines: Sequence[Engine]) -> Model:
        sample = []
        if source.config and text_loader and options.precision == "int4":
            sample = text_loader.sample(source.config, _tokenizer_ref(graph))
        return Model(name, 0, source.compile(options, engines, sample), options, None)

    draft_model, draft_config = None, None
    if draft:
        with blaming_draft():
            draft_source = _Source(draft["graph"], load)
            files, draft_config = files | draft_source.files, draft_source.config
            if on_cpu := [engine for engine in engines if engine.device == "cpu"]:
                draft_model = compiled(draft_source, drafts.OPTIONS, on_cpu)
    model = replace(compiled(source, options, engines), draft=draft_model)
    if config and text_loader:
        model = text_loader.load(model, config, _tokenizer_ref(graph), draft_config)
    return Compiled(model, files)


def check_draft(
    graph: dict[str, Any], draft: Draft, load: Callable[[str], Mapped], text_loader: TextLoader | None
) -> None:
    """Of a new version, before the minutes that compiling may take."""
    drafts.check_tasks(graph, draft)
    if text_loader:
        config, other = (text.config_of(x["text"], load(_tokenizer_ref(x)).array) for x in (graph, draft["graph"]))
        text_loader.check_draft(config, _tokenizer_ref(graph), other)


def _tokenizer_ref(graph: dict[str, Any]) -> str:
    return str(graph["text"]["tokenizer"]["ref"])


class _Source:
    """A stored graph with its tensors mapped."""

    def __init__(self, graph: dict[str, Any], load: Callable[[str], Mapped]) -> None:
        self.files: dict[str, Stamp] = {}
        self._arrays: dict[str, wire.Array] = {}
        constants = {}
        for constant, value in graph["constants"].items():
            if not isinstance(value, dict):
                constants[constant] = value
                continue
            try:
                array, self.files[value["ref"]] = load(value["ref"])
            except NotFound as error:
                raise NotFound(error.message, f"graph.constants.{constant}") from None
            if "bare" in value:
                check_files(array)
            constants[constant] = Untyped(array) if "bare" in value else Stored(value["ref"], array)
            self._arrays[value["ref"]] = array
        self._graph = without_text(graph) | {"constants": constants}
        self.config = None
        if "text" in graph:
            tokenizer, self.files[ref] = load(ref := _tokenizer_ref(graph))
            check_files(tokenizer)
            self.config = text.config_of(graph["text"], tokenizer)

    def compile(
        self, options: Options, engines: Sequence[Engine], sample: list[dict[str, wire.Array]]
    ) -> dict[str, CompiledGraph]:
        compiled = {engine.device: engine.compile(self._graph, **dict(options), sample=sample) for engine in engines}
        # Packing has checked the files that it read. These are the ones that calls read as they are.
        check_files(*(self._arrays[key] for each in compiled.values() for key in each.weights() if key in self._arrays))
        if options.batch:
            _check_rows(compiled[engines[0].device])
        return compiled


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
