"""How a device's memory is shared between weights, recorded graphs and running calls. Each part is bounded."""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..._native import Cancel
from ...cache import Cache
from ...errors import Cancelled, TooLarge

# PyTorch allocates in multiples of this.
BLOCK_BYTES = 512
_POLL_SECONDS = 0.01

# Runs a recorded graph on the tensors given.
Recording = Callable[[list[Tensor]], list[Tensor]]


def allocated(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES) * BLOCK_BYTES


def stop_if_set(cancel: Cancel | None) -> None:
    if cancel and cancel.is_set():
        raise Cancelled("the call was cancelled, or ran out of time")


class Memory:
    def __init__(self, total: int) -> None:
        self.for_weights, self.for_recordings, self.for_calls = total // 2, total // 10, total * 4 // 10
        self.weights: Cache[Tensor] = Cache(self.for_weights)
        self.recordings: Cache[Recording] = Cache(self.for_recordings)
        self._spare = self.for_calls
        self._freed = threading.Condition()

    def admit(self, peak_bytes: int, weight_bytes: int) -> None:
        """Refuses what could never fit."""
        for what, need, room in (("call", peak_bytes, self.for_calls), ("weights", weight_bytes, self.for_weights)):
            if need > room:
                raise TooLarge(f"the {what} would take {need:,} bytes of the GPU's memory, and the limit is {room:,}")

    @contextmanager
    def reserved(self, nbytes: int, cancel: Cancel | None) -> Iterator[None]:
        """Waits until the calls that are running leave room for one more."""
        with self._freed:
            while nbytes > self._spare:
                stop_if_set(cancel)
                self._freed.wait(_POLL_SECONDS)
            self._spare -= nbytes
        try:
            yield
        finally:
            with self._freed:
                self._spare += nbytes
                self._freed.notify_all()

    def keep(self, key: Hashable, weight: Tensor) -> Tensor:
        before = len(self.weights)
        self.weights.put(key, weight, allocated(weight.nbytes))
        if len(self.weights) <= before:  # a recording would keep an evicted weight in memory
            self.recordings = Cache(self.for_recordings)
        return weight

    def release(self) -> None:
        """Gives back all that can be made again."""
        self.weights, self.recordings = Cache(self.for_weights), Cache(self.for_recordings)
        torch.cuda.empty_cache()
