"""Who holds which page of the KV caches, and which full pages are kept for later prompts that start alike.

Only one thread at a time may use any of this.
"""

from __future__ import annotations

import sys
from array import array
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from hashlib import sha256
from operator import attrgetter

from opserve.errors import Busy, TooLarge
from opserve_engine.generation import Decoder, KVCache, LayerKind

from ..admission import RETRY_SECONDS

Prefix = tuple[Hashable, bytes]
"""What a full page holds: its owner, and a digest of all the tokens up to its end. A window's page outlasts those
before it, so it cannot be named by them."""

# In a block table: a page before a window, which no step reads, and one not yet taken, which a step would refuse.
_BEHIND, _AHEAD = 0, -1
_UNBOUNDED = sys.maxsize >> 8


class Pool:
    """The pages of one kind of layer of one model."""

    def __init__(self, kind: LayerKind, index: int, most_held: int) -> None:
        self.kind, self.index, self.page_bytes = kind, index, kind.page_bytes
        self.most_held = most_held
        """By one sequence, without its guesses."""
        self.prefixes: dict[Prefix, Page] = {}
        self.free: list[int] = []
        """Numbers of pages that hold nothing, but still take memory."""
        self.discarded: list[int] = []
        self.next_unused = 0

    @property
    def is_idle(self) -> bool:
        cached = sum(not page.holders for page in self.prefixes.values())
        return cached + len(self.free) + len(self.discarded) == self.next_unused


class PagedModel:
    """A decoder with its KV cache. Each kind's spans the budget, but on the CPU only written pages take memory."""

    def __init__(self, decoder: Decoder, budget: int, chunk_tokens: int) -> None:
        """No chunk may have more than `chunk_tokens`, besides guesses: a window's pages are taken just so far ahead."""
        self.decoder = decoder
        self.page_tokens, self.page_bytes = decoder.page_tokens, decoder.page_bytes
        self.pools = [
            Pool(kind, index, _UNBOUNDED if kind.window is None else self.pages_for(kind.window + chunk_tokens) + 1)
            for index, kind in enumerate(decoder.kinds)
        ]
        self.max_tokens = bisect_right(range(1, _UNBOUNDED), budget, key=self._bytes_for) * self.page_tokens
        """Of a sequence that has the budget to itself."""
        self.cache: KVCache | None = None
        self.clock = 0.0
        """When its last step ended, in seconds that run only for the model that is computed."""

    @property
    def is_idle(self) -> bool:
        """Whether no sequence holds a page of it."""
        return all(pool.is_idle for pool in self.pools)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def _bytes_for(self, pages: int) -> int:
        return sum(min(pages, pool.most_held) * pool.page_bytes for pool in self.pools)


@dataclass(slots=True, eq=False)
class Page:
    pool: Pool
    number: int
    holders: int = 1
    prefix: Prefix | None = None


class PageAllocator:
    """One budget for all models. A page is held by sequences, idle in the prefix cache, or free."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.held_bytes = self.idle_bytes = self._free_bytes = 0
        self._idle: OrderedDict[Page, None] = OrderedDict()  # the least recently used first
        self._models: set[PagedModel] = set()

    @property
    def room(self) -> int:
        return self.budget - self.held_bytes

    def allocate(self, model: PagedModel, pool: Pool) -> Page:
        """There must be room for it."""
        self._models.add(model)
        while not pool.free and self.room - self.idle_bytes - self._free_bytes < pool.page_bytes:
            if self._free_bytes:
                self._discard()
            else:
                self._evict(next(iter(self._idle)))
        self.held_bytes += pool.page_bytes
        if pool.free:
            self._free_bytes -= pool.page_bytes
            return Page(pool, pool.free.pop())
        if pool.discarded:
            return Page(pool, pool.discarded.pop())
        pool.next_unused += 1
        return Page(pool, pool.next_unused - 1)

    def hold(self, page: Page) -> Page:
        if not page.holders:
            del self._idle[page]
            self.idle_bytes -= page.pool.page_bytes
            self.held_bytes += page.pool.page_bytes
        page.holders += 1
        return page

    def release(self, page: Page) -> None:
        """Release a sequence's pages from last to first, so that none is evicted before those that follow it."""
        page.holders -= 1
        if page.holders:
            return
        self.held_bytes -= page.pool.page_bytes
        if page.prefix is None:
            self._free(page)
        else:
            self._idle[page] = None
            self.idle_bytes += page.pool.page_bytes

    def cache_of(self, model: PagedModel) -> KVCache:
        """A GPU allocates a cache whole and has room for few, so there an idle model's may have to go."""
        while model.cache is None:
            try:
                model.cache = model.decoder.cache([self.budget // pool.page_bytes for pool in model.pools])
            except TooLarge:
                idle = [other for other in self._models if other.is_idle]
                if not idle:
                    raise Busy(
                        "the server is busy: other models hold the KV cache", retry_after=RETRY_SECONDS
                    ) from None
                self.forget(min(idle, key=attrgetter("clock")))
        return model.cache

    def forget(self, model: PagedModel) -> None:
        """Drops the cache of an idle model."""
        for pool in model.pools:
            for page in list(pool.prefixes.values()):
                self._evict(page)
            self._free_bytes -= len(pool.free) * pool.page_bytes
            pool.free, pool.discarded, pool.next_unused = [], [], 0
        self._models.discard(model)
        model.cache = None

    def _evict(self, page: Page) -> None:
        assert page.prefix is not None
        del self._idle[page], page.pool.prefixes[page.prefix]
        self.idle_bytes -= page.pool.page_bytes
        page.prefix = None
        self._free(page)

    def _free(self, page: Page) -> None:
        page.pool.free.append(page.number)
        self._free_bytes += page.pool.page_bytes

    def _discard(self) -> None:
        """Gives a free page's memory back, for another model or kind of layer to take."""
        model, pool = next((model, pool) for model in self._models for pool in model.pools if pool.free)
        number = pool.free.pop()
        if model.cache is not None:
            model.cache.states[pool.index].discard(number)
        pool.discarded.append(number)
        self._free_bytes -= pool.page_bytes


@dataclass(slots=True)
class _Run:
    """The consecutive pages that a sequence holds of one pool."""

    pool: Pool
    pages: list[Page]
    first: int = 0

    @property
    def end(self) -> int:
        return self.first + len(self.pages)


class BlockTable:
    """The pages of one sequence, for each kind of layer. Only sequences with equal owners share any.

    A window moves with the tokens that are `filled`, and never with guesses, so any of those can be cut back.
    """

    def __init__(self, allocator: PageAllocator, model: PagedModel, owner: Hashable, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._allocator, self._model, self._owner, self._tokens = allocator, model, owner, tokens
        self._runs = [_Run(pool, []) for pool in model.pools]
        self._windows = [run for run in self._runs if run.pool.kind.window is not None]
        self._prefixes: list[Prefix] = []
        self._reach = 0  # every kind has a place for the tokens up to here
        self.numbers: list[int] = []
        """As a `Chunk` takes them."""
        self.filled = 0
        """How many of the tokens have had their keys and values computed."""

    @property
    def held_bytes(self) -> int:
        return sum(len(run.pages) * run.pool.page_bytes for run in self._runs)

    def missing_bytes(self, guesses: int = 0) -> int:
        """The room that `extend` takes."""
        if len(self._tokens) + guesses <= self._reach:
            return 0
        return sum(max(0, self._end(run, run.first, guesses) - run.end) * run.pool.page_bytes for run in self._runs)

    def bytes_to_start(self) -> int:
        """The room that an empty table takes to `reuse_prefix` and `extend`."""
        return self._bytes_to_skip(self._cached())

    def extend(self, guesses: int = 0) -> None:
        """Takes pages for all the tokens, and so many guessed ones. Windows may need more after each `advance`."""
        if len(self._tokens) + guesses <= self._reach:
            return
        for run in self._runs:
            for index in range(run.end, self._end(run, run.first, guesses)):
                self._put(run, index, self._allocator.allocate(self._model, run.pool))
        self._note_reach()

    def cut_back(self) -> None:
        """Gives up the pages that only rejected guesses have. What those left in the last page is written over."""
        if self._reach - len(self._tokens) >= self._model.page_tokens:
            self._keep(self._model.pages_for(len(self._tokens)))

    def reuse_prefix(self) -> None:
        """Skips the tokens that follow, as far as the prefix cache has them. A table that was extended stays so."""
        size, cached = self._model.page_tokens, self._cached()
        must_extend = self._windows and self.numbers
        if cached * size <= self.filled or (must_extend and self._bytes_to_skip(cached) > self._allocator.room):
            return
        before, self.filled = self.filled // size, cached * size
        self._slide()
        for run in self._runs:
            for index in range(max(before, run.first), cached):
                self._put(run, index, self._allocator.hold(run.pool.prefixes[self._prefixes[index]]))
        self._note_reach()
        if must_extend:
            self.extend()

    def advance(self, count: int) -> None:
        """Notes that more tokens are in the pages, offers those now full to others, and frees those behind a window."""
        size, before = self._model.page_tokens, self.filled
        self.filled += count
        for index in range(before // size, self.filled // size):
            prefix = self._prefix(index)
            for run in self._runs:
                page = run.pages[index - run.first]
                first = run.pool.prefixes.setdefault(prefix, page)
                if first is page:
                    page.prefix = prefix
                else:  # another sequence has computed the same bits
                    self._put(run, index, self._allocator.hold(first))
        if self._windows:
            self._slide()

    def clear(self) -> None:
        self._keep(0)
        self.filled = 0
        for run in self._windows:
            run.first = 0

    def _end(self, run: _Run, first: int, guesses: int = 0) -> int:
        """Where a run should end if it starts at `first`."""
        pages_for = self._model.pages_for
        return min(pages_for(len(self._tokens) + guesses), first + run.pool.most_held + pages_for(guesses))

    def _note_reach(self) -> None:
        self._reach = min(run.end for run in self._runs) * self._model.page_tokens

    def _slide(self) -> None:
        """What leaves a window stays in the prefix cache while there is room, for a prompt that is edited there."""
        for run in self._windows:
            if behind := run.pool.kind.first_page(self.filled) - run.first:
                for page in run.pages[:behind]:
                    self._allocator.release(page)
                del run.pages[:behind]
                for index in range(run.first, run.first + behind):
                    self._number(run, index, _BEHIND)
                run.first += behind

    def _keep(self, count: int) -> None:
        """Gives up the pages from this index on."""
        kinds = len(self._runs)
        while (end := len(self.numbers) // kinds) > count:
            for run in self._runs:
                if run.pages and run.end == end:
                    self._allocator.release(run.pages.pop())
            del self.numbers[-kinds:]
            self._reach = min(self._reach, (end - 1) * self._model.page_tokens)

    def _prefix(self, index: int) -> Prefix:
        size, known = self._model.page_tokens, self._prefixes
        while (at := len(known)) <= index:
            tokens = array("q", self._tokens[at * size : (at + 1) * size]).tobytes()
            known.append((self._owner, sha256((known[-1][1] if known else b"") + tokens).digest()))
        return known[index]

    def _cached(self) -> int:
        """The most pages of tokens after which it could go on, as each kind has in the cache what it then needs.

        The last token is always computed, since its logits are needed.
        """
        size = self._model.page_tokens
        found = self.filled // size
        blocked_to = 0  # the tokens before this position need a page that is missing
        for index in range(found, (len(self._tokens) - 1) // size):
            prefix, end = self._prefix(index), (index + 1) * size
            for pool in self._model.pools:
                if prefix not in pool.prefixes:
                    if pool.kind.window is None:
                        return found
                    blocked_to = max(blocked_to, end + pool.kind.window)
            if end >= blocked_to:
                found = index + 1
        return found

    def _bytes_to_skip(self, cached: int) -> int:
        """At most, to go on after so many pages. Pages that it or others already hold take no room."""
        total = 0
        for run in self._runs:
            first, pool = run.pool.kind.first_page(cached * self._model.page_tokens), run.pool
            new = max(first, run.end)
            shared = sum(pool.prefixes[prefix].holders > 0 for prefix in self._prefixes[new:cached])
            total += max(0, self._end(run, first) - new - shared) * pool.page_bytes
        return total

    def _put(self, run: _Run, index: int, page: Page) -> None:
        at = index - run.first
        for replaced in run.pages[at : at + 1]:
            self._allocator.release(replaced)
        run.pages[at : at + 1] = [page]
        self._number(run, index, page.number)

    def _number(self, run: _Run, index: int, number: int) -> None:
        kinds = len(self._runs)
        self.numbers += [_AHEAD] * ((index + 1) * kinds - len(self.numbers))
        self.numbers[index * kinds + run.pool.index] = number
