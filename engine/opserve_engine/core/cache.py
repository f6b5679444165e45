"""A bounded cache."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Cache(Generic[Item]):
    """Keeps the most recently used items while their weights fit `capacity`, and always the newest. Thread-safe."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._items: OrderedDict[Hashable, tuple[Item, int, Hashable]] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: Hashable) -> Item | None:
        try:
            item, _, own_key = self._items[key]
            self._items.move_to_end(own_key)  # which, being the very object, needs no comparing
            return item
        except KeyError:
            return None

    def values(self) -> list[Item]:
        return [item for item, *_ in list(self._items.values())]

    def discard(self, key: Hashable) -> None:
        with self._lock, suppress(KeyError):
            self._room += self._items.pop(key)[1]

    def clear(self) -> None:
        with self._lock:
            while self._items:
                self._room += self._items.popitem()[1][1]

    def put(self, key: Hashable, item: Item, weight: int = 1) -> Item:
        with self._lock:
            with suppress(KeyError):
                self._room += self._items.pop(key)[1]
            while self._items and weight > self._room:
                self._room += self._items.popitem(last=False)[1][1]
            self._items[key] = (item, weight, key)
            self._room -= weight
        return item
