"""Encoder-decoders: attention over a source's cached keys, against the plain graph that it is derived from."""

import numpy as np
import pytest

from opserve_engine import Engine, Invalid
from opserve_engine.generation import NOT_KEPT, Chunk, Decoder

from .graphs import Builder, normal
from .test_decoder import named

VOCABULARY, WIDTH = 40, 32


def graph(keys=300, heads=4, key_heads=2, depth=16, value_depth=24, leak=False, **cross):
    g = Builder()
    for name in ("input_ids", "attention_mask"):
        g.input(name, np.zeros((1, 1), np.int64), ["batch", "length"])
    g.input("input_features", np.zeros((1, keys, WIDTH), np.float32), ["batch", keys, WIDTH])
    seeds = iter(range(100))

    def attend(asking, asked, **options):
        def project(x, count, size):
            weight = normal(WIDTH, count * size, seed=next(seeds)) / WIDTH**0.5
            return g.reshape(g.matmul(x, weight), shape=[0, 0, count, size])

        qkv = project(asking, heads, depth), project(asked, key_heads, depth), project(asked, key_heads, value_depth)
        joined = g.reshape(g.attention(*qkv, layout="bthd", **options), shape=[0, 0, -1])
        return g.add(asking, g.matmul(joined, normal(heads * value_depth, WIDTH, seed=next(seeds)) / 16))

    heard = attend("input_features", "input_features")
    positions = named(g, "position_ids", g.cum_sum("attention_mask", axis=1, exclusive=True))
    x = g.add(g.gather(normal(VOCABULARY, WIDTH), "input_ids"), g.gather(normal(64, WIDTH, seed=1), positions))
    for _ in range(2):
        x = attend(attend(x, x, causal=True, key_mask="attention_mask"), heard, **cross)
    if leak:
        x = g.add(x, g.reduce_mean(heard, axes=[1], keepdims=True))
    hidden = named(g, "last_hidden_state", x)
    return g.graph(named(g, "logits", g.matmul(hidden, normal(WIDTH, VOCABULARY) / 8)))


def plain_logits(model, tokens, source):
    ids = np.array([tokens])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "input_features": source[None]}
    return Engine().run(model, inputs)["logits"][0]


def table(number, source_page):
    return [3 * number, source_page, 3 * number + 1, NOT_KEPT, 3 * number + 2, NOT_KEPT]


def check_two_sequences(engine, keys, precision=None, error=1e-4, **shape):
    model = graph(keys, **shape)
    decoder = Decoder(engine.compile(model, precision=precision))
    assert [kind.keeps for kind in decoder.kinds] == ["keys", "source"]
    cache, sources = decoder.cache([6, 3]), [normal(keys, WIDTH, seed=seed) for seed in (7, 8)]
    texts = [np.random.default_rng(seed).integers(VOCABULARY, size=35).tolist() for seed in (0, 1)]
    for source, page in zip(sources, (2, 0), strict=True):
        decoder.encode(cache, source, page).run()
    tables = table(0, 2), table(1, 0)
    first = decoder.step(cache, [Chunk(texts[0][:34], 0, tables[0], 34), Chunk(texts[1][:1], 0, tables[1])])
    second = decoder.step(cache, [Chunk(texts[1][1:], 1, tables[1], 34), Chunk(texts[0][34:], 34, tables[0])])
    found = np.concatenate([first[:34], second[34:]]), np.concatenate([first[34:], second[:34]])
    for logits, tokens, source in zip(found, texts, sources, strict=True):
        np.testing.assert_allclose(logits, plain_logits(model, tokens, source), atol=error)
    return decoder, cache, texts[0], tables[0], found[0]


@pytest.mark.parametrize("keys", [1, 16, 37, 300, 530])
@pytest.mark.parametrize("shape", [{}, {"key_heads": 4, "depth": 64, "value_depth": 64}, {"softcap": 2.0}], ids=str)
def test_each_sequence_attends_to_its_own_source_with_the_same_bits_in_any_step(engine, keys, shape):
    decoder, cache, tokens, pages, logits = check_two_sequences(engine, keys, **shape)
    for at, token in enumerate(tokens):
        np.testing.assert_array_equal(decoder.step(cache, [Chunk([token], at, pages)])[0], logits[at])


def test_an_integer_precision_keeps_a_source_in_half_the_memory(engine):
    whole, half = (check_two_sequences(engine, 300, name, error=0.05)[0].kinds[1] for name in (None, "int16"))
    assert whole.page_bytes == 2 * half.page_bytes == 2 * 304 * 2 * (16 + 24) * 4


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"leak": True}, "other than by attending"), ({"causal": True}, 'must attend to all of "input_features"')],
)
def test_tokens_may_read_a_source_only_by_attending_to_all_of_it(options, reason):
    with pytest.raises(Invalid, match=reason):
        Decoder(Engine().compile(graph(**options)))


def test_a_source_must_fit_and_have_a_page():
    decoder = Decoder(Engine().compile(graph(20)))
    cache = decoder.cache([3, 1])
    with pytest.raises(Invalid, match=r"takes a source of float32 \[20, 32\], but is given float32 \[21, 32\]"):
        decoder.encode(cache, normal(21, WIDTH), 0)
    with pytest.raises(Invalid, match="page 1 is not in a cache of 1 pages"):
        decoder.encode(cache, normal(20, WIDTH), 1)
    with pytest.raises(Invalid, match="lacks the page of source"):
        decoder.step(cache, [Chunk([1], 0, [0, NOT_KEPT])])
