"""The commands that register, run, list, release and delete graphs."""

import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.filesize import decimal

from .._client import Client
from .._graph import Graph
from ..errors import Forbidden, OpserveError
from ..text import TASKS
from . import files
from .terminal import (
    ApiKey,
    AsJson,
    Device,
    Name,
    Url,
    Version,
    connect,
    print_json,
    print_signature,
    print_table,
    print_wrapped,
    printable,
    say,
    typed,
)

_MOST_LISTED = 6  # Inputs or outputs of one graph. A decoder with a cache has two for each layer.
_PUSH_SECONDS = 4 * 60 * 60  # A small server takes many minutes to pack a large model.

Force = Annotated[bool, typer.Option("--force", help="Make it current even if it lacks the current version's task.")]


def push(
    name: Name,
    file: Annotated[
        str,
        typer.Argument(
            metavar="SOURCE",
            help="hf://org/name, a model's folder, a GGUF or ONNX file, or a graph in a .json file.",
            show_default=False,
        ),
    ],
    batch: Annotated[
        bool, typer.Option("--batch", help="Allow dynamic batching: the rows of axis 0 are independent.")
    ] = False,
    precision: Annotated[
        str | None,
        typer.Option(
            help="What matrix products may compute in: float32, bfloat16, int16, int8 or int4.",
            show_default="the current version's",
        ),
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(
            metavar="SOURCE",
            help="A smaller model with the same tokenizer, whose guesses speed up generation.",
            show_default="the current version's",
        ),
    ] = None,
    reset: Annotated[
        bool, typer.Option("--reset", help="Do not keep the current version's precision and draft.")
    ] = False,
    padding_mask: Annotated[
        str | None, typer.Option(help="The 0/1 input whose zeros mark padding, which is then skipped.")
    ] = None,
    task: Annotated[
        str | None, typer.Option(help=f"A model's task, if not the one that its folder shows: {', '.join(TASKS)}.")
    ] = None,
    activate: Annotated[bool, typer.Option(help="Make the new version current.")] = True,
    force: Force = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Register a graph as the next version of NAME, uploading only the weights that the server lacks."""
    drafted = _read_draft(draft) if draft else {}
    graph = files.read_graph(file, task)
    with connect(url, api_key, timeout=_PUSH_SECONDS) as client:
        current = {} if reset else _current_version(client, name)
        if not (precision or _is_quantised(graph)):
            precision = current.get("options", {}).get("precision")
        keeps_draft = not draft and "draft" in current.get("text", {})
        with _offering_reset() if keeps_draft else nullcontext():
            if keeps_draft:
                drafted = client.graph(name, current["version"]).info().get("draft", {})
            pushed = client.register(
                name,
                graph,
                batch=batch,
                precision=precision,
                padding_mask=padding_mask,
                draft=drafted.get("graph"),
                draft_name=drafted.get("name"),
                activate=activate,
                force=force,
            ).info()
    say(f"{name} version {pushed['version']} is {'current' if activate else 'stored'}")
    if "text" in pushed:
        print_wrapped("  task:    ", _text_facts(pushed["text"]))
        if "draft" in pushed["text"]:
            kept = [f"kept from version {current['version']}"] if keeps_draft else []
            print_wrapped("  draft:   ", _draft_facts(pushed["text"]["draft"]) + kept)
    print_wrapped("  options: ", _flags(pushed["options"]), "")
    print_signature("  inputs:  ", pushed["inputs"])
    print_signature("  outputs: ", pushed["outputs"])


def _read_draft(source: str) -> dict[str, Any]:
    name = None if source.startswith("hf://") else os.path.basename(os.path.abspath(source))
    return {"graph": files.read_graph(source), "name": name}


@contextmanager
def _offering_reset() -> Iterator[None]:
    try:
        yield
    except OpserveError as error:
        if not (error.where or "").startswith("draft"):
            raise
        remedy = "That is the current version's draft: drop it with --reset, or give another with --draft"
        raise type(error)(f"{error.message}. {remedy}", request_id=error.request_id) from None


def _is_quantised(graph: Graph) -> bool:
    """Such a graph has chosen its own precision."""
    return any(node["op"] in ("dequantize_linear", "dequantize_blocks") for node in graph.to_dict()["nodes"])


def _current_version(client: Client, name: str) -> Mapping[str, Any]:
    """From the list, which has no graphs in it and does not fail for a damaged one: a push may be its repair."""
    with suppress(Forbidden):  # The push is then refused too, and names the role that it needs.
        return next((graph for graph in client.graphs() if graph["name"] == name), {})
    return {}


def run(
    name: Name,
    inputs: Annotated[Path, typer.Argument(help="Tensors by name: .npz, .safetensors or .json.", show_default=False)],
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write the outputs to such a file.")] = None,
    version: Version = None,
    device: Device = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Run a registered graph. Its outputs are summarised on a terminal, and printed as JSON into a pipe."""
    tensors = files.read_tensors(inputs)
    with connect(url, api_key) as client, files.tensor_writer(output) if output else nullcontext() as write:
        result = client.graph(name, version).run(tensors, device=device)
        if write:
            write(result)
    if not (output or sys.stdout.isatty()):
        print_json(result.outputs)
    elif output is None or output.is_file():
        rows = [
            (
                key,
                typed({"dtype": x.dtype.name, "shape": x.shape}),
                np.array2string(x.ravel(), precision=4, threshold=6),
            )
            for key, x in result.items()
        ]
        print_table(["output", "type", "values"], rows)


def graphs(as_json: AsJson = False, url: Url = None, api_key: ApiKey = None) -> None:
    """List the registered graphs, with the precision, size, options, inputs and outputs of each current version."""
    with connect(url, api_key) as client:
        listed = client.graphs()
    if as_json:
        print_json({"graphs": listed})
        return
    for graph in listed:
        current = f"version {graph['version']} is current" if graph.get("version") else "no version is current"
        say(f"{graph['name']}: {current}")
        print_wrapped("  versions: ", list(_ranges(graph.get("versions", ()))))
        if graph.get("error"):
            print_wrapped("  error:    ", graph["error"].split(), "")
        elif graph.get("version"):
            if "text" in graph:
                print_wrapped("  task:     ", _text_facts(graph["text"]))
                if "draft" in graph["text"]:
                    print_wrapped("  draft:    ", _draft_facts(graph["text"]["draft"]))
            if graph.get("disk_bytes"):
                print_wrapped("  weights:  ", _weight_facts(graph))
            print_wrapped("  options:  ", _flags(graph["options"]), "")
            print_signature("  inputs:   ", graph["inputs"], _MOST_LISTED)
            print_signature("  outputs:  ", graph["outputs"], _MOST_LISTED)


def _text_facts(text: Mapping[str, Any]) -> list[str]:
    origin = [f"from hf://{text['hub_id']}"] if text["hub_id"] else []
    inputs = text.get("modalities") or ["text"]
    takes = [f"takes {' and '.join(inputs)}"] if inputs != ["text"] else []
    has_limit = "text" in inputs and text["task"] != "transcribe"
    return [text["task"], *takes, *[f"up to {text['max_tokens']:,} tokens"] * has_limit, *origin]


def _draft_facts(draft: Mapping[str, Any]) -> list[str]:
    return [draft["name"] or "unnamed", f"up to {draft['max_tokens']:,} tokens"]


def _weight_facts(graph: Mapping[str, Any]) -> list[str]:
    memory = "not loaded" if graph["memory_bytes"] is None else f"{decimal(graph['memory_bytes'])} in memory"
    return [graph["precision"], f"{decimal(graph['disk_bytes'])} on disk", memory]


def _ranges(numbers: Sequence[int]) -> Iterator[str]:
    for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        first, *rest = (number for _, number in run)
        yield f"{first}-{rest[-1]}" if rest else str(first)


def _flags(options: Mapping[str, Any]) -> list[str]:
    """Options as `push` takes them."""
    return [
        f"--{key.replace('_', '-')}{'' if value is True else f' {value}'}" for key, value in options.items() if value
    ]


def activate(
    name: Name,
    version: Annotated[int, typer.Argument(help="The version to make current.", show_default=False)],
    force: Force = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Make a version current: a release, or a rollback."""
    with connect(url, api_key) as client:
        client.graph(name).activate(version, force=force)
    say(f"{name} version {version} is current")


def delete(
    name: Name,
    version: Annotated[int | None, typer.Option(min=1, help="Delete only this version.", show_default=False)] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before deleting every version.")] = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Delete a graph with all its versions, or one version that is not current."""
    if version is None and not yes and sys.stdin and sys.stdin.isatty():
        typer.confirm(printable(f"Delete {name} and all its versions?"), abort=True, err=True)
    with connect(url, api_key) as client:
        client.graph(name, version).delete()
    say(f"{name} {'and all its versions are' if version is None else f'version {version} is'} deleted")
