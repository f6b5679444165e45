"""The command that talks to a model."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated

import typer

from .._client import Client
from .._generation import ChatOptions
from ..errors import Invalid, TooLarge
from .terminal import ApiKey, Url, connect, say

# A model's words must not steer the terminal.
_NO_CONTROLS = dict.fromkeys({*range(0x20), *range(0x7F, 0xA0)} - {ord("\t"), ord("\n")})


def chat(
    name: Annotated[
        str | None, typer.Argument(help="The model, if the server has several.", show_default=False)
    ] = None,
    message: Annotated[str | None, typer.Argument(help="One message to answer.", show_default=False)] = None,
    system: Annotated[str | None, typer.Option(help="The system message.", show_default=False)] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default="the model's")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answers repeatable.", show_default=False)] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.", show_default=False)] = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Talk to a model, a message a line. /clear starts again, Ctrl-C stops an answer, and Ctrl-D or /exit leaves."""
    options = ChatOptions(temperature=temperature, seed=seed, max_tokens=max_tokens)
    opening = [] if system is None else [{"role": "system", "content": system}]
    is_interactive = message is None and sys.stdin.isatty()
    with connect(url, api_key) as client:
        if is_interactive:  # a wrong name or address shows before anything is typed
            client.chat(name, "Hello", max_tokens=1)
            say("/clear starts again, Ctrl-C stops an answer, and Ctrl-D leaves.", err=True)
        messages = opening
        for line in _lines(is_interactive) if message is None else [message]:
            if line == "/exit":
                return
            if line == "/clear":
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                messages = [
                    *asked,
                    {"role": "assistant", "content": _answer(client, name, asked, options, is_interactive)},
                ]
            except (Invalid, TooLarge) as error:
                if not is_interactive:
                    raise
                say(f"opserve: {error}. /clear starts again.", err=True)


def _lines(is_interactive: bool) -> Iterator[str]:
    if is_interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (it gives `input` line editing and history)
    with suppress(EOFError):
        while True:
            if line := input("> " if is_interactive else "").strip():
                yield line
    if is_interactive:
        typer.echo()


def _answer(
    client: Client, name: str | None, messages: list[dict[str, str]], options: ChatOptions, is_interactive: bool
) -> str:
    text = ""
    with (
        suppress(*[KeyboardInterrupt] * is_interactive),
        client.chat(name, messages, stream=True, **options) as pieces,
    ):
        for piece in pieces:
            text += piece.text
            typer.echo(piece.text.translate(_NO_CONTROLS), nl=False)
    typer.echo()
    return text
