"""Who holds which page of the KV caches, and which full pages are kept for later prompts that start alike.

Only one thread at a time may use any of this.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter

from opserve.errors import Busy, TooLarge
from opserve_engine.generation import Decoder, KVCache

from ..admission import RETRY_SECONDS

Prefix = tuple[Hashable, tuple[int, ...]]
"""What a full page holds: the page before it, or for a first page its owner, and then its own tokens."""


class PagedModel:
    """A decoder with its KV cache. That spans the whole budget, but on the CPU only written pages take memory."""

    def __init__(self, decoder: Decoder, budget: int) -> None:
        self.decoder = decoder
        self.page_tokens, self.page_bytes = decoder.page_tokens, decoder.page_bytes
        self.max_pages = budget // self.page_bytes
        self.max_tokens = self.max_pages * self.page_tokens
        self.cache: KVCache | None = None
        self.weight_bytes = sum(decoder.weights().values())
        self.prefixes: dict[Prefix, Page] = {}
        self.free: list[int] = []
        """Numbers of pages that hold nothing, but still take memory."""
        self.discarded: list[int] = []
        self.next_unused = 0
        self.clock = 0.0
        """When its last step ended, in seconds that run only for the model that is computed."""

    @property
    def is_idle(self) -> bool:
        """Whether no sequence holds a page of it."""
        cached = sum(not page.holders for page in self.prefixes.values())
        return cached + len(self.free) + len(self.discarded) == self.next_unused

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_tokens)


@dataclass(slots=True, eq=False)
class Page:
    """A number that is used again gets a new object, so no prefix can name a page that has since changed."""

    model: PagedModel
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

    def allocate(self, model: PagedModel) -> Page:
        """There must be room for it."""
        self._models.add(model)
        while not model.free and self.room - self.idle_bytes - self._free_bytes < model.page_bytes:
            if other := next((other for other in self._models if other.free), None):
                self._discard(other)
            else:
                self._evict(next(iter(self._idle)))
        self.held_bytes += model.page_bytes
        if model.free:
            self._free_bytes -= model.page_bytes
            return Page(model, model.free.pop())
        if model.discarded:
            return Page(model, model.discarded.pop())
        model.next_unused += 1
        return Page(model, model.next_unused - 1)

    def hold(self, page: Page) -> Page:
        if not page.holders:
            del self._idle[page]
            self.idle_bytes -= page.model.page_bytes
            self.held_bytes += page.model.page_bytes
        page.holders += 1
        return page

    def release(self, page: Page) -> None:
        """Release a sequence's pages from last to first, so that none is evicted before those that follow it."""
        page.holders -= 1
        if page.holders:
            return
        self.held_bytes -= page.model.page_bytes
        if page.prefix is None:
            self._free(page)
        else:
            self._idle[page] = None
            self.idle_bytes += page.model.page_bytes

    def cache_of(self, model: PagedModel) -> KVCache:
        """A GPU allocates a cache whole and has room for few, so there an idle model's may have to go."""
        while model.cache is None:
            try:
                model.cache = model.decoder.cache(model.max_pages)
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
        for page in list(model.prefixes.values()):
            self._evict(page)
        self._free_bytes -= len(model.free) * model.page_bytes
        self._models.discard(model)
        model.cache, model.free, model.discarded, model.next_unused = None, [], [], 0

    def _evict(self, page: Page) -> None:
        assert page.prefix is not None
        del self._idle[page], page.model.prefixes[page.prefix]
        self.idle_bytes -= page.model.page_bytes
        page.prefix = None
        self._free(page)

    def _free(self, page: Page) -> None:
        page.model.free.append(page.number)
        self._free_bytes += page.model.page_bytes

    def _discard(self, model: PagedModel) -> None:
        """Gives a free page's memory back, for another model to take."""
        number = model.free.pop()
        if model.cache is not None:
            model.cache.discard(number)
        model.discarded.append(number)
        self._free_bytes -= model.page_bytes


class BlockTable:
    """The pages of one sequence, in order. Only sequences with equal owners share any."""

    def __init__(self, allocator: PageAllocator, model: PagedModel, owner: Hashable, tokens: list[int]) -> None:
        """`tokens` is the sequence's own list, which grows."""
        self._allocator, self._model, self._owner, self._tokens = allocator, model, owner, tokens
        self._pages: list[Page] = []
        self.numbers: list[int] = []
        self.filled = 0
        """How many of the tokens have their keys and values in the pages."""

    def missing_bytes(self, guesses: int = 0) -> int:
        """The room that `extend` takes."""
        return max(0, self._model.pages_for(len(self._tokens) + guesses) - len(self._pages)) * self._model.page_bytes

    def bytes_to_start(self) -> int:
        """The room that an empty table takes for all its tokens. Pages that others already hold take none."""
        return self.missing_bytes() - sum(self._model.page_bytes for page in self._cached() if page.holders)

    def extend(self, guesses: int = 0) -> None:
        """Takes pages for all the tokens, and for so many guessed ones after them."""
        for index in range(len(self._pages), self._model.pages_for(len(self._tokens) + guesses)):
            self._put(index, self._allocator.allocate(self._model))

    def cut_back(self) -> None:
        """Gives up the pages that only rejected guesses have. What those left in the last page is written over."""
        while len(self._pages) > self._model.pages_for(len(self._tokens)):
            self._allocator.release(self._pages.pop())
            self.numbers.pop()

    def reuse_prefix(self) -> None:
        """Skips the tokens that follow, as far as the prefix cache has them."""
        size = self._model.page_tokens
        for index, page in enumerate(self._cached(), self.filled // size):
            self._put(index, self._allocator.hold(page))
            self.filled = (index + 1) * size

    def advance(self, count: int) -> None:
        """Notes that more tokens are in the pages, and offers the pages that are now full to others."""
        size, before = self._model.page_tokens, self.filled
        self.filled += count
        for index in range(before // size, self.filled // size):
            page, prefix = self._pages[index], self._prefix(index)
            first = self._model.prefixes.setdefault(prefix, page)
            if first is page:
                page.prefix = prefix
            else:  # another sequence has computed the same bits
                self._put(index, self._allocator.hold(first))

    def clear(self) -> None:
        for page in reversed(self._pages):
            self._allocator.release(page)
        self._pages, self.numbers, self.filled = [], [], 0

    def _prefix(self, index: int, before: Page | None = None) -> Prefix:
        size = self._model.page_tokens
        parent = before or (self._pages[index - 1] if index else self._owner)
        return parent, tuple(self._tokens[index * size : (index + 1) * size])

    def _cached(self) -> list[Page]:
        """The cached pages that come next. The last token is always computed, since its logits are needed."""
        size = self._model.page_tokens
        found: list[Page] = []
        page = None
        for index in range(self.filled // size, (len(self._tokens) - 1) // size):
            if (page := self._model.prefixes.get(self._prefix(index, page))) is None:
                break
            found.append(page)
        return found

    def _put(self, index: int, page: Page) -> None:
        for replaced in self._pages[index : index + 1]:
            self._allocator.release(replaced)
        self._pages[index : index + 1], self.numbers[index : index + 1] = [page], [page.number]
