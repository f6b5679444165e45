"""Decoding over a paged KV cache, against attention written out in numpy."""

import random
import time
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import opserve
from opserve_engine import Cancel, Cancelled, Engine, Invalid
from opserve_engine.compiler.cache_layout import CHUNKS, PAGES
from opserve_engine.generation import Chunk, Decoder
from tests.support.models import write_llama

from .graphs import Builder, normal

VOCABULARY, WIDTH, POSITIONS = 50, 32, 1024
FLOAT32_ERROR = 5e-5  # logits reach 35, and the worst is off by 1.6e-5
# The error of one product, as docs/precision.md promises it.
PROMISED = {"int16": 2e-4, "int8": 1e-2, "bfloat16": 2e-3}


@dataclass(frozen=True)
class Model:
    """Two layers of attention with rotary positions, and nothing else."""

    heads: int = 6
    key_heads: int = 2
    depth: int = 64
    value_depth: int = 64
    left: int = -1
    second_left: int | None = None  # if the second layer differs
    softcap: float | None = None
    key_bias: float = 0  # of the first layer, where the queries then have a bias of 20

    def biases(self, layer):
        """Of the queries and the keys. They lie on the features that turn most slowly, as those of Qwen2 do."""
        slowest = np.float32(np.arange(self.depth) == self.depth // 2 - 1) * (layer == 0 and self.key_bias > 0)
        return np.tile(20 * slowest, self.heads), np.tile(self.key_bias * slowest, self.key_heads)

    def left_of(self, layer):
        return self.left if self.second_left is None or not layer else self.second_left

    def weights(self, layer):
        shapes = [(WIDTH, self.heads * self.depth), (WIDTH, self.key_heads * self.depth)]
        shapes += [(WIDTH, self.key_heads * self.value_depth), (self.heads * self.value_depth, WIDTH)]
        return [normal(*shape, seed=4 * layer + at) / shape[0] ** 0.5 for at, shape in enumerate(shapes)]

    def turns(self):
        slowest = 1e-6 if self.key_bias else 0.01
        angles = np.arange(POSITIONS)[:, None] * slowest ** np.linspace(0, 1, self.depth // 2)
        return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def graph(self, mixer=lambda g, x: x, **attention):
        g = Builder()
        for name in ("input_ids", "attention_mask"):
            g.input(name, np.zeros((1, 1), np.int64), ["batch", "length"])
        positions = named(g, "position_ids", g.cum_sum("attention_mask", axis=1, exclusive=True))
        x = g.gather(normal(VOCABULARY, WIDTH), "input_ids")
        options = {"causal": True, "softcap": self.softcap, "layout": "bthd"} | attention
        for layer in range(2):
            *projections, out = self.weights(layer)
            options["window"] = [self.left_of(layer), -1]
            q, k, v = (g.matmul(x, weight) for weight in projections)
            if self.key_bias:
                q, k = (g.add(y, bias) for y, bias in zip((q, k), self.biases(layer), strict=True))
            q = g.rotary_embedding(q, *self.turns(), positions, num_heads=self.heads)
            k = g.rotary_embedding(k, *self.turns(), positions, num_heads=self.key_heads)
            heads = zip((q, k, v), (self.depth, self.depth, self.value_depth), strict=True)
            q, k, v = (g.reshape(y, shape=[0, 0, -1, depth]) for y, depth in heads)
            attended = g.reshape(g.attention(q, k, v, key_mask="attention_mask", **options), shape=[0, 0, -1])
            x = g.add(mixer(g, x), g.matmul(attended, out))
        hidden = named(g, "last_hidden_state", x)
        return g.graph(named(g, "logits", g.matmul(hidden, normal(WIDTH, VOCABULARY))))

    def logits(self, tokens):
        count, x = len(tokens), normal(VOCABULARY, WIDTH)[tokens].astype(np.float64)
        cos, sin = (table[:count] for table in self.turns())
        behind = np.arange(count)[:, None] - np.arange(count)

        def turned(y):
            first, second = np.split(y, 2, -1)
            return np.concatenate([cos * first - sin * second, sin * first + cos * second], -1)

        for layer in range(2):
            *projections, out = self.weights(layer)
            projected = (x @ w + bias for w, bias in zip(projections, (*self.biases(layer), 0), strict=True))
            heads = zip(projected, (self.heads, self.key_heads, self.key_heads), strict=True)
            q, k, v = (y.reshape(count, n, -1).swapaxes(0, 1).repeat(self.heads // n, 0) for y, n in heads)
            scores = turned(q) @ turned(k).swapaxes(1, 2) / self.depth**0.5
            scores = self.softcap * np.tanh(scores / self.softcap) if self.softcap else scores
            seen = (behind >= 0) & ((behind <= self.left_of(layer)) | (self.left_of(layer) < 0))
            scores = np.where(seen, scores, -np.inf)
            weights = np.exp(scores - scores.max(-1, keepdims=True))
            x = x + (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1).reshape(count, -1) @ out
        return x @ normal(WIDTH, VOCABULARY)


def named(g, name, value):
    assert g.nodes[-1]["outputs"] == [value]
    g.nodes[-1]["outputs"] = [name]
    return name


def text(count, seed=0):
    return np.random.default_rng(seed).integers(VOCABULARY, size=count).tolist()


def dirty_cache(decoder, pages):
    cache = decoder.cache(pages)
    for state in cache.states:
        state.array[:] = 0xFF  # NaN in every floating type
    return cache


def decode(decoder, texts, seed, sizes=(1, 1, 1, 2, 5, 16, 37, 90)):
    """Feeds the texts side by side in random chunks and pages. Gives the logits by text and position.

    A page of NaN stands in for those that a window has left.
    """
    chance = random.Random(seed)
    needs = [-(-len(tokens) // decoder.page_tokens) * len(decoder.kinds) for tokens in texts]
    free, cache = chance.sample(range(sum(needs)), sum(needs)), dirty_cache(decoder, sum(needs) + 1)
    tables, done, found = [[free.pop() for _ in range(need)] for need in needs], [0] * len(texts), {}
    while waiting := [index for index, tokens in enumerate(texts) if done[index] < len(tokens)]:
        chunks, places = [], []
        for index in chance.sample(waiting, chance.randint(1, len(waiting))):
            tokens = texts[index][done[index] : done[index] + chance.choice(sizes)]
            for at, kind in enumerate(decoder.kinds):
                for page in range(kind.first_page(done[index])):
                    tables[index][page * len(decoder.kinds) + at] = sum(needs)
            chunks.append(Chunk(tokens, done[index], tables[index], len(sizes) == 1 or chance.random() < 0.8))
            done[index] += len(tokens)
            places += [(index, done[index] - 1)] * chunks[-1].logits
        found.update(zip(places, decoder.step(cache, chunks), strict=True))
    return found


MODELS = {
    "grouped": Model(),
    "one key head for many": Model(heads=9, key_heads=1, depth=16, value_depth=16),
    "ungrouped and deep": Model(heads=2, depth=128, value_depth=128),
    "odd depths": Model(heads=4, depth=10, value_depth=21),
    "short window": Model(heads=4, depth=32, value_depth=32, left=20),
    "long window, capped": Model(heads=3, key_heads=3, depth=8, value_depth=40, left=270, softcap=1.5),
    "a window in one layer": Model(heads=2, key_heads=1, depth=16, value_depth=16, second_left=16),
    "two windows": Model(heads=2, key_heads=1, depth=16, value_depth=16, left=5, second_left=33),
}


TEXTS = [text(540), text(1, 1), text(70, 2)]  # the first spans three partitions


@lru_cache
def expected_logits(name):
    return [MODELS[name].logits(tokens) for tokens in TEXTS]


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_plain_attention(engine, name):
    found = decode(Decoder(engine.compile(MODELS[name].graph())), TEXTS, seed=1)
    assert len(found) > 20
    for (index, position), logits in found.items():
        np.testing.assert_allclose(logits, expected_logits(name)[index][position], atol=FLOAT32_ERROR)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("grouped", "int8"),
        ("odd depths", None),
        ("long window, capped", "int16"),
        ("short window", "bfloat16"),
        ("a window in one layer", "int8"),
    ],
)
def test_logits_have_the_same_bits_in_any_chunks_and_company(make_engine, name, precision):
    graph = MODELS[name].graph()
    alone = decode(Decoder(make_engine(threads=1).compile(graph, precision=precision)), TEXTS[:1], 0, sizes=[1])
    decoder = Decoder(make_engine(threads=3).compile(graph, precision=precision))
    for seed in range(2):
        for (index, position), logits in decode(decoder, TEXTS, seed).items():
            assert index or logits.tobytes() == alone[0, position].tobytes()


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    graph = opserve.from_pretrained(write_llama(tmp_path_factory.mktemp("llama"), width=96, dtype="bfloat16"))
    return {key: value for key, value in graph.to_dict().items() if key != "text"}


@pytest.mark.parametrize("precision", [None, "bfloat16", "int16", "int8"])
def test_a_llama_keeps_its_bits_and_shares_its_graphs_weights(llama, precision):
    graph = Engine(threads=3).compile(llama, precision=precision, padding_mask="attention_mask", batch=True)
    decoder = Decoder(graph)
    assert decoder.weights().keys() <= graph.weights().keys()
    alone = decode(decoder, TEXTS[2:], 0, sizes=[1])
    for (index, position), logits in decode(decoder, TEXTS, 0, sizes=[1, 3, 20, 300]).items():
        assert index != 2 or logits.tobytes() == alone[0, position].tobytes()


def test_attention_over_a_long_context_stops_at_its_deadline(default_engine, llama):
    decoder, context = Decoder(default_engine.compile(llama)), 4_000_000
    step = decoder.bind(decoder.cache(1), [Chunk(text(4096), context, [0] * (context // 15))])
    assert step.flops > 1e13  # minutes of work
    started = time.process_time()
    with pytest.raises(Cancelled):
        step.run(Cancel(0.05))
    assert time.process_time() - started < 1


@pytest.mark.parametrize(
    ("precision", "key_bias", "narrow_layers"),
    [("int16", 1, 2), ("int16", 16, 1), ("int8", 16, 2), ("int8", 400, 1), ("bfloat16", 0, 0), (None, 0, 0)],
)
def test_integer_precisions_hold_in_16_bits_the_layers_whose_keys_allow_it(
    default_engine, precision, key_bias, narrow_layers
):
    decoder = Decoder(default_engine.compile(Model(key_bias=key_bias).graph(), precision=precision))
    numbers = decoder.page_tokens * 2 * (64 + 64)
    assert decoder.page_bytes == numbers * (2 * narrow_layers + 4 * (2 - narrow_layers))


def assert_promise_kept(logits, expected, precision):
    """With attention's own, nine products follow one another, and their errors add up to √9 times one's."""
    assert np.linalg.norm(logits - expected) / np.linalg.norm(expected) < 3 * PROMISED[precision]


@pytest.mark.parametrize("key_bias", [0, 400])
@pytest.mark.parametrize("precision", PROMISED)
def test_each_precision_keeps_its_promise_whatever_the_keys_bias(engine, precision, key_bias):
    model, tokens = Model(key_bias=key_bias), text(40)
    compiled, expected = engine.compile(model.graph(), precision=precision), model.logits(tokens)
    found = decode(Decoder(compiled), [tokens], 0, sizes=[1])
    assert_promise_kept([found[0, at] for at in range(40)], expected, precision)
    [whole] = engine.run(compiled, {"input_ids": [tokens], "attention_mask": [[1] * 40]})["logits"]
    assert_promise_kept(whole, expected, precision)


@pytest.mark.parametrize(("dtype", "bias", "page_bytes"), [("bfloat16", 400, 8192), ("float32", 2, 4096)])
def test_the_key_biases_of_a_models_folder_are_found(default_engine, tmp_path, dtype, bias, page_bytes):
    folder = write_llama(tmp_path, dtype=dtype, attention_bias=True)
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if "self_attn" in name]:
        size = bias if "k_proj" in name else 0
        weights[name.replace("weight", "bias")] = np.full(len(weights[name]), -size, dtype)
    save_file(weights, folder / "model.safetensors")
    graph = opserve.from_pretrained(folder)
    graph.text = None
    assert Decoder(default_engine.compile(graph.to_dict(), precision="int8")).page_bytes == page_bytes


@pytest.fixture(scope="module")
def decoder(default_engine):
    return Decoder(default_engine.compile(Model().graph()))


def test_sequences_share_the_pages_of_a_prefix(decoder):
    tokens, cache = text(40), dirty_cache(decoder, 6)
    first, second = decoder.step(cache, [Chunk(tokens, 0, [0, 1, 2]), Chunk(tokens[32:], 32, [0, 1, 3])])
    cache.states[0].copy(2, 4)
    cache.states[0].discard(2)
    [third] = decoder.step(cache, [Chunk(tokens[39:], 39, [0, 1, 4])])
    assert first.tobytes() == second.tobytes() == third.tobytes()


def test_only_rows_that_sample_get_logits(decoder):
    cache = decoder.cache(2)
    without, with_logits = (decoder.bind(cache, [Chunk(text(20), 0, [0, 1], wanted)]) for wanted in (False, True))
    assert without.run().shape == (0, VOCABULARY)
    assert with_logits.run().shape == (1, VOCABULARY)
    after_attention = 2 * WIDTH * (Model.heads * Model.value_depth + VOCABULARY)
    assert with_logits.flops - without.flops == pytest.approx(after_attention, rel=0.1)


def test_a_cancelled_step_can_run_again(decoder):
    step = decoder.bind(dirty_cache(decoder, 4), [Chunk(text(64), 0, range(4))])
    with pytest.raises(Cancelled):
        step.run(Cancel(0))
    np.testing.assert_allclose(step.run()[0], Model().logits(text(64))[-1], atol=FLOAT32_ERROR)


@pytest.mark.parametrize(
    ("chunks", "message"),
    [
        ([], "at least one chunk"),
        ([Chunk([], 0, [0])], "a chunk of 0 tokens"),
        ([Chunk([1], -1, [0])], "at position -1"),
        ([Chunk([1, 2], 15, [0])], "does not fit its 1 pages"),
        ([Chunk([1], 0, [2])], "page 2 is not in a cache of 2 pages"),
        ([Chunk([1], 16, [-1, 0])], "page -1 is not in a cache"),
        ([Chunk([1, VOCABULARY], 0, [0])], "the token 50 is not in the vocabulary"),
        ([Chunk([-1], 0, [0])], "the token -1 is not in the vocabulary"),
        ([Chunk([1], POSITIONS, [0] * 65)], "index 1024 is out of range"),
    ],
)
def test_a_bad_step_is_refused_and_writes_nothing(decoder, chunks, message):
    cache = dirty_cache(decoder, 2)
    with pytest.raises(Invalid, match=message):
        decoder.step(cache, chunks)
    assert (cache.states[0].array == 0xFF).all()


@pytest.mark.parametrize(
    ("feed", "wrong"),
    [
        (PAGES, [0, 2]),
        (PAGES, [-1, 0]),
        *((CHUNKS, [row]) for row in ([1, 2, 15, 0], [0, 3, 15, 0], [0, 2, 31, 0], [0, 2, 15, 1], [0, 2, 2**62, 0])),
    ],
    ids=str,
)
def test_the_kernel_checks_block_tables_too(decoder, feed, wrong):
    cache = dirty_cache(decoder, 2)
    step = decoder.bind(cache, [Chunk([1, 2], 15, [0, 1])])
    step.feeds[decoder.kinds[0].pages_feed if feed == PAGES else feed] = np.array(wrong)
    with pytest.raises(Invalid, match=r"not in a cache|do not fit"):
        step.run()
    assert (cache.states[0].array == 0xFF).all()


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (Model().graph(causal=False), "must be causal"),
        (Model().graph(bias=np.ones((1, 1, 1, 1), np.float32)), "no bias"),
        (Model().graph(mixer=lambda g, x: g.cum_sum(x, axis=1)), "cum_sum"),
        (Model().graph(mixer=lambda g, x: g.softmax(x, axis=1)), "softmax"),
    ],
)
def test_a_graph_whose_tokens_meet_elsewhere_cannot_generate(default_engine, graph, message):
    with pytest.raises(Invalid, match=f"cannot generate.*{message}"):
        Decoder(default_engine.compile(graph))
