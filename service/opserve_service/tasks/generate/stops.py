"""Finds a request's stop strings in its texts as they grow, in time that is linear in both (Aho-Corasick)."""

import re
from collections import deque
from collections.abc import Iterable, Mapping

from opserve.context import checked, current_context

# Halves of surrogate pairs, which no decoded text holds.
FIRST_FREE_SYMBOL = 0xDFE0
_SYMBOLS = range(0xD800, FIRST_FREE_SYMBOL)
_BYTES_A_STATE = 400


class StopStrings:
    """A state is the longest end of the text so far with which a stop string begins. State 0 is the empty one."""

    def __init__(self, asked: Iterable[str], own: Iterable[str], special: Mapping[int, str]) -> None:
        """Special tokens spell nothing, so each that a stop string names is watched for as a symbol of its own."""
        stops = {stop: "" for stop in own if stop} | {stop: stop for stop in asked if stop}
        self.names = stops
        """By what is watched for, the caller's string. The model's own have none."""
        together = "".join(stops)
        named = [token for token, name in special.items() if name in together] if stops else []
        self.symbols = dict(zip(named, map(chr, _SYMBOLS), strict=False))
        self._erased = dict.fromkeys(map(ord, self.symbols.values()))
        if by_name := {special[token]: symbol for token, symbol in self.symbols.items()}:
            names = re.compile("|".join(map(re.escape, sorted(by_name, key=len, reverse=True))))
            stops |= {names.sub(lambda name: by_name[name[0]], stop): stops[stop] for stop in stops}
        current_context().reserve(_BYTES_A_STATE * sum(map(len, stops)))
        self._next: list[dict[str, int]] = [{}]
        self._depth = [0]
        self._matched = [0]  # the length of the longest stop string with which each state ends
        for stop in checked(stops):
            self._add(stop)
        self._fallback = [0] * len(self._next)  # the longest shorter state with which each ends
        self._link()

    def __bool__(self) -> bool:
        return len(self._next) > 1

    def without_symbols(self, text: str) -> str:
        return text.translate(self._erased) if self._erased else text

    def read(self, state: int, text: str) -> tuple[int, int, bool]:
        """The state after the text, how many last characters are or may be a stop string's, and whether one is."""
        stopped = 0
        for at, letter in enumerate(text, 1):
            state = self._follow(state, letter)
            if length := self._matched[state]:
                stopped = max(stopped, length + len(text) - at)
        return state, stopped or self._depth[state], bool(stopped)

    def _add(self, stop: str) -> None:
        state = 0
        for depth, letter in enumerate(stop, 1):
            if (state := self._next[state].setdefault(letter, len(self._next))) == len(self._next):
                self._next.append({})
                self._depth.append(depth)
                self._matched.append(0)
        self._matched[state] = len(stop)

    def _link(self) -> None:
        parents = deque(self._next[0].values())
        while parents:
            for letter, state in self._next[parent := parents.popleft()].items():
                self._fallback[state] = shorter = self._follow(self._fallback[parent], letter)
                self._matched[state] = self._matched[state] or self._matched[shorter]
                parents.append(state)

    def _follow(self, state: int, letter: str) -> int:
        while state and letter not in self._next[state]:
            state = self._fallback[state]
        return self._next[state].get(letter, 0)


class StopWatcher:
    """One text's. It gives out what is certain to be no part of a stop string."""

    def __init__(self, stops: StopStrings) -> None:
        self._stops, self._state, self._held = stops, 0, ""
        self.met: str | None = None
        """The name of the stop string that has ended the text."""

    def add(self, new: str) -> str:
        if not self._stops:
            return new
        text = self._held + new
        self._state, undecided, has_stopped = self._stops.read(self._state, new)
        certain = len(text) - undecided
        self._held = text[certain:]
        if has_stopped:
            self.met = self._stops.names[min(filter(self._held.startswith, self._stops.names), key=len)]
        return self._stops.without_symbols(text[:certain])

    def end(self) -> str:
        """What is left once no more text follows."""
        held, self._held = self._held, ""
        return "" if self.met is not None else self._stops.without_symbols(held)
