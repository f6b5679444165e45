"""Notices work that goes on although it was cancelled. Nothing but a new process frees such a thread."""

from concurrent.futures import Future
from time import monotonic
from typing import Any

_LONGEST_TICK_SECONDS = 0.25


class AwakeClock:
    """Seconds that all but stand still while the server is paused, as in a suspended machine. Read it often."""

    def __init__(self) -> None:
        self._seconds, self._last_read = 0.0, monotonic()

    def __call__(self) -> float:
        last_read, self._last_read = self._last_read, monotonic()
        self._seconds += min(self._last_read - last_read, _LONGEST_TICK_SECONDS)
        return self._seconds


class Watchdog:
    def __init__(self, patience: float) -> None:
        self._patience, self._clock = patience, AwakeClock()
        self._cancelled_at: dict[Future[Any], float] = {}

    def expect_end(self, work: Future[Any]) -> None:
        if work not in self._cancelled_at:
            self._cancelled_at[work] = self._clock()
            work.add_done_callback(self._cancelled_at.pop)

    def finds_stuck_work(self) -> bool:
        now = self._clock()
        return any(now - since > self._patience for since in self._cancelled_at.copy().values())
