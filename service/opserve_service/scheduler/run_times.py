"""How long plans have taken to run, which tells the calls that are quick enough for the event loop."""

import math

from opserve_engine import Call

_PLANS_KEPT = 4096
QUICK_SECONDS = 0.005


class RunTimes:
    """The best time of each plan, since a slow run may only have waited for a core or for the GIL."""

    def __init__(self) -> None:
        self._best: dict[tuple[int, int, int], float] = {}

    def best(self, call: Call) -> float:
        return self._best.get(_key(call), math.inf)

    def note(self, call: Call, seconds: float) -> None:
        if seconds < min(QUICK_SECONDS, self.best(call)):
            if len(self._best) >= _PLANS_KEPT:
                self._best.clear()
            self._best[_key(call)] = seconds

    def forget(self, call: Call) -> None:
        self._best.pop(_key(call), None)


def _key(call: Call) -> tuple[int, int, int]:
    """It keeps no plan alive. The sizes tell a plan from a later one at the same address."""
    return id(call.binding), call.flops, call.peak_bytes
