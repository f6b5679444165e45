"""Work that is queued on a GPU cannot be cancelled, so a long step is queued in pieces, with a pause between them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Some milliseconds in half precision, beside which a pause costs nothing, and at most a tenth of a second in float32.
PIECE_FLOPS = 2 * 10**12

# A step that is being recorded in a CUDA graph must not pause.
_pause: ContextVar[Callable[[], None]] = ContextVar("pause", default=lambda: None)


@contextmanager
def pausing_with(pause: Callable[[], None]) -> Iterator[None]:
    token = _pause.set(pause)
    try:
        yield
    finally:
        _pause.reset(token)


def piece_size(flops_each: int) -> int:
    return max(PIECE_FLOPS // max(flops_each, 1), 1)


def pieces(count: int, size: int) -> Iterator[slice]:
    for start in range(0, count, size):
        if start:
            _pause.get()()
        yield slice(start, min(start + size, count))
