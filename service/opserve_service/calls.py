"""A call's way through the server: choose a worker, plan, admit, run, and record what each step took."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from opserve import wire
from opserve_engine import Call, Engine

from . import batching
from .auth import Role
from .model import Model
from .request import Request
from .tensors import shape_of
from .worker import Job, Outcome, Worker

Binder = Callable[[Engine, bool], Call | None]
"""Plans a call on an engine. Told to use only what is cached, it may give None."""

_LOGGED_INPUTS = 16


def graph_binder(graph: Any, inputs: Mapping[str, Any], **options: Any) -> Binder:
    """For a graph sent with the request, or a Model."""

    def bind(engine: Engine, cached_only: bool) -> Call | None:
        source = graph.compiled[engine.device] if isinstance(graph, Model) else graph
        return engine.bind(source, inputs, cached_only=cached_only, **options)

    return bind


async def find_model(request: Request, name: str, version: int | None) -> Model:
    """The store may have to compile it first, which counts as this call's compile time."""
    start = perf_counter()
    try:
        async with asyncio.timeout(request.seconds_left):
            return await request.service.store.model(name, version)
    except TimeoutError:
        raise request.past_deadline() from None
    finally:
        request.timing = (0, perf_counter() - start, 0)


def use_model(request: Request, model: Model, outputs: list[str] | None) -> None:
    request.graph, request.version = model.name, str(model.version)
    declared = next(iter(model.compiled.values())).outputs
    for index, name in enumerate(outputs or ()):
        if name not in declared:
            request.require(Role.COMPUTE, f"{name[:100]!r} is not a declared output; reading it", f"outputs[{index}]")


async def run_model(
    request: Request,
    model: Model,
    inputs: Mapping[str, Any],
    outputs: list[str] | None = None,
    timeout_ms: float | None = None,
    device: str | None = None,
) -> dict[str, wire.Array]:
    """The outputs of a plain call of a registered graph, which may be joined with others."""
    use_model(request, model, outputs)
    request.limit_time(timeout_ms)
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
) -> Outcome:
    metrics = request.service.metrics
    request.device, request.shapes = worker.engine.device, _shapes(inputs)
    start = perf_counter() - (request.timing[1] if request.timing else 0)
    try:
        call = await plan(request, worker, bind)
    finally:
        planned = perf_counter()
        request.timing = (0, planned - start, 0)
    metrics.cells("plan_cache_hits_total" if call.cached else "plan_cache_misses_total")[0] += 1
    request.reservation.add(call.peak_bytes, call.flops)
    if request.seconds_left <= 0:
        raise request.past_deadline()
    job = Job(call, profile, rows() if rows else None, planned - start)
    try:
        return worker.run_if_tiny(job) or await _queue(request, worker, job)
    finally:
        _record(request, job)


async def _queue(request: Request, worker: Worker, job: Job) -> Outcome:
    in_flight = request.service.metrics.cells("calls_in_flight")
    in_flight[0] += 1
    try:
        return await request.wait(worker.submit(job))
    finally:
        worker.retire(job)
        in_flight[0] -= 1


def _record(request: Request, job: Job) -> None:
    metrics, subject = request.service.metrics, request.subject
    ended = job.ended or perf_counter()
    started = job.started or (job.run.started if job.run else ended)
    request.batch, request.timing = job.batch, (started - job.queued, job.compile_seconds, ended - started)
    metrics.observe("queue_seconds", subject, started - job.queued)
    metrics.observe("compile_seconds", subject, job.compile_seconds)
    if ended > started:
        metrics.observe("compute_seconds", subject, ended - started)
    if job.leads_rows is not None:
        metrics.observe("batch_requests", subject, job.batch)
        if job.leads_rows:
            metrics.observe("batch_rows", subject, job.leads_rows)


def _shapes(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name[:64]: list(map(shape_of, value[:_LOGGED_INPUTS])) if type(value) is list else shape_of(value)
        for name, value in islice(inputs.items(), _LOGGED_INPUTS)
    }
