"""What the commands share: their options, their client, and how they print."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from .. import wire
from .._client import Client
from .._transport import DEFAULT_URL

Url = Annotated[str | None, typer.Option(envvar="OPSERVE_URL", help="The server.", show_default=DEFAULT_URL)]
ApiKey = Annotated[str | None, typer.Option(envvar="OPSERVE_API_KEY", help="The key to send.", show_default=False)]
Name = Annotated[str, typer.Argument(help="The graph's name.", show_default=False)]
Version = Annotated[int | None, typer.Option(help="A version other than the current one.", show_default=False)]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1.", show_default=False)]
AsJson = Annotated[bool, typer.Option("--json", help="Print the server's answer as JSON.")]

# A model's words must not steer the terminal.
NO_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")})


def connect(url: str | None, api_key: str | None, **options: Any) -> Client:
    """With few retries: a person is waiting, and would rather hear that the server is down."""
    return Client(url, api_key=api_key, retries=3, **options)


def printable(text: object) -> str:
    """One line, in which names from a file or a server cannot steer the terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in str(text))


def say(text: str, *, err: bool = False) -> None:
    typer.echo(printable(text), err=err)


def fail(message: str) -> NoReturn:
    say(f"opserve: {message}", err=True)
    raise typer.Exit(1)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], numbers: Sequence[str] = ()) -> None:
    columns = (Column(name, justify="right" if name in numbers else "left", overflow="fold") for name in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if console.is_terminal:
        console.print(table)
        return
    console.width = 10_000  # One row a line, for grep.
    for line in console.render_lines(table, pad=False):
        typer.echo("".join(segment.text for segment in line).rstrip())


def typed(spec: Mapping[str, Any]) -> str:
    """Such as float32[batch, 384]."""
    return "?" if spec["shape"] is None else f"{spec['dtype']}[{', '.join(map(str, spec['shape']))}]"


def print_wrapped(label: str, items: Sequence[str], separator: str = ",") -> None:
    """Items after a label, on as many lines as the terminal's width needs. No item is split."""
    width = shutil.get_terminal_size().columns
    first, *rest = [item + separator for item in items[:-1]] + list(items[-1:] or ["none"])
    line = label + first
    for item in rest:
        if len(line) + 1 + len(item) > width:
            say(line)
            line = " " * len(label) + item
        else:
            line += f" {item}"
    say(line)


def print_signature(label: str, specs: Mapping[str, Mapping[str, Any]], most: int | None = None) -> None:
    shown = [f"{name} {typed(spec)}" for name, spec in specs.items()][:most]
    hidden = len(specs) - len(shown)
    print_wrapped(label, [*shown, f"and {hidden} more"] if hidden else shown)


def print_json(document: Any) -> None:
    typer.echo(b"".join(wire.encode(document, wire.JSON)))
