"""From a call's arguments, in a model's notation, to JSON as they come."""

import json
import re
from collections.abc import Callable, Mapping, Sequence

from ..grammars.translation.calls import NUMERALS
from ..grammars.translation.notations import WORDS, Members, Notation, Quotes

_NUMERAL = re.compile(r"[-+.0-9eE]*").match
_ESCAPED = re.compile(r"""(?:[^"'\\]+|\\[^'])*""").match


class ArgumentsReader:
    """It trusts the grammar for what a value means. Each step reads a little, and says whether it could."""

    def __init__(self, notation: Notation, types: Mapping[str, Sequence[str]]) -> None:
        """`types` are the grammar's."""
        self._notation, self._types = notation, types
        self._step: Callable[[], bool] = self._begin
        self._open: list[Members | None] = []  # None is an array
        self._quotes = notation.quotes[0]
        self._json: list[str] = []
        self._name: list[str] = []
        self._is_in_name = self._has_members = self.is_done = False
        self.is_malformed = False
        """No grammar allows the text."""
        self.rest = ""
        """What is not read yet, and at the end what follows the arguments."""

    @property
    def quote(self) -> str:
        """What would close a string of an array here."""
        return (self._quotes if self._quotes in self._notation.quotes else self._notation.quotes[0]).close

    def read(self, text: str) -> str:
        """More of the JSON, which never gets its last brace."""
        self.rest += text
        while not (self.is_done or self.is_malformed) and self._step():
            pass
        written, self._json = "".join(self._json), []
        return written

    def _take(self, *texts: str) -> str | None:
        """The one that comes next, or the empty text. None if it is too early to tell."""
        for text in filter(None, texts):
            if self.rest.startswith(text):
                self.rest = self.rest[len(text) :]
                return text
        return None if any(text.startswith(self.rest) for text in texts) else ""

    def _expect(self, text: str) -> bool:
        found = text and self._take(text)
        self.is_malformed = found not in (None, text)
        return found == text

    def _go(self, step: Callable[[], bool], written: str = "") -> bool:
        self._step = step
        (self._name if self._is_in_name else self._json).append(written)
        return True

    def _begin(self) -> bool:
        if not self._expect(self._notation.outer.open):
            return False
        self._open.append(self._notation.outer)
        return self._go(self._member, "{")

    def _close(self, bracket: str) -> bool:
        self._open.pop()
        self.is_done = not self._open
        return self.is_done or self._go(self._after_value, bracket)

    @property
    def _members(self) -> Members:
        assert self._open[-1]
        return self._open[-1]

    def _member(self) -> bool:
        members = self._members
        if (found := self._take(members.close, members.before)) is None:
            return False
        if found == members.close:
            return self._close("}")
        self._json.append(", " if self._has_members and not members.comma else "")
        self._has_members, self._is_in_name, self._name = True, True, []
        return self._go(self._start_of_name)

    def _start_of_name(self) -> bool:
        found = self._take(*(quotes.open for quotes in self._notation.quotes))
        return found is not None and (self._open_string(found) if found else self._go(self._bare_name))

    def _bare_name(self) -> bool:
        if (end := self.rest.find(self._members.colon[0])) < 0:
            return False
        name, self.rest = self.rest[:end], self.rest[end:]
        return self._go(self._colon, json.dumps(name, ensure_ascii=False))

    def _colon(self) -> bool:
        if not self._expect(self._members.colon):
            return False
        self._is_in_name = False
        return self._go(self._raw_value if self._members.after else self._value, "".join(self._name) + ": ")

    def _raw_value(self) -> bool:
        """It is a string unless it reads as another type that its parameter can have."""
        kinds, end = self._types.get("".join(self._name)) or self._types.get("") or ["string"], self._members.after
        if not self.rest:
            return False
        if "string" not in kinds or {"[": "array", "{": "object"}.get(self.rest[0]) in kinds:
            return self._go(self._value)
        words = [word for word, value in WORDS.items() if ("null" if value is None else "boolean") in kinds]
        numeral = self.rest[: _span(_NUMERAL(self.rest))]
        if any(re.fullmatch(NUMERALS[kind], numeral) for kind in kinds if kind in NUMERALS):
            words.append(numeral)
        if any(self.rest.startswith(word + end) for word in words):
            return self._go(self._value)
        may_be_number = numeral == self.rest and any(kind in NUMERALS for kind in kinds)
        if may_be_number or any((word + end).startswith(self.rest) for word in words):
            return False
        self._quotes = Quotes("", end, "raw")
        return self._go(self._string, '"')

    def _value(self) -> bool:
        quotes = (each.open for each in self._notation.quotes)
        if (found := self._take(*quotes, *WORDS, "{", "[", "]" if self._open[-1] is None else "")) is None:
            return False
        if found == "]":
            return self._close("]")
        if found in ("{", "["):
            self._open.append(self._notation.inner if found == "{" else None)
            return self._go(self._member if found == "{" else self._value, found)
        if found in WORDS:
            return self._go(self._after_value, json.dumps(WORDS[found]))
        return self._open_string(found) if found else self._go(self._number)

    def _number(self) -> bool:
        end = _span(_NUMERAL(self.rest))
        self._json.append(self.rest[:end])
        self.rest = self.rest[end:]
        return bool(self.rest) and self._go(self._after_value)

    def _open_string(self, quote: str) -> bool:
        self._quotes = next(quotes for quotes in self._notation.quotes if quotes.open == quote)
        return self._go(self._string, '"')

    def _string(self) -> bool:
        close = self._quotes.close
        if self._quotes.inside == "raw":
            if (end := self.rest.find(close)) < 0:
                end = len(self.rest) - overlap(self.rest, close)
            text = json.dumps(self.rest[:end], ensure_ascii=False)[1:-1]
        else:
            text = self.rest[: (end := _span(_ESCAPED(self.rest)))]
        self.rest = self.rest[end:]
        self._go(self._string, text)
        if self._take(close):
            after = self._after_value if self._quotes.open else self._member
            return self._go(self._colon if self._is_in_name else after, '"')
        quote = self._quotes.inside == "escaped" and self._take('"', "'", "\\'")
        return bool(quote) and self._go(self._string, '\\"' if quote == '"' else "'")

    def _after_value(self) -> bool:
        if (members := self._open[-1]) and members.after:
            return self._expect(members.after) and self._go(self._member)
        close = members.close if members else "]"
        found = self._take((members or self._notation.inner).comma, close)
        self.is_malformed = found == ""
        if found == close:
            return self._close("}" if members else "]")
        return bool(found) and self._go(self._member if members else self._value, ", ")


def overlap(text: str, marker: str) -> int:
    """The length of the longest end of the text that is a start of the marker, and not all of it."""
    at = max(len(text) - len(marker), -1)
    while (at := text.find(marker[0], at + 1)) >= 0:
        if marker.startswith(text[at:]):
            return len(text) - at
    return 0


def _span(found: re.Match[str] | None) -> int:
    return found.end() if found else 0
