"""The ways in which models write JSON's values, as data. A grammar and a parser are both derived from one."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal, Self

NOT_BARE = r"""\x00-\x20"'<>=:,(){}\[\]\\"""
"""A class of the characters that no name without quotes has, except that a listed one may have spaces inside."""
NOT_RAW = r"\x00-\x08\x0b\x0c\x0e-\x1f"
"""Some of these stand for a model's marker tokens."""

_IS_BARE = re.compile(f"[^{NOT_BARE}]+( [^{NOT_BARE}]+)*").fullmatch
_IS_NOT_RAW = re.compile(f"[{NOT_RAW}]").search
WORDS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


@dataclass(frozen=True)
class Quotes:
    """One way to write a string."""

    open: str
    close: str
    inside: Literal["escaped", "raw", "bare"] = "escaped"

    def escaped(self, text: str) -> str:
        text = json.dumps(text, ensure_ascii=False)[1:-1]
        return text if self.close == '"' else text.replace('\\"', '"').replace(self.close, "\\" + self.close)

    def write(self, text: str) -> str:
        return self.open + (self.escaped(text) if self.inside == "escaped" else text) + self.close

    def can_write(self, text: str) -> bool:
        if self.inside == "raw":
            return not (_IS_NOT_RAW(text) or self.close in text)
        return self.inside == "escaped" or bool(_IS_BARE(text))


DOUBLE, SINGLE, BARE = Quotes('"', '"'), Quotes("'", "'"), Quotes("", "", "bare")


@dataclass(frozen=True)
class Members:
    """One way to write an object."""

    open: str = "{"
    before: str = ""
    """Each name."""
    colon: str = ": "
    after: str = ""
    """Each value. If there is such a text, a string is raw and has no quotes."""
    comma: str = ", "
    close: str = "}"
    has_bare_names: bool = False


@dataclass(frozen=True)
class Notation:
    """Where it has several ways to write something, the first is the usual one."""

    quotes: tuple[Quotes, ...] = (DOUBLE,)
    words: tuple[str, ...] = ("true", "false", "null")
    inner: Members = field(default_factory=Members)
    outer: Members = field(default_factory=Members)
    """Of the arguments themselves."""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Self:
        quotes = tuple(Quotes(**each) for each in data["quotes"])
        return cls(quotes, tuple(data["words"]), Members(**data["inner"]), Members(**data["outer"]))

    def name_quotes(self, members: Members) -> tuple[Quotes, ...]:
        return (BARE,) * members.has_bare_names + self.quotes

    def write(self, value: Any, members: Members | None = None) -> str:
        if isinstance(value, list):
            return f"[{self.inner.comma.join(map(self.write, value))}]"
        if not isinstance(value, dict):
            return next(iter(scalars(value, self.quotes, self.words)), None) or self.quotes[0].write(value)
        members, written = members or self.inner, []
        for name, item in value.items():
            key = next(iter(scalars(name, self.name_quotes(members))), name)
            text = item if members.after and isinstance(item, str) else self.write(item)
            written.append(members.before + key + members.colon + text + members.after)
        return members.open + members.comma.join(written) + members.close


JSON = Notation()


def scalars(value: Any, quotes: tuple[Quotes, ...], words: tuple[str, ...] = ()) -> list[str]:
    """All the ways to write it."""
    if isinstance(value, str):
        return [each.write(value) for each in quotes if each.can_write(value)]
    if value is None or isinstance(value, bool):
        return [word for word in words if WORDS[word] is value]
    return [json.dumps(value)]
