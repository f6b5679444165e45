"""Speculative decoding: chooses the guessed tokens that a step computes along with its own.

Every position is sampled as usual, and the logits after a guess are used only if it was the sampled token. Logits do
not depend on a step's other tokens, so nothing can change but the speed. A guess is taken only if it is expected to
give tokens faster than the step does without it, so drafts shrink as they fail and as the steps fill up.
"""

import heapq
from contextlib import suppress
from time import perf_counter
from typing import NamedTuple

from opserve.errors import Invalid, TooLarge
from opserve_engine import Cancel
from opserve_engine.generation import Chunk

from .block_table import BlockTable
from .guesses import Guesser
from .pages import PageAllocator, PagedModel
from .sequences import Sequence
from .step_times import StepTimes

_BEST_CHANCE = 0.9
_MOST_CATCHING_UP = 256  # tokens that the draft model reads in one step
# The draft model reads a prompt only if that takes under this share of the time that the reply has left, judged as if
# it will go on for as long again as it has, and for this many tokens more.
_CATCHING_UP_SHARE, _EXPECTED_TOKENS = 0.3, 16


class DraftModel(NamedTuple):
    paged: PagedModel
    max_tokens: int


class Speculator:
    """One model's. Only the worker's thread uses it."""

    def __init__(self, allocator: PageAllocator, model: PagedModel, draft: DraftModel | None, most: int) -> None:
        self._allocator, self.draft, self._most = allocator, draft, most
        self.times, self._draft_times = (
            StepTimes(model.decoder.bytes_read),
            StepTimes(draft.paged.decoder.bytes_read if draft else lambda tokens: 0),
        )
        self._page_bytes = model.page_bytes

    def guess(self, sequences: list[Sequence], may_draft: bool, cancel: Cancel) -> None:
        """Gives `guesses`, and pages for them, to the sequences of a step in which each computes one token."""
        count, times = len(sequences), self.times
        if not self._most or (times(count + 1) - times(count)) * count > _BEST_CHANCE * times(count):
            return
        guessers = {}
        for sequence in sequences:
            guessers[sequence] = sequence.guesser = sequence.guesser or Guesser(sequence.tokens)
            sequence.guesser.start(sequence.forced(), self._room(sequence))
        spent = 0.0
        if self.draft and may_draft:
            with suppress(Invalid, TooLarge):  # the model itself may well do without
                spent = self._consult(self.draft, guessers, cancel)
        self._choose(guessers, spent)

    def _room(self, sequence: Sequence) -> int:
        return sequence.table.most_guesses(min(self._most, sequence.remaining - 1))

    def _choose(self, guessers: dict[Sequence, Guesser], spent: float) -> None:
        """Takes the likeliest guesses, for as long as each raises the expected tokens a second."""
        rows, expected = len(guessers), float(len(guessers))
        waiting = [(-each.guesses[0].reach, key.arrival, key) for key, each in guessers.items() if each.guesses]
        heapq.heapify(waiting)
        while waiting:
            _, arrival, sequence = heapq.heappop(waiting)
            offered, taken = guessers[sequence].guesses, len(sequence.guesses)
            if (expected + offered[taken].reach) / (spent + self.times(rows + 1)) <= expected / (
                spent + self.times(rows)
            ):
                return
            if missing := sequence.table.missing_bytes(taken + 1):
                if missing > self._allocator.room:
                    continue
                sequence.table.extend(taken + 1)
            sequence.guesses.append(offered[taken].token)
            rows, expected = rows + 1, expected + offered[taken].reach
            if taken + 1 < len(offered):
                heapq.heappush(waiting, (-offered[taken + 1].reach, arrival, sequence))

    def _consult(self, draft: DraftModel, guessers: dict[Sequence, Guesser], cancel: Cancel) -> float:
        """The draft model guesses for the sequences that have nothing likelier. Returns the seconds that this takes."""
        drafting = {
            sequence: guesser
            for sequence, guesser in guessers.items()
            if self._room(sequence) > 0
            and len(sequence.tokens) + self._most <= draft.max_tokens
            and not (guesser.guesses and guesser.guesses[0].reach >= guesser.chance("draft"))
        }
        rows, expected, spent, depth = len(guessers), float(len(guessers)), 0.0, 0
        while drafting:
            chances = {key: (each.reach if depth else 1) * each.chance("draft") for key, each in drafting.items()}
            rate = expected / (spent + self.times(rows))
            least = rate * (self.times(rows + 1) - self.times(rows))
            drafting = {key: each for key, each in drafting.items() if chances[key] > least and depth < self._room(key)}
            seconds = self._draft_times(len(drafting))
            added = seconds + self.times(rows + len(drafting)) - self.times(rows)
            if sum(chances[sequence] for sequence in drafting) <= rate * added:
                break
            drafting = self._draft_step(draft.paged, drafting, depth, cancel)
            rows, spent, depth = rows + len(drafting), spent + seconds, depth + 1
            expected += sum(guesser.reach for guesser in drafting.values())
        return spent

    def _draft_step(
        self, model: PagedModel, drafting: dict[Sequence, Guesser], depth: int, cancel: Cancel
    ) -> dict[Sequence, Guesser]:
        """Returns those that have got a guess. A first step also reads the tokens that the draft model has missed."""
        chunks, budget = {}, _MOST_CATCHING_UP
        for sequence, guesser in drafting.items():
            if (table := self._table(model, sequence, depth)) is None:
                continue
            if depth:
                at = table.filled + depth - 1
                chunks[sequence] = Chunk([guesser.guesses[-1].token], at, table.numbers, is_long=table.is_long)
            elif count := min(len(sequence.tokens) - table.filled, budget):
                budget -= count
                chunks[sequence] = table.chunk(count, [])
        if not chunks:
            return {}
        start = perf_counter()
        rows = iter(model.decoder.bind(self._allocator.cache_of(model), list(chunks.values())).run(cancel))
        guessed = {}
        for sequence, chunk in chunks.items():
            assert sequence.draft_table
            if not depth:
                sequence.draft_table.advance(len(chunk.tokens))
            if chunk.logits:
                guessed[sequence] = guesser = drafting[sequence]
                guesser.guesses, sequence.drafted = guesser.guesses[:depth], depth
                guesser.add_drafted(*sequence.sampler.guess(next(rows), depth))
        self._draft_times.note(sum(len(chunk.tokens) for chunk in chunks.values()), perf_counter() - start)
        return guessed

    def _table(self, model: PagedModel, sequence: Sequence, guesses: int) -> BlockTable | None:
        """The sequence's pages in the draft model's cache, if they are worth making and leave the others room."""
        owner, tokens = sequence.generation.owner, sequence.tokens
        table = sequence.draft_table = sequence.draft_table or BlockTable(self._allocator, model, owner, tokens)
        if table.missing_bytes(guesses) + 2 * self._page_bytes > self._allocator.room:
            return None
        if len(tokens) - table.filled > 1 + self._most:
            table.reuse_prefix()
            ahead = min(sequence.remaining, len(tokens) - sequence.prompt_length + _EXPECTED_TOKENS)
            if self._draft_times(len(tokens) - table.filled) > _CATCHING_UP_SHARE * ahead * self.times(1):
                return None
            if table.missing_bytes(guesses) > self._allocator.room:  # as the state that it now holds takes some
                return None
        table.extend(guesses)
        return table
