"""One sequence's guesses at its next tokens, and how often each kind has been right."""

from collections.abc import Sequence
from typing import NamedTuple

# Each kind of guess, with its chance of being right before a sequence has shown anything. A repeat goes by the length
# of its match, and a draft model's guess by how sure that model is. "draft" is any of the latter.
_PRIORS = {
    "forced": 0.95,
    "short repeat": 0.3,
    "repeat": 0.55,
    "long repeat": 0.85,
    "draft": 0.72,
    "doubtful draft": 0.45,
    "likely draft": 0.75,
    "sure draft": 0.95,
}
_REPEATS = {2: "short repeat", 4: "repeat", 8: "long repeat"}
_DRAFTS = {0.0: "doubtful draft", 0.4: "likely draft", 0.8: "sure draft"}
_PRIOR_WEIGHT = 4
_MEMORY = 0.97  # of what was seen, from one step to the next; so a kind that has failed is tried again later


class Guess(NamedTuple):
    token: int
    kind: str
    reach: float
    """The chance that it and all before it are right."""


class Guesser:
    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._tokens, self._text = tokens, ""  # a character for each token, as strings are quick to search
        self._seen: dict[str, tuple[float, float]] = {}  # hits and tries
        self.guesses: list[Guess] = []

    def chance(self, kind: str) -> float:
        hits, tries = self._seen.get(kind, (0, 0))
        return (hits + _PRIOR_WEIGHT * _PRIORS[kind]) / (tries + _PRIOR_WEIGHT)

    @property
    def reach(self) -> float:
        return self.guesses[-1].reach if self.guesses else 1

    def _add(self, token: int, kind: str) -> None:
        self.guesses.append(Guess(token, kind, self.reach * self.chance(kind)))

    def add_drafted(self, token: int, confidence: float) -> None:
        self._add(token, _DRAFTS[max(least for least in _DRAFTS if least <= confidence)])

    def start(self, forced: Sequence[int], most: int) -> None:
        """Guesses what a grammar forces, and then what followed the text's end the last time that it came."""
        self.guesses = []
        for token in forced[:most]:
            self._add(token, "forced")
        self._text += "".join(map(chr, self._tokens[len(self._text) :]))
        text = self._text + "".join(map(chr, forced))
        end = matched = 0
        for length in _REPEATS:
            if (found := text.rfind(text[-length:], 0, (end or len(text) - 1))) < 0:
                break
            end, matched = found + length, length
        while matched and len(self.guesses) < most:
            text += text[end]
            self._add(ord(text[-1]), _REPEATS[max(length for length in _REPEATS if length <= matched)])
            end, matched = end + 1, matched + 1

    def learn(self, sampled: Sequence[int]) -> None:
        """The first guess that the step did not take is judged too, since its token has come."""
        self._seen = {kind: (_MEMORY * hits, _MEMORY * tries) for kind, (hits, tries) in self._seen.items()}
        for guess, token in zip(self.guesses, sampled, strict=False):
            for kind in (guess.kind, "draft") if guess.kind in _DRAFTS.values() else (guess.kind,):
                hits, tries = self._seen.get(kind, (0, 0))
                self._seen[kind] = hits + (guess.token == token), tries + 1
        self.guesses = []
