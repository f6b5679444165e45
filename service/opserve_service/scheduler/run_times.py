"""How long calls have taken to run, which tells those that are quick enough for the event loop."""

import math

from opserve_engine import Call

_KINDS_KEPT = 4096
QUICK_SECONDS = 0.005


class RunTimes:
    """The best time of each kind of call, since a slow run may only have waited for a core or for the GIL."""

    def __init__(self) -> None:
        self._best: dict[tuple[int, int, int], float] = {}

    def best(self, call: Call) -> float:
        return self._best.get(_key(call), math.inf)

    def note(self, call: Call, seconds: float) -> None:
        if seconds < min(QUICK_SECONDS, self.best(call)):
            if len(self._best) >= _KINDS_KEPT:
                self._best.clear()
            self._best[_key(call)] = seconds

    def forget(self, call: Call) -> None:
        self._best.pop(_key(call), None)


def _key(call: Call) -> tuple[int, int, int]:
    """A program, which it does not keep alive, and a size to within √2: texts seldom have the same lengths twice."""
    return id(call.binding.variant), (call.flops * call.flops).bit_length(), call.peak_bytes.bit_length()
