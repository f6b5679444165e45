"""Attention under an integer precision, against NumPy's float64."""

import numpy as np
import pytest

from .checks import about, assert_same_bits
from .graphs import Builder, normal
from .table import references
from .test_attention import random_masking
from .test_integer_products import WAYS, each_precision, engine_for, steps

# Relative errors: twice that of one product, as attention has two.
TOLERANCE = {"int16": 4e-4, "int8": 2e-2}


@pytest.fixture(scope="module", params=WAYS, ids=lambda way: way[0] + "+vnni" * way[1])
def engine(request):
    engine = engine_for(*request.param)
    if steps(bound(engine, "int8", random_inputs(2, 2)))[0][1] == "float32":
        pytest.skip("attention is faster in float32 here")
    return engine


def random_inputs(queries, keys, depth=32, width=32):
    return {"q": normal(2, 2, queries, depth), "k": normal(2, 1, keys, depth), "v": normal(2, 1, keys, width, seed=1)}


def bound(engine, precision, inputs, **attrs):
    g = Builder()
    out = g.attention(**{name: g.input(name, x) for name, x in inputs.items()}, **attrs)
    return engine.bind(engine.compile(g.graph(out), precision=precision), g.feeds)


def attend(engine, precision, inputs, **attrs):
    [out] = bound(engine, precision, inputs, **attrs).run().values()
    return out


def error_of(engine, precision, inputs, **attrs):
    [expected] = references.attention(**inputs | {name: inputs[name].astype(float) for name in "qkv"}, **attrs)
    return np.linalg.norm(attend(engine, precision, inputs, **attrs) - expected) / (np.linalg.norm(expected) or 1)


@each_precision
def test_random_sizes_and_options_stay_within_the_precision(engine, precision):
    """The sizes fall on both sides of those of vectors, words, tiles, strips, blocks and tasks."""
    rng = np.random.default_rng([*engine.isa.encode(), *precision.encode()])
    for _ in range(10):
        queries, keys = (int(rng.integers(2, rng.choice([6, 40, 110, 300]))) for _ in range(2))
        inputs, attrs = random_masking(rng, queries, keys)
        inputs |= random_inputs(queries, keys, *rng.choice([32, 33, 40, 64, 80, 128], 2).tolist())
        with about(({name: x.shape for name, x in inputs.items()}, attrs)):
            assert error_of(engine, precision, inputs, **attrs) < TOLERANCE[precision]


@each_precision
def test_each_token_has_its_own_range(engine, precision):
    inputs, sizes = random_inputs(20, 100), np.resize(np.float32([1, 1e-3, 0, 30]), (100, 1))
    for q, k, v in (1e-25, 1e25, 1e-30), (1e30, 1e-30, 1e36), (0, 1, sizes), (1, sizes / 30, 1):
        scaled = {name: inputs[name] * factor for name, factor in zip("qkv", (q, k, v), strict=True)}
        assert 1e-6 < error_of(engine, precision, scaled) < TOLERANCE[precision]


@each_precision
def test_no_sum_overflows_and_small_weights_are_not_lost(engine, precision):
    """Equal tokens give the largest sums. Beside one heavy key, each of their weights is under half a step."""
    inputs = {name: np.ones_like(x) for name, x in random_inputs(3, 192, 128, 64).items()}
    for lead in 0, 6.4, 11.2:
        bias = np.float32([lead, *[0] * 191])
        assert error_of(engine, precision, inputs | {"bias": bias}) < TOLERANCE[precision] / 4


@each_precision
def test_hidden_keys_other_queries_and_padding_change_no_bit(engine, precision):
    inputs, shown = random_inputs(210, 210), (np.arange(210) >= 13) & (np.arange(210) % 7 != 3)
    attrs = {"causal": True, "window": [101, -1]}
    whole = attend(engine, precision, inputs | {"key_mask": shown[None]}, **attrs)
    for name, poison in ("k", np.inf), ("v", np.nan):
        inputs[name][:, :, ~shown] = inputs[name][:, :, 150:] = poison
    poisoned = attend(engine, precision, inputs | {"key_mask": shown[None]}, **attrs)
    assert_same_bits(poisoned[:, :, :150], whole[:, :, :150])
    assert np.isnan(poisoned[:, :, 151:]).all()
    few = {"q": inputs["q"][:, :, 147:150], "k": inputs["k"][:, :, 13:150], "v": inputs["v"][:, :, 13:150]}
    alone = attend(engine, precision, few | {"key_mask": shown[None, 13:150]}, align="bottom_right", **attrs)
    assert_same_bits(alone, whole[:, :, 147:150])


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_what_is_not_finite_and_is_seen_gives_nan(engine, name):
    inputs = random_inputs(5, 120)
    inputs[name][0, 0, 3, 7], inputs[name][1, 0, 3, 7] = np.nan, -np.inf
    assert np.isnan(attend(engine, "int8", inputs)[:, 0, 3]).all()


def test_explain_says_which_attentions_stay_in_float32(engine):
    g, inputs = Builder(), random_inputs(4, 9)
    q, k, v = (g.input(name, x) for name, x in inputs.items())
    narrow = g.input("narrow", normal(2, 1, 9, 16))
    outputs = [
        g.attention(q, k, v),
        g.attention(q, k, narrow),
        g.attention(g.input("one", normal(2, 2, 1, 32)), k, v),
        g.attention(q, g.add(k, 50 * normal(32)), v),
        *g.node("attention", {"q": q, "k": v, "v": k}, {"with_weights": True}, results=2),
    ]
    call = engine.bind(engine.compile(g.graph(*outputs), precision="int16"), g.feeds)
    assert [precision for op, precision in steps(call) if op == "attention"] == ["int16", *["float32"] * 4]
