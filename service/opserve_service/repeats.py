"""Calls that differ from a recent one only in their tensors' bytes. They are not parsed or checked again."""

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

from opserve import wire
from opserve_engine.cache import Cache

from .tensors import shapes_of

_KEYS = 256
_REPEATS_A_KEY = 2


class Repeat(NamedTuple):
    template: wire.Template
    options: Any
    """The checked body, less its inputs."""
    shapes: dict[str, Any]


class Repeats:
    """A key holds what a body's meaning depends on besides its bytes, and its length."""

    def __init__(self) -> None:
        self._known: Cache[deque[Repeat]] = Cache(_KEYS)

    def find(self, key: Hashable, body: memoryview) -> tuple[Repeat, dict[str, wire.Array]] | None:
        for repeat in self._known.get(key) or ():
            if inputs := repeat.template.read(body):
                return repeat, inputs
        return None

    def learn(self, key: Hashable, body: memoryview, options: Any, inputs: dict[str, Any]) -> None:
        """Making a template costs more than parsing does, so it waits for a key's second call."""
        if (repeats := self._known.get(key)) is None:
            self._known.put(key, deque(maxlen=_REPEATS_A_KEY))
        elif template := wire.Template.of(body):
            repeats.appendleft(Repeat(template, options, shapes_of(inputs)))
