"""How a server stops the codec: every loop whose length a body decides calls `checkpoint` between pieces of work."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import TypeVar

_T = TypeVar("_T")

# Set it on the thread that reads or writes a body. Whatever the callable raises ends the work, and must be neither
# a ValueError, a TypeError nor an IndexError, which the parsers take for a damaged body.
checkpoint: ContextVar[Callable[[], None]] = ContextVar("checkpoint", default=lambda: None)
# Called with the bytes of the Python objects that a reader makes, which can be many times the body's. It may raise too.
reserve: ContextVar[Callable[[int], None]] = ContextVar("reserve", default=lambda nbytes: None)


def checked(items: Iterable[_T]) -> Iterator[_T]:
    """The items, with a checkpoint before each."""
    check = checkpoint.get()
    for item in items:
        check()
        yield item


def slices(length: int, step: int) -> Iterator[slice]:
    """Slices that cover a length, with a checkpoint before each."""
    return checked(slice(start, start + step) for start in range(0, length, step))
