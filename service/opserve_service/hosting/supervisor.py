"""The first process. It holds the port, so connections wait rather than fail while a serving process is replaced."""

import logging
import multiprocessing
import signal
import socket
import ssl
import time
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess

from opserve.errors import Invalid

from ..http.auth import Keys
from ..scheduler.watchdog import AwakeClock
from ..settings import Settings
from ..telemetry.logs import Log
from ..telemetry.metrics import MetricTable
from ..telemetry.roster import Roster
from . import process

log = logging.getLogger("opserve")

_POLL_SECONDS = 0.05
# A process that lives less than this is replaced after a pause that doubles each time, up to the same length.
_SHORT_LIFE_SECONDS = 5.0
_MOST_FAILED_STARTS = 3  # such as by a model that does not fit in memory, which every replacement would load again
_EXIT_SECONDS = 5.0  # past the drain's own limit


@dataclass
class _Slot:
    child: BaseProcess | None = None
    since: float = 0.0
    """When its process started, or when the next one may."""
    pause: float = 0.0
    has_been_ready: bool = False
    failed_starts: int = 0
    """Its processes that ended before any of them was ready."""
    heartbeat: int = 0
    last_heard: float = 0.0
    """When the heartbeat last changed, by the `AwakeClock`."""


def _listen(settings: Settings) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6 and settings.host == "::"
        return socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=both)
    except OSError as error:
        raise Invalid(f"cannot listen on {settings.host} port {settings.port}: {error.strerror}") from None
    except UnicodeError:  # such as an empty label, in 127.0..1
        raise Invalid(f"cannot listen on {settings.host}: that is not a host name or an address") from None


def _check_tls(settings: Settings) -> None:
    if settings.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            raise Invalid(f"--tls-cert and --tls-key are not a PEM certificate and its plain key: {error}") from None


class Supervisor:
    """It starts no thread and no engine, so it can fork: a replacement has its imports done, and serves at once."""

    def __init__(self, settings: Settings) -> None:
        Keys(settings)  # a fault in the key file is reported once, and before the port is taken
        _check_tls(settings)
        self._settings = settings
        self._listener = _listen(settings)
        self._table = MetricTable(settings.processes)
        self._roster = Roster(settings.processes)
        self._slots = [_Slot() for _ in range(settings.processes)]
        self._signals: list[int] = []
        self._clock = AwakeClock()

    def run(self) -> int:
        """Serve until a signal comes, then drain. Returns the exit code."""
        for number in process.SIGNALS:
            signal.signal(number, lambda received, _: self._signals.append(received))
        self._announce()
        healthy = True
        while healthy and not self._signals:
            healthy = all(self._tend(index, slot) for index, slot in enumerate(self._slots))
            self._wait()
        return 0 if self._drain() and healthy else 1

    def _announce(self) -> None:
        settings = self._settings
        host, port = self._listener.getsockname()[:2]
        url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
        keys = {"--api-key": settings.api_key, "--key-file": settings.key_file}
        fields = {
            "url": url,
            "data_dir": str(settings.data_dir.absolute()),
            "devices": settings.devices,
            "processes": settings.processes,
            "threads": settings.threads_of(0),
            "auth": " and ".join(flag for flag, given in keys.items() if given) or "none",
        }
        Log(settings.log_level).write("info", f"listening on {url}", fields)

    def _children(self) -> list[BaseProcess]:
        return [slot.child for slot in self._slots if slot.child and slot.child.is_alive()]

    def _wait(self) -> None:
        wait([child.sentinel for child in self._children()], _POLL_SECONDS)

    def _tend(self, index: int, slot: _Slot) -> bool:
        """Keep a slot filled. Returns False if it has never had a ready process, and no further one would be."""
        now = time.monotonic()
        if slot.child and self._is_stuck(index, slot):
            log.error("a process has not responded for %g s", self._settings.stuck_seconds)
            slot.child.kill()
        ended = slot.child if slot.child and not slot.child.is_alive() else None
        slot.has_been_ready |= bool(self._roster.ready[index])
        if ended:
            if ended.exitcode == process.CANNOT_START and not slot.has_been_ready:
                return False
            fields = {"process": ended.pid, "exit_code": ended.exitcode}
            slot.failed_starts += not slot.has_been_ready
            if slot.failed_starts == _MOST_FAILED_STARTS:
                log.error("cannot start: %d processes died loading", slot.failed_starts, extra={"fields": fields})
                return False
            log.error("a process has ended, and is being replaced", extra={"fields": fields})
            self._table.replace(index)
            self._roster.replace(index)
            short = now - slot.since < _SHORT_LIFE_SECONDS
            slot.pause = min(2 * slot.pause or _POLL_SECONDS, _SHORT_LIFE_SECONDS) if short else 0
            slot.child, slot.since = None, now + slot.pause
        # The first process loads each --model, and the others wait. A replacement must not bring in a newer one.
        if self._settings.model and self._slots[0].has_been_ready:
            self._settings = self._settings.model_copy(update={"model": []})
        if slot.child is None and now >= slot.since and not (index and self._settings.model):
            arguments = (self._settings, self._listener, self._table, self._roster, index)
            slot.child = multiprocessing.get_context("fork").Process(target=process.serve, args=arguments)
            signal.pthread_sigmask(signal.SIG_BLOCK, process.SIGNALS)
            slot.child.start()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, process.SIGNALS)
        return True

    def _is_stuck(self, index: int, slot: _Slot) -> bool:
        """Whether its event loop has stood still for too long. One that has yet to start has no heartbeat."""
        heartbeat, now = int(self._roster.heartbeats[index]), self._clock()
        is_stuck = now - slot.last_heard > max(1, self._settings.stuck_seconds)
        if heartbeat == 0 or heartbeat != slot.heartbeat:
            slot.heartbeat, slot.last_heard = heartbeat, now
            return False
        if is_stuck:
            slot.last_heard = now  # it may take a while to die
        return is_stuck

    def _drain(self) -> bool:
        """Returns whether every process finished by itself. Ctrl-C, on top of the first signal, ends them at once."""
        log.info("draining")
        self._listener.close()
        children = self._children()
        for child in children:
            child.terminate()
        limit = time.monotonic() + self._settings.drain_delay_seconds + self._settings.drain_seconds + _EXIT_SECONDS
        while self._children() and time.monotonic() < limit and signal.SIGINT not in self._signals[1:]:
            self._wait()
        for child in children:
            child.kill()
            child.join()
        return all(child.exitcode == 0 for child in children)
