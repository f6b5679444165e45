"""The pages of one sequence. Only one thread at a time may use any of this."""

from __future__ import annotations

from array import array
from collections.abc import Hashable
from dataclasses import dataclass, field
from hashlib import sha256

from opserve_engine.generation import NOT_KEPT, Chunk

from .pages import Page, PageAllocator, PagedModel, Pool, Prefix

# In a block table: a page before a window, which no step reads. A step would refuse one of keys that is NOT_KEPT.
_BEHIND = 0
# Recurrent states stay in the prefix cache this many tokens apart, which is the most that an edit computes again.
_STATE_SPACING = 256
# The end of a chat's prompt opens the reply, and its template may spell that differently in the next turn.
_UNSURE_TOKENS = 8


@dataclass(slots=True)
class _Run:
    """The consecutive pages that a sequence holds of a pool of keys."""

    pool: Pool
    pages: list[Page] = field(default_factory=list)
    first: int = 0

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


@dataclass(slots=True)
class _Stops:
    """The few pages that a sequence holds of another pool, by index: where it is, and where it may be next."""

    pool: Pool
    pages: dict[int, Page] = field(default_factory=dict)

    def lacking(self, position: int, guesses: int) -> list[int]:
        """To go on from this position, or after any of the guesses that follow it."""
        first, last = map(self.pool.kind.first_page, (position, position + guesses))
        return [index for index in range(max(first, 0), last + 1) if index not in self.pages]


class BlockTable:
    """The pages of one sequence, for each kind of layer. Only sequences with equal owners share any.

    Windows and recurrent states move with the tokens that are `filled`, and never with guesses, so any of those can be
    cut back.
    """

    def __init__(self, allocator: PageAllocator, model: PagedModel, owner: Hashable, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._allocator, self._model, self._owner, self._tokens = allocator, model, owner, tokens
        self._runs = [_Run(pool) for pool in model.pools if not pool.kind.is_one_page]
        self._windows = [run for run in self._runs if run.pool.kind.window is not None]
        self._stops = [_Stops(pool) for pool in model.pools if pool.kind.is_one_page]
        self._states = [stops for stops in self._stops if stops.pool.kind.keeps == "states"]
        self._source = next((stops for stops in self._stops if stops.pool.kind.keeps == "source"), None)
        self._prefixes: list[Prefix] = []
        self._reach = 0  # every kind of keys has a place for the tokens up to here
        # The pages after which later prompts are likely to go another way.
        self._forks = {(len(tokens) - back) // model.page_tokens - 1 for back in (0, 1, _UNSURE_TOKENS)}
        self.numbers: list[int] = []
        """As a `Chunk` takes them."""
        self.filled = 0
        """How many of the tokens have been computed."""
        self.lacks_source = self._source is not None
        """Whether its `source_page` must be written before any token is computed."""
        self.is_long = self._is_past_short_context()
        """Long sequences have other keys and values than short ones, so one that becomes long starts again."""

    @property
    def is_outgrown(self) -> bool:
        """Whether it must be cleared before it goes on."""
        return not self.is_long and self._is_past_short_context()

    @property
    def source_page(self) -> int:
        assert self._source
        return self._source.pages[0].number

    def most_guesses(self, wanted: int) -> int:
        """None may make a short sequence long."""
        limit = self._model.decoder.short_context
        return wanted if limit is None or self.is_long else min(wanted, limit - len(self._tokens))

    @property
    def held_bytes(self) -> int:
        held: list[_Run | _Stops] = [*self._runs, *self._stops]
        return sum(len(each.pages) * each.pool.page_bytes for each in held)

    def missing_bytes(self, guesses: int = 0) -> int:
        """The room that `extend` takes."""
        length, missing = len(self._tokens), 0
        for stops in self._stops:
            missing += len(stops.lacking(length, guesses)) * stops.pool.page_bytes
        for run in self._runs if length + guesses > self._reach else ():
            missing += max(0, self._end(run, run.first, guesses) - run.end) * run.pool.page_bytes
        return missing

    def bytes_to_start(self) -> int:
        """The room that an empty table takes to `reuse_prefix` and `extend`."""
        return self._bytes_to_skip(self._cached()[0])

    def extend(self, guesses: int = 0) -> None:
        """Takes pages for all the tokens, and so many guessed ones. It may need more after each `advance`."""
        for stops in self._stops:
            for index in stops.lacking(len(self._tokens), guesses):
                self._stop(stops, index, self._allocator.allocate(self._model, stops.pool))
        if len(self._tokens) + guesses > self._reach:
            for run in self._runs:
                for index in range(run.end, self._end(run, run.first, guesses)):
                    self._put(run, index, self._allocator.allocate(self._model, run.pool))
            self._note_reach()

    def chunk(self, count: int, guesses: list[int]) -> Chunk:
        """The next tokens of an extended table. Only the last of all gives logits, and guesses may follow only that."""
        start, end = self.filled, self.filled + count
        is_last = end == len(self._tokens)
        for stops in () if is_last else self._stops:
            for index in stops.lacking(end, 0):  # it takes the page that was meant for the end of the tokens
                self._stop(stops, index, self._take(stops, max(stops.pages)))
        for stops in self._states if count > 1 else ():
            for index in range(start // self._model.page_tokens, end // self._model.page_tokens):
                if self._lasts(index) and index not in stops.pages and stops.pool.page_bytes <= self._allocator.room:
                    self._stop(stops, index, self._allocator.allocate(self._model, stops.pool))
        logits = 1 + len(guesses) if is_last else 0
        return Chunk(self._tokens[start:end] + guesses, start, self.numbers, logits, self.is_long)

    def cut_back(self) -> None:
        """Gives up the pages that only rejected guesses have. What those left in the last page is written over."""
        for stops in self._stops:
            for index in [index for index in stops.pages if index > stops.pool.kind.first_page(len(self._tokens))]:
                self._allocator.release(self._take(stops, index))
        if self._reach - len(self._tokens) >= self._model.page_tokens:
            self._keep(self._model.pages_for(len(self._tokens)))

    def reuse_prefix(self) -> None:
        """Skips the tokens that follow, as far as the prefix cache has them. A table that was extended stays so."""
        size, (cached, alike) = self._model.page_tokens, self._cached()
        if alike > cached:
            self._forks.add(alike - 1)
        must_extend = (self._windows or self._stops) and self.numbers
        if cached * size <= self.filled or (must_extend and self._bytes_to_skip(cached) > self._allocator.room):
            return
        before, self.filled = self.filled // size, cached * size
        for stops in self._states:
            page = self._allocator.hold(stops.pool.prefixes[self._prefixes[cached - 1]])
            page.is_fleeting = False
            self._stop(stops, cached - 1, page)
        self._slide()
        for run in self._runs:
            for index in range(max(before, run.first), cached):
                self._put(run, index, self._allocator.hold(run.pool.prefixes[self._prefixes[index]]))
        self._note_reach()
        if must_extend:
            self.extend()

    def advance(self, count: int) -> None:
        """Notes that more tokens are in the pages, offers those now full to others, and frees those left behind."""
        size, before = self._model.page_tokens, self.filled
        self.filled += count
        # What follows from a source is of no use to another sequence.
        for index in () if self._source else range(before // size, self.filled // size):
            for run in self._runs:
                if other := self._offer(run.pages[index - run.first], index):
                    self._put(run, index, other)
            for stops in self._states:
                if page := stops.pages.get(index):
                    page.is_fleeting = not self._lasts(index)
                    if other := self._offer(page, index):
                        other.is_fleeting &= page.is_fleeting
                        self._stop(stops, index, other)
        if self._windows or self._stops:
            self._slide()

    def clear(self) -> None:
        """Its latest state stays in the prefix cache, for the next turn or for going on after a preemption."""
        for stops in self._stops:
            for index in list(stops.pages):
                page = self._take(stops, index)
                page.is_fleeting = False
                self._allocator.release(page)
        self._keep(0)
        self.numbers.clear()
        self.filled, self.lacks_source = 0, self._source is not None
        for run in self._windows:
            run.first = 0
        if self.is_outgrown:
            self.is_long, self._prefixes = True, []

    def _is_past_short_context(self) -> bool:
        limit = self._model.decoder.short_context
        return limit is not None and len(self._tokens) > limit

    def _lasts(self, index: int) -> bool:
        """Whether the states after this page are worth their room in the prefix cache."""
        return index in self._forks or (index + 1) * self._model.page_tokens % _STATE_SPACING == 0

    def _offer(self, page: Page, index: int) -> Page | None:
        """Puts a page in the prefix cache. If another sequence has computed the same bits, it holds that one's."""
        first = page.pool.prefixes.setdefault(prefix := self._prefix(index), page)
        first.prefix = prefix
        return None if first is page else self._allocator.hold(first)

    def _end(self, run: _Run, first: int, guesses: int = 0) -> int:
        """Where a run should end if it starts at `first`."""
        pages_for = self._model.pages_for
        return min(pages_for(len(self._tokens) + guesses), first + run.pool.most_held + pages_for(guesses))

    def _note_reach(self) -> None:
        self._reach = min((run.end for run in self._runs), default=0) * self._model.page_tokens

    def _slide(self) -> None:
        """What is left behind stays in the prefix cache while there is room, for a prompt that is edited there."""
        for run in self._windows:
            if behind := run.pool.kind.first_page(self.filled) - run.first:
                for page in run.pages[:behind]:
                    self._allocator.release(page)
                del run.pages[:behind]
                for index in range(run.first, run.first + behind):
                    self._number(run.pool, index, _BEHIND)
                run.first += behind
        for stops in self._stops:
            for index in sorted(index for index in stops.pages if index < stops.pool.kind.first_page(self.filled)):
                self._allocator.release(self._take(stops, index))

    def _keep(self, count: int) -> None:
        """Gives up the pages of keys from this index on."""
        for end in range(len(self.numbers) // len(self._model.pools), count, -1):
            for run in self._runs:
                if run.pages and run.end == end:
                    self._allocator.release(run.pages.pop())
                    self._number(run.pool, end - 1, NOT_KEPT)
        self._reach = min(self._reach, count * self._model.page_tokens)

    def _prefix(self, index: int) -> Prefix:
        size, known = self._model.page_tokens, self._prefixes
        while (at := len(known)) <= index:
            tokens = array("q", self._tokens[at * size : (at + 1) * size]).tobytes()
            known.append((self._owner, sha256((known[-1][1] if known else bytes([self.is_long])) + tokens).digest()))
        return known[index]

    def _cached(self) -> tuple[int, int]:
        """The most pages of tokens after which it could go on, as each kind has in the cache what it then needs, and
        the most that its keys alone would allow.

        The last token is always computed, since its logits are needed.
        """
        size = self._model.page_tokens
        found = by_keys = self.filled // size
        blocked_to = 0  # the tokens before this position need a page that is missing
        for index in range(found, (len(self._tokens) - 1) // size):
            prefix, end = self._prefix(index), (index + 1) * size
            for run in self._runs:
                if prefix not in run.pool.prefixes:
                    if run.pool.kind.window is None:
                        return found, by_keys
                    blocked_to = max(blocked_to, end + run.pool.kind.window)
            if end >= blocked_to:
                by_keys = index + 1
                if all(prefix in stops.pool.prefixes for stops in self._states):
                    found = by_keys
        return found, by_keys

    def _bytes_to_skip(self, cached: int) -> int:
        """At most, to go on after so many pages. Pages that it or others already hold take no room."""
        position, total = cached * self._model.page_tokens, 0
        for run in self._runs:
            first, pool = run.pool.kind.first_page(position), run.pool
            new = max(first, run.end)
            shared = sum(pool.prefixes[prefix].holders > 0 for prefix in self._prefixes[new:cached])
            total += max(0, self._end(run, first) - new - shared) * pool.page_bytes
        for stops in self._stops:
            needed = set(stops.lacking(len(self._tokens), 0))
            if cached and stops in self._states:
                needed.add(cached - 1)
                if stops.pool.prefixes[self._prefixes[cached - 1]].holders:
                    needed.remove(cached - 1)
            total += len(needed) * stops.pool.page_bytes
        return total

    def _put(self, run: _Run, index: int, page: Page) -> None:
        at = index - run.first
        for replaced in run.pages[at : at + 1]:
            self._allocator.release(replaced)
        run.pages[at : at + 1] = [page]
        self._number(run.pool, index, page.number)

    def _stop(self, stops: _Stops, index: int, page: Page) -> None:
        if replaced := stops.pages.get(index):
            self._allocator.release(replaced)
        stops.pages[index] = page
        self._number(stops.pool, index, page.number)

    def _take(self, stops: _Stops, index: int) -> Page:
        self._number(stops.pool, index, NOT_KEPT)
        return stops.pages.pop(index)

    def _number(self, pool: Pool, index: int, number: int) -> None:
        kinds = len(self._model.pools)
        self.numbers += [NOT_KEPT] * ((index + 1) * kinds - len(self.numbers))
        self.numbers[index * kinds + pool.index] = number
