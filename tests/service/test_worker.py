"""A worker's threads, with no server around them."""

import asyncio
import time
import weakref
from types import SimpleNamespace

from opserve_engine import Engine, Result
from opserve_service.scheduler import worker as worker_module
from opserve_service.scheduler.jobs import Job
from tests.support import wait_until


def test_no_idle_thread_holds_a_finished_job(monkeypatch):
    """A job holds its request's body, so the next request would need a second buffer."""
    monkeypatch.setattr(worker_module, "_PATIENCE_SECONDS", 1000)
    worker = worker_module.Worker(Engine(threads=1), budget=None, watchdog=None, batch_size=SimpleNamespace(rows=1))

    class WakingTheOtherThread(Job):
        def take_turn(self, cancel):
            with worker._lock:
                worker._wake_passing.notify()
            time.sleep(0.05)
            return Result({})

    async def run():
        worker.start(on_failure=None)
        worker.submit(job := WakingTheOtherThread(1))
        await job.done
        worker.retire(job)
        return weakref.ref(job)

    finished = asyncio.run(run())
    wait_until(lambda: finished() is None)
    worker.stop()
