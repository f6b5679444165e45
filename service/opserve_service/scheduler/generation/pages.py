"""Who holds which page of the KV caches, and which full pages are kept for later prompts that start alike.

Only one thread at a time may use any of this.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter

from opserve.errors import Busy, TooLarge
from opserve_engine.generation import Decoder, KVCache, LayerKind

from ..admission import RETRY_SECONDS

Prefix = tuple[Hashable, bytes]
"""What a full page holds: its owner, and a digest of all the tokens up to its end. A window's page outlasts those
before it, so it cannot be named by them."""

_UNBOUNDED = sys.maxsize >> 8


class Pool:
    """The pages of one kind of layer of one model."""

    def __init__(self, kind: LayerKind, index: int, page_bytes: int, most_held: int) -> None:
        self.kind, self.index, self.page_bytes = kind, index, page_bytes
        """What a page counts for in the budget."""
        self.most_held = most_held
        """By one sequence, without its guesses."""
        self.prefixes: dict[Prefix, Page] = {}
        self.free: list[int] = []
        """Numbers of pages that hold nothing, but still take memory."""
        self.discarded: list[int] = []
        self.next_unused = self.held = 0

    @property
    def has_surplus(self) -> bool:
        """Of free pages. Sequences take a recurrent page anew every few steps, which must not be fresh memory."""
        return len(self.free) > (self.held if self.kind.is_recurrent else 0)


class PagedModel:
    """A decoder with its KV cache. Each kind's spans the budget, but on the CPU only written pages take memory."""

    def __init__(self, decoder: Decoder, budget: int, chunk_tokens: int) -> None:
        """No chunk may have more than `chunk_tokens`, besides guesses: a window's pages are taken just so far ahead."""
        self.decoder = decoder
        self.page_tokens, kinds = decoder.page_tokens, decoder.kinds
        # Caches that are allocated whole get equal shares of the budget, so each page counts that many times.
        times = len(kinds) if decoder.allocates_whole else 1
        self.pools = [
            Pool(kind, index, times * kind.page_bytes, self._most_held(kind, chunk_tokens))
            for index, kind in enumerate(kinds)
        ]
        self.page_bytes = sum(pool.page_bytes for pool in self.pools if pool.kind.keeps != "source")
        """What a sequence takes to grow by a page."""
        self.max_tokens = bisect_right(range(1, _UNBOUNDED), budget, key=self._bytes_for) * self.page_tokens
        """Of a sequence that has the budget to itself."""
        self.cache: KVCache | None = None
        self.clock = 0.0
        """When its last step ended, in seconds that run only for the model that is computed."""

    @property
    def is_idle(self) -> bool:
        """Whether no sequence holds a page of it."""
        return not any(pool.held for pool in self.pools)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)

    def _most_held(self, kind: LayerKind, chunk_tokens: int) -> int:
        if kind.keeps == "source":
            return 1
        if kind.is_recurrent:
            return 2  # that which a step goes on from, and that which it leaves
        return _UNBOUNDED if kind.window is None else self.pages_for(kind.window + chunk_tokens) + 1

    def _bytes_for(self, pages: int) -> int:
        return sum(min(pages, pool.most_held) * pool.page_bytes for pool in self.pools)


@dataclass(slots=True, eq=False)
class Page:
    pool: Pool
    number: int
    holders: int = 1
    prefix: Prefix | None = None
    is_fleeting: bool = False
    """It leaves the prefix cache with its last holder."""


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
            if not self._discard():
                self._evict(next(iter(self._idle)))
        self.held_bytes += pool.page_bytes
        pool.held += 1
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
            page.pool.held += 1
        page.holders += 1
        return page

    def release(self, page: Page) -> None:
        """Release a sequence's pages from last to first, so that none is evicted before those that follow it."""
        page.holders -= 1
        if page.holders:
            return
        self.held_bytes -= page.pool.page_bytes
        page.pool.held -= 1
        if page.prefix is None or page.is_fleeting:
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
        del self._idle[page]
        self.idle_bytes -= page.pool.page_bytes
        self._free(page)

    def _free(self, page: Page) -> None:
        if page.prefix is not None:
            del page.pool.prefixes[page.prefix]
        page.pool.free.append(page.number)
        self._free_bytes += page.pool.page_bytes

    def _discard(self) -> bool:
        """Gives a free page's memory back, for another model or kind to take, unless an idle page should go first."""
        pools = ((model, pool) for model in self._models for pool in model.pools if pool.free)
        if not (found := next((each for each in pools if each[1].has_surplus or not self._idle), None)):
            return False
        model, pool = found
        number = pool.free.pop()
        if model.cache is not None:
            model.cache.states[pool.index].discard(number)
        pool.discarded.append(number)
        self._free_bytes -= pool.page_bytes
        return True
