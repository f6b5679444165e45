"""A grammar in llguidance's dialect of Lark."""

import heapq
import json
from collections import defaultdict
from typing import NamedTuple

# Where the text is forced, llguidance gives it the tokens that the model was trained on. To do so it reads ahead
# to the end of that text for every token, so this is only for grammars that force little.
_MAX_FORCED_BYTES = 4096


class Times(NamedTuple):
    symbol: str
    least: int
    most: int | None


class Production(NamedTuple):
    parts: list[Times]
    condition: str


class Lark:
    """A rule may be used before it is defined. Whatever can match no text is left out, as it would be a dead end."""

    def __init__(self) -> None:
        self._terminals: dict[str, str] = {}
        self._lengths: dict[str, int] = {}
        self._rules: dict[str, list[Production]] = {}

    def terminal(self, definition: str, length: int = 1) -> str:
        """`length` is the most text that it may force."""
        letter = "t" if definition.startswith("%json") else "T"
        name = self._terminals.setdefault(definition, f"{letter}{len(self._terminals)}")
        self._lengths[name] = length
        return name

    def literal(self, text: str) -> str:
        """The empty one is no symbol, and is left out of productions."""
        return text and self.terminal(json.dumps(text), len(text.encode()))

    def rule(self, has_parameter: bool = False) -> str:
        name = f"r{len(self._rules)}" + "::_" * has_parameter
        self._rules[name] = []
        return name

    def add(self, rule: str, *parts: str | Times, condition: str = "") -> str:
        counted = [Times(part, 1, 1) if isinstance(part, str) else part for part in parts]
        self._rules[rule].append(Production([part for part in counted if part.symbol and part.most != 0], condition))
        return rule

    def clear(self, rule: str) -> None:
        self._rules[rule].clear()

    def usable(self) -> set[str]:
        """The symbols that match some text."""
        return set(self._shortest_texts()[0])

    def text(self, start: str) -> str | None:
        """None if it matches nothing."""
        lengths, longest = self._shortest_texts()
        if start not in lengths:
            return None
        lines = [f"%llguidance {json.dumps({'no_forcing': longest > _MAX_FORCED_BYTES})}", f"start: {start}"]
        lines += [f"{name}: {definition}" for definition, name in self._terminals.items()]
        for rule, productions in self._rules.items():
            usable = [each for each in productions if all(_key(part) in lengths for part in each.parts)]
            if usable:
                lines.append(f"{rule}: " + " | ".join(map(_written, usable)))
        return "\n".join(lines) + "\n"

    def _shortest_texts(self) -> tuple[dict[str, int], int]:
        """By symbol, and the longest of any production's. It is Dijkstra's algorithm, as Knuth made it for grammars."""
        users = defaultdict(list)
        for rule, productions in self._rules.items():
            for production in productions:
                unknown = set(map(_key, production.parts))
                for symbol in unknown:
                    users[symbol].append((rule, production, unknown))
        heap = sorted((length, name) for name, length in self._lengths.items())
        lengths, longest = {}, 0
        while heap:
            length, symbol = heapq.heappop(heap)
            longest = max(longest, length)
            if symbol in lengths:
                continue
            lengths[symbol] = length
            for rule, production, unknown in users[symbol]:
                unknown.remove(symbol)
                if not unknown:
                    length = sum(lengths[_key(part)] * part.least for part in production.parts)
                    heapq.heappush(heap, (length, rule.partition("::")[0]))
        return lengths, longest


def _key(part: Times) -> str:
    return part.symbol.partition("::")[0]


def _written(production: Production) -> str:
    parts = [
        symbol if least == most == 1 else f"{symbol}{{{least},{'' if most is None else most}}}"
        for symbol, least, most in production.parts
    ]
    return " ".join(parts) + (f" %if {production.condition}" if production.condition else "")
