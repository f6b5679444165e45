"""The command that shows how a graph would run, as a table or a Mermaid picture."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from .. import wire
from ..errors import Invalid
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

_DEFAULT_ROWS, _DEFAULT_LENGTH = 1, 128


def explain(
    name: Name,
    inputs: Annotated[
        Path | None, typer.Argument(help="Inputs to plan for, as `run` takes.", show_default=False)
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=N",
            help=f"A named size. By default {_DEFAULT_ROWS} on an input's first axis, else {_DEFAULT_LENGTH}.",
        ),
    ] = None,
    mermaid: Annotated[
        Path | None, typer.Option(help="Write the plan as a Mermaid picture; - prints only that.")
    ] = None,
    version: Version = None,
    device: Device = None,
    as_json: AsJson = False,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Show a registered graph's steps, FLOPs and memory, without running it."""
    if inputs and size:
        raise Invalid("give a file of inputs or --size, not both")
    given = files.read_tensors(inputs) if inputs else None
    with connect(url, api_key) as client:
        declared = client.graph(name, version).info()
        sizes = _sizes(declared["inputs"], size or [])
        if given is None:
            given = {
                key: wire.Spec(spec["dtype"], tuple(sizes.get(n, n) for n in spec["shape"]))
                for key, spec in declared["inputs"].items()
            }
        plan = client.graph(name, declared["version"]).explain(given, device=device)
    if mermaid:
        picture = "".join(f"{line}\n" for line in _mermaid(plan, declared["inputs"]))
        if str(mermaid) == "-":
            typer.echo(picture, nl=False)
            return
        with files.replacing(mermaid) as file:
            file.write(picture.encode())
    if as_json:
        print_json(plan)
        return
    chosen = f" for {inputs}" if inputs else "".join(f", {key}={n}" for key, n in sizes.items())
    say(f"{name} version {declared['version']}{chosen}")
    _print_plan(plan)


def _sizes(inputs: Mapping[str, Any], chosen: list[str]) -> dict[str, int]:
    shapes = [spec["shape"] for spec in inputs.values()]
    sizes = {n: _DEFAULT_LENGTH for shape in shapes for n in shape if isinstance(n, str)}
    sizes |= {shape[0]: _DEFAULT_ROWS for shape in shapes if shape and shape[0] in sizes}
    for choice in chosen:
        key, _, number = choice.rpartition("=")
        if key not in sizes or not number.isdecimal():
            raise Invalid(f"--size takes NAME=N, not {choice!r}; the graph's sizes are: {', '.join(sizes) or 'none'}")
        sizes[key] = int(number)
    return sizes


def _count(number: float) -> str:
    power = next(power for power in range(5) if number < 999.5 * 1000**power or power == 4)
    return f"{number / 1000**power:.3g}{' kMGT'[power].strip()}"


def _print_plan(plan: Mapping[str, Any]) -> None:
    steps = plan["steps"]
    say(f"{len(steps)} steps, {_count(plan['flops'])} FLOPs, {decimal(plan['peak_bytes'])} of memory at the peak")
    print_signature("outputs: ", plan["outputs"])
    for note in plan.get("notes", ()):
        print_wrapped("note: ", note.split(), "")
    columns: dict[str, Sequence[object]] = {
        "step": range(1, len(steps) + 1),
        "op": [step["op"] for step in steps],
        "node": [step.get("node") or "" for step in steps],
        "result": [", ".join(map(typed, step["outputs"])) for step in steps],
        "precision": [step.get("precision") or "" for step in steps],
        "FLOPs": [_count(step["flops"]) for step in steps],
        "memory": [decimal(step["bytes"]) for step in steps],
    }
    if not any(columns["precision"]):
        del columns["precision"]
    say("")
    print_table(list(columns), zip(*columns.values(), strict=True), numbers=["step", "FLOPs", "memory"])


def _label(*lines: str) -> str:
    def escaped(line: str) -> str:
        return "".join(c if c.isalnum() or c in " _.,+-/[]" else f"#{ord(c)};" for c in printable(line))

    return '"' + "<br>".join(map(escaped, lines)) + '"'


def _mermaid(plan: Mapping[str, Any], inputs: Mapping[str, Any]) -> Iterator[str]:
    """Inputs, steps and outputs. Constants would double the picture and say little, so they are left out."""
    yield "flowchart TD"
    source = {name: f"i{i}" for i, name in enumerate(inputs)}
    yield from (f"  {box}([{_label(name)}])" for name, box in source.items())
    for i, step in enumerate(plan["steps"], 1):
        yield f"  s{i}[{_label(step['op'], *map(typed, step['outputs']))}]"
        yield from (f"  {box} --> s{i}" for box in dict.fromkeys(map(source.get, step["inputs"])) if box)
        source |= {output["name"]: f"s{i}" for output in step["outputs"]}
    for i, name in enumerate(plan["outputs"]):
        yield f"  o{i}([{_label(name)}])"
        if name in source:
            yield f"  {source[name]} --> o{i}"
