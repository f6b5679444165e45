"""A call's way through the server: choose a worker, plan, admit, run, and record what each step took."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any

from opserve import wire
from opserve_engine import Call, Engine, Result

from . import batching
from .auth import Role
from .metrics import Metrics
from .model import Model
from .record import Record
from .request import Request
from .tensors import shapes_of
from .worker import Job, Worker

Binder = Callable[[Engine, bool], Call | None]
"""Plans a call on an engine. Told to use only what is cached, it may give None."""

_HISTOGRAMS = ("queue_seconds", "compile_seconds", "compute_seconds", "batch_requests", "batch_rows")


def graph_binder(graph: Any, inputs: Mapping[str, Any], **options: Any) -> Binder:
    """For a graph sent with the request, or a Model."""

    def bind(engine: Engine, cached_only: bool) -> Call | None:
        source = graph.compiled[engine.device] if isinstance(graph, Model) else graph
        return engine.bind(source, inputs, cached_only=cached_only, or_quick=True, **options)

    return bind


async def find_model(request: Request, name: str, version: int | None) -> Model:
    """The store may have to compile it first, which counts as this call's compile time."""
    start = perf_counter()
    try:
        return await request.service.store.model(name, version, request.seconds_left)
    except TimeoutError:
        raise request.past_deadline() from None
    finally:
        request.record.timing = (0, perf_counter() - start, 0)


def use_model(request: Request, model: Model, outputs: list[str] | None) -> None:
    request.record.graph, request.record.version = model.name, str(model.version)
    for index, name in enumerate(outputs or ()):
        if name not in next(iter(model.compiled.values())).outputs:
            request.require(Role.COMPUTE, f"{name[:100]!r} is not a declared output; reading it", f"outputs[{index}]")


async def run_model(
    request: Request,
    model: Model,
    inputs: Mapping[str, Any],
    outputs: list[str] | None = None,
    device: str | None = None,
) -> dict[str, wire.Array]:
    """The outputs of a plain call of a registered graph, which may be joined with others."""
    use_model(request, model, outputs)
    worker = request.service.worker_for(device)
    rows = partial(batching.joinable, model, model.compiled[worker.engine.device], inputs, outputs)
    return (await run(request, worker, graph_binder(model, inputs, outputs=outputs), inputs, rows=rows)).outputs


async def plan(request: Request, worker: Worker, bind: Binder) -> Call:
    call = bind(worker.engine, True) if request.light else None
    if call is None:
        call = await request.offload(bind, worker.engine, False)
        assert call is not None
    return call


async def run(
    request: Request,
    worker: Worker,
    bind: Binder,
    inputs: Mapping[str, Any],
    *,
    profile: bool = False,
    rows: Callable[[], batching.Rows | None] | None = None,
) -> Result:
    record, metrics = request.record, request.service.metrics
    record.device, record.shapes = worker.engine.device, record.shapes or shapes_of(inputs)
    start = perf_counter() - (record.timing[1] if record.timing else 0)
    try:
        call = await plan(request, worker, bind)
    finally:
        planned = perf_counter()
        record.timing = (0, planned - start, 0)
    metrics.cells("plan_cache_hits_total" if call.cached else "plan_cache_misses_total")[0] += 1
    request.reservation.add(call.peak_bytes, call.flops)
    job = Job(call, profile, rows() if rows else None, planned - start, planned)
    worker.note_caller(request.direct.connection.number if request.direct else None)
    if takes_turns := worker.takes_turns(job):
        await asyncio.sleep(0)
    if (seconds_left := request.seconds_left) <= 0:
        raise request.past_deadline()
    try:
        if (result := worker.run_if_quick(job, seconds_left)) is None:
            return await _queue(request, worker, job)
        if takes_turns:
            await asyncio.sleep(0)
        return result
    finally:
        _record(record, metrics, job)


async def _queue(request: Request, worker: Worker, job: Job) -> Result:
    in_flight = request.service.metrics.cells("calls_in_flight")
    in_flight[0] += 1
    try:
        return await request.wait(worker.submit(job))
    finally:
        worker.retire(job)
        in_flight[0] -= 1


def _record(record: Record, metrics: Metrics, job: Job) -> None:
    ended = job.ended or perf_counter()
    started = job.started or (job.run.started if job.run else ended)
    record.batch, record.timing = job.batch, (started - job.queued, job.compile_seconds, ended - started)
    # A job that never ran has no compute time, and only a run's first job counts the run.
    count = 2 if ended <= started else 3 if job.leads_rows is None else 5 if job.leads_rows else 4
    values = (*record.timing, job.batch, job.leads_rows or 0)[:count]
    metrics.observe((record.route, record.op, record.graph, record.version), _HISTOGRAMS, *values)
