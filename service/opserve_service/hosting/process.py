"""One serving process: uvicorn on the supervisor's socket, until it is told to drain or it fails."""

import gc
import logging
import multiprocessing
import os
import signal
import socket
import sys
import threading

from opserve.errors import OpserveError

from ..app import App
from ..service import Service
from ..settings import Settings
from ..telemetry.metrics import MetricTable
from ..telemetry.roster import Roster
from .uvicorn_server import UvicornServer

log = logging.getLogger("opserve")

CANNOT_START = 3
SIGNALS = {signal.SIGTERM, signal.SIGINT}

# While a helper thread parses or plans, the event loop waits this long each time that it needs the GIL.
_GIL_SWITCH_SECONDS = 0.0005
# At Python's 700, the collector would keep walking the records that wait for the log, and the graphs being compiled.
_OBJECTS_A_COLLECTION = 10_000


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
    server = UvicornServer(App(service), SIGNALS)
    gc.set_threshold(_OBJECTS_A_COLLECTION)
    gc.freeze()  # what start-up made lives for ever, so no collection need walk it again
    server.run([listener])
    # A thread that is still planning for a caller who has left is not worth waiting for.
    os._exit(CANNOT_START if service.cannot_start else service.state == "failed")
