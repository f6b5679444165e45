"""The parts of one serving process, and its life from start to drain."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from opserve.errors import OpserveError
from opserve.wire import BufferPool
from opserve_engine import Engine

from .http.auth import Keys, Sites
from .scheduler import Scheduler
from .scheduler.generation import report
from .settings import Settings
from .store import Store, WeightCache
from .store.preload import preload
from .tasks import Loader, TextModels
from .telemetry.logs import Log
from .telemetry.metrics import Metrics, MetricTable
from .telemetry.roster import Roster

log = logging.getLogger("opserve")

_MAX_IDLE_BUFFERS = 256 << 20
_TICK_SECONDS = 0.1
_NAMES_LOGGED = 20


class Service:
    def __init__(
        self, settings: Settings, table: MetricTable | None = None, process: int = 0, roster: Roster | None = None
    ) -> None:
        """A process among several is given the metrics and the roster that they share, and its own place in them."""
        self.settings = settings
        self.log = Log(settings.log_level)
        self.metrics = Metrics(table or MetricTable(1), process)
        self.roster, self._process = roster or Roster(1), process
        self.keys = Keys(settings)
        self.sites = Sites(settings)
        self.buffers = BufferPool(min(_MAX_IDLE_BUFFERS, settings.process_memory // 8))
        cache = WeightCache(settings.cache_dir or settings.data_dir / "cache")
        limits, threads = settings.engine_limits(), settings.threads_of(process)
        self.engines = [Engine(device, threads, limits=limits, weight_cache=cache) for device in settings.devices]
        self.scheduler = Scheduler(settings, self.engines)
        self._loader = Loader(settings, self.scheduler)
        self.store = Store(settings.data_dir, settings.store_quota, self.engines, cache, self._loader)
        self.text_models = TextModels(self.store)
        self.state = "starting"
        """Then "ready", and at last "draining" or "failed"."""
        self.cannot_start = False
        """Whether it failed in a way that a new process would too."""

    @property
    def ready(self) -> bool:
        """Whether every process is: a probe reaches just one of them, and speaks for all."""
        return bool(self.roster.ready.all())

    def _become(self, state: str) -> None:
        self.state = state
        self.roster.ready[self._process] = self.metrics.cells("processes_ready")[0] = state == "ready"

    def drain(self) -> None:
        if self.state != "failed":
            self._become("draining")

    def _fail(self) -> None:
        self._become("failed")
        for worker in self.scheduler.workers:
            worker.fail()

    def sample(self) -> None:
        """Copies into the metrics what the other parts count for themselves."""
        self.metrics.flush()
        scheduler, budget, cells = self.scheduler, self.scheduler.budget, self.metrics.cells
        gauges = {
            "requests_in_flight": budget.requests,
            "calls_in_flight": sum(len(worker.jobs) for worker in scheduler.workers),
            "flops_in_flight": budget.flops,
            "memory_reserved_bytes": budget.bytes,
            "memory_budget_bytes": budget.max_bytes,
            "memory_weights_bytes": self.store.weight_bytes,
            "memory_pooled_bytes": self.engines[0].pooled_bytes + self.buffers.idle_bytes,
        }
        with suppress(OSError):
            pages = int(Path("/proc/self/statm").read_bytes().split()[1])
            gauges["memory_resident_bytes"] = pages * os.sysconf("SC_PAGE_SIZE")
        for name, value in gauges.items():
            cells(name)[0] = value
        cells("plan_cache_hits_total")[0] += scheduler.plan_hits
        cells("plan_cache_misses_total")[0] += scheduler.plan_misses
        scheduler.plan_hits = scheduler.plan_misses = 0
        report(scheduler.generators, self.metrics)

    async def _warm(self) -> None:
        for name, source in self.settings.models.items():
            draft = self.settings.drafts.get(name)
            try:
                await self.store.off_loop(preload, self.store, name, source, self.settings.precision, draft)
            except Exception as error:
                is_expected = isinstance(error, OpserveError | OSError)
                log.error("cannot start: --model %s: %s", name, error, exc_info=not is_expected)
                self.cannot_start = True
                self._fail()
                return
        try:
            served = await asyncio.to_thread(self.store.warm)
        except Exception:
            log.exception("the store cannot be read, so this process is not ready")
            return
        if self.state == "starting":
            self._become("ready")
            fields = {"graphs": served[:_NAMES_LOGGED], "graph_count": len(served), "isa": self.engines[0].isa}
            log.info("ready", extra={"fields": fields})

    async def _keep_ticking(self) -> None:
        while True:
            self.roster.heartbeats[self._process] += 1
            self.sample()
            if self.state != "failed" and self.scheduler.watchdog.finds_stuck_work():
                log.error("cancelled work has not stopped after %g s", self.settings.stuck_seconds)
                self._fail()
            await asyncio.sleep(_TICK_SECONDS)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.log.buffer(shared=self.settings.processes > 1)
        self.scheduler.start(self._fail)
        chores = [asyncio.create_task(self._warm()), asyncio.create_task(self._keep_ticking())]
        try:
            yield
        finally:
            self.drain()
            for chore in chores:
                chore.cancel()
            self.scheduler.stop()
            self._loader.close()
            self.log.unbuffer()
