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

    __slots__ = ("_budget", "_bytes", "_flops", "_is_request", "_requests")

    def __init__(self, budget: Budget, is_request: bool = True) -> None:
        self._budget, self._is_request = budget, is_request
        self._requests = self._bytes = self._flops = 0

    def add(self, nbytes: int, flops: int = 0) -> None:
        """Raises TooLarge for what could never fit, and Busy for what would fit later."""
        budget = self._budget
        with budget.lock:
            requests = self._is_request - self._requests  # a request counts from the first time that it reserves
            is_crowded = budget.requests + requests > budget.max_requests
            if is_crowded or budget.bytes + nbytes > budget.max_bytes or budget.flops + flops > budget.max_flops:
                raise self._refusal(nbytes, is_crowded)
            self._change(requests, nbytes, flops)

    def subtract(self, nbytes: int, flops: int = 0) -> None:
        with self._budget.lock:
            self._change(0, -nbytes, -flops)

    def release(self) -> None:
        with self._budget.lock:
            self._change(-self._requests, -self._bytes, -self._flops)

    def _change(self, requests: int, nbytes: int, flops: int) -> None:
        budget = self._budget
        self._requests += requests
        self._bytes += nbytes
        self._flops += flops
        budget.requests += requests
        budget.bytes += nbytes
        budget.flops += flops

    def _refusal(self, nbytes: int, is_crowded: bool) -> TooLarge | Busy:
        budget = self._budget
        if self._bytes + nbytes > budget.max_bytes:
            return TooLarge(
                f"the request needs {self._bytes + nbytes:,} bytes of memory,"
                f" but the budget for requests is {budget.max_bytes:,}"
            )
        if is_crowded:
            reason = f"{budget.max_requests} requests are in flight"
        elif budget.bytes + nbytes > budget.max_bytes:
            reason = f"other requests hold the {nbytes:,} bytes of memory that this one needs"
        else:
            reason = f"calls of {budget.flops:.3g} FLOPs are in flight"
        return Busy(f"the server is busy: {reason}", retry_after=RETRY_SECONDS)
