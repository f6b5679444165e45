"""A job is work that waits for a worker. A run is what a worker does at once: a job's turn, or a batch of calls."""

from __future__ import annotations

import asyncio
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter

import numpy as np

from opserve import wire
from opserve.errors import Invalid
from opserve_engine import Call, Cancel, Result, batching

FLOPS_A_BYTE = 16  # about what a core computes in the time that it moves a byte
_PREEMPTING_RATIO = 4


def cost_of(call: Call) -> int:
    """In FLOPs, with the call's memory counted as arithmetic. Never 0."""
    return 1 + call.flops + FLOPS_A_BYTE * call.peak_bytes


class Job(ABC):
    """Whatever takes its turns on a worker."""

    run: Run | None = None
    is_abandoned = False
    finish_tag = 0.0
    """Its place in the fair queue."""
    batchable: batching.Batchable | None = None
    """Its rows, if it can share a run."""
    share = math.inf
    """How much of one batch its next turn fills."""
    is_sliced = False

    def __init__(self, cost: int) -> None:
        self.cost, self.queued = cost, perf_counter()
        self.done: asyncio.Future[Result] | None = asyncio.get_running_loop().create_future()

    @property
    def step_cost(self) -> float:
        """The cost of its next turn."""
        return self.cost

    @abstractmethod
    def take_turn(self, cancel: Cancel) -> Result | None:
        """Runs on the worker's thread. Gives the result after the last turn."""


class CallJob(Job):
    """One call. If it is more than a batch, and has rows, each of its turns is a slice."""

    compile_seconds = compute_seconds = 0.0
    batch = 1
    rows_done = slice_rows = 0
    _outputs: dict[str, wire.Array] | None = None

    def __init__(
        self,
        call: Call,
        profile: bool,
        batchable: batching.Batchable | None,
        share: float,
        note_time: Callable[[Call, float], None],
    ) -> None:
        super().__init__(cost_of(call))
        self.call, self.batchable, self.share = call, batchable, share
        self._profile, self._whole_share, self._note_time = profile, share, note_time
        self.runs: list[tuple[int, int]] = []
        if batchable and batchable.rows > 1 and share > 1:
            most_rows = max(1, int(batchable.rows / share))
            self.slice_rows = math.ceil(batchable.rows / math.ceil(batchable.rows / most_rows))  # as even as may be
            self.is_sliced, self.share = True, share * self.slice_rows / batchable.rows

    @property
    def step_cost(self) -> float:
        return self.cost * self.share / self._whole_share

    def take_turn(self, cancel: Cancel) -> Result | None:
        if not self.is_sliced:
            return self._run_whole(cancel)
        assert self.batchable
        with suppress(Invalid):  # its message would give the slice's shapes
            if self._run_slice(self.batchable, cancel):
                return Result(self._outputs or {}) if self.rows_done == self.batchable.rows else None
        self.is_sliced, self.share, self._outputs = False, self._whole_share, None
        return None

    def _run_whole(self, cancel: Cancel) -> Result:
        start = perf_counter()
        try:
            result = self.call.run(cancel, self._profile)
        finally:
            self.compute_seconds += (seconds := perf_counter() - start)
        self.runs.append((1, self.batchable.rows if self.batchable else 0))
        self._note_time(self.call, seconds)
        return result

    def _run_slice(self, whole: batching.Batchable, cancel: Cancel) -> bool:
        """Whether the next slice could run by itself."""
        part, start = whole.slice(self.rows_done, self.rows_done + self.slice_rows), perf_counter()
        call = batching.merge([part])
        self.compile_seconds += (bound := perf_counter()) - start
        if call is None:
            return False
        try:
            [outputs] = batching.split([part], call.run(cancel).outputs)
        finally:
            self.compute_seconds += perf_counter() - bound
        if self._outputs is None:
            self._outputs = {name: np.empty((whole.rows, *x.shape[1:]), x.dtype) for name, x in outputs.items()}
        for name, array in outputs.items():
            self._outputs[name][self.rows_done : self.rows_done + part.rows] = array
        self.rows_done += part.rows
        self.runs.append((1, part.rows))
        return True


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
