"""A worker runs the jobs of one device on its main thread. A second thread lets short jobs pass a long run."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter
from typing import cast

import numpy as np

from opserve.errors import OpserveError, Unavailable
from opserve_engine import Cancel, Engine, Result

from .admission import Budget
from .batching import BatchSize, run_batch
from .jobs import CallJob, Job, Run
from .queue import FairQueue
from .run_times import RunTimes
from .watchdog import Watchdog

log = logging.getLogger("opserve")

# After this long, a job may pass a run that has this many times its cost.
_PATIENCE_SECONDS = 0.05
_PASSING_RATIO = 16

Outcome = Result | Exception


class Worker:
    def __init__(self, engine: Engine, budget: Budget, watchdog: Watchdog, batch_size: BatchSize) -> None:
        self.engine, self.batch_size = engine, batch_size
        self.jobs: set[Job] = set()
        """Those that are queued or running. Only the event loop changes it."""
        self.has_failed = False
        self.run_times = RunTimes()
        self._budget, self._watchdog = budget, watchdog
        self._queue = FairQueue(batch_size.rows)
        self._lock = threading.Lock()
        self._wake_main, self._wake_passing = threading.Condition(self._lock), threading.Condition(self._lock)
        self._main_run: Run | None = None
        self._is_stopped = False

    @property
    def load(self) -> int:
        return sum(job.cost for job in self.jobs)

    def start(self, on_failure: Callable[[], None]) -> None:
        self._loop, self._on_failure = asyncio.get_running_loop(), on_failure
        for take in (self._take_next, self._take_passing):
            name = f"opserve-{self.engine.device}"
            threading.Thread(target=self._serve, args=(take,), name=name, daemon=True).start()

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._wake_main.notify()

    def fail(self) -> None:
        """Answers every job at once, as the threads may never get to them."""
        self.has_failed = True
        _resolve([(job, self.unavailable()) for job in self.jobs])

    def unavailable(self) -> Unavailable:
        return Unavailable(f"the worker of {self.engine.device} has failed, and its process is being replaced")

    def submit(self, job: Job) -> None:
        """Whatever becomes of the job, `retire` must follow."""
        self.jobs.add(job)
        with self._lock:
            self._queue.add(job)
            if self._main_run is None:
                self._wake_main.notify()
            elif self._may_preempt(job) or self._may_pass(job):
                self._wake_passing.notify()

    def retire(self, job: Job) -> float:
        """The job has its answer, or nobody wants one. Returns how long it has been in a run that is still going."""
        self.jobs.remove(job)
        with self._lock:
            job.is_abandoned, job.done, run = True, None, job.run
            if run is None:
                with suppress(ValueError):
                    self._queue.waiting.remove(job)
                return 0
            if all(member.is_abandoned for member in run.jobs):
                run.cancel.set()
                self._watchdog.expect_end(run.ended)
            return perf_counter() - run.started

    # The rest is for the worker's threads, which take and finish runs under the lock.

    def _serve(self, take: Callable[[], Run | None]) -> None:
        while True:
            with self._lock:
                if self._is_stopped:
                    return
                run = take()
            if run is not None:
                self._finish(run, self._execute(run.jobs, run.cancel))
            del run  # its bodies must not stay while the thread is idle

    def _take_next(self) -> Run | None:
        if self._queue.waiting:
            self._main_run = self._queue.take(self._queue.waiting[0])
        else:
            self._wake_main.wait()
        return self._main_run

    def _take_passing(self) -> Run | None:
        # No local names the main run: that would keep its bodies through the wait below.
        if self._main_run and (first := next(filter(self._may_preempt, self._queue.waiting), None)):
            run = self._queue.take(first, self._may_preempt)
            run.preempted = self._main_run
            run.preempted.paused_for += run.cost
            run.preempted.cancel.pause()
            return run
        if first := next(filter(self._may_pass, self._queue.waiting), None):
            return self._queue.take(first, self._is_short)
        self._wake_passing.wait(_PATIENCE_SECONDS)
        return None

    def _may_preempt(self, job: Job) -> bool:
        return self._main_run is not None and self._main_run.yields_to(job) and self.engine.device == "cpu"

    def _is_short(self, job: Job) -> bool:
        run = self._main_run
        # A batch or a slice soon ends, and the main thread with all its cores then takes the shortest job.
        is_long = run is not None and (not run.jobs[0].batchable or run.jobs[0].share > 1)
        return run is not None and is_long and job.step_cost * _PASSING_RATIO <= run.cost

    def _may_pass(self, job: Job) -> bool:
        if self._main_run is None or not self._is_short(job):
            return False
        # One that can be batched waits for itself, so that this slower thread gets whole batches.
        since = job.queued if job.batchable else min(job.queued, self._main_run.started)
        return perf_counter() - since >= _PATIENCE_SECONDS

    def _finish(self, run: Run, outcomes: dict[Job, Outcome]) -> None:
        if run.preempted:
            run.preempted.cancel.resume()
        with self._lock:
            self._queue.advance(run)
            if run is self._main_run:
                self._main_run = None
            for job in run.jobs:
                job.run = None
                if not (job in outcomes or job.is_abandoned):
                    self._queue.put_back(job)
                    self._wake_main.notify()
        run.ended.set_result(None)
        with suppress(RuntimeError):  # the loop has closed
            if outcomes:
                self._loop.call_soon_threadsafe(_resolve, list(outcomes.items()))

    def _execute(self, jobs: list[Job], cancel: Cancel) -> dict[Job, Outcome]:
        """The outcomes of the jobs that are now done. A batch that fails is halved until the bad job is alone."""
        jobs = [job for job in jobs if not job.is_abandoned]
        if len(jobs) <= 1:
            return {job: outcome for job in jobs if (outcome := self._attempt(job, cancel)) is not None}
        with suppress(Exception):
            if results := run_batch(cast(list[CallJob], jobs), cancel, self._budget):
                return dict(zip(jobs, results, strict=True))
        half = len(jobs) // 2
        return self._execute(jobs[:half], cancel) | self._execute(jobs[half:], cancel)

    def _attempt(self, job: Job, cancel: Cancel) -> Outcome | None:
        try:
            return job.take_turn(cancel)
        except (OpserveError, MemoryError) as error:
            return error.with_traceback(None)
        except Exception as error:
            return self.diagnose(error)

    def diagnose(self, error: Exception) -> Exception:
        """What to answer after an unexpected error in a run, which may mean that the device has failed for good."""
        one = np.ones(1, np.float32)
        with suppress(Exception):
            if self.engine.run_op("add", {"a": one, "b": one})["out"] == 2:
                return error
        log.error("the device %s has failed", self.engine.device, exc_info=error)
        self._loop.call_soon_threadsafe(self._on_failure)
        return self.unavailable()


def _resolve(outcomes: list[tuple[Job, Outcome]]) -> None:
    for job, outcome in outcomes:
        if job.done is not None and not job.done.done():
            job.done.set_exception(outcome) if isinstance(outcome, Exception) else job.done.set_result(outcome)
