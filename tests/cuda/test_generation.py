"""Decoding over a paged KV cache on the device, against attention written out in numpy."""

import gc
from dataclasses import replace

import numpy as np
import pytest

import opserve
from opserve_engine import Engine, Invalid, TooLarge
from opserve_engine.backends.cuda import paged_attention
from opserve_engine.backends.cuda.memory import Memory
from opserve_engine.generation import Chunk, Decoder
from tests.engine.test_decoder import FLOAT32_ERROR, MODELS, PROMISED, VOCABULARY, Model, assert_promise_kept, text
from tests.engine.test_sources import check_two_sequences
from tests.support.models import write_llama

from .watch import watching

pytestmark = pytest.mark.usefixtures("memory")
SMALL = Model(heads=2, key_heads=1, depth=16, value_depth=16)


def dirty_cache(decoder, pages):
    cache = decoder.cache(pages)
    cache.states[0].tensor.fill_(0xFF)  # NaN in every floating type
    return cache


def check_steps(decoder, model, texts, steps):
    """Each step lists how many more tokens each text gets. The texts' pages are shuffled together."""
    expected, done = [model.logits(tokens) for tokens in texts], [0] * len(texts)
    tables = np.random.default_rng(0).permutation(24 * len(texts)).reshape(len(texts), -1).tolist()
    cache = dirty_cache(decoder, 24 * len(texts))
    for counts in steps:
        taken = [index for index, count in enumerate(counts) if count]
        chunks = [Chunk(texts[at][done[at] : done[at] + counts[at]], done[at], tables[at]) for at in taken]
        done = [before + count for before, count in zip(done, counts, strict=True)]
        step = decoder.bind(cache, chunks)
        with watching(step.peak_bytes):
            logits = step.run()
        np.testing.assert_allclose(logits, [expected[at][done[at] - 1] for at in taken], atol=FLOAT32_ERROR)


@pytest.mark.parametrize("name", MODELS)
def test_prompts_and_streams_share_steps(engine, name):
    model, texts = MODELS[name], [text(80), text(20, 1), text(4, 2)]
    check_steps(Decoder(engine.compile(model.graph())), model, texts, [(66, 15, 0), (1, 1, 1), (13, 1, 3)])


@pytest.mark.parametrize("left", [-1, 100])
def test_a_long_sequences_keys_are_shared_out(engine, monkeypatch, left):
    monkeypatch.setattr(paged_attention, "SHORTEST_PART", 32)
    model = Model(heads=2, key_heads=1, depth=16, value_depth=20, left=left, softcap=4)
    check_steps(Decoder(engine.compile(model.graph())), model, [text(200), text(9, 1)], [(190, 0), (1, 1), (9, 8)])


@pytest.mark.parametrize(
    ("name", "window"), [("short window", 20), ("two windows", 33), ("a window in one layer", None)]
)
def test_all_layers_keep_the_widest_window_and_read_no_page_before_it(engine, name, window):
    decoder, tokens = Decoder(engine.compile(MODELS[name].graph())), text(70)
    [kind], cache = decoder.kinds, dirty_cache(decoder, 6)
    assert kind.window == window
    decoder.step(cache, [Chunk(tokens[:67], 0, range(5), 0)])
    table = [5 if page < kind.first_page(67) else page for page in range(5)]
    [logits] = decoder.step(cache, [Chunk(tokens[67:], 67, table)])
    np.testing.assert_allclose(logits, MODELS[name].logits(tokens)[-1], atol=FLOAT32_ERROR)


def test_a_step_may_have_more_chunks_than_a_program_searches_at_once(engine):
    model, decoder = SMALL, Decoder(engine.compile(SMALL.graph()))
    chunks = [Chunk([page % VOCABULARY], 0, [page], logits=page % 43 == 0) for page in range(130)]
    expected = [model.logits(chunk.tokens)[0] for chunk in chunks if chunk.logits]
    np.testing.assert_allclose(decoder.step(dirty_cache(decoder, 130), chunks), expected, atol=FLOAT32_ERROR)


@pytest.mark.parametrize("key_bias", [0, 400])
@pytest.mark.parametrize("precision", PROMISED)
def test_each_precision_keeps_its_promise_whatever_the_keys_bias(engine, precision, key_bias):
    model, tokens = replace(SMALL, key_bias=key_bias), text(21)
    compiled, expected = engine.compile(model.graph(), precision=precision), model.logits(tokens)
    decoder = Decoder(compiled)
    step = decoder.bind(
        dirty_cache(decoder, 2),
        [Chunk(tokens[:14], 0, [1])] + [Chunk([tokens[at]], at, [1, 0]) for at in range(14, 21)],
    )
    with watching(step.peak_bytes):
        assert_promise_kept(step.run(), expected[13:], precision)
    [whole] = engine.run(compiled, {"input_ids": [tokens], "attention_mask": [[1] * 21]})["logits"]
    assert_promise_kept(whole, expected, precision)


def test_a_decode_step_is_one_recording_as_its_streams_grow_and_change(engine, memory, uploads):
    decoder, texts = Decoder(engine.compile(SMALL.graph())), [text(18, seed) for seed in range(4)]
    cache, expected = dirty_cache(decoder, 8), [SMALL.logits(tokens) for tokens in texts]
    tables = [[2 * at, 2 * at + 1] for at in range(4)]
    assert not len(
        decoder.step(cache, [Chunk(x[:17], 0, table, False) for x, table in zip(texts, tables, strict=True)])
    )
    for position, streams in [(17, [0, 1, 2, 3]), (16, [3, 1, 0]), (17, [2, 0, 1]), (16, [3, 2, 1, 0])]:
        uploads.clear()
        logits = decoder.step(cache, [Chunk([texts[at][position]], position, tables[at]) for at in streams])
        np.testing.assert_allclose(logits, [expected[at][position] for at in streams], atol=FLOAT32_ERROR)
    assert len(memory.recordings) == 1 and sorted(uploads) == [(4,), (4,), (4,), (4, 4), (8,)]


def test_each_cache_has_its_own_recording(engine):
    decoder, texts = Decoder(engine.compile(SMALL.graph())), [text(3), text(3, 1)]
    caches = [dirty_cache(decoder, 1) for _ in texts]
    for position in range(3):
        for tokens, cache in zip(texts, caches, strict=True):
            [logits] = decoder.step(cache, [Chunk([tokens[position]], position, [0])])
            np.testing.assert_allclose(logits, SMALL.logits(tokens)[position], atol=FLOAT32_ERROR)


def test_sequences_share_and_copy_the_pages_of_a_prefix(engine):
    decoder, tokens = Decoder(engine.compile(SMALL.graph())), text(24)
    cache = dirty_cache(decoder, 4)
    found = [*decoder.step(cache, [Chunk(tokens[16:], 16, [0, 2]), Chunk(tokens, 0, [0, 1])])]
    cache.states[0].copy(1, 3)
    cache.states[0].discard(1)
    found += [*decoder.step(cache, [Chunk(tokens[23:], 23, [0, 3])])]
    np.testing.assert_allclose(found, [SMALL.logits(tokens)[-1]] * 3, atol=FLOAT32_ERROR)


def test_caches_borrow_the_calls_memory_until_they_are_dropped(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "memory", Memory(10_000_000))
    engine = Engine("cuda")
    decoder, call = Decoder(engine.compile(SMALL.graph())), engine.bind_op("neg", {"x": np.ones(100_000)})
    pages = engine.max_cache_bytes // decoder.page_bytes
    caches = [decoder.cache(pages) for _ in range(2)]
    with pytest.raises(TooLarge, match=r"the KV caches would take .* the limit is 3,000,000"):
        decoder.cache(pages)
    with pytest.raises(TooLarge, match="the call would take"):
        call.run()
    caches.pop()
    gc.collect()
    assert call.run()["out"][0] == -1 and decoder.cache(pages).pages == (pages,)


def test_a_recording_does_not_keep_its_cache(engine, memory):
    decoder = Decoder(engine.compile(SMALL.graph()))
    cache = decoder.cache(1)
    for position in range(2):
        decoder.step(cache, [Chunk([1], position, [0])])
    del cache
    gc.collect()
    assert len(memory.recordings) == 1 and not memory._states


def test_heads_of_512_features_generate_and_deeper_ones_are_refused(engine):
    model = Model(heads=2, key_heads=1, depth=512, value_depth=512)
    check_steps(Decoder(engine.compile(model.graph())), model, [text(21)], [(20,), (1,)])
    for refused in Model(depth=514), Model(heads=17, key_heads=1, depth=258):
        with pytest.raises(Invalid, match=r"cannot generate.*heads of at most 512 features"):
            Decoder(engine.compile(refused.graph()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_llama_matches_the_cpu(engine, cpu, tmp_path, dtype):
    graph = opserve.from_pretrained(write_llama(tmp_path, dtype=dtype)).to_dict()
    del graph["text"]
    found = []
    for decoder in (Decoder(each.compile(graph)) for each in (engine, cpu)):
        cache = decoder.cache(2)
        found.append([decoder.step(cache, [x]) for x in (Chunk(text(17), 0, [1, 0]), Chunk([7], 17, [1, 0]))])
    np.testing.assert_allclose(*found, atol=1e-4)


@pytest.mark.parametrize("keys", [5, 70])
def test_each_sequence_attends_to_its_own_source(engine, monkeypatch, keys):
    monkeypatch.setattr(paged_attention, "SHORTEST_PART", 32)
    check_two_sequences(engine, keys, heads=2, key_heads=1)
