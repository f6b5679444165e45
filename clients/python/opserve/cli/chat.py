"""The command that talks to a model."""

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from .._client import Client
from .._generation import ChatOptions, ToolCall
from ..errors import Invalid, TooLarge
from .terminal import NO_CONTROLS, ApiKey, Url, connect, say


def chat(
    name: Annotated[
        str | None, typer.Argument(help="The model, if the server has several.", show_default=False)
    ] = None,
    message: Annotated[str | None, typer.Argument(help="One message to answer.", show_default=False)] = None,
    system: Annotated[str | None, typer.Option(help="The system message.", show_default=False)] = None,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy.", show_default="the model's")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the answers repeatable.", show_default=False)] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.", show_default=False)] = None,
    reasoning_effort: Annotated[
        str | None, typer.Option(help="none turns reasoning off, and low to high on.", show_default="the model's")
    ] = None,
    tools: Annotated[
        Path | None,
        typer.Option(
            help="A JSON file with a list of tools. Each call is shown, and the next line is its result.",
            exists=True,
            dir_okay=False,
            show_default=False,
        ),
    ] = None,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Talk to a model, a message a line. /clear starts again, Ctrl-C stops an answer, and Ctrl-D or /exit leaves."""
    options = ChatOptions(temperature=temperature, seed=seed, max_tokens=max_tokens, reasoning_effort=reasoning_effort)
    options["tools"] = _read_tools(tools) if tools else None
    opening: list[dict[str, Any]] = [] if system is None else [{"role": "system", "content": system}]
    is_interactive = message is None and sys.stdin.isatty()
    with connect(url, api_key) as client:
        if is_interactive:  # a wrong name or address shows before anything is typed
            client.chat(name, "Hello", max_tokens=1)
            say("/clear starts again, Ctrl-C stops an answer, and Ctrl-D leaves.", err=True)
        messages, unanswered = opening, list[ToolCall]()
        for line in _lines(is_interactive) if message is None else [message]:
            if line == "/exit":
                return
            if line == "/clear":
                messages, unanswered = opening, []
                continue
            asked = [*messages, unanswered[0].result(line) if unanswered else {"role": "user", "content": line}]
            if unanswered[1:]:
                messages, unanswered = asked, unanswered[1:]
                continue
            try:
                answer, unanswered = _answer(client, name, asked, options, is_interactive)
                messages = [*asked, answer]
            except (Invalid, TooLarge) as error:
                if not is_interactive:
                    raise
                say(f"opserve: {error}. /clear starts again.", err=True)


def _read_tools(file: Path) -> list[Any]:
    try:
        tools = json.loads(file.read_bytes())
    except ValueError as error:
        raise Invalid(f"{file} is not JSON: {error}") from None
    if isinstance(tools, dict):  # as a saved request or an MCP server's listing has them
        tools = tools.get("tools")
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise Invalid(f"{file} should hold a list of tools, each an object")
    return tools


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
    client: Client, name: str | None, messages: list[dict[str, Any]], options: ChatOptions, is_interactive: bool
) -> tuple[dict[str, Any], list[ToolCall]]:
    """Reasoning goes to stderr, so that a pipe gets only the answer."""
    text, message, calls, is_reasoning = "", None, [], False
    with (
        suppress(*[KeyboardInterrupt] * is_interactive),
        client.chat(name, messages, stream=True, **options) as pieces,
    ):
        for piece in pieces:
            if piece.reasoning:
                is_reasoning = True
                typer.secho(piece.reasoning.translate(NO_CONTROLS), nl=False, err=True, dim=True)
            if is_reasoning and (piece.text or piece.finish_reason):
                is_reasoning = False
                typer.echo("\n", err=True)
            text, message, calls = text + piece.text, piece.message, list(piece.tool_calls)
            typer.echo(piece.text.translate(NO_CONTROLS), nl=False)
    shown = [f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})" for call in calls]
    typer.echo("\n".join([""] * bool(text) + shown).translate(NO_CONTROLS))
    return message or {"role": "assistant", "content": text}, calls
