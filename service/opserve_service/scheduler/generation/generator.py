"""Runs the steps of all generations as one job of a worker, which takes its turns among the other calls.

The steps follow one another on the worker's thread, and never wait for the event loop. The loop only leaves news for
the next step: sequences that have arrived or are over, and models that are gone.
"""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import suppress
from time import perf_counter

from opserve.errors import OpserveError, TooLarge
from opserve.wire import Array
from opserve_engine import Cancel, CompiledGraph, Result
from opserve_engine.generation import Decoder

from ...settings import Settings
from ...telemetry.metrics import Metrics
from ..context import RequestContext
from ..jobs import FLOPS_A_BYTE, Job
from ..watchdog import Watchdog
from ..worker import Worker
from .batching import ContinuousBatcher
from .pages import PagedModel
from .sequences import Generation, Sequence, Token
from .speculation import DraftModel, Speculator

# Tokens of prompts in one step: enough for products to reach their full speed.
_CPU_PREFILL_TOKENS, _GPU_PREFILL_TOKENS = 256, 2048
# Sequences of an encoder-decoder: enough that a step reads more of their sources than of the weights.
_CPU_SOURCES, _GPU_SOURCES = 8, 64

Step = list[tuple[Sequence, int]]


class _Steps(Job):
    """Each turn is one step, whose cost stands for the next one's."""

    def __init__(self, step: Callable[[Cancel], bool]) -> None:
        """`step` says whether there was anything to do."""
        super().__init__(cost=1)
        self._step = step

    def take_turn(self, cancel: Cancel) -> Result | None:
        return None if self._step(cancel) else Result({})


class Generator:
    def __init__(self, settings: Settings, worker: Worker, watchdog: Watchdog) -> None:
        engine = worker.engine
        cache_bytes = min(settings.process_kv_cache, engine.max_cache_bytes or settings.process_kv_cache)
        sizes = (_CPU_PREFILL_TOKENS, _CPU_SOURCES) if engine.device == "cpu" else (_GPU_PREFILL_TOKENS, _GPU_SOURCES)
        self.batcher = ContinuousBatcher(cache_bytes, settings.max_sequences, *sizes)
        self.worker, self._watchdog = worker, watchdog
        self._generations: set[Generation] = set()
        # On a GPU, a token's logits depend on the rest of its step, so guesses would change them.
        self._max_draft_tokens = settings.max_draft_tokens if engine.device == "cpu" else 0
        self._speculators: dict[PagedModel, Speculator] = {}
        self.draft_tokens = self.accepted_draft_tokens = 0
        self.reported = Counter[str]()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._job: _Steps | None = None
        self._arrived: deque[Sequence] = deque()
        self._gone: deque[PagedModel] = deque()
        self._has_news = False
        self._step: tuple[list[Sequence], Cancel] | None = None
        """What is being computed now."""

    def load(self, graph: CompiledGraph, draft: CompiledGraph | None, draft_max_tokens: int) -> PagedModel:
        """Compiles the decoders, on any thread. Their caches stay until `forget`."""
        allocator = self.batcher.allocator
        sizes = allocator.budget, self.batcher.prefill_tokens
        model = PagedModel(Decoder(graph), *sizes)
        drafter = DraftModel(PagedModel(Decoder(draft), *sizes), draft_max_tokens) if draft else None
        self._speculators[model] = Speculator(allocator, model, drafter, self._max_draft_tokens)
        return model

    def forget(self, model: PagedModel) -> None:
        """For a model that has no generation any more. Any thread may call it."""
        draft = self._speculators.pop(model).draft
        if self._loop:
            self._gone += [model, draft.paged] if draft else [model]
            self._call_on_loop(self._wake)

    async def run(self, context: RequestContext, generation: Generation) -> AsyncGenerator[list[Token], None]:
        """The tokens as they come, until every sequence has finished or is stopped. Closing it stops them all."""
        if self.worker.has_failed:
            raise self.worker.unavailable()
        output, queued = generation.output, perf_counter()
        self._loop = loop = asyncio.get_running_loop()
        self._generations.add(generation)
        for sequence in generation.sequences:
            sequence.generation = generation
        self._arrived += generation.sequences
        try:
            while not all(sequence.is_over for sequence in generation.sequences) or output or generation.error:
                if context.has_hung_up() or context.seconds_left <= 0:
                    raise context.why_stopped()
                if output:
                    yield [output.popleft() for _ in range(len(output))]
                elif generation.error:
                    raise generation.error
                else:
                    generation.changed = loop.create_future()
                    self._wake()  # it has just arrived, or may have been set aside for its reader
                    await context.wait(generation.changed)
        finally:
            self._generations.remove(generation)
            self.stop(*generation.sequences)
            generation.error = None  # its traceback holds this frame
            timings = context.timings
            timings.device, timings.batch = self.worker.engine.device, generation.largest_batch or None
            timings.compute += generation.compute_seconds
            timings.queue += max(0, perf_counter() - queued - generation.compute_seconds)  # between its steps too

    def stop(self, *sequences: Sequence) -> None:
        """Their pages are freed before the next step."""
        if all(sequence.is_over for sequence in sequences):
            return
        for sequence in sequences:
            sequence.is_over = True
        if self._job and (run := self._job.run):
            self._watchdog.expect_end(run.ended)
        if (step := self._step) and all(member.is_over for member in step[0]):
            step[1].set()
        self._wake()

    def end(self, generation: Generation) -> None:
        """Its reader gets the tokens that there are, and no more."""
        self.stop(*generation.sequences)
        generation.wake()

    def _call_on_loop(self, callback: Callable[..., None], *args: object) -> None:
        assert self._loop
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *args)

    def _wake(self) -> None:
        self._has_news = True
        if self._job is None and not self.worker.has_failed:
            self._job = job = _Steps(self._take_turn)
            assert job.done is not None
            job.done.add_done_callback(self._rest)
            self.worker.submit(job)

    def _rest(self, done: asyncio.Future[Result]) -> None:
        """The job has ended: there was nothing to compute, or the worker has failed."""
        assert self._job is not None
        self.worker.retire(self._job)
        self._job = None
        if isinstance(error := done.exception(), Exception):
            for generation in self._generations:
                generation.error = error
                generation.wake()
        elif self._has_news:
            self._wake()

    # The rest runs on the worker's thread.

    def _take_turn(self, cancel: Cancel) -> bool:
        self._read_news()
        step = self.batcher.next_step()
        if not step:
            return False
        self._step = [sequence for sequence, _ in step], cancel
        start, changed = perf_counter(), set[Generation]()
        try:
            speculator = self._speculators.get(step[0][0].generation.model)  # none once its requests have ended
            if speculator and all(sequence.pending == count == 1 for sequence, count in step):
                speculator.guess(self._step[0], not self.batcher.waiting, cancel)
            cost = self._compute(step, cancel, changed) if step[0][1] else self._encode(step[0][0], cancel)
            if job := self._job:
                job.cost = max(1, cost)
        except Exception as error:
            cause = self._explain(error)
            changed |= {self._fail(sequence, cause) for sequence, _ in step if not sequence.is_over}
        self._step, seconds = None, perf_counter() - start
        step[0][0].generation.model.clock += seconds
        for generation in {sequence.generation for sequence, _ in step}:
            generation.compute_seconds += seconds
            generation.largest_batch = max(generation.largest_batch, len(step))
        if changed:
            self._call_on_loop(_wake_readers, changed)
        return True

    def _read_news(self) -> None:
        self._has_news = False
        gone = [self._gone.popleft() for _ in range(len(self._gone))]  # first, as their sequences are over by now
        while self._arrived:
            self.batcher.add(self._arrived.popleft())
        self.batcher.drop_ended()
        for model in gone:
            self.batcher.allocator.forget(model)

    def _encode(self, sequence: Sequence, cancel: Cancel) -> int:
        """Returns the cost."""
        model, table = sequence.generation.model, sequence.table
        assert sequence.source is not None
        call = model.decoder.encode(self.batcher.allocator.cache_of(model), sequence.source, table.source_page)
        call.run(cancel)
        table.lacks_source = False
        return call.flops

    def _compute(self, step: Step, cancel: Cancel, changed: set[Generation]) -> int:
        """Adds the generations whose readers should be woken, and returns the cost. It is split if it is too large."""
        model = step[0][0].generation.model
        chunks = [sequence.table.chunk(count, sequence.guesses) for sequence, count in step]
        cache, start = self.batcher.allocator.cache_of(model), perf_counter()
        try:
            call = model.decoder.bind(cache, chunks)
        except TooLarge as error:
            if halves := _halves(step):
                return sum(self._compute(half, cancel, changed) for half in halves)
            changed.add(self._fail(step[0][0], self._explain(error)))
            return 0
        rows, first = call.run(cancel), 0
        computed = sum(len(chunk.tokens) for chunk in chunks)
        if speculator := self._speculators.get(model):
            speculator.times.note(computed, perf_counter() - start)
        for (sequence, count), chunk in zip(step, chunks, strict=True):
            sequence.advance(count)
            if chunk.logits and self._sample(sequence, rows[first : (first := first + chunk.logits)]):
                changed.add(sequence.generation)
        return call.flops + FLOPS_A_BYTE * model.decoder.bytes_read(computed)

    def _sample(self, sequence: Sequence, rows: Array) -> bool:
        """Takes a token from each row, for as long as they are the guessed ones. Says whether to wake its reader."""
        output, guesses, sampled = sequence.generation.output, sequence.guesses, 0
        while not sequence.is_over:  # which it may be by now: a grammar's mask may take long
            try:
                token = sequence.sample(rows[sampled])
            except OpserveError as error:
                self._fail(sequence, self._explain(error))
                break
            output.append(token)
            sampled += 1
            if token.finish:
                sequence.is_over = True
            elif guesses[sampled - 1 : sampled] == [token.sample.token]:
                sequence.advance(1)
                self.accepted_draft_tokens += 1
            else:
                break
        self.draft_tokens += len(guesses)
        if sequence.guesser and not sequence.is_over:
            sequence.settle(sampled)
        return sequence.is_over or len(output) >= sequence.generation.wakes_at

    def _explain(self, error: Exception) -> Exception:
        if isinstance(error, OpserveError | MemoryError):
            return error.with_traceback(None)
        return self.worker.diagnose(error)

    def _fail(self, sequence: Sequence, error: Exception) -> Generation:
        sequence.generation.error = error
        sequence.is_over = True
        return sequence.generation


def _halves(step: Step) -> list[Step]:
    """Of one chunk only the first half, as the second may need other pages. Of one token, that without its guesses."""
    if len(step) > 1:
        return [step[: len(step) // 2], step[len(step) // 2 :]]
    [(sequence, count)] = step
    if sequence.guesses:
        sequence.guesses = []
        return [step]
    return [[(sequence, count // 2)]] if count > 1 else []


def report(generators: Iterable[Generator], metrics: Metrics) -> None:
    """Copies the counts of a process's generators into its metrics."""
    gauges = Counter[str]()
    for generator in generators:
        batcher, allocator = generator.batcher, generator.batcher.allocator
        gauges["sequences_running"] += len(batcher.running)
        gauges["sequences_waiting"] += len(batcher.waiting)
        gauges["kv_cache_used_bytes"] += allocator.held_bytes
        gauges["kv_cache_idle_bytes"] += allocator.idle_bytes
        gauges["kv_cache_budget_bytes"] += allocator.budget
        counts = Counter(
            preemptions_total=batcher.preemptions,
            draft_tokens_total=generator.draft_tokens,
            accepted_draft_tokens_total=generator.accepted_draft_tokens,
        )
        for name, more in (counts - generator.reported).items():
            metrics.cells(name)[0] += more
        generator.reported = counts
    for name, value in gauges.items():
        metrics.cells(name)[0] = value


def _wake_readers(generations: set[Generation]) -> None:
    for generation in generations:
        generation.wake()
