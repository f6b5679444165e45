"""Block tables over a real decoder with windows or recurrent states, in a cache whose unused pages hold NaN."""

import random
from dataclasses import replace
from functools import cache, partial

import pytest

from opserve_engine import Engine, Invalid
from opserve_engine.generation import Chunk, Decoder
from opserve_service.scheduler.generation.block_table import BlockTable
from opserve_service.scheduler.generation.pages import PageAllocator, PagedModel
from tests.engine.test_decoder import VOCABULARY, Model, text
from tests.engine.test_recurrent import Layers, graph_of

CHUNK, MOST_GUESSES = 24, 20
SMALL = Model(heads=2, key_heads=1, depth=16, value_depth=16)
LAYER_PAGE_BYTES = 16 * (16 + 16) * 4
# How far back each of the two layers looks.
LEFTS = [(-1, -1), (20, 20), (-1, 16), (7, 47), (0, -1)]
RECURRENT = {
    "hybrid": ("conv", "window", partial(Layers.delta, value_depth=2), "attention"),
    "no attention": ("conv",),
}


@cache
def decoder_of(lefts):
    if lefts in RECURRENT:
        return Decoder(Engine(threads=2).compile(graph_of(*RECURRENT[lefts])))
    return Decoder(Engine(threads=2).compile(replace(SMALL, left=lefts[0], second_left=lefts[1]).graph()))


def alone(decoder, tokens):
    """The bits of every token's logits, from one chunk that keeps all its pages."""
    pages = range(-(-len(tokens) // 16) * len(decoder.kinds))
    return [row.tobytes() for row in decoder.step(decoder.cache(len(pages)), [Chunk(tokens, 0, pages, len(tokens))])]


class Bench:
    def __init__(self, lefts, layer_pages):
        self.allocator = PageAllocator(layer_pages * LAYER_PAGE_BYTES)
        self.model = PagedModel(decoder_of(lefts), self.allocator.budget, CHUNK)

    def table(self, tokens, owner="owner"):
        return BlockTable(self.allocator, self.model, owner, tokens)

    def step(self, chunks):
        return self.model.decoder.step(self.allocator.cache_of(self.model), chunks)

    def read(self, tokens, owner="owner"):
        """Gives how many tokens came from the prefix cache, and the most layers' pages that were held."""
        table, most = self.table(tokens, owner), 0
        table.reuse_prefix()
        cached = table.filled
        while (at := table.filled) < len(tokens):
            table.extend()
            most = max(most, self.allocator.held_bytes // LAYER_PAGE_BYTES)
            [logits] = self.step([chunk := table.chunk(min(CHUNK, len(tokens) - at), [])._replace(logits=1)])
            table.advance(len(chunk.tokens))
        table.clear()
        assert logits.tobytes() == alone(self.model.decoder, tokens)[-1]
        return cached, most

    def check_and_spoil(self):
        """All that takes memory is within the budget, and no step can use what is left in a free page."""
        states, taken = self.allocator.cache_of(self.model).states, 0
        for pool, state in zip(self.model.pools, states, strict=True):
            state.array[[*pool.free, *pool.discarded, *range(pool.next_unused, len(state.array))]] = 0xFF
            taken += (pool.next_unused - len(pool.discarded)) * pool.page_bytes
        assert self.allocator.held_bytes + self.allocator.idle_bytes <= taken <= self.allocator.budget


@pytest.mark.parametrize("layer_pages", [44, 400])
@pytest.mark.parametrize("lefts", [*LEFTS, *RECURRENT], ids=str)
def test_company_prefixes_preemptions_and_guesses_change_no_bit(lefts, layer_pages):
    rng, bench = random.Random(f"{lefts} {layer_pages}"), Bench(lefts, layer_pages)
    allocator, stem, reused, preempted = bench.allocator, text(300), 0, 0
    wholes = [stem[: rng.randrange(100, 260)] + text(40, seed) for seed in range(1, 8)]
    texts = [whole[: rng.randrange(60, len(whole))] for whole in wholes]
    expected, tables = [alone(bench.model.decoder, whole) for whole in wholes], list(map(bench.table, texts))
    unfinished = list(range(len(wholes)))
    while unfinished:
        chunks = {}
        for at in rng.sample(unfinished, min(3, len(unfinished))):
            table, tokens, room = tables[at], texts[at], allocator.room
            if rng.random() < 0.02:
                table.clear()
                continue
            if (needed := table.missing_bytes() if table.numbers else table.bytes_to_start()) > room:
                others = [tables[other] for other in unfinished if other not in chunks and tables[other].numbers]
                rng.choice(others or [table]).clear()
                preempted += 1
                continue
            before = table.filled
            if not table.numbers:
                table.reuse_prefix()
            table.extend()
            assert room - allocator.room == needed
            table.reuse_prefix()
            reused += table.filled - before
            new = tokens[table.filled : table.filled + rng.randint(1, CHUNK)]
            guesses = wholes[at][len(tokens) :][: rng.randrange(MOST_GUESSES)]
            right = rng.randint(0, len(guesses))
            guesses[right:] = [(token + 1) % VOCABULARY for token in guesses[right:]]
            if table.filled + len(new) < len(tokens) or table.missing_bytes(len(guesses)) > allocator.room:
                guesses, right = [], 0
            table.extend(len(guesses))
            chunks[at] = table.chunk(len(new), guesses)._replace(logits=len(new + guesses)), len(new) + right
        bench.check_and_spoil()
        rows = iter(bench.step([chunk for chunk, _ in chunks.values()]) if chunks else [])
        for at, (chunk, kept) in chunks.items():
            found, end = [next(rows).tobytes() for _ in chunk.tokens], chunk.start + kept
            assert found[:kept] == expected[at][chunk.start : end]
            texts[at] += wholes[at][len(texts[at]) : end + 1]
            tables[at].advance(kept)
            tables[at].cut_back()
            assert tables[at].held_bytes <= bench.model.pages_for(len(texts[at])) * bench.model.page_bytes
            if end == len(wholes[at]):
                tables[at].clear()
                unfinished.remove(at)
    assert reused and allocator.held_bytes == 0 and bench.model.is_idle
    assert layer_pages > 44 or preempted or (lefts != "hybrid" and -1 not in tuple(lefts))


@pytest.mark.parametrize(
    ("lefts", "most"), [((-1, -1), 2 * 50), ((20, 20), 2 * 4), ((-1, 16), 50 + 4), ((7, 47), 3 + 6)]
)
def test_a_long_prompt_fits_in_what_its_layers_keep(lefts, most):
    """A window takes the pages that it and a chunk can touch."""
    bench = Bench(lefts, most)
    assert bench.model.max_tokens >= 800 > Bench(lefts, most - 1).model.max_tokens
    assert bench.read(text(800)) == (0, most)


@pytest.mark.parametrize("lefts", LEFTS, ids=str)
def test_a_next_turn_and_an_edit_go_on_from_the_last_page_that_is_the_same(lefts):
    bench, tokens = Bench(lefts, 400), text(600)
    bench.read(tokens)
    assert bench.read(tokens + text(30, 1))[0] == 592
    assert bench.read(tokens[:205] + text(100, 2))[0] == 192
    assert bench.read(tokens, "another")[0] == 0


@pytest.mark.parametrize(("lefts", "layer_pages"), [((20, 20), 10), ((7, 47), 14)])
def test_a_next_turn_needs_only_the_pages_of_the_last_window(lefts, layer_pages):
    bench, tokens = Bench(lefts, layer_pages), text(600)
    bench.read(tokens)
    assert bench.read(tokens + text(30, 1))[0] == 592
    assert bench.read(tokens[:205] + text(100, 2))[0] == 0


def test_a_window_is_not_reused_after_other_tokens():
    """The second layer's keys depend on what the first has seen, which is before its own window."""
    bench, tokens = Bench((20, 20), 400), text(200)
    bench.read(tokens)
    assert bench.read(text(16, 1) + tokens[16:])[0] == 0


def test_a_chunk_that_outruns_its_windows_pages_is_refused():
    bench = Bench((-1, 16), 400)
    table = bench.table(tokens := text(200))
    table.extend()
    with pytest.raises(Invalid, match="page -1 is not in a cache"):
        bench.step([Chunk(tokens, 0, table.numbers)])
