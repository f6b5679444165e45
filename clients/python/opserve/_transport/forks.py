"""Processes that share a connection read each other's replies, so each has a pool of its own."""

import os
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# What a fork has copied here. It is never finalised, because closing an asyncio connection would also take it out of
# the parent's event loop.
_inherited: list[object] = []


class PerProcess(Generic[T]):
    """An object that is made again by the first thread to want it after a fork, once `disown` has seen the copy."""

    def __init__(self, make: Callable[[], T], disown: Callable[[T], None]) -> None:
        self._make, self._disown = make, disown
        self._made = os.getpid(), make()
        self._locks: dict[int, threading.Lock] = {}  # By process, as a fork may have copied one that was held.

    def own(self) -> T | None:
        """The object, if this process made it."""
        owner, made = self._made
        return made if owner == os.getpid() else None

    def get(self) -> T:
        pid = os.getpid()
        if self._made[0] != pid:
            with self._locks.setdefault(pid, threading.Lock()):
                if self._made[0] != pid:
                    self._disown(self._made[1])
                    _inherited.append(self._made[1])
                    self._made = pid, self._make()
        return self._made[1]
