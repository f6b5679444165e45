"""The `opserve` command: the SDK's commands, `serve` and `cluster`."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from opserve.cli import app
from opserve.errors import OpserveError

from .hosting.ray_settings import ClusterSettings
from .settings import Settings


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def shown_default(field: FieldInfo) -> str:
    match field.default:
        case _ if field.is_required() or field.default_factory or field.default is None or field.default is False:
            return ""
        case ByteSize() as size:
            return f"{size >> 30}GiB"
        case list() as words:
            return ",".join(words)
        case int() as count if 10**4 <= count < 10**9:
            return f"{count:,}"
        case int() | float() as number:
            return f"{number:g}"
    return str(field.default)


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """A flag only carries text to Settings, which checks it just as it does a variable."""
    switch = field.annotation is bool
    metavar = "" if switch else name.rpartition("_")[2].upper()
    option = typer.Option(
        flag(name), help=field.description, show_default=shown_default(field) or False, metavar=metavar
    )
    annotation: object = Annotated[bool, option] if switch else Annotated[str | None, option]
    if name in ("model", "draft"):  # which may be repeated
        annotation = Annotated[list[str] | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _source(setting: str, flags: dict[str, Any]) -> str:
    """The flag, or the variable where the value came from that."""
    variable = f"OPSERVE_{setting.upper()}"
    return variable if os.environ.get(variable) and not flags[setting] else flag(setting)


def _describe(error: ValidationError, flags: dict[str, Any]) -> str:
    faults = ((fault["loc"], fault["msg"].removeprefix("Value error, ")) for fault in error.errors())
    return "; ".join(f"{_source(str(place[0]), flags)}: {message}" if place else message for place, message in faults)


@contextmanager
def _refusing_bad_settings(flags: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (ValidationError, OpserveError) as error:
        typer.echo(f"opserve: {_describe(error, flags) if isinstance(error, ValidationError) else error}", err=True)
        raise typer.Exit(2) from None


def _given(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value}


def serve(**flags: Any) -> None:
    """Run the server. Every flag is also a variable: --data-dir is OPSERVE_DATA_DIR. Sizes take units, as in 512MiB."""
    from .hosting.supervisor import Supervisor  # the client commands start quicker without these imports

    with _refusing_bad_settings(flags):
        supervisor = Supervisor(Settings(**_given(flags)))
    raise typer.Exit(supervisor.run())


def cluster(**flags: Any) -> None:
    """Run the server as replicas on Ray Serve: on the cluster at RAY_ADDRESS, or else on this machine."""
    with _refusing_bad_settings(flags):
        settings = ClusterSettings(**_given(flags))
        try:
            from .ray_serve import run
        except ModuleNotFoundError as error:
            raise OpserveError(f"{error}: `opserve cluster` needs opserve installed with the extra `ray`") from None
        run(settings)


def main() -> None:
    for command, settings in ((serve, Settings), (cluster, ClusterSettings)):
        options = [_option(name, field) for name, field in settings.model_fields.items()]
        command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
        command.__annotations__ = {option.name: option.annotation for option in options}
        app.command()(command)
    app(prog_name="opserve")
