"""The commands that back up, restore, check and clean a server's store. They need an admin key."""

import io
import json
import mmap
import os
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from .._transport import ApiRequest, path
from .._uploads import transfer_bar
from ..errors import Invalid, Unreachable
from .files import replacing
from .terminal import ApiKey, Url, connect, fail, say

app = typer.Typer(help="Back up, restore, check and clean the server's store.", no_args_is_help=True)

Backup = Annotated[Path, typer.Argument(help="The backup, a tar file.", show_default=False)]


def _call(url: str | None, api_key: str | None, method: str, action: str, **request: Any) -> dict[str, Any]:
    with connect(url, api_key) as client:
        return client._driver.call(ApiRequest(method, path("store", action), patient=True, **request))


def _report(summary: str, outcome: Mapping[str, Any]) -> None:
    for problem in outcome["problems"]:
        say(f"{problem['file']}: {problem['error']}", err=True)
    if outcome["problems"]:
        fail(f"{summary}, with {len(outcome['problems'])} problems")
    say(summary)


def _require_regular(backup: Path) -> None:
    """An export is read back, and a retry starts again from the first byte, neither of which a pipe allows."""
    if backup.exists() and not backup.is_file():
        raise Invalid(f"{backup}: a backup must be a regular file")


def _last_member(backup: str) -> dict[str, Any]:
    """The server writes export.json last, so a backup that has it is whole."""
    try:
        with tarfile.open(backup) as archive:
            return dict(json.load(archive.extractfile("export.json") or io.BytesIO()))
    except (KeyError, ValueError, tarfile.TarError):
        raise Unreachable("the backup was cut off, and has not been kept") from None


@app.command()
def export(file: Backup, url: Url = None, api_key: ApiKey = None) -> None:
    """Write a consistent backup of the live store."""
    _require_regular(file)
    with replacing(file) as backup, transfer_bar(None) as bar:
        task = bar.add_task("Exporting")

        def write(data: bytes) -> None:
            bar.advance(task, backup.write(data))

        def start(size: int) -> Callable[[bytes], None]:
            backup.seek(0)
            backup.truncate()
            bar.reset(task, total=size)
            return write

        _call(url, api_key, "GET", "export", download=start)
        backup.flush()
        os.fsync(backup.fileno())
        outcome = _last_member(backup.name)
    _report(f"Exported {decimal(file.stat().st_size)} to {file}", outcome)


@app.command("import")
def import_(file: Backup, url: Url = None, api_key: ApiKey = None) -> None:
    """Add a backup's tensors and graphs to the store, with their version numbers."""
    _require_regular(file)
    if not file.stat().st_size:
        raise Invalid(f"{file} is empty")
    with file.open("rb") as backup, transfer_bar(None) as bar:
        mapped = memoryview(mmap.mmap(backup.fileno(), 0, access=mmap.ACCESS_READ))
        task = bar.add_task("Importing", total=len(mapped))
        upload = "application/x-tar", len(mapped), [mapped]
        outcome = _call(url, api_key, "POST", "import", upload=upload, on_sent=lambda n: bar.update(task, completed=n))
    _report(f"Added {outcome['tensors']} tensors and {outcome['versions']} graph versions", outcome)


@app.command()
def verify(url: Url = None, api_key: ApiKey = None) -> None:
    """Check every stored tensor and graph and the packed weights, and name the damaged files."""
    outcome = _call(url, api_key, "POST", "verify")
    _report(f"Checked {outcome['tensors']} tensors and {outcome['versions']} graph versions", outcome)


@app.command()
def collect(
    min_age: Annotated[int, typer.Option(min=0, help="Keep those newer than this many seconds.")] = 86400,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Remove the temporary tensors that no graph uses."""
    outcome = _call(url, api_key, "POST", "collect", document={"min_age_seconds": min_age})
    say(f"Removed {len(outcome['removed'])} tensors, {decimal(outcome['bytes'])}")
    if kept := outcome.get("kept"):
        size, until = decimal(outcome["kept_bytes"]), outcome["kept_until"]
        say(f"Kept {len(kept)} unused tensors, {size}, until {until}, as a push may be about to use them")
        say("`opserve store collect --min-age 0` removes them now")
