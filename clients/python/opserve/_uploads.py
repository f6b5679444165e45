"""Moving a graph's weights into the server's store, skipping those that it has."""

from contextlib import suppress
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from . import wire
from ._transport import ApiRequest, Driver, Flow, path
from .errors import Forbidden

_SMALLEST_UPLOAD = 1024  # Bytes. A smaller constant costs less inside the graph than a request of its own does.


def transfer_bar(shown: bool | None) -> Progress:
    """A bar on standard error; by default only where someone is watching."""
    console = Console(stderr=True)
    watched = console.is_terminal or console.is_jupyter
    console.quiet = not (watched if shown is None else shown)  # Older versions of rich end a hidden bar with a newline.
    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    return Progress(*columns, console=console, disable=console.quiet)


def forcing(force: bool) -> dict[str, bool]:
    """The field is left out unless it is wanted, as a server from before the check of tasks refuses it."""
    return {"force": True} if force else {}


def register(
    driver: Driver,
    name: str,
    graph: dict[str, Any],
    options: dict[str, Any],
    activate: bool,
    force: bool,
    progress: bool | None,
) -> Flow[int]:
    """Gives the version's number."""
    route = path("graphs", name)
    constants = yield from _stored(driver, graph["constants"], progress)
    body = {"graph": graph | {"constants": constants}, "options": options, "activate": activate} | forcing(force)
    return int((yield from driver.send(ApiRequest("PUT", route, body))).document["version"])


def _stored(driver: Driver, constants: dict[str, Any], progress: bool | None) -> Flow[dict[str, Any]]:
    """The constants, with a ref in place of each large array."""
    large = {name: x for name, x in constants.items() if isinstance(x, np.ndarray) and x.nbytes >= _SMALLEST_UPLOAD}
    if not large:
        return constants
    refs: dict[str, str] = yield lambda: {name: wire.ref_of(array) for name, array in large.items()}
    by_ref = {ref: large[name] for name, ref in refs.items()}
    missing = []
    with suppress(Forbidden):  # Registering is then refused too, and that refusal names the role that is needed.
        reply = yield from driver.send(ApiRequest("POST", path("tensors", "missing"), {"refs": list(by_ref)}))
        missing = [by_ref[ref] for ref in reply.document["missing"]]
    if missing:
        with transfer_bar(progress) as bar:
            task = bar.add_task(f"Uploading {len(missing)} tensors", total=sum(array.nbytes for array in missing))
            done = 0

            def on_sent(sent: int) -> None:
                bar.update(task, completed=done + sent)

            for array in missing:
                yield from driver.send(ApiRequest("POST", path("tensors") + "?temporary=true", array, on_sent=on_sent))
                done += array.nbytes
            on_sent(0)
    return constants | {name: wire.Ref(ref) for name, ref in refs.items()}
