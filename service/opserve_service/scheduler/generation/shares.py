"""Fair shares of the generator: equal among callers, then among a caller's models, then among its requests for one."""

from collections import Counter
from collections.abc import Iterable

from .sequences import Generation, Sequence


class Shares:
    """Counts the running sequences of each party."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        self._counts = Counter(party for sequence in running for party in sequence.generation.parties)

    def change(self, generation: Generation, by: int) -> None:
        for party in generation.parties:
            self._counts[party] += by

    def rank(self, sequence: Sequence) -> tuple[int, ...]:
        """The lowest is the first to start, and the highest the first to give way."""
        return *map(self._counts.__getitem__, sequence.generation.parties), sequence.arrival

    def lead(self, first: Generation, second: Generation) -> int:
        """How many more sequences the first's party runs than the second's, where their parties first differ."""
        parties = zip(first.parties, second.parties, strict=True)
        return next((self._counts[one] - self._counts[other] for one, other in parties if one != other), 0)
