"""A call's way to a worker and back: choose the device, plan, admit, run."""

from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from opserve.errors import Cancelled, Invalid, OpserveError
from opserve.wire import Array
from opserve_engine import Call, Cancel, Engine, NotQuick, Result, batching

from ..settings import Settings
from .admission import Budget, Reservation
from .batching import BatchSize
from .context import RequestContext
from .generation import Generator
from .jobs import CallJob
from .run_times import QUICK_SECONDS
from .watchdog import Watchdog
from .worker import Worker

Binder = Callable[[Engine, bool], Call]
"""Plans a call on an engine. Told to be quick, it may raise `NotQuick`."""

# Parsing and planning hold the GIL, so more threads would add no speed. A few keep one slow job from blocking the rest.
_HELPER_THREADS = 4
# Seconds. While the event loop runs a call, the other requests in flight wait, and none of them can join its batch.
_QUICK_AMONG_OTHERS, _QUICK_IF_BATCHABLE = 0.001, 0.0001
# A plan's time may depend on its data, as with a mask. A run that lasts this long starts again on the worker.
_LONGEST_ON_LOOP = 4 * QUICK_SECONDS


class Scheduler:
    def __init__(self, settings: Settings, engines: Sequence[Engine]) -> None:
        self.budget = Budget(settings)
        self.watchdog = Watchdog(settings.stuck_seconds)
        self.workers = [Worker(engine, self.budget, self.watchdog, BatchSize(settings, engine)) for engine in engines]
        first_kind = (worker for worker in self.workers if _kind(worker) == _kind(self.workers[0]))
        self.generators = [Generator(settings, worker, self.watchdog) for worker in first_kind]
        self.plan_hits = self.plan_misses = 0
        self._max_seconds = settings.max_seconds
        self._helpers = ThreadPoolExecutor(_HELPER_THREADS, "opserve-helper")

    def start(self, on_failure: Callable[[], None]) -> None:
        for worker in self.workers:
            worker.start(on_failure)

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()
        self._helpers.shutdown(wait=False, cancel_futures=True)

    def new_context(self, until_hang_up: Callable[[], Coroutine[Any, Any, None]]) -> RequestContext:
        """For a request that has just arrived. Whatever becomes of it, the context must be closed."""
        return RequestContext(self._max_seconds, Reservation(self.budget), self._helpers, self.watchdog, until_hang_up)

    def worker_for(self, device: str | None) -> Worker:
        """The least busy worker on this device, or of this kind, which is by default the kind listed first."""
        if device is None and len(self.workers) == 1:
            return self.workers[0]
        wanted = _kind(self.workers[0]) if device is None else device
        matching = [worker for worker in self.workers if wanted in (worker.engine.device, _kind(worker))]
        if not matching:
            present = ", ".join(worker.engine.device for worker in self.workers)
            raise Invalid(f"this server has no device {wanted[:40]!r}; it has {present}", "device")
        return min(matching, key=lambda worker: worker.load)

    async def plan(self, context: RequestContext, worker: Worker, bind: Binder) -> Call:
        """Looks the plan up or, if there is none, has a thread compile it."""
        start = perf_counter()
        try:
            if context.is_light:
                try:
                    return bind(worker.engine, True)
                except NotQuick:
                    pass
            return await context.offload(bind, worker.engine, False)
        finally:
            context.timings.compile += perf_counter() - start

    async def run(self, context: RequestContext, bind: Binder, device: str | None, profile: bool = False) -> Result:
        worker = self.worker_for(device)
        context.timings.device = worker.engine.device
        call = await self.plan(context, worker, bind)
        self._accept(worker, call)
        context.reservation.add(call.peak_bytes, call.flops)
        context.timings.batch = 1
        if (result := self._run_if_quick(context, worker, call, profile)) is not None:
            return result
        rows = None if profile else batching.batchable(call)
        job = CallJob(call, profile, rows, worker.batch_size.share(call), worker.run_times.note)
        worker.submit(job)
        try:
            return await _result(context, job)
        finally:
            _retire(context, worker, job)

    async def run_in_turns(
        self,
        context: RequestContext,
        worker: Worker,
        calls: Iterable[tuple[Binder, int]],
        keep: Callable[[Result], list[Array]],
    ) -> list[list[Array]]:
        """Runs a request's many small calls, each given with its count of tokens, and gives what it should `keep`.

        Only the next one waits in the queue, so other callers get their turns, and the worker is never idle.
        """
        results, jobs, held = [], deque[CallJob](), (0, 0)

        def finish(result: Result) -> None:
            results.append(kept := keep(result))
            context.reserve(sum([array.nbytes for array in kept]))

        async def finish_oldest() -> None:
            result = await _result(context, jobs[0])
            _retire(context, worker, jobs.popleft())
            finish(result)

        context.is_light, context.timings.batch = True, 1  # however large the body was, these are quick to plan
        context.timings.device = worker.engine.device
        try:
            for bind, tokens in calls:
                self._accept(worker, call := await self.plan(context, worker, bind))
                # They run one at a time. Keeping the room of the largest spares a request a 429 when it is half done.
                needed = max(held[0], call.peak_bytes), max(held[1], call.flops)
                context.reserve(needed[0] - held[0], needed[1] - held[1])
                held = needed
                if not (results or jobs) and (result := self._run_if_quick(context, worker, call, False)) is not None:
                    finish(result)
                    continue
                share = worker.batch_size.share(call, tokens)
                jobs.append(CallJob(call, False, batching.batchable(call), share, worker.run_times.note))
                worker.submit(jobs[-1])
                if len(jobs) > 1:
                    await finish_oldest()
            if jobs:
                await finish_oldest()
        finally:
            for job in jobs:
                assert job.done is not None
                job.done.cancel()  # or asyncio would log an error that nobody has read
                _retire(context, worker, job)
        return results

    def _accept(self, worker: Worker, call: Call) -> None:
        if call.cached:
            self.plan_hits += 1
        else:
            self.plan_misses += 1
        if worker.has_failed:
            raise worker.unavailable()

    def _run_if_quick(self, context: RequestContext, worker: Worker, call: Call, profile: bool) -> Result | None:
        """Runs it on the event loop, if the hop to a thread and back would be much of its time and nobody minds."""
        start = perf_counter()
        if (seconds_left := context.seconds_left) <= 0:
            raise context.why_stopped()
        rows = 0 if profile else batching.rows_of(call)
        quick = QUICK_SECONDS if self.budget.requests <= 1 else _QUICK_IF_BATCHABLE if rows else _QUICK_AMONG_OTHERS
        # On a GPU, a run may compile a kernel, which nothing can stop.
        if worker.jobs or worker.engine.device != "cpu" or worker.run_times.best(call) >= quick:
            return None
        try:
            result = call.run(Cancel(min(seconds_left, _LONGEST_ON_LOOP)), profile)
        except Cancelled:
            if seconds_left < _LONGEST_ON_LOOP:
                raise
            return None
        except (OpserveError, MemoryError):
            raise
        except Exception as error:
            raise worker.diagnose(error) from None
        finally:
            context.timings.compute += (seconds := perf_counter() - start)
            if seconds > 2 * quick:
                worker.run_times.forget(call)
        context.timings.runs = ((1, rows),)
        return result


async def _result(context: RequestContext, job: CallJob) -> Result:
    assert job.done is not None
    return await context.wait(job.done)


def _retire(context: RequestContext, worker: Worker, job: CallJob) -> None:
    """Adds the job's times to its request's. Waiting for an earlier job of the same request is not queueing."""
    timings, computed = context.timings, job.compute_seconds + worker.retire(job)
    waited_from, context.last_job_ended = max(job.queued, context.last_job_ended), perf_counter()
    timings.compile += job.compile_seconds
    timings.compute += computed
    timings.queue += max(0, context.last_job_ended - waited_from - job.compile_seconds - computed)
    timings.batch, timings.runs = max(timings.batch or 0, job.batch), [*timings.runs, *job.runs]


def _kind(worker: Worker) -> str:
    return worker.engine.device.partition(":")[0]
