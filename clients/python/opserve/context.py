"""How a request's work is stopped and its memory counted, in every stage from parsing to the kernels."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self, TypeVar

from .errors import Cancelled

_T = TypeVar("_T")


class Context:
    """Inside `with Context(cancel):`, whatever this thread asks of the codec or an engine stops once `cancel` is set.

    A subclass may also count, and refuse, the memory that this work takes.
    """

    __slots__ = ("_token", "cancel")

    def __init__(self, cancel: Any = None) -> None:
        """`cancel` is the engine's `Cancel`, which its kernels watch too."""
        self.cancel = cancel

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        _current.reset(self._token)

    def check(self) -> None:
        if self.cancel is not None and self.cancel.is_set():
            raise Cancelled("the call was cancelled, or ran out of time")

    def reserve(self, nbytes: int, flops: int = 0) -> None:
        """Called before work takes memory, as the folding of constants does. To refuse that, raise."""

    def release(self, nbytes: int, flops: int = 0) -> None:
        """Called when that memory is free again."""


_current = ContextVar("context", default=Context())  # noqa: B039
current_context = _current.get


def checkpoint() -> None:
    """Raises `Cancelled` if nobody wants the work any more. Every loop whose length a caller decides calls this."""
    _current.get().check()


@contextmanager
def reserving(nbytes: int, flops: int = 0) -> Iterator[None]:
    """Counts what the block holds against the current context."""
    context = _current.get()
    context.reserve(nbytes, flops)
    try:
        yield
    finally:
        context.release(nbytes, flops)


def checked(items: Iterable[_T]) -> Iterator[_T]:
    """The items, with a checkpoint before each."""
    check = _current.get().check
    for item in items:
        check()
        yield item


def slices(length: int, step: int) -> Iterator[slice]:
    """Slices that cover a length, with a checkpoint before each."""
    return checked(slice(start, start + step) for start in range(0, length, step))
