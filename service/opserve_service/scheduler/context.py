"""A request's context: its deadline, cancel flag, reservation and timings, which go with it through every stage."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from concurrent.futures import Executor, Future
from contextlib import asynccontextmanager
from time import perf_counter
from typing import Any, TypeVar

from opserve.context import Context
from opserve.errors import Cancelled, Deadline
from opserve_engine import Cancel

from ..telemetry.record import Timings
from .admission import Reservation
from .watchdog import Watchdog

T = TypeVar("T")
Steps = Generator[None, None, T]
"""Long work, which yields wherever it may let other work have its thread."""

_TURN_SECONDS = 0.01
NO_DEADLINE = 1e8  # seconds: years, but still a time that the event loop can set a timer for


class HungUp(Exception):
    """The caller has gone, so there is nobody to answer."""


class RequestContext(Context):
    has_own_deadline = False
    is_short = False
    """Whether its body is so short that even tokenizing all of it takes less than the hop to a thread and back."""

    def __init__(
        self,
        timeout: float,
        reservation: Reservation,
        helpers: Executor,
        watchdog: Watchdog,
        until_hang_up: Callable[[], Coroutine[Any, Any, None]],
    ) -> None:
        self.cancel = None  # most requests end on the event loop, and need none
        self.arrived, self.timeout = perf_counter(), timeout
        self.timings = Timings()
        self.last_job_ended = 0.0
        self.reservation = reservation
        self.is_light = True
        """Whether the request is small enough for the event loop to work through. That is decided as it is decoded."""
        self._awaited: asyncio.Future[Any] | None = None
        self._listener: asyncio.Task[None] | None = None
        self._work: Future[Any] | None = None
        self._helpers, self._watchdog, self._until_hang_up = helpers, watchdog, until_hang_up

    def limit_time(self, timeout_ms: float | None) -> None:
        """The caller's own deadline, which counts from the request's arrival."""
        if timeout_ms is not None:
            self.timeout, self.has_own_deadline = min(self.timeout, timeout_ms / 1000), True

    @property
    def seconds_left(self) -> float:
        return self.arrived + self.timeout - perf_counter()

    def has_hung_up(self) -> bool:
        return self._listen().done()

    def why_stopped(self) -> Exception:
        return HungUp() if self._listener is not None and self._listener.done() else self.past_deadline()

    def past_deadline(self) -> Deadline:
        return Deadline(f"the call did not finish within {self.timeout * 1000:g} ms")

    def check(self) -> None:
        super().check()
        if self.seconds_left <= 0:  # the work itself may have read a deadline from the body
            raise Cancelled("the call ran out of time")

    def reserve(self, nbytes: int, flops: int = 0) -> None:
        self.reservation.add(nbytes, flops)

    def release(self, nbytes: int, flops: int = 0) -> None:
        self.reservation.add(-nbytes, -flops)

    async def offload(self, function: Callable[..., T], *args: Any, threads: Executor | None = None) -> T:
        """Runs long work on a thread, where the codec, the compiler and the kernels all stop with the request."""
        self.cancel = self.cancel or Cancel()
        self._work = work = (threads or self._helpers).submit(contextvars.Context().run, self._run, function, args)
        try:
            return await self.wait(asyncio.wrap_future(work))
        finally:
            if work.cancel() or work.done():
                self._work = None
            elif threads is None:  # other threads may wait for a disk, which no new process would mend
                self._watchdog.expect_end(work)
            del work  # or its error's traceback would hold this frame in a cycle, and the body with it

    async def offload_steps(self, steps: Steps[T], may_block: bool = True) -> T:
        """As `offload`, in turns, since there are few threads. Unless they may block, as on another process, a short
        request's steps have their first turn on the event loop."""

        def take_turn() -> tuple[T] | None:
            end = perf_counter() + _TURN_SECONDS
            try:
                while perf_counter() < end:
                    self.check()
                    next(steps)
            except StopIteration as done:
                return (done.value,)
            return None

        result = self._run(take_turn, ()) if self.is_short and not may_block else None
        while not result:
            result = await self.offload(take_turn)
        return result[0]

    @asynccontextmanager
    async def holding(self, lock: asyncio.Lock) -> AsyncIterator[None]:
        """Waiting for it ends with the request."""
        acquiring = asyncio.create_task(lock.acquire())
        try:
            await self.wait(acquiring)
            yield
        finally:
            if acquiring.done() and not acquiring.cancelled():
                lock.release()

    def _run(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        with self:
            return function(*args)

    async def wait(self, future: asyncio.Future[T]) -> T:
        """The future's result, unless the deadline passes or the caller hangs up first, which cancels it."""
        self._awaited = future
        timer = future.get_loop().call_later(0 if self.has_hung_up() else self.seconds_left, self._stop)
        try:
            return await future
        except asyncio.CancelledError:
            if self._awaited is not None:  # it was the host that cancelled the request
                self._stop()
                raise
            raise self.why_stopped() from None
        finally:
            timer.cancel()
            self._awaited = None
            del future

    def _stop(self, _: object = None) -> None:
        if self.cancel is not None:
            self.cancel.set()
        if self._awaited is not None:
            self._awaited.cancel()
            self._awaited = None

    def _listen(self) -> asyncio.Task[None]:
        if self._listener is None:
            self._listener = asyncio.create_task(self._until_hang_up())
            self._listener.add_done_callback(self._stop)
        return self._listener

    def close(self) -> None:
        """The reservation lasts for as long as any thread works for the request."""
        if self._listener is not None:
            self._listener.remove_done_callback(self._stop)
            self._listener.cancel()
        if self._work is None:
            self.reservation.release()
        else:
            reservation, work, self._work = self.reservation, self._work, None
            work.add_done_callback(lambda _: reservation.release())
