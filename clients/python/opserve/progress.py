"""How far the loading of a model has come, for whoever is waiting for it."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

_T = TypeVar("_T")


class Progress(NamedTuple):
    stage: str  # such as "packing"
    part: int  # the one that is beginning, from 1
    parts: int


_watchers: ContextVar[tuple[Callable[[Progress], object], ...]] = ContextVar("watchers", default=())


@contextmanager
def watching(watcher: Callable[[Progress], object]) -> Iterator[None]:
    """Tells it of the work that this thread does in the block."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


def counted(stage: str, parts: Collection[_T]) -> Iterator[_T]:
    """The parts, with a report before each."""
    for number, part in enumerate(parts, 1):
        for watcher in _watchers.get():
            watcher(Progress(stage, number, len(parts)))
        yield part
