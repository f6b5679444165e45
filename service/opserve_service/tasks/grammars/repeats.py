"""Keeps an array with `uniqueItems` from repeating an item, which no grammar can do for all values."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

_QUOTE, _BACKSLASH, _COMMA, _COLON = b'"\\,:'
# An item that this many earlier ones start like is far from being one of them.
_MAX_RIVALS = 64


@dataclass
class _Container:
    outlines: list[dict[str, Any]]
    is_array: bool
    start: int
    """Where its current item, name or value begins, with the space before it."""
    name: str = ""
    count: int = 0
    seen: list[bytes] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.is_set = self.is_array and {outline["is_set"] for outline in self.outlines} - {None} == {True}

    def parts(self) -> set[int]:
        step = str(self.count) if self.is_array else self.name
        tables = (outline["items" if self.is_array else "properties"] for outline in self.outlines)
        return {part for table in tables for part in table.get(step) or table.get("", ())}


class Repeats:
    """It follows a text that is known to be JSON. `outlines` are the translator's."""

    def __init__(self, outlines: list[dict[str, Any]]) -> None:
        self._outlines = outlines
        self._text = bytearray()
        self._open: list[_Container] = []
        self._is_quoted = self._is_escaped = False

    def add(self, spelling: bytes) -> None:
        for byte in spelling:
            self._text.append(byte)
            if self._is_escaped or byte == _BACKSLASH:
                self._is_escaped = not self._is_escaped
            elif byte == _QUOTE:
                self._is_quoted = not self._is_quoted
            elif not self._is_quoted:
                self._add_mark(byte)

    def _add_mark(self, byte: int) -> None:
        if byte in b"[{":
            outlines = [self._outlines[part] for part in (self._open[-1].parts() if self._open else [0])]
            self._open.append(_Container(outlines, byte in b"[", len(self._text)))
        elif byte in b"]}":
            self._open.pop()
        elif byte in (_COMMA, _COLON):
            inner = self._open[-1]
            if byte == _COLON:
                inner.name = self._text[inner.start : -1].lstrip().decode()
            elif inner.is_set:
                insort(inner.seen, b" " + self._text[inner.start : -1].lstrip())
            inner.start, inner.count = len(self._text), inner.count + 1

    def endings(self) -> Iterator[bytes]:
        """Texts that would make a repeat of the item that is being written."""
        for container in self._open:
            if container.seen:
                written = bytes(self._text[container.start :])
                first = bisect_left(container.seen, written)
                for item in container.seen[first : first + _MAX_RIVALS]:
                    if item.startswith(written):
                        rest = item[len(written) :]
                        yield from (rest + b",", rest + b"]") if item[-1:].isdigit() else filter(None, [rest])
