"""A job is a call that waits for a worker. A run is what a worker does at once: a job, a batch of them, or a slice."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from time import perf_counter

from opserve import wire
from opserve_engine import Call, Cancel, Result
from opserve_engine.runtime.batching import Batchable

FLOPS_A_BYTE = 16  # about what a core computes in the time that it moves a byte
_PREEMPTING_RATIO = 4


def cost_of(call: Call) -> int:
    """In FLOPs, with the call's memory counted as arithmetic. Never 0."""
    return 1 + call.flops + FLOPS_A_BYTE * call.peak_bytes


class Job:
    run: Run | None = None
    is_abandoned = False
    finish_tag = 0.0
    """Its place in the fair queue."""
    rows_done = 0
    outputs: dict[str, wire.Array] | None = None
    """Those of a job in slices, which are filled as the slices end."""
    compile_seconds = compute_seconds = 0.0
    batch = 1

    def __init__(self, call: Call, profile: bool, batchable: Batchable | None, max_batch_cost: float) -> None:
        self.call, self.profile, self.batchable, self.max_batch_cost = call, profile, batchable, max_batch_cost
        self.cost = cost_of(call)
        self.queued = perf_counter()
        self.runs: list[tuple[int, int]] = []
        self.done: asyncio.Future[Result] | None = asyncio.get_running_loop().create_future()
        self.slice_rows = 0
        """The rows of each slice, or 0 if the job runs whole."""
        if batchable and batchable.rows > 1 and self.cost > max_batch_cost:
            most_rows = max(1, int(batchable.rows * max_batch_cost / self.cost))
            self.slice_rows = math.ceil(batchable.rows / math.ceil(batchable.rows / most_rows))  # as even as may be

    def run_whole(self) -> None:
        """Gives up slicing: its next run is the whole call."""
        self.slice_rows, self.outputs = 0, None

    @property
    def step_cost(self) -> float:
        """The cost of its part in its next run."""
        return self.cost * self.slice_rows / self.batchable.rows if self.batchable and self.slice_rows else self.cost


class SteppedJob(Job):
    """Work that keeps its own state, as generation does. Each of its runs is one step, which is never retried."""

    def __init__(self, step: Callable[[Cancel], bool]) -> None:
        """`step` says whether there is more to do, and keeps `cost` at that of one step."""
        self.step, self.batchable, self.cost, self.slice_rows = step, None, 1, 0
        self.queued = perf_counter()
        self.done = asyncio.get_running_loop().create_future()


@dataclass(slots=True, eq=False)
class Run:
    """It is cancelled once all its jobs are abandoned."""

    jobs: list[Job]
    cost: float
    started: float = field(default_factory=perf_counter)
    cancel: Cancel = field(default_factory=Cancel)
    ended: Future[None] = field(default_factory=Future)
    preempted: Run | None = None
    """The run that is paused until this one ends."""
    paused_for: float = 0
    """The cost of the runs that have preempted this one."""

    def yields_to(self, job: Job) -> bool:
        """Bulk work yields to a query, but only so often. A batch of several callers' jobs has waited enough."""
        is_bulk = len(self.jobs) == 1 and self.jobs[0].batchable is not None
        is_query = job.batchable is not None and _PREEMPTING_RATIO * job.step_cost <= self.cost
        return is_bulk and is_query and 2 * self.paused_for < self.cost
