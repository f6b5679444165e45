"""Runs a decoder one step at a time. The caller decides what goes into a step, and which pages each sequence has."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opserve.context import Context, current_context
from opserve.errors import Invalid

from .._native import Cancel
from ..compiler.backend import Plan, Program, State
from ..compiler.cache_layout import CHUNKS, NOT_KEPT, PAGE_TOKENS, LayerKind
from ..compiler.paging import IDS, LENGTHS, LONG, POSITIONS, SAMPLED, SAMPLED_CHUNKS, SOURCE, step_graph
from ..compiler.variant import weights_of
from ..compiler.weight_reads import weight_reads
from ..core.cache import Cache
from ..core.sizes import Atom, Size, Sizes, assuming, fixed
from ..core.tensors import Array
from ..runtime.compiled import CompiledGraph

# A plan takes about 300 bytes for each stage, and a step's counts of tokens and of sequences decide which it needs.
_CACHED_STAGES = 1 << 16


class Chunk(NamedTuple):
    """The new tokens of one sequence, which has `start` tokens in the cache already."""

    tokens: Sequence[int]
    start: int
    # The block tables: for each `page_tokens` positions, the new ones included, a page of each kind of layer in turn.
    # Before a kind's `first_page(start)` none is read, so any page of its cache will do. A recurrent kind reads
    # only that page, and writes only those that are not NOT_KEPT. A source's page is that of the first positions.
    pages: Sequence[int]
    logits: int = 1  # how many of its last tokens are to give theirs
    is_long: bool = False  # whether its whole sequence has more tokens than the decoder's `short_context`


@dataclass(frozen=True)
class KVCache:
    """Pages for each kind of layer. A page takes memory from its first use, and need not be cleared for its next."""

    states: tuple[State, ...]
    kinds: tuple[LayerKind, ...]
    pages: tuple[int, ...]


@dataclass(slots=True)
class DecoderStep:
    """A step that is ready to run, and has allocated nothing yet. If it is cancelled it may be run again."""

    plan: Plan
    feeds: dict[str, Any]
    peak_bytes: int
    flops: int

    def run(self, cancel: Cancel | None = None) -> Array:
        """A row of logits for each token that is to give them. Encoding gives an empty array."""
        return self.plan.run(self.feeds, cancel or current_context().cancel, None)[0]


class Decoder:
    """A graph from `input_ids` to `logits`, which names its `position_ids` and `last_hidden_state`, and whose tokens
    meet only in causal attention and recurrent ops. It shares the packed weights of the graph. With the input
    `input_features` it is an encoder-decoder, whose tokens also attend to what `encode` has made of a source.

    On the CPU, a token's logits have the same bits however its sequence is cut into chunks, and whatever else is in
    their steps.
    """

    page_tokens = PAGE_TOKENS

    def __init__(self, graph: CompiledGraph) -> None:
        compiler = graph.compiler
        self._backend = compiler.backend
        # Weights have a budget of their own, so nothing is reserved.
        with Context(current_context().cancel), assuming() as assumptions:
            step = step_graph(compiler)
            # Zeros add only empty chunks, and tokens that no chunk has.
            free_lengths = [Size.of(length) for length in LENGTHS.values()]
            compile = partial(compiler.backend.compile, precision=compiler.precision, calibration=compiler.calibration)
            self._program = compile([step.logits], free_lengths=free_lengths)
            self._encoder = compile(step.encoded, free_lengths=[]) if step.source else None
        self.source = (step.source.dtype, step.source.shape[1:]) if step.source else None
        """The dtype and shape of a sequence's source, if it has one."""
        self._assumptions, self._layers = assumptions.slacks, Counter(step.layers)
        self._plans: Cache[Plan] = Cache(_CACHED_STAGES)
        self.kinds, self.vocabulary = step.kinds, fixed(step.logits.shape[1])
        self.short_context = step.short_context
        """If it has one, a longer sequence has other keys and values from its first token on."""
        self._of_one_page = [(index, kind) for index, kind in enumerate(self.kinds) if kind.is_one_page]
        self.page_bytes = sum(kind.page_bytes for kind in self.kinds)
        """Of a page of each kind."""
        self.bytes_read = weight_reads(self._program)
        """Of weights, by a step of so many tokens."""
        self.allocates_whole = self._backend.max_state_bytes is not None
        """Whether a cache takes all its memory at once, and not page by page."""

    def weights(self) -> dict[str, int]:
        """As `CompiledGraph.weights`."""
        return weights_of(self._program) | (weights_of(self._encoder) if self._encoder else {})

    def cache(self, pages: int | Sequence[int]) -> KVCache:
        """With so many pages of every kind, or of each in turn."""
        counts = (pages,) * len(self.kinds) if isinstance(pages, int) else tuple(pages)
        if min(counts) < 1:
            raise Invalid(f"a KV cache needs at least one page of {self.page_bytes:,} bytes")
        states = [self._backend.state(count, kind.page_bytes) for kind, count in zip(self.kinds, counts, strict=True)]
        return KVCache(tuple(states), self.kinds, counts)

    def step(self, cache: KVCache, chunks: Sequence[Chunk], cancel: Cancel | None = None) -> Array:
        return self.bind(cache, chunks).run(cancel)

    def encode(self, cache: KVCache, source: Array, page: int) -> DecoderStep:
        """The step that fills a page with the keys and values of a source."""
        self._check(cache)
        if not self._encoder or (source.dtype.name, source.shape) != self.source:
            wanted = f"a source of {self.source[0]} {list(self.source[1])}" if self.source else "no source"
            raise Invalid(f"the decoder takes {wanted}, but is given {source.dtype} {list(source.shape)}")
        [(index, kind)] = [(index, kind) for index, kind in self._of_one_page if kind.keeps == "source"]
        if not 0 <= page < cache.pages[index]:
            raise Invalid(f"page {page} is not in a cache of {cache.pages[index]:,} pages")
        feeds = {
            SOURCE: np.ascontiguousarray(source[None]),
            CHUNKS: np.array([(0, max(reach.source for reach in self._layers), 0, 0)], np.int64),
            kind.pages_feed: np.array([page], np.int64),
            kind.cache_feed: cache.states[index].array,
        }
        plan = self._plan(self._encoder, (*[1] * len(LENGTHS), *cache.pages))
        return DecoderStep(plan, feeds, plan.peak_bytes, plan.flops)

    def bind(self, cache: KVCache, chunks: Sequence[Chunk]) -> DecoderStep:
        """All new keys are written before any is read, so a chunk may list pages of keys that another one fills."""
        self._check(cache)
        if not chunks:
            raise Invalid("a step needs at least one chunk")
        columns: dict[str, list[Any]] = {IDS: [], POSITIONS: [], CHUNKS: [], SAMPLED: [], SAMPLED_CHUNKS: []}
        ids, positions, rows, sampled, sampled_rows = columns.values()
        pages: list[int] = []
        kinds, attention_flops = len(self.kinds), 0
        for tokens, start, table, logits, is_long in chunks:
            count, end = len(tokens), start + len(tokens)
            needed = -(-end // PAGE_TOKENS) * kinds
            if not count or not 0 <= logits <= count or start < 0 or len(table) < needed:
                raise Invalid(f"a chunk of {count} tokens at position {start} does not fit its {len(table)} pages")
            if self.short_context is not None and end > self.short_context and not is_long:
                raise Invalid(f"a chunk that ends after {self.short_context} tokens must be of a long sequence")
            rows.append((len(ids), count, start, len(pages) // kinds))
            if logits:
                sampled_rows.append((len(sampled), logits, end - logits, len(pages) // kinds))
            for index, kind in self._of_one_page:
                if kind.is_read_at(start) and table[kind.first_page(start) * kinds + index] == NOT_KEPT:
                    raise Invalid(f"a chunk at position {start} lacks the page of {kind.keeps} that it goes on from")
            ids.extend(tokens)
            positions.extend(range(start, end))
            pages.extend(table[:needed])
            sampled.extend(range(len(ids) - logits, len(ids)))
            for reach, layers in self._layers.items():
                attention_flops += layers * reach.flops(start, end)
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            wrong = next(token for token in ids if not 0 <= token < self.vocabulary)
            raise Invalid(f"the token {wrong} is not in the vocabulary of {self.vocabulary:,}")
        # The block tables are padded to a power of two, so that a plan lasts while its sequences grow.
        length = 1 << (len(pages) // kinds - 1).bit_length()
        padding = [0] * (length - len(pages) // kinds)
        feeds = {name: np.array(column, np.int64) for name, column in columns.items()}
        feeds[SAMPLED_CHUNKS] = feeds[SAMPLED_CHUNKS].reshape(-1, 4)
        if self.short_context is not None:
            feeds[LONG] = np.repeat([chunk.is_long for chunk in chunks], feeds[CHUNKS][:, 1])
        for index, kind in enumerate(self.kinds):
            own, least, limit = pages[index::kinds], NOT_KEPT if kind.is_one_page else 0, cache.pages[index]
            if min(own) < least or max(own) >= limit:
                wrong = next(page for page in own if not least <= page < limit)
                raise Invalid(f"page {wrong} is not in a cache of {limit:,} pages")
            feeds[kind.pages_feed] = np.array(own + padding, np.int64)
            feeds[kind.cache_feed] = cache.states[index].array
        plan = self._plan(self._program, (len(ids), len(rows), length, len(sampled), len(sampled_rows), *cache.pages))
        return DecoderStep(plan, feeds, plan.peak_bytes, plan.flops + attention_flops)

    def _check(self, cache: KVCache) -> None:
        if cache.kinds != self.kinds:
            raise Invalid("the cache was made for other kinds of layer than the decoder has")

    def _plan(self, program: Program, lengths: tuple[int, ...]) -> Plan:
        """For the `LENGTHS`, and then those of the caches."""
        if plan := self._plans.get(key := (id(program), lengths)):
            return plan
        sizes = Sizes(zip([*LENGTHS.values(), *(Atom(kind.cache_feed) for kind in self.kinds)], lengths, strict=True))
        for slack, origin in self._assumptions.items():
            if not sizes.meet(slack):
                raise Invalid(f"{origin} does not allow a step of {sizes[LENGTHS[IDS]]} tokens")
        return self._plans.put(key, program.bind(sizes), len(program.stages))
