"""A worker runs the calls of one device, in their order, joining those that may be joined.

A second lane lets short calls past a long one. Calls that are known to be quick skip both and run on the event loop,
since the hop to a thread and back would be much of their time.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from opserve.errors import Unavailable
from opserve_engine import Call, Cancel, Cancelled, Engine, EngineError, Result

from . import batching
from .admission import Budget

log = logging.getLogger("opserve")

# A call runs on the event loop if one of its size has been seen to take less than this.
_TINY_SECONDS = 0.001
_TINY_SECONDS_IF_JOINABLE = 0.0001  # the loop takes calls one by one, so it would never see any to join
# Or less than this, once this many calls in a row came by one connection: there is nobody to join, or to hold up.
_LONE_SECONDS, _LONE_CALLS = 0.025, 8
# Should that be wrong, the call is stopped this long past twice that time, and starts again on a thread.
_LOOP_PATIENCE_SECONDS = 0.02
_SIZES_KEPT = 4096
_TINY_BYTES, _MOST_IN_TURN = 64 << 10, 32
# After this long, a call may pass one that has this many times its cost.
_PATIENCE_SECONDS = 0.05
_PASSING_RATIO = 16
_FLOPS_A_BYTE = 16  # about what a core computes in the time that it moves a byte


@dataclass(slots=True, eq=False)
class Job:
    call: Call
    profile: bool
    rows: batching.Rows | None
    compile_seconds: float
    queued: float
    started: float | None = None
    ended: float | None = None
    batch: int = 1
    """How many requests its run had."""
    leads_rows: int | None = None
    """For the first job of a finished run, the run's rows, or 0 if it has none."""
    done: asyncio.Future[Result] | None = None
    run: "_Run | None" = None
    abandoned: bool = False

    @property
    def cost(self) -> int:
        return self.call.flops + _FLOPS_A_BYTE * self.call.peak_bytes


@dataclass(slots=True)
class _Run:
    """Jobs that a lane has taken together. It is stopped once none of them is wanted."""

    wanted: int
    cost: int
    started: float = field(default_factory=perf_counter)
    cancel: Cancel = field(default_factory=Cancel)


class Worker:
    def __init__(self, engine: Engine, budget: Budget, max_rows: int, on_failure: Callable[[], None]) -> None:
        self.engine = engine
        self.load = 0
        """The cost of the jobs that are queued or running."""
        self.failed = False
        self._budget = budget
        self._max_rows = max_rows
        self._on_failure = on_failure
        self._best_seconds: dict[tuple[int, int], float] = {}
        self._connection: int | None = None
        self._calls_in_a_row = 0
        self._lock = threading.Lock()
        self._main_lane = threading.Condition(self._lock)
        self._passing_lane = threading.Condition(self._lock)
        self._waiting: list[Job] = []
        self._main_run: _Run | None = None
        self._stopped = False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        for take in (self._take_oldest, self._take_short):
            threading.Thread(
                target=self._serve, args=(take,), name=f"opserve-{self.engine.device}", daemon=True
            ).start()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            self._main_lane.notify()

    def note_caller(self, connection: int | None) -> None:
        self._calls_in_a_row = self._calls_in_a_row + 1 if connection and connection == self._connection else 0
        self._connection = connection

    def takes_turns(self, job: Job) -> bool:
        """Whether it should let other requests catch up before and after it runs. The whole of a request's code does
        not fit the processor's caches, so tiny ones are faster when several take each stage together."""
        is_crowded = self._budget.requests[0] > min(_MOST_IN_TURN, self._budget.max_requests / 2)
        return not (self._calls_in_a_row or is_crowded) and job.call.peak_bytes <= _TINY_BYTES

    def run_if_quick(self, job: Job, seconds_left: float) -> Result | None:
        size = job.call.flops, job.call.peak_bytes
        quick = _TINY_SECONDS if job.rows is None else _TINY_SECONDS_IF_JOINABLE
        quick = _LONE_SECONDS if self._calls_in_a_row >= _LONE_CALLS else quick
        # On a GPU, a plan's first run may compile a kernel, which nothing can stop.
        if self.load or self.engine.device != "cpu" or self._best_seconds.get(size, quick) >= quick:
            return None
        try:
            return self._run_alone(job, Cancel(min(seconds_left, 2 * quick + _LOOP_PATIENCE_SECONDS)))
        except Exception as error:
            if isinstance(error, EngineError) and not isinstance(error, Cancelled):
                raise
            self._best_seconds.pop(size, None)
            job.started = job.ended = None
            return None

    def submit(self, job: Job) -> asyncio.Future[Result]:
        """Queue a job. Whatever becomes of it, `retire` must follow."""
        job.done = done = self._loop.create_future()
        self.load += job.cost + 1
        with self._lock:
            self._waiting.append(job)
            if self._main_run is None:
                self._main_lane.notify()
            elif self._may_pass(job):
                self._passing_lane.notify()
        return done

    def retire(self, job: Job) -> None:
        """The job has its answer, or nobody wants one: it then leaves the queue, or stops between tiles."""
        self.load -= job.cost + 1
        with self._lock:
            job.abandoned, job.done = True, None
            if job.run is None:
                self._waiting.remove(job)
            else:
                job.run.wanted -= 1
                if not job.run.wanted:
                    job.run.cancel.set()

    def _take_oldest(self) -> list[Job]:
        self._main_run = None
        if not self._waiting:
            self._main_lane.wait()
            return []
        jobs = self._take(self._waiting[0], self._waiting)
        self._main_run = jobs[0].run
        return jobs

    def _take_short(self) -> list[Job]:
        if first := next(filter(self._may_pass, self._waiting), None):
            return self._take(first, [job for job in self._waiting if self._is_short(job)])
        self._passing_lane.wait(_PATIENCE_SECONDS)
        return []

    def _is_short(self, job: Job) -> bool:
        return self._main_run is not None and job.cost * _PASSING_RATIO <= self._main_run.cost

    def _may_pass(self, job: Job) -> bool:
        if self._main_run is None or not self._is_short(job):
            return False
        # One that can be joined waits its own turn out, so that this slower lane gets whole batches.
        since = job.queued if job.rows else min(job.queued, self._main_run.started)
        return perf_counter() - since >= _PATIENCE_SECONDS

    def _take(self, first: Job, candidates: list[Job]) -> list[Job]:
        jobs = [first]
        if first.rows is not None:
            batch = [first.rows]
            for job in candidates:
                if job is not first and job.rows is not None and batching.fits(batch, job.rows, self._max_rows):
                    jobs.append(job)
                    batch.append(job.rows)
                    if len(jobs) == self._max_rows:
                        break
        run = _Run(len(jobs), max(job.cost for job in jobs))
        for job in jobs:
            job.run = run
            self._waiting.remove(job)
        return jobs

    def _serve(self, take: Callable[[], list[Job]]) -> None:
        while True:
            with self._lock:
                if self._stopped:
                    return
                jobs = take()
            if jobs and (run := jobs[0].run):
                self._run(jobs, run.cancel)
            del jobs  # their bodies must not stay while this lane is idle

    def _run(self, jobs: list[Job], cancel: Cancel) -> None:
        """A batch that fails is halved until the bad job is alone."""
        jobs = [job for job in jobs if not job.abandoned]
        if len(jobs) == 1:
            self._deliver(jobs, [self._attempt(jobs[0], cancel)])
        elif jobs:
            outcomes = None
            with suppress(Exception):
                outcomes = self._run_joined(jobs, cancel)
            if outcomes is not None:
                self._deliver(jobs, outcomes)
            else:
                self._run(jobs[: len(jobs) // 2], cancel)
                self._run(jobs[len(jobs) // 2 :], cancel)

    def _deliver(self, jobs: list[Job], outcomes: Sequence[Result | Exception]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(_resolve, jobs, outcomes)

    def _attempt(self, job: Job, cancel: Cancel) -> Result | Exception:
        try:
            if not self.failed:
                return self._run_alone(job, cancel)
        except (EngineError, MemoryError) as error:
            return error.with_traceback(None)
        except Exception as error:
            if self._device_works():
                return error
            log.error("the device %s has failed", self.engine.device, exc_info=error)
            self.failed = True
            self._loop.call_soon_threadsafe(self._on_failure)
        return Unavailable(f"the device {self.engine.device} has failed, and its process is being replaced")

    def _device_works(self) -> bool:
        one = np.ones(1, np.float32)
        with suppress(Exception):
            return bool(self.engine.run_op("add", {"a": one, "b": one})["out"] == 2)
        return False

    def _run_alone(self, job: Job, cancel: Cancel) -> Result:
        job.started = perf_counter()
        try:
            result = job.call.run(cancel, job.profile)
        finally:
            job.ended = perf_counter()
        job.leads_rows = job.rows.count if job.rows else 0
        # The best time, since a slow one may only have waited for a core or the GIL.
        size, seconds = (job.call.flops, job.call.peak_bytes), job.ended - job.started
        if seconds < self._best_seconds.get(size, _LONE_SECONDS):
            if len(self._best_seconds) >= _SIZES_KEPT:
                self._best_seconds.clear()
            self._best_seconds[size] = seconds
        return result

    def _run_joined(self, jobs: list[Job], cancel: Cancel) -> list[Result] | None:
        batch = [job.rows for job in jobs if job.rows is not None]
        taken = perf_counter()
        call = self.engine.bind(batch[0].graph, batching.join(batch), outputs=batch[0].outputs)
        if call is None or call.peak_bytes - sum(job.call.peak_bytes for job in jobs) > self._budget.spare_bytes:
            return None
        bound = perf_counter()
        parts = batching.split(batch, call.run(cancel).outputs)
        if parts is None:
            return None
        ended = perf_counter()
        for job in jobs:
            job.started, job.ended, job.batch = taken, ended - (bound - taken), len(jobs)
            job.compile_seconds += bound - taken
        jobs[0].leads_rows = sum(rows.count for rows in batch)
        return [Result(part) for part in parts]


def _resolve(jobs: list[Job], outcomes: Sequence[Result | Exception]) -> None:
    for job, outcome in zip(jobs, outcomes, strict=True):
        if job.done is not None and not job.done.done():
            job.done.set_exception(outcome) if isinstance(outcome, Exception) else job.done.set_result(outcome)
