"""The state of one serving process, and its life from start to drain."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from opserve.errors import Invalid
from opserve.wire import BufferPool
from opserve_engine import Engine

from .admission import Budget
from .auth import Keys, Sites
from .logs import Log
from .metrics import Metrics, MetricTable
from .repeats import Repeats
from .settings import Settings
from .store import Store
from .worker import Worker

# Parsing and planning hold the GIL, so more threads would add no speed. A few keep one slow job from blocking the rest.
_HELPER_THREADS = 4
_MAX_IDLE_BUFFERS = 256 << 20


class Service:
    def __init__(self, settings: Settings, table: MetricTable, process: int) -> None:
        self.settings = settings
        self.log = Log(settings.log_level)
        self.metrics = Metrics(table, process)
        self.keys = Keys(settings)
        self.sites = Sites(settings)
        self.budget = Budget(settings, self.metrics)
        self.buffers = BufferPool(min(_MAX_IDLE_BUFFERS, settings.process_memory // 8))
        self.repeats = Repeats()
        self.helpers = ThreadPoolExecutor(_HELPER_THREADS, "opserve-helper")
        self.id_prefix = secrets.token_hex(6)
        limits, threads = settings.engine_limits(), settings.threads_of(process)
        engines = [Engine(device, threads, limits=limits) for device in settings.devices]
        self.workers = [Worker(engine, self.budget, settings.max_batch_rows, self._fail) for engine in engines]
        self.store = Store(settings.data_dir, settings.store_quota, engines)
        self.state = "starting"
        """Then "ready", and at last "draining" or "failed"."""

    @property
    def ready(self) -> bool:
        """Whether every process is: a probe reaches just one of them, and speaks for all."""
        return bool(self.metrics.table.column("processes_ready").all())

    def _become(self, state: str) -> None:
        self.state = state
        self.metrics.cells("processes_ready")[0] = state == "ready"

    def drain(self) -> None:
        if self.state != "failed":
            self._become("draining")

    def _fail(self) -> None:
        self._become("failed")

    def worker_for(self, device: str | None) -> Worker:
        """The least busy worker on this device, or of this kind, which is by default the kind listed first."""
        if device is None and len(self.workers) == 1:
            return self.workers[0]
        wanted = _kind(self.workers[0]) if device is None else device
        matching = [worker for worker in self.workers if wanted in (worker.engine.device, _kind(worker))]
        if not matching:
            present = ", ".join(worker.engine.device for worker in self.workers)
            raise Invalid(f"this server has no device {wanted[:40]!r}; it has {present}", "device")
        return min(matching, key=lambda worker: (worker.failed, worker.load))

    def sample(self) -> None:
        """Bring up to date the gauges that no request moves."""
        pooled = sum(worker.engine.stats()["pooled_bytes"] for worker in self.workers)
        self.metrics.cells("memory_pooled_bytes")[0] = pooled + self.buffers.idle_bytes
        with suppress(OSError):
            pages = int(Path("/proc/self/statm").read_bytes().split()[1])
            self.metrics.cells("memory_resident_bytes")[0] = pages * os.sysconf("SC_PAGE_SIZE")

    async def _warm(self) -> None:
        try:
            await asyncio.to_thread(self.store.warm)
        except Exception:
            logging.getLogger("opserve").exception("the store cannot be read, so this process is not ready")
            return
        if self.state == "starting":
            self._become("ready")
            logging.getLogger("opserve").info("ready")

    async def _keep_sampling(self) -> None:
        while True:
            self.sample()
            await asyncio.sleep(1)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.log.buffer(shared=self.settings.processes > 1)
        for worker in self.workers:
            worker.start()
        chores = [asyncio.create_task(self._warm()), asyncio.create_task(self._keep_sampling())]
        try:
            yield
        finally:
            self.drain()
            for chore in chores:
                chore.cancel()
            for worker in self.workers:
                worker.stop()
            self.helpers.shutdown(wait=False, cancel_futures=True)
            self.log.unbuffer()


def _kind(worker: Worker) -> str:
    return worker.engine.device.partition(":")[0]
