"""Dynamic batching: how much a run holds, which jobs share it, and how they run. The engine proves that it is safe."""

from collections.abc import Iterable
from time import perf_counter

from opserve.errors import Busy, TooLarge
from opserve_engine import Call, Cancel, Engine, Result, batching

from ..settings import Settings
from .admission import Budget, Reservation
from .jobs import CallJob, Job, cost_of

# Padding costs memory, and arithmetic wherever it is not skipped, so a batch holds at most this many times its
# real positions.
_MAX_PADDED = 3
_FULL = 1 + 1e-9  # shares are rounded as they are added
# Some tens of milliseconds: long enough for the kernels' full speed, and short enough for a query to wait for.
_FLOPS_A_CPU_THREAD, _FLOPS_A_GPU = 5e9, 1e12
_TOKENS_A_CPU_THREAD, _TOKENS_A_GPU = 256, 16_384
# Each run reads all its weights. With less arithmetic for each of their bytes, memory would set its pace.
_FLOPS_A_WEIGHT_BYTE = 64


class BatchSize:
    """What fills one run of a worker. Every call is measured as a share of that, and a batch's shares add up to 1."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        is_cpu = engine.device == "cpu"
        self.rows = settings.max_batch_rows
        self.tokens = settings.max_batch_tokens or (_TOKENS_A_CPU_THREAD * engine.threads if is_cpu else _TOKENS_A_GPU)
        self._given_cost = settings.max_batch_flops
        self._least_cost = _FLOPS_A_CPU_THREAD * engine.threads if is_cpu else _FLOPS_A_GPU

    def share(self, call: Call, tokens: int | None = None) -> float:
        """A call of texts is measured by its tokens, since its padding is skipped, and any other by its cost."""
        if tokens is not None:
            return max(1, tokens) / self.tokens
        return cost_of(call) / (self._given_cost or max(self._least_cost, _FLOPS_A_WEIGHT_BYTE * call.weight_bytes))


def fill_batch(first: Job, candidates: Iterable[Job], max_rows: int) -> list[Job]:
    """A job that runs in slices fills its runs by itself."""
    jobs, lead = [first], first.batchable
    if lead is None or first.is_sliced:
        return jobs
    share, rows, positions, longest = first.share, lead.rows, lead.rows * lead.length, lead.length
    for job in candidates:
        if rows >= max_rows:
            break
        other = job.batchable
        if job is first or other is None or other.key != lead.key:
            continue
        if job.is_sliced or 2 * job.share > 1:  # it would gain little, and hold up a query that came first
            continue
        grown = share + job.share, rows + other.rows, positions + other.rows * other.length, max(longest, other.length)
        if grown[0] <= _FULL and grown[1] <= max_rows and grown[1] * grown[3] <= _MAX_PADDED * grown[2]:
            jobs.append(job)
            share, rows, positions, longest = grown
    return jobs


def run_batch(jobs: list[CallJob], cancel: Cancel, budget: Budget) -> list[Result] | None:
    """Each job's result, or None if they must run apart after all."""
    members = [job.batchable for job in jobs if job.batchable]
    start = perf_counter()
    call = batching.merge(members)
    if call is None:
        return None
    padding = Reservation(budget)
    try:
        padding.add(max(0, call.peak_bytes - sum(job.call.peak_bytes for job in jobs)))
    except (Busy, TooLarge):
        return None
    bound = perf_counter()
    try:
        parts = batching.split(members, call.run(cancel).outputs)
    finally:
        padding.release()
        for job in jobs:
            job.compile_seconds += bound - start
            job.compute_seconds += perf_counter() - bound
    for job in jobs:
        job.batch = len(jobs)
    jobs[0].runs.append((len(jobs), sum(member.rows for member in members)))
    return [Result(part) for part in parts]
