"""How a request's work is stopped and its memory counted, in every stage from parsing to the kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Self

from ._native import Cancel
from .errors import Cancelled


class Context:
    """Inside `with Context(cancel):`, whatever this thread asks of an engine stops once `cancel` is set.

    A subclass may also count, and refuse, the memory of the runs that compiling needs.
    """

    __slots__ = ("_token", "cancel")

    def __init__(self, cancel: Cancel | None = None) -> None:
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
        """Called before compiling runs something, such as the folding of constants. To refuse that, raise."""

    def release(self, nbytes: int, flops: int = 0) -> None:
        """Called when such a run has ended."""


_current = ContextVar("context", default=Context())  # noqa: B039
current_context = _current.get


def checkpoint() -> None:
    """Raises `Cancelled` if nobody wants the work any more. Every loop whose length a caller decides calls this."""
    _current.get().check()


@contextmanager
def reserving(nbytes: int, flops: int = 0) -> Iterator[None]:
    """Counts something that compiling runs or holds against the current context."""
    context = _current.get()
    context.reserve(nbytes, flops)
    try:
        yield
    finally:
        context.release(nbytes, flops)
