"""Runs a decoder one step at a time. The caller decides what goes into a step, and which pages each sequence has."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from opserve.context import Context, current_context
from opserve.errors import Invalid

from .._native import Cancel
from ..compiler.backend import Plan, State
from ..compiler.paging import CACHE, CHUNKS, IDS, LENGTHS, PAGE_TOKENS, PAGES, POSITIONS, SAMPLED, step_graph
from ..compiler.variant import weights_of
from ..core.cache import Cache
from ..core.sizes import Size, Sizes, assuming, fixed
from ..core.tensors import Array
from ..runtime.compiled import CompiledGraph

# A plan takes about 300 bytes for each stage, and a step's counts of tokens and of sequences decide which it needs.
_CACHED_STAGES = 1 << 16


class Chunk(NamedTuple):
    """The new tokens of one sequence, which has `start` tokens in the cache already."""

    tokens: Sequence[int]
    start: int
    pages: Sequence[int]  # the block table: the page of each `page_tokens` positions, the new ones included
    logits: int = 1  # how many of its last tokens are to give theirs


@dataclass(frozen=True)
class KVCache:
    """Pages of keys and values. A page takes memory from its first use, and need not be cleared for its next."""

    state: State
    pages: int
    page_bytes: int

    @property
    def nbytes(self) -> int:
        return self.pages * self.page_bytes

    def copy(self, source: int, target: int) -> None:
        self.state.copy(source, target)

    def discard(self, page: int) -> None:
        """Gives the page's memory back until it is next written."""
        self.state.discard(page)


@dataclass(slots=True)
class DecoderStep:
    """A step that is ready to run, and has allocated nothing yet. If it is cancelled it may be run again."""

    plan: Plan
    feeds: dict[str, Any]
    peak_bytes: int
    flops: int

    def run(self, cancel: Cancel | None = None) -> Array:
        """A row of logits for each token that is to give them."""
        return self.plan.run(self.feeds, cancel or current_context().cancel, None)[0]


class Decoder:
    """A graph from `input_ids` to `logits`, which names its `position_ids` and `last_hidden_state`, and whose tokens
    meet only in causal attention. It shares the packed weights of the graph.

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
            free_lengths = [Size.of(length) for name, length in LENGTHS.items() if name != CACHE]
            self._program = compiler.backend.compile(
                [step.logits], compiler.precision, free_lengths, compiler.calibration
            )
        self._assumptions, self._layers = assumptions.slacks, Counter(step.layers)
        self._plans: Cache[Plan] = Cache(_CACHED_STAGES)
        self.page_bytes, self.vocabulary = step.page_bytes, fixed(step.logits.shape[1])

    def weights(self) -> dict[str, int]:
        """As `CompiledGraph.weights`."""
        return weights_of(self._program)

    def cache(self, pages: int) -> KVCache:
        if pages < 1:
            raise Invalid(f"a KV cache needs at least one page of {self.page_bytes:,} bytes")
        return KVCache(self._backend.state(pages, self.page_bytes), pages, self.page_bytes)

    def step(self, cache: KVCache, chunks: Sequence[Chunk], cancel: Cancel | None = None) -> Array:
        return self.bind(cache, chunks).run(cancel)

    def bind(self, cache: KVCache, chunks: Sequence[Chunk]) -> DecoderStep:
        """All new keys are written before any is read, so a chunk may list pages that another one fills."""
        if cache.page_bytes != self.page_bytes:
            raise Invalid(f"the cache has pages of {cache.page_bytes:,} bytes, and the decoder of {self.page_bytes:,}")
        if not chunks:
            raise Invalid("a step needs at least one chunk")
        columns: dict[str, list[Any]] = {IDS: [], POSITIONS: [], CHUNKS: [], PAGES: [], SAMPLED: []}
        ids, positions, rows, pages, sampled = columns.values()
        attention_flops = 0
        for tokens, start, table, logits in chunks:
            count, end = len(tokens), start + len(tokens)
            needed = -(-end // PAGE_TOKENS)
            if not count or not 0 <= logits <= count or start < 0 or len(table) < needed:
                raise Invalid(f"a chunk of {count} tokens at position {start} does not fit its {len(table)} pages")
            rows.append((len(ids), count, start, len(pages)))
            ids.extend(tokens)
            positions.extend(range(start, end))
            pages.extend(table[:needed])
            sampled.extend(range(len(ids) - logits, len(ids)))
            for (flops, left), layers in self._layers.items():
                mean_keys = (start + end + 1) // 2
                attention_flops += layers * flops * count * (mean_keys if left < 0 else min(mean_keys, left + 1))
        if min(ids) < 0 or max(ids) >= self.vocabulary:
            wrong = next(token for token in ids if not 0 <= token < self.vocabulary)
            raise Invalid(f"the token {wrong} is not in the vocabulary of {self.vocabulary:,}")
        if min(pages) < 0 or max(pages) >= cache.pages:
            wrong = next(page for page in pages if not 0 <= page < cache.pages)
            raise Invalid(f"page {wrong} is not in a cache of {cache.pages:,} pages")
        # The block tables are padded to a power of two, so that a plan lasts while its sequences grow.
        pages += [0] * ((1 << (len(pages) - 1).bit_length()) - len(pages))
        feeds = {name: np.array(column, np.int64) for name, column in columns.items()} | {CACHE: cache.state.array}
        plan = self._plan(tuple(len(feeds[name]) for name in LENGTHS))
        return DecoderStep(plan, feeds, plan.peak_bytes, plan.flops + attention_flops)

    def _plan(self, lengths: tuple[int, ...]) -> Plan:
        if plan := self._plans.get(lengths):
            return plan
        sizes = Sizes(zip(LENGTHS.values(), lengths, strict=True))
        for slack, origin in self._assumptions.items():
            if not sizes.meet(slack):
                raise Invalid(f"{origin} does not allow a step of {sizes[LENGTHS[IDS]]} tokens")
        return self._plans.put(lengths, self._program.bind(sizes), len(self._program.stages))
