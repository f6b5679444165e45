"""What the requests in flight may hold between them."""

import threading

from opserve.errors import Busy, TooLarge

from ..settings import Settings

RETRY_SECONDS = 1


class Budget:
    def __init__(self, settings: Settings) -> None:
        self.max_requests = settings.max_requests
        self.max_bytes = settings.process_memory
        self.max_flops = settings.flops_budget
        self.requests = self.bytes = self.flops = 0
        self.lock = threading.Lock()


class Reservation:
    """A part of the budget. Any thread may change it."""

    __slots__ = ("_budget", "_bytes", "_flops", "_is_admitted", "_is_released")

    def __init__(self, budget: Budget) -> None:
        self._budget, self._bytes, self._flops, self._is_admitted = budget, 0, 0, False
        self._is_released = False

    def admit(self, nbytes: int) -> None:
        """Counts it as a request in flight, whose body has this size."""
        budget = self._budget
        with budget.lock:
            if budget.bytes + nbytes > budget.max_bytes:
                raise self._refusal(nbytes)
            if budget.requests >= budget.max_requests:
                raise _busy(f"{budget.max_requests} requests are in flight")
            budget.requests += 1
            budget.bytes += nbytes
        self._is_admitted, self._bytes = True, nbytes

    def add(self, nbytes: int, flops: int = 0) -> None:
        """Raises TooLarge for what could never fit, and Busy for what would fit later. Negative amounts always fit."""
        budget = self._budget
        with budget.lock:
            if self._is_released:  # a step that was under way as its request ended
                return
            all_bytes, all_flops = budget.bytes + nbytes, budget.flops + flops
            if all_bytes > budget.max_bytes or all_flops > budget.max_flops:
                raise self._refusal(nbytes)
            budget.bytes, budget.flops = all_bytes, all_flops
            self._bytes += nbytes
            self._flops += flops

    def release(self) -> None:
        budget = self._budget
        with budget.lock:
            self._is_released = True
            budget.requests -= self._is_admitted
            budget.bytes -= self._bytes
            budget.flops -= self._flops

    def _refusal(self, nbytes: int) -> TooLarge | Busy:
        budget = self._budget
        if self._bytes + nbytes > budget.max_bytes:
            return TooLarge(
                f"the request needs {self._bytes + nbytes:,} bytes of memory,"
                f" but the budget for requests is {budget.max_bytes:,}"
            )
        if budget.bytes + nbytes > budget.max_bytes:
            return _busy(f"other requests hold the {nbytes:,} bytes of memory that this one needs")
        return _busy(f"calls of {budget.flops:.3g} FLOPs are in flight")


def _busy(reason: str) -> Busy:
    return Busy(f"the server is busy: {reason}", retry_after=RETRY_SECONDS)
