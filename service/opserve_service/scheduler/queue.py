"""The order in which a worker takes jobs: fair queueing, so that a short call never waits behind bulk work.

A virtual clock counts the work that each job would have had by now if the device were shared equally. A job's finish
tag is the clock's reading at which its next step would be done, and the lowest tag goes first. So equal jobs keep their
order, a short one goes ahead of long ones, sliced ones take turns, and none waits for ever.
"""

from bisect import insort
from collections.abc import Callable
from operator import attrgetter

from .batching import fill_batch
from .jobs import Job, Run


class FairQueue:
    def __init__(self, max_batch_rows: int) -> None:
        self.waiting: list[Job] = []
        self._max_batch_rows = max_batch_rows
        self._clock = 0.0

    def add(self, job: Job) -> None:
        job.finish_tag = self._clock
        self.put_back(job)

    def put_back(self, job: Job) -> None:
        """For a job that has another slice to go."""
        job.run = None
        job.finish_tag += job.step_cost
        insort(self.waiting, job, key=attrgetter("finish_tag"))

    def take(self, first: Job, may_come: Callable[[Job], bool] | None = None) -> Run:
        """A run of this job, and of those that can share a batch with it."""
        jobs = fill_batch(first, filter(may_come, self.waiting), self._max_batch_rows)
        run = Run(jobs, sum(job.step_cost for job in jobs))
        for job in jobs:
            job.run = run
            self.waiting.remove(job)
        return run

    def advance(self, run: Run) -> None:
        """Call it when a run has ended, before any of its jobs is put back."""
        self._clock += run.cost / (len(self.waiting) + len(run.jobs))
        if not self.waiting:  # with nobody to be fair to, start again: a large float would lose small costs
            self._clock = 0
            for job in run.jobs:
                job.finish_tag = 0
