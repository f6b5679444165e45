"""Notices work that goes on although it was cancelled. Nothing but a new process frees such a thread."""

from concurrent.futures import Future
from time import monotonic
from typing import Any


class Watchdog:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._cancelled_at: dict[Future[Any], float] = {}

    def expect_end(self, work: Future[Any]) -> None:
        if work not in self._cancelled_at:
            self._cancelled_at[work] = monotonic()
            work.add_done_callback(self._cancelled_at.pop)

    def finds_stuck_work(self) -> bool:
        return any(monotonic() - since > self._patience for since in self._cancelled_at.copy().values())
