"""A string's pattern, as a terminal for what stands between its quotes. Each character has one spelling."""

import re
from functools import lru_cache
from typing import NamedTuple

from .notations import NOT_BARE, NOT_RAW, Quotes
from .regexes import ANY, WORD, Chars, Group, Look, Node, Reader, Repeat, Unsupported


def spelled(chars: Chars, quotes: Quotes) -> str:
    barred = {"escaped": rf"{quotes.close}\\\x00-\x1f", "raw": NOT_RAW, "bare": NOT_BARE}[quotes.inside]
    plain = rf"[{chars.source}&&[^{barred}]]"
    plain = f"(?i:{plain})" if chars.ignores_case else plain
    escaped = [*map(chr, range(32)), quotes.close, "\\"] if quotes.inside == "escaped" else []
    escapes = "|".join(re.escape(quotes.escaped(char)[1:]) for char in escaped if char in chars.ascii)
    return rf"(?:{plain}|\\(?:{escapes}))" if escapes else plain


@lru_cache(16)
def any_char(quotes: Quotes) -> str:
    return spelled(ANY, quotes)


@lru_cache(16)
def raw_text(quotes: Quotes) -> str:
    """Any text without the closing one. llguidance makes masks far faster from a repeat than from a complement."""
    first, *others = (rf"\x{{{ord(char):x}}}" for char in quotes.close)
    if re.search(f"[{NOT_RAW}]", quotes.close):
        return f"/[^{NOT_RAW}]*/"
    if first in others or not others:
        return f"(/[^{NOT_RAW}]*/ & ~/(?s:.*){first}{''.join(others)}(?s:.*)/)"
    run, astray = f"[^{NOT_RAW}{first}]*", ""
    for char in reversed(others):
        astray = f"(?:[^{NOT_RAW}{first}{char}]{run}{astray and '|' + char + astray})?"
    return f"/{run}(?:{first}{astray})*/"


_END = '""'
_WORD = Group([[Chars(r"[\w]", WORD.ascii)]])  # to the validator, as to Python, a word's boundary knows all letters
_WORD_NEXT, _NO_WORD_NEXT = (Look(_WORD, False, is_negative) for is_negative in (False, True))


class Pattern(NamedTuple):
    terminal: str
    shortest: int
    is_exact: bool
    """Otherwise the terminal has strings too many or too few, and its complement says nothing."""
    is_intricate: bool
    """Whether a text can be at many places in it at once, which may be too costly to follow."""


@lru_cache(256)
def translate_pattern(pattern: str, quotes: Quotes) -> Pattern | None:
    try:
        group = Reader(pattern).group()
    except Unsupported:
        return None
    is_intricate = any(branch[:1] != ["^"] for branch in group.branches) or _is_intricate(group, False)
    writer = _Writer(quotes)
    return Pattern(writer.search(group), _shortest(group), writer.is_exact, is_intricate)


class _Writer:
    """An assertion is about all that follows it, so each part is written together with its `tail`."""

    def __init__(self, quotes: Quotes) -> None:
        self._quotes, self._rest = quotes, f"/{any_char(quotes)}*/"
        self.is_exact = True

    def search(self, group: Group) -> str:
        return _either([self._search(branch) for branch in group.branches])

    def _search(self, nodes: list[Node]) -> str:
        match nodes:
            case ["^", *_, Group(branches)] if len({branch[-1:] == ["$"] for branch in branches}) == 2:
                # pydantic's Decimal anchors only one branch, and so matches any text that it was not meant to.
                self.is_exact = False
                return self._sequence(nodes, _END, True)
            case ["^", *_]:
                return self._sequence(nodes, self._rest, True)
            case [Group(branches) as group, *rest] if _asserts(group):
                return _either([self._search(branch + rest) for branch in branches])
            case ["b", *rest]:
                starts, ends = (Look(_WORD, True, is_negative) for is_negative in (True, False))
                return _either([self._search([starts, _WORD_NEXT, *rest]), self._search([ends, _NO_WORD_NEXT, *rest])])
            case [Look(behind, True, is_negative), *rest] if not _asserts(behind):
                before = f"/{any_char(self._quotes)}*{self._regex(behind)}/"
                before = f"({self._rest} & ~{before})" if is_negative else before
                return f"{before} {self._sequence(rest, self._rest, False)}"
        # Text may come before and after a match, so more than the least of a repeat there changes nothing.
        for at in (0, -1) if nodes else ():
            if isinstance(end := nodes[at], Repeat):
                nodes[at] = Repeat(end.node, end.least, end.least)
        return f"{self._rest} {self._sequence(nodes, self._rest, False)}"

    def _sequence(self, nodes: list[Node], tail: str, is_start: bool) -> str:
        at = next((at for at, node in enumerate(nodes) if _asserts(node)), len(nodes))
        plain = f"/{''.join(map(self._regex, nodes[:at]))}/ " if at else ""
        if at == len(nodes):
            return plain + tail
        node, is_start = nodes[at], is_start and not at
        if node in ("b", "B") and (after_word := False if is_start else _ends_in_word(nodes[:at])) is not None:
            node = _NO_WORD_NEXT if after_word == (node == "b") else _WORD_NEXT
        tail = self._sequence(nodes[at + 1 :], tail, is_start and not isinstance(node, Group | Repeat))
        return plain + self._assertion(node, tail, is_start)

    def _assertion(self, node: Node, tail: str, is_start: bool) -> str:
        match node:
            case "^" if is_start:
                return tail
            case "$":
                return _END if tail in (self._rest, _END) else f"({_END} & {tail})"
            case Group(branches):
                return _either([self._sequence(branch, tail, is_start) for branch in branches])
            case Repeat(inner, 0, 1):
                return _either([self._sequence([inner], tail, is_start), tail])
            case Look(group, False, is_negative):
                writer = _Writer(self._quotes)
                ahead = writer._assertion(group, self._rest, is_start)
                self.is_exact &= writer.is_exact
                if writer.is_exact or not is_negative:
                    return f"(({tail}) & {'~' * is_negative}{ahead})"
        self.is_exact = False
        return f"/{self._regex(node)}/ {tail}" if isinstance(node, Repeat) else tail

    def _regex(self, node: Node) -> str:
        """It leaves out assertions."""
        match node:
            case Chars():
                return spelled(node, self._quotes)
            case Group(branches):
                return f"(?:{'|'.join(''.join(map(self._regex, branch)) for branch in branches)})"
            case Repeat(inner, least, most):
                return f"(?:{self._regex(inner)}){{{least},{'' if most is None else most}}}"
        return ""


def _either(terminals: list[str]) -> str:
    return f"({' | '.join(terminals)})"


def _asserts(node: Node) -> bool:
    if isinstance(node, Group):
        return any(_asserts(inner) for branch in node.branches for inner in branch)
    return _asserts(node.node) if isinstance(node, Repeat) else not isinstance(node, Chars)


def _is_intricate(node: Node, is_counted: bool) -> bool:
    match node:
        case Group(branches):
            return any(_is_intricate(inner, is_counted) for branch in branches for inner in branch)
        case Repeat(inner, least, most):
            return (is_counted and most is None) or _is_intricate(inner, is_counted or max(least, most or 0) > 1)
    return isinstance(node, Look)


def _shortest(node: Node) -> int:
    match node:
        case Group(branches):  # of the longest branch, which may become the only one
            return max(sum(map(_shortest, branch)) for branch in branches)
        case Repeat(inner, least, _):
            return max(least, 1) * _shortest(inner)
        case Look(group):
            return _shortest(group)
    return isinstance(node, Chars)


def _ends_in_word(nodes: list[Node]) -> bool | None:
    """None if that depends on the text."""
    ends: set[bool | None] = set()
    match nodes:
        case [*_, Chars(ascii=members)]:
            ends = {char in WORD.ascii for char in members}
        case [*before, Group(branches)]:
            ends = {_ends_in_word(before + branch) for branch in branches}
        case [*before, Repeat(inner, least, _)]:
            ends = {_ends_in_word([*before, inner])} | (set() if least else {_ends_in_word(before)})
    return ends.pop() if len(ends) == 1 else None
