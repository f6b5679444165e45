"""Decoding with recurrent layers and with shared keys, against the plain graph, whose ops the table checks."""

from functools import cache

import numpy as np
import pytest

from opserve_engine import Cancel, Cancelled, Invalid
from opserve_engine.generation import NOT_KEPT, Chunk, Decoder

from .graphs import Builder, normal
from .test_decoder import PROMISED, VOCABULARY, WIDTH, assert_promise_kept, decode, dirty_cache, named, text

TEXTS = [text(150), text(1, 1), text(40, 2)]
MASK = "attention_mask"


class Layers:
    """Each method is a kind of layer, and gives what is added to the hidden states."""

    def __init__(self, g, mask=MASK):
        self.g, self._masked, self._made, self._keys = g, {"mask": mask} if mask else {}, 0, None

    def projected(self, x, *shape, inputs=WIDTH):
        self._made += 1
        product = self.g.matmul(x, normal(inputs, int(np.prod(shape)), seed=self._made) / inputs**0.5)
        return self.g.reshape(product, shape=[0, 0, *shape]) if len(shape) > 1 else product

    def joined(self, x, features):
        return self.projected(self.g.reshape(x, shape=[0, 0, features]), WIDTH, inputs=features)

    def conv(self, x, taps=4):
        return self.g.causal_conv(x, normal(WIDTH, taps) / taps, normal(WIDTH), activation="swish", **self._masked)

    def long_conv(self, x):
        return self.conv(x, 21)

    def delta(self, x, value_depth=70, **options):
        g, (q, k, v) = self.g, (self.projected(x, *shape) for shape in [(2, 21), (2, 21), (4, value_depth)])
        decay, beta = g.mul(g.softplus(self.projected(x, 4)), np.float32(-0.03)), g.sigmoid(self.projected(x, 4))
        out = g.gated_delta_rule(q, k, v, decay, beta, normalize=True, **self._masked | options)
        return self.joined(out, 4 * value_depth)

    def attention(self, x, left=-1):
        self._keys = self.projected(x, 8), self.projected(x, 8), left
        return self.shared(x)

    def window(self, x):
        return self.attention(x, 20)

    def shared(self, x):
        """Attends to the keys of the last layer that made any."""
        g, (*keys, left) = self.g, self._keys
        options = {"key_mask": MASK, "causal": True, "window": [left, -1], "layout": "bthd"}
        k, v = (g.reshape(y, shape=[0, 0, 1, 8]) for y in keys)
        return self.joined(g.attention(self.projected(x, 2, 8), k, v, **options), 16)


def graph_of(*kinds, mask=MASK):
    g = Builder()
    for name in ("input_ids", MASK):
        g.input(name, np.zeros((1, 1), np.int64), ["batch", "length"])
    named(g, "position_ids", g.cum_sum(MASK, axis=1, exclusive=True))
    x, layers = g.gather(normal(VOCABULARY, WIDTH), "input_ids"), Layers(g, mask)
    for kind in kinds:
        x = g.add(x, kind(layers, x) if callable(kind) else getattr(layers, kind)(x))
    hidden = named(g, "last_hidden_state", x)
    return g.graph(named(g, "logits", g.matmul(hidden, normal(WIDTH, VOCABULARY) / WIDTH**0.5)))


MODELS = {
    "hybrid": ("conv", "delta", "attention", "conv"),
    "no attention": ("delta", "long_conv"),
    "shared keys": ("window", "shared", "conv", "attention", "shared", "shared"),
}


@cache
def plain_logits(engine, name):
    graph = engine.compile(graph_of(*MODELS[name]))
    return [engine.run(graph, {"input_ids": [x], MASK: [[1] * len(x)]})["logits"][0] for x in TEXTS]


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_the_plain_graphs_with_the_same_bits_in_any_chunks(engine, default_engine, name):
    decoder = Decoder(engine.compile(graph_of(*MODELS[name])))
    alone = decode(decoder, TEXTS[:1], 0, sizes=[1])
    for (index, position), logits in [*decode(decoder, TEXTS, 1).items(), *decode(decoder, TEXTS, 2, [3, 29]).items()]:
        np.testing.assert_allclose(logits, plain_logits(default_engine, name)[index][position], atol=3e-5)
        assert index or logits.tobytes() == alone[0, position].tobytes()


@pytest.mark.parametrize("precision", PROMISED)
def test_each_precision_keeps_its_promise_and_its_bits_on_any_threads(make_engine, default_engine, precision):
    graph = graph_of(*MODELS["hybrid"])
    one, three = (Decoder(make_engine(threads=count).compile(graph, precision=precision)) for count in (1, 3))
    alone = list(decode(one, TEXTS[2:], 0, sizes=[1]).values())
    assert_promise_kept(alone, plain_logits(default_engine, "hybrid")[2], precision)
    assert three.step(three.cache(9), [Chunk(TEXTS[2], 0, range(9), 40)]).tobytes() == np.stack(alone).tobytes()


def test_shared_keys_are_kept_once_and_their_last_readers_compute_only_what_is_sampled(default_engine):
    one, three = (Decoder(default_engine.compile(graph_of("attention", *["shared"] * count))) for count in (0, 2))
    assert three.page_bytes == one.page_bytes
    chunk = Chunk(text(64), 0, range(4), logits=3)
    assert three.bind(three.cache(4), [chunk]).plan.flops < 1.2 * one.bind(one.cache(4), [chunk]).plan.flops
    expected = default_engine.run(
        graph_of("attention", "shared", "shared"), {"input_ids": [text(64)], MASK: [[1] * 64]}
    )
    np.testing.assert_allclose(three.step(three.cache(4), [chunk]), expected["logits"][0, -3:], atol=3e-5)


@pytest.fixture(scope="module")
def decoder(default_engine):
    decoder = Decoder(default_engine.compile(graph_of(*MODELS["no attention"])))
    assert [kind.keeps for kind in decoder.kinds] == ["states", "notes"]
    return decoder


def test_a_step_needs_two_pages_to_go_on_from_and_changes_nothing_before_it(decoder, default_engine):
    cache, tokens, table = dirty_cache(decoder, 2), TEXTS[0], [NOT_KEPT] * 12
    table[2 * 1], table[2 * 2 + 1] = 0, 0  # the states after 32 tokens, and the notes from there on
    decoder.step(cache, [Chunk(tokens[:40], 0, table)])
    with pytest.raises(Cancelled):
        decoder.step(cache, [Chunk(text(50, 9), 40, table)], Cancel(0))
    decoder.step(cache, [Chunk(text(50, 9), 40, table)])
    [logits] = decoder.step(cache, [Chunk(tokens[37:90], 37, table)])
    np.testing.assert_allclose(logits, plain_logits(default_engine, "no attention")[0][89], atol=3e-5)
    assert all((state.array[1] == 0xFF).all() for state in cache.states)


@pytest.mark.parametrize(("table", "kind"), [([NOT_KEPT, 0, 0, 0], 0), ([0, 0, 0, NOT_KEPT], 1)])
def test_a_step_without_those_pages_is_refused_by_the_kernels_too(decoder, table, kind):
    cache = dirty_cache(decoder, 1)
    with pytest.raises(Invalid, match=f"lacks the page of {decoder.kinds[kind].keeps}"):
        decoder.step(cache, [Chunk([1], 17, table)])
    step = decoder.bind(cache, [Chunk([1], 17, [0] * 4)])
    for wrong in (table[kind::2], [0, 1]):
        step.feeds[decoder.kinds[kind].pages_feed] = np.array(wrong)
        with pytest.raises(Invalid, match=r"not in a cache|do not fit"):
            step.run()
    assert all((state.array == 0xFF).all() for state in cache.states)


def test_a_layer_that_starts_from_a_state_of_its_own_cannot_generate(default_engine):
    graph = graph_of(lambda layers, x: layers.delta(x, state=normal(1, 4, 21, 70)))
    with pytest.raises(Invalid, match=r"cannot generate.*neither take nor give a state"):
        Decoder(default_engine.compile(graph))


@pytest.mark.parametrize("mask", [MASK, None])
def test_padding_is_skipped_only_where_the_ops_are_told_of_it(default_engine, mask):
    graph = graph_of(*MODELS["hybrid"], mask=mask)
    kept = np.array([[1] * 40, [1] * 19 + [0] * 21, [0] * 3 + [1] * 9 + [0, 1] + [0] * 26])
    inputs = {"input_ids": np.reshape(text(120), (3, 40)), MASK: kept}
    call = default_engine.bind(default_engine.compile(graph, padding_mask=MASK, batch=True), inputs)
    assert ["does not hide the tokens" in note for note in call.explain()["notes"]] == [True] * (mask is None)
    plain = default_engine.run(graph, inputs)["logits"]
    assert call.run()["logits"][kept == 1].tobytes() == plain[kept == 1].tobytes()
