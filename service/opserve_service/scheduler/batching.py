"""Dynamic batching: which jobs share a run, and how a batch or a slice is run. The engine proves that it is safe."""

from collections.abc import Iterable
from time import perf_counter

import numpy as np

from opserve.errors import Busy, Invalid, TooLarge
from opserve_engine import Call, Cancel, Engine, Result
from opserve_engine.runtime import batching

from .admission import Budget, Reservation
from .jobs import Job

# Padding costs memory, and arithmetic wherever it is not skipped, so a batch holds at most this many times its
# real positions.
_MAX_PADDED = 3
# Some tens of milliseconds: long enough for the kernels' full speed, and short enough for a query to wait for.
_FLOPS_A_CPU_THREAD, _FLOPS_A_GPU = 5e9, 1e12
# Each run reads all its weights. With less arithmetic for each of their bytes, memory would set its pace.
_FLOPS_A_WEIGHT_BYTE = 64


def default_max_cost(engine: Engine, call: Call) -> float:
    by_device = _FLOPS_A_CPU_THREAD * engine.threads if engine.device == "cpu" else _FLOPS_A_GPU
    return max(by_device, _FLOPS_A_WEIGHT_BYTE * call.weight_bytes)


def fill_batch(first: Job, candidates: Iterable[Job], max_rows: int) -> list[Job]:
    """A job that runs in slices fills its runs by itself."""
    jobs, lead = [first], first.batchable
    if lead is None or first.slice_rows:
        return jobs
    cost, rows, positions, longest = first.cost, lead.rows, lead.rows * lead.length, lead.length
    for job in candidates:
        if rows >= max_rows:
            break
        other = job.batchable
        if job is first or other is None or other.key != lead.key:
            continue
        if 2 * job.cost > first.max_batch_cost:  # it would gain little, and hold up a query that came first
            continue
        grown = cost + job.cost, rows + other.rows, positions + other.rows * other.length, max(longest, other.length)
        if grown[0] <= first.max_batch_cost and grown[1] <= max_rows and grown[1] * grown[3] <= _MAX_PADDED * grown[2]:
            jobs.append(job)
            cost, rows, positions, longest = grown
    return jobs


def run_batch(jobs: list[Job], cancel: Cancel, budget: Budget) -> list[Result] | None:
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


def run_slice(job: Job, cancel: Cancel) -> Result | None:
    """Runs a job's next slice. After the last one, gives the job's result."""
    assert job.batchable
    part = job.batchable.slice(job.rows_done, job.rows_done + job.slice_rows)
    start = perf_counter()
    call = batching.merge([part])
    bound = perf_counter()
    job.compile_seconds += bound - start
    try:
        if call is None:
            job.run_whole()
            return None
        [outputs] = batching.split([part], call.run(cancel).outputs)
        if job.outputs is None:
            job.outputs = {name: np.empty((job.batchable.rows, *x.shape[1:]), x.dtype) for name, x in outputs.items()}
        for name, array in outputs.items():
            job.outputs[name][job.rows_done : job.rows_done + part.rows] = array
    except Invalid:  # its message would give the slice's shapes
        job.run_whole()
        return None
    finally:
        job.compute_seconds += perf_counter() - bound
    job.rows_done += part.rows
    job.runs.append((1, part.rows))
    return Result(job.outputs) if job.rows_done == job.batchable.rows else None
