"""The client commands. The server's own command adds `serve` and `cluster` to `app`."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .. import __version__
from ..errors import OpserveError
from . import chat, explain, graphs, ops, store, transcribe
from .terminal import fail, say

__all__ = ["app", "main"]


class _Commands(TyperGroup):
    """Turns whatever a user can cause into one line and exit code 1."""

    def invoke(self, ctx: Any) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows cannot hold every name.
            sys.stdout.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except OSError as error:
            fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        except (OpserveError, ImportError) as error:
            fail(str(error))


app = typer.Typer(
    cls=_Commands,
    help="Run models, graphs and tensor ops on an opserve server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    graphs.push,
    chat.chat,
    transcribe.transcribe,
    graphs.run,
    explain.explain,
    graphs.graphs,
    graphs.activate,
    graphs.delete,
    ops.ops,
):
    app.command()(command)
app.add_typer(store.app, name="store")


def _show_version(is_asked: bool) -> None:
    if is_asked:
        say(f"opserve {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _serve() -> None:
    fail("only the SDK is installed here; the server is the package opserve, and not opserve-client")


def main() -> None:
    any_flags = {"ignore_unknown_options": True, "allow_extra_args": True}
    app.command("serve", hidden=True, context_settings=any_flags)(_serve)
    app(prog_name="opserve")
