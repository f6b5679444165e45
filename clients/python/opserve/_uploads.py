"""Moving a graph's weights into the server's store, skipping those that it has."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TransferSpeedColumn,
)

from . import wire
from ._transport import ApiRequest, Driver, Flow, path
from .errors import BY_STATUS, Forbidden, InUse, NotFound, OpserveError, Unreachable, Unreadable
from .mapped import reading
from .progress import Progress as Report
from .progress import counted, watching

_SMALLEST_UPLOAD = 1024  # Bytes. A smaller constant costs less inside the graph than a request of its own does.
_LARGEST_UPLOAD = 1 << 30  # Gemma's tables of embeddings are larger than a body may be, so they go in parts.


def transfer_bar(shown: bool | None) -> Progress:
    return _bar(shown, DownloadColumn(), TransferSpeedColumn())


def _bar(shown: bool | None, *figures: ProgressColumn, transient: bool = False) -> Progress:
    """A bar on standard error; by default only where someone is watching."""
    console = Console(stderr=True)
    watched = console.is_terminal or console.is_jupyter
    console.quiet = not (watched if shown is None else shown)  # Older versions of rich end a hidden bar with a newline.
    columns = TextColumn("{task.description}", markup=False), BarColumn(), *figures
    return Progress(*columns, console=console, disable=console.quiet, transient=transient)


@contextmanager
def _stage_bar(shown: bool | None) -> Iterator[Callable[[Report], None]]:
    """Gives the function that moves it. It is gone afterwards."""
    with _bar(shown, MofNCompleteColumn(), TimeElapsedColumn(), transient=True) as bar:
        task = bar.add_task("", visible=False)

        def show(report: Report) -> None:
            stage = "".join(filter(str.isalpha, report.stage)).capitalize()  # a server's text cannot steer the terminal
            bar.update(task, description=stage, completed=report.part, total=report.parts, visible=True)

        yield show


def forcing(force: bool) -> dict[str, bool]:
    """The field is left out unless it is wanted, as a server from before the check of tasks refuses it."""
    return {"force": True} if force else {}


def register(
    driver: Driver,
    name: str,
    graph: dict[str, Any],
    draft: dict[str, Any] | None,
    options: dict[str, Any],
    activate: bool,
    force: bool,
    progress: bool | None,
) -> Flow[int]:
    """Gives the version's number."""
    route = path("graphs", name)
    constants = yield from _stored(driver, graph["constants"], progress)
    body = {"graph": graph | {"constants": constants}, "options": options, "activate": activate} | forcing(force)
    if draft:
        constants = yield from _stored(driver, draft["graph"]["constants"], progress)
        body["draft"] = draft | {"graph": draft["graph"] | {"constants": constants}}
    with _stage_bar(progress) as show:
        answer = _Answer(show)
        reply = yield from driver.send(ApiRequest("PUT", f"{route}?progress=true", body, download=answer.begin))
    return answer.version(driver, reply.request_id)


class _Answer:
    """To a registration: an ordinary body or, if the server has long work to do, events of which the last is that."""

    def __init__(self, show: Callable[[Report], None]) -> None:
        self._show, self._rest = show, b""

    def begin(self, _: int) -> Callable[[bytes], None]:
        self._rest = b""
        return self._take

    def _take(self, data: bytes) -> None:
        self._rest += data
        while self._rest.startswith(b'data: {"progress"') and b"\n\n" in self._rest:
            event, self._rest = self._rest.removeprefix(b"data:").split(b"\n\n", 1)
            report = json.loads(event)["progress"]
            self._show(Report(report["stage"], report["part"], report["parts"]))

    def version(self, driver: Driver, request_id: str | None) -> int:
        last = self._rest.removeprefix(b"data: ")
        try:
            document = wire.decode(last, wire.JSON if last.startswith(b"{") else wire.MSGPACK)
        except Unreadable:
            document = None
        match document:
            case {"version": int(version)}:
                return version
            case {"error": str(message), "code": code}:
                kind = next((kind for kind in BY_STATUS.values() if kind.code == code), OpserveError)
                raise kind(message, document.get("where"), request_id=request_id)
        raise Unreachable(
            f"the reply from {driver.endpoint} was cut, or is not an opserve server's", request_id=request_id
        )


def _refs(arrays: dict[str, wire.Array], progress: bool | None) -> dict[str, str]:
    refs = {}
    with _stage_bar(progress) as show, watching(show):
        for name, array in counted("reading", arrays.items()):
            with reading(array):
                refs[name] = wire.ref_of(array)
    return refs


def _stored(driver: Driver, constants: dict[str, Any], progress: bool | None) -> Flow[dict[str, Any]]:
    """The constants, with a ref in place of each large array."""
    large = {name: x for name, x in constants.items() if isinstance(x, np.ndarray) and x.nbytes >= _SMALLEST_UPLOAD}
    if not large:
        return constants
    refs: dict[str, str] = yield lambda: _refs(large, progress)
    by_ref = {ref: large[name] for name, ref in refs.items()}
    missing = []
    with suppress(Forbidden):  # Registering is then refused too, and that refusal names the role that is needed.
        reply = yield from driver.send(ApiRequest("POST", path("tensors", "missing"), {"refs": list(by_ref)}))
        missing = [by_ref[ref] for ref in reply.document["missing"]]
    if missing:
        with transfer_bar(progress) as bar:
            task = bar.add_task(f"Uploading {len(missing)} tensors", total=sum(array.nbytes for array in missing))
            route, done = path("tensors") + "?temporary=true", 0

            def on_sent(sent: int) -> None:
                bar.update(task, completed=done + sent)

            for array in missing:
                parts, part_refs = _parts(array), []
                for part in parts:
                    with reading(part):
                        reply = yield from driver.send(ApiRequest("POST", route, part, on_sent=on_sent))
                    part_refs.append(reply.document["ref"])
                    done += part.nbytes
                if len(parts) > 1:
                    yield from _join(driver, part_refs, array.shape)
            on_sent(0)
    return constants | {name: wire.Ref(ref) for name, ref in refs.items()}


def _parts(array: wire.Array) -> list[wire.Array]:
    count = -(-array.nbytes // _LARGEST_UPLOAD)
    return np.array_split(array.reshape(-1), count) if count > 1 else [array]


def _join(driver: Driver, refs: list[str], shape: tuple[int, ...]) -> Flow[None]:
    """The parts are gone already if another upload of the same tensor has just joined them."""
    with suppress(NotFound):
        body = {"refs": refs, "shape": list(shape)}
        yield from driver.send(ApiRequest("POST", path("tensors", "join") + "?temporary=true", body, patient=True))
    for ref in dict.fromkeys(refs):
        with suppress(NotFound, InUse):
            yield from driver.send(ApiRequest("DELETE", path("tensors", ref)))
