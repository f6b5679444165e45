"""Reads a regular expression, in ECMAScript's syntax with the usual additions of Python and Rust."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import jsonschema_rs

ASCII = frozenset(map(chr, range(128)))


class Chars(NamedTuple):
    source: str
    """A class in the syntax of Rust's regex."""
    ascii: frozenset[str]
    ignores_case: bool = False

    def __invert__(self) -> "Chars":
        return Chars(f"[^{self.source}]", ASCII - self.ascii, self.ignores_case)


@dataclass
class Group:
    branches: list[list["Node"]]


@dataclass
class Repeat:
    node: "Node"
    least: int
    most: int | None


@dataclass
class Look:
    group: Group
    is_behind: bool
    is_negative: bool


Node = Chars | Group | Repeat | Look | str
"""A string is an anchor: `^`, `$`, `b` or `B`."""


class Unsupported(Exception):
    """No grammar can follow the pattern, as with a back-reference."""


def span(first: str, last: str) -> Chars:
    source = rf"[\x{{{ord(first):x}}}-\x{{{ord(last):x}}}]"
    return Chars(source, frozenset(map(chr, range(ord(first), min(ord(last) + 1, 128)))))


def union(*parts: Chars) -> Chars:
    return Chars(f"[{''.join(part.source for part in parts)}]", frozenset().union(*(part.ascii for part in parts)))


def _spans(*pairs: str) -> Chars:
    return union(*(span(pair[0], pair[-1]) for pair in pairs))


ANY = span("\0", "\U0010ffff")
WORD = _spans("09", "AZ", "_", "az")
_SPACE = _spans("\t\r", " ", "\xa0", "\u1680", "\u2000\u200a", "\u2028\u2029", "\u202f", "\u205f", "\u3000", "\ufeff")
_DOT = ~_spans("\n", "\r", "\u2028\u2029")
_CLASSES = {"d": _spans("09"), "w": WORD, "s": _SPACE}
_CONTROLS = dict(zip("tnvfr0b", "\t\n\v\f\r\0\b", strict=True))
_ANCHORS = {"^": "^", r"\A": "^", "$": "$", r"\Z": "$", r"\z": "$", r"\b": "b", r"\B": "B"}
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Reader:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._at = pattern, 0

    def _take(self, form: str) -> re.Match[str] | None:
        if found := re.compile(form, re.DOTALL).match(self._pattern, self._at):
            self._at = found.end()
        return found

    def group(self, flags: str = "") -> Group:
        branches: list[list[Node]] = [[]]
        while not self._take(r"\)|\Z"):
            if self._take(r"\|"):
                branches.append([])
            elif found := self._take(r"\(\?([ismu]+)\)"):
                flags += found[1]
            else:
                branches[-1].append(self._repeated(self._atom(flags)))
        return Group(branches)

    def _repeated(self, node: Node) -> Node:
        if found := self._take(r"([*+?])\??"):
            return Repeat(node, *_COUNTS[found[1]])
        if found := self._take(r"\{([0-9]+)(,?)([0-9]*)\}\??"):
            return Repeat(node, int(found[1]), int(found[3]) if found[3] else None if found[2] else int(found[1]))
        return node

    def _atom(self, flags: str) -> Node:
        if found := self._take(r"[$^]|\\[AZzbB]"):
            return _ANCHORS[found[0]]
        if found := self._take(r"\(\?(<?)([=!])"):
            return Look(self.group(flags), found[1] == "<", found[2] == "!")
        if found := self._take(r"\((?:\?([ismu]*):|\?P?<\w+>|(?!\?))"):
            return self.group(flags + (found[1] or ""))
        if self._take(r"[(*+?]"):
            raise Unsupported
        if self._take(r"\."):
            return ANY if "s" in flags else _DOT
        if found := self._take(r"\[(\^?)"):
            chars = self._class()
            return (~chars if found[1] else chars)._replace(ignores_case="i" in flags)
        char = self._char()
        return (span(char, char) if isinstance(char, str) else char)._replace(ignores_case="i" in flags)

    def _class(self) -> Chars:
        parts = []
        while not self._take(r"\]"):
            if self._take(r"\[:\^?\w+:\]"):
                raise Unsupported
            first = last = self._char()
            if isinstance(first, str) and self._take(r"-(?!\]|\\[dwsDWSpP])"):
                last = self._char()
            parts.append(span(first, str(last)) if isinstance(first, str) else first)
        return union(*parts) if parts else ~ANY

    def _char(self) -> str | Chars:
        if found := self._take(r"\\([dwsDWS])"):
            return _CLASSES[found[1]] if found[1].islower() else ~_CLASSES[found[1].lower()]
        if found := self._take(r"\\([pP])(\{[\w=]+\}|[A-Z])"):
            chars = Chars(rf"[\p{found[2]}]", _ascii_with(found[2]))
            return chars if found[1] == "p" else ~chars
        if found := self._take(r"(?i:\\u(d[89ab]..)\\u(d[c-f]..))"):
            return bytes.fromhex(found[1] + found[2]).decode("utf-16-be")
        if found := self._take(r"\\(?:[xu]\{(\w+)\}|x(\w{2})|u(\w{4}))"):
            return chr(int(found[1] or found[2] or found[3], 16))
        if found := self._take(r"\\([tnvfr0b])"):
            return _CONTROLS[found[1]]
        if found := self._take(r"\\([^a-zA-Z0-9])|([^\\])"):
            return found[1] or found[2]
        raise Unsupported


def _ascii_with(unicode_property: str) -> frozenset[str]:
    validator = jsonschema_rs.validator_for({"pattern": rf"\p{unicode_property}"})
    return frozenset(filter(validator.is_valid, ASCII))
