"""How a device's memory is shared between weights, recorded graphs, KV caches and running calls. Each is bounded."""

import re
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from opserve.context import checkpoint
from opserve.errors import TooLarge

from ...core.cache import Cache

# PyTorch allocates in multiples of this.
BLOCK_BYTES = 512
_POLL_SECONDS = 0.01
# cuBLAS is "not initialized" when it had no room for a new thread's handle.
_OUT_OF_MEMORY = re.compile("out of memory|ALLOC(ATION)?_FAILED|CUBLAS_STATUS_NOT_INITIALIZED")

# Runs a recorded graph on the tensors given.
Recording = Callable[[list[Tensor]], list[Tensor]]


def allocated(nbytes: int) -> int:
    return -(-nbytes // BLOCK_BYTES) * BLOCK_BYTES


def is_out_of_memory(error: RuntimeError) -> bool:
    """Only PyTorch's allocator has a class for it. The driver, Triton, cuBLAS and cuDNN say it in words."""
    return isinstance(error, torch.OutOfMemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def _refuse_over(room: int, nbytes: int, what: str) -> None:
    if nbytes > room:
        raise TooLarge(f"the {what} would take {nbytes:,} bytes of the GPU's memory, and the limit is {room:,}")


class Memory:
    def __init__(self, total: int) -> None:
        self.for_weights, self.for_recordings, self.for_calls = total // 2, total // 10, total * 4 // 10
        self.weights: Cache[Tensor] = Cache(self.for_weights)
        self.recordings: Cache[Recording] = Cache(self.for_recordings)
        # States borrow from the calls' share, so a worker that never generates loses nothing to them.
        self.for_states = total * 3 // 10
        self._states: WeakKeyDictionary[object, int] = WeakKeyDictionary()
        self._running = 0
        self._freed = threading.Condition()

    def admit(self, peak_bytes: int, weight_bytes: int) -> None:
        """Refuses what could never fit."""
        _refuse_over(self.for_calls, peak_bytes, "call")
        _refuse_over(self.for_weights, weight_bytes, "weights")

    @contextmanager
    def reserved(self, nbytes: int) -> Iterator[None]:
        """Waits until the calls that are running leave room for one more."""
        with self._freed:
            while self._running + nbytes > (room := self.for_calls - sum(self._states.values())):
                _refuse_over(room, nbytes, "call")
                checkpoint()
                self._freed.wait(_POLL_SECONDS)
            self._running += nbytes
        try:
            yield
        finally:
            with self._freed:
                self._running -= nbytes
                self._freed.notify_all()

    def lend(self, state: object, nbytes: int) -> None:
        """Counts the memory of a state until the state is dropped."""
        with self._freed:
            _refuse_over(self.for_states, sum(self._states.values()) + nbytes, "KV caches")
            self._states[state] = nbytes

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
