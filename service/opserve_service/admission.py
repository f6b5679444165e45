"""What the requests in flight may hold between them. Only the event loop changes it."""

from opserve.errors import Busy, TooLarge

from .metrics import Metrics
from .settings import Settings

RETRY_SECONDS = 1


class Budget:
    """The gauges are the counts themselves, so they cannot drift from what admission sees."""

    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.max_requests = settings.max_requests
        self.max_bytes = settings.process_memory
        self.max_flops = settings.flops_budget
        self.requests = metrics.cells("requests_in_flight")
        self.bytes = metrics.cells("memory_reserved_bytes")
        self.flops = metrics.cells("flops_in_flight")
        metrics.cells("memory_budget_bytes")[0] = self.max_bytes

    @property
    def spare_bytes(self) -> float:
        return float(self.max_bytes - self.bytes[0])


class Reservation:
    """One request's part of the budget."""

    __slots__ = ("_admitted", "_budget", "_bytes", "_flops")

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._admitted = False
        self._bytes = self._flops = 0

    def add(self, nbytes: int, flops: int = 0) -> None:
        """Raises TooLarge for what could never fit, and Busy for what would fit later."""
        budget = self._budget
        all_bytes, all_flops = budget.bytes[0] + nbytes, budget.flops[0] + flops
        is_crowded = not self._admitted and budget.requests[0] >= budget.max_requests
        if is_crowded or all_bytes > budget.max_bytes or all_flops > budget.max_flops:
            raise self._refusal(nbytes, is_crowded)
        if not self._admitted:
            self._admitted = True
            budget.requests[0] += 1
        self._bytes += nbytes
        self._flops += flops
        budget.bytes[0], budget.flops[0] = all_bytes, all_flops

    def _refusal(self, nbytes: int, is_crowded: bool) -> TooLarge | Busy:
        budget = self._budget
        if self._bytes + nbytes > budget.max_bytes:
            return TooLarge(
                f"the request needs {self._bytes + nbytes:,} bytes of memory,"
                f" but the budget for requests is {budget.max_bytes:,}"
            )
        if is_crowded:
            reason = f"{budget.max_requests} requests are in flight"
        elif nbytes > budget.spare_bytes:
            reason = f"other requests hold the {nbytes:,} bytes of memory that this one needs"
        else:
            reason = f"calls of {budget.flops[0]:.3g} FLOPs are in flight"
        return Busy(f"the server is busy: {reason}", retry_after=RETRY_SECONDS)

    def release(self) -> None:
        budget = self._budget
        budget.requests[0] -= self._admitted
        budget.bytes[0] -= self._bytes
        # Past 2^53 a float's sums round, and the error must not outlive the calls.
        budget.flops[0] = budget.flops[0] - self._flops if budget.requests[0] else 0
