"""The commands that register, run, list and release graphs."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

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
    print_table,
    say,
    signature,
    typed,
)


def push(
    name: Name,
    file: Annotated[Path, typer.Argument(help="An ONNX file, or a graph in a .json file.", show_default=False)],
    batch: Annotated[bool, typer.Option("--batch", help="Rows are independent, so calls may be joined.")] = False,
    precision: Annotated[str | None, typer.Option(help="bfloat16 lets matrix products round their operands.")] = None,
    padding_mask: Annotated[str | None, typer.Option(help="The 0/1 input whose zeros may be skipped.")] = None,
    activate: Annotated[bool, typer.Option(help="Make the new version current.")] = True,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Register a graph as the next version of NAME, uploading only the weights that the server lacks."""
    graph = files.read_graph(file)
    with connect(url, api_key) as client:
        pushed = client.register(
            name, graph, batch=batch, precision=precision, padding_mask=padding_mask, activate=activate
        ).info()
    say(f"{name} version {pushed['version']} is {'current' if activate else 'stored'}")
    say(f"  inputs:  {signature(pushed['inputs'])}")
    say(f"  outputs: {signature(pushed['outputs'])}")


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
    """List the registered graphs."""
    with connect(url, api_key) as client:
        listed = client.graphs()
    if as_json:
        print_json({"graphs": listed})
        return
    rows = [
        (
            graph["name"],
            graph.get("version") or "none",
            ", ".join(map(str, graph.get("versions", ()))),
            graph.get("error") or signature(graph.get("inputs", {})),
            signature(graph.get("outputs", {})),
        )
        for graph in listed
    ]
    print_table(["graph", "current", "versions", "inputs", "outputs"], rows)


def activate(
    name: Name,
    version: Annotated[int, typer.Argument(help="The version to make current.", show_default=False)],
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Make a version current: a release, or a rollback."""
    with connect(url, api_key) as client:
        client.graph(name).activate(version)
    say(f"{name} version {version} is current")
