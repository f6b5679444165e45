"""What a graph's `inputs`, `constants` and `outputs` are, so that `g.constants["w"] = new` is not lost."""

from collections.abc import Callable, Mapping
from typing import Any, Self


class WriteThrough(dict[str, Any]):
    """A copy of some of a graph's entries that passes assignments on to it. Removals and further copies stay apart."""

    def __init__(self, entries: Mapping[str, Any], assign: Callable[[str, Any], object]) -> None:
        super().__init__(entries)
        self._assign = assign

    def __setitem__(self, name: str, entry: Any) -> None:
        self._assign(name, entry)
        super().__setitem__(name, entry)

    def update(self, entries: Any = (), /, **named: Any) -> None:
        for name, entry in dict(entries, **named).items():
            self[name] = entry

    def setdefault(self, name: str, default: Any = None, /) -> Any:
        if name not in self:
            self[name] = default
        return self[name]

    def __ior__(self, entries: Any) -> Self:  # type: ignore[override, misc]
        self.update(entries)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
