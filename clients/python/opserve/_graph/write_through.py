"""What a graph's `inputs`, `constants` and `outputs` are, so that no change to them is lost."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Self, TypeVar

T = TypeVar("T")


class WriteThrough(dict[str, T]):
    """Some of a graph's entries, as a dict that passes every change on to the graph. Copies of it stay apart."""

    def __init__(
        self,
        read: Callable[[], Mapping[str, T]],
        assign: Callable[[str, Any], object],
        remove: Callable[[Collection[str]], object],
    ) -> None:
        """`remove` takes all of the names out of the graph, or raises and takes none."""
        self._read, self._assign, self._remove = read, assign, remove
        self._refresh()

    def __setitem__(self, name: str, entry: Any) -> None:
        self.update({name: entry})

    def update(self, entries: Any = (), /, **named: Any) -> None:
        try:
            for name, entry in dict(entries, **named).items():
                self._assign(name, entry)
        finally:
            self._refresh()

    def setdefault(self, name: str, default: Any = None, /) -> Any:
        if name not in self._refresh():
            self[name] = default
        return self[name]

    def __ior__(self, entries: Any) -> Self:  # type: ignore[override, misc]
        self.update(entries)
        return self

    def __delitem__(self, name: str) -> None:
        self.pop(name)

    def pop(self, name: str, /, *default: Any) -> Any:
        if name in self._refresh():
            self._remove([name])
        return super().pop(name, *default)

    def popitem(self) -> tuple[str, T]:
        name, entry = dict(self._read()).popitem()
        del self[name]
        return name, entry

    def clear(self) -> None:
        self.replace({})

    def replace(self, entries: Mapping[str, Any]) -> None:
        self._remove(self._read().keys() - entries.keys())
        self.update(entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _refresh(self) -> Self:
        """The graph may have changed by another way, and holds an entry in a form of its own."""
        super().clear()
        super().update(self._read())
        return self
