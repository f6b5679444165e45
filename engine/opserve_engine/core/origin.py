"""Which of the caller's nodes the compiler is working for, so that an error can name it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from opserve.context import checkpoint


class Origin(NamedTuple):
    """The caller's node that a node of the compiler came from."""

    op: str = "graph"
    label: str | None = None
    where: str = ""

    def __str__(self) -> str:
        return self.op if self.label is None else f'{self.op} (node "{self.label[:200]}")'


_origin: ContextVar[Origin] = ContextVar("origin", default=Origin())  # noqa: B039
current_origin = _origin.get


@contextmanager
def on_behalf_of(origin: Origin) -> Iterator[None]:
    checkpoint()
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)
