"""One serving process: uvicorn on the supervisor's socket, until it is told to drain or it fails."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn

from opserve.errors import OpserveError

from ..app import App
from ..http.connection import Connection
from ..service import Service
from ..settings import Settings
from ..telemetry.metrics import MetricTable
from ..telemetry.roster import Roster

log = logging.getLogger("opserve")

CANNOT_START = 3
SIGNALS = {signal.SIGTERM, signal.SIGINT}

# While a helper thread parses or plans, the event loop waits this long each time that it needs the GIL.
_GIL_SWITCH_SECONDS = 0.0005
# At Python's 700, the collector would keep walking the records that wait for the log, and the graphs being compiled.
_OBJECTS_A_COLLECTION = 10_000


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service
        self._restarts = self._count_restarts()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM:  # Ctrl-C reaches the supervisor too, which passes it on as this
            self._service.drain()
            self.should_exit = True

    def _count_restarts(self) -> int:
        return int(self._service.roster.restarts.sum())

    def _share_callers(self) -> None:
        """Kept-alive callers would stay here for ever, and leave a replaced process idle. So each reconnects once."""
        if self._restarts != self._count_restarts() and self._service.ready:
            self._restarts = self._count_restarts()
            for connection in self.server_state.connections:
                connection.retire(within=0)

    async def on_tick(self, counter: int) -> bool:
        if counter == 0:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
        if self._service.state == "failed":
            self.config.timeout_lame_duck = 0
            return True
        self._share_callers()
        return await super().on_tick(counter)


def _exit_with_supervisor() -> None:
    """An orphan would hold the port, with nothing left to stop or replace it."""
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os._exit(1)


def _log_thread_fault(fault: threading.ExceptHookArgs) -> None:
    log.error("a thread has failed", exc_info=fault.exc_value)


def _log_ignored_fault(fault: "sys.UnraisableHookArgs") -> None:
    log.error("an exception had nowhere to go", exc_info=fault.exc_value)


def serve(settings: Settings, listener: socket.socket, table: MetricTable, roster: Roster, index: int) -> None:
    """Starts with SIGNALS blocked, so one that comes early waits until it can be handled."""
    threading.Thread(target=_exit_with_supervisor, daemon=True).start()
    sys.setswitchinterval(_GIL_SWITCH_SECONDS)
    try:
        service = Service(settings, table, index, roster)
    except (OpserveError, OSError) as error:
        log.error("cannot start: %s", error)
        sys.exit(CANNOT_START)
    # Python's own hooks would print the exception's message, which may hold a caller's text.
    threading.excepthook, sys.unraisablehook = _log_thread_fault, _log_ignored_fault
    config = uvicorn.Config(
        App(service),
        http=cast(Any, partial(Connection, stall_seconds=settings.stall_seconds)),
        loop="uvloop",
        ws="none",
        lifespan="on",
        log_config=None,
        proxy_headers=False,
        server_header=False,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
        # uvicorn declares whole seconds, but only adds these to its clock.
        timeout_keep_alive=cast(int, settings.keep_alive_seconds),
        timeout_lame_duck=cast(int, settings.drain_delay_seconds),
        timeout_graceful_shutdown=cast(int, settings.drain_seconds),
    )
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    gc.freeze()  # what start-up made lives for ever, so no collection need walk it again
    _Server(config, service).run([listener])
    # A thread that is still planning for a caller who has left is not worth waiting for.
    os._exit(CANNOT_START if service.cannot_start else service.state == "failed")
