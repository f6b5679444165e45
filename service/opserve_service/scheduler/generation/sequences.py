"""A sequence is one text that is being generated. A generation is the sequences of one request, and their output."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Hashable
from time import perf_counter
from typing import Any, Literal, NamedTuple, Protocol

from numpy.typing import NDArray

from opserve_engine.generation import Sample, Sampler

from .block_table import BlockTable
from .guesses import Guesser
from .pages import PagedModel

Finish = Literal["stop", "length"]

# A request's sequences are set aside while its reader is this many tokens behind for each of them.
UNREAD_TOKENS = 128


class Constraint(Protocol):
    """Limits what a sequence may say."""

    def allowed(self) -> NDArray[Any] | None:
        """A bit for each token that may come next, or None if any may."""

    def accept(self, token: int) -> bool:
        """Whether the text is now complete."""

    def forced(self) -> list[int]:
        """The tokens that are all but sure to come next. Asking changes nothing."""


class Token(NamedTuple):
    sequence: Sequence
    sample: Sample
    finish: Finish | None
    is_end: bool
    """It is one of the tokens that end a text."""
    time: float


class Sequence:
    generation: Generation
    table: BlockTable
    draft_table: BlockTable | None = None
    guesser: Guesser | None = None
    source: NDArray[Any] | None = None
    """What an encoder-decoder's encoder reads."""
    drafted = 0
    """How many of the guesser's guesses the draft model has computed the keys and values of."""
    arrival = 0
    """Its place among all sequences."""
    is_over = False
    """It has finished or failed, or nobody wants more of it."""

    def __init__(
        self,
        prompt: list[int],
        max_tokens: int,
        sampler: Sampler,
        end_ids: frozenset[int],
        constraint: Constraint | None,
    ) -> None:
        self.tokens = prompt.copy()
        self.prompt_length, self._max_length = len(prompt), len(prompt) + max_tokens
        self.cached_tokens = len(prompt)
        """Those of the prompt that it has not computed itself."""
        self.guesses: list[int] = []
        """Those that the step computes after its tokens."""
        self._computed_to = 0
        self.sampler, self._end_ids, self._constraint = sampler, end_ids, constraint

    @property
    def pending(self) -> int:
        """How many tokens must be computed before the next can be sampled."""
        return len(self.tokens) - self.table.filled

    @property
    def remaining(self) -> int:
        return self._max_length - len(self.tokens)

    def forced(self) -> list[int]:
        return self._constraint.forced() if self._constraint else []

    def settle(self, sampled: int) -> None:
        """After a step that has given it so many tokens: keeps what the right guesses computed, and drops the rest."""
        assert self.guesser
        if self.draft_table:
            self.draft_table.advance(min(self.drafted, sampled - 1))
            self.draft_table.cut_back()
        self.table.cut_back()
        self.guesser.learn(self.tokens[len(self.tokens) - sampled :])
        self.guesses, self.drafted = [], 0

    def drop_draft(self) -> None:
        if self.draft_table:
            self.draft_table.clear()

    def advance(self, count: int) -> None:
        if self._computed_to < self.prompt_length:  # what is computed again after a preemption counts once
            start, end = self.table.filled, self.table.filled + count
            self.cached_tokens -= max(0, end - max(start, self._computed_to))
            self._computed_to = max(end, self._computed_to)
        self.table.advance(count)

    def sample(self, logits: NDArray[Any]) -> Token:
        constraint = self._constraint
        sample = self.sampler.sample(logits, constraint.allowed() if constraint else None)
        self.tokens.append(sample.token)
        finish: Finish | None = None
        if (is_end := sample.token in self._end_ids) or (constraint and constraint.accept(sample.token)):
            finish = "stop"
        elif len(self.tokens) == self._max_length:
            finish = "length"
        return Token(self, sample, finish, is_end, perf_counter())


class Generation:
    """The worker adds to its output, and the event loop takes from it."""

    def __init__(
        self, model: PagedModel, caller: Hashable, scope: Hashable, sequences: list[Sequence], is_watched: bool
    ) -> None:
        """Only a generation that `is_watched` has its reader woken for every token."""
        self.model, self.sequences = model, sequences
        self.owner = caller, scope
        """Of its pages in the prefix cache."""
        self.parties: tuple[Hashable, ...] = (caller,), (caller, model), object()
        """Those whose shares its sequences count for, from the widest to its own."""
        self.output: deque[Token] = deque()
        self.error: Exception | None = None
        self.changed: asyncio.Future[None] | None = None
        self.wakes_at = 1 if is_watched else UNREAD_TOKENS // 2
        self.compute_seconds = 0.0
        self.largest_batch = 0
        self._most_unread = UNREAD_TOKENS * len(sequences)

    @property
    def is_behind(self) -> bool:
        return len(self.output) >= self._most_unread

    def wake(self) -> None:
        if self.changed is not None and not self.changed.done():
            self.changed.set_result(None)
