"""`precision: "bfloat16"`: on the processor's instructions where it has them, and on the other sets' imitation."""

import ml_dtypes
import numpy as np
import pytest

from opserve_engine import Engine

from .checks import about, assert_close, assert_same_bits
from .graphs import Builder, normal
from .table import references


@pytest.fixture
def rounding(make_engine):
    def make(threads=2):
        engine = make_engine(threads=threads)
        if engine.isa == "avx512" and not engine._backend.has_bfloat16:
            pytest.skip("this processor has AVX-512, but its products do not run in bfloat16")
        engine._backend.has_bfloat16 = True
        return engine

    return make


def run(engine, g, output, **options):
    return engine.run(engine.compile(g.graph(output), precision="bfloat16", **options), g.feeds)[output]


def rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(float)


def test_explain_says_which_precision_runs():
    engine, g = Engine(threads=1, isa="baseline"), Builder()
    x, w = normal(3, 64), normal(64, 64)
    y = g.matmul(g.input("x", x), w)
    call = engine.bind(engine.compile(g.graph(y), precision="bfloat16"), g.feeds)
    assert (call.explain()["precision"], len(call.explain()["notes"])) == ("float32", 1)
    assert_close(call.run()[y], x.astype(float) @ w)
    engine._backend.has_bfloat16 = True
    explained = engine.bind(engine.compile(g.graph(y), precision="bfloat16"), g.feeds).explain()
    assert (explained["precision"], explained["notes"]) == ("bfloat16", [])


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize(("flip_a", "flip_b"), [(False, False), (True, False), (False, True), (True, True)])
def test_a_product_is_that_of_the_rounded_operands(rounding, stored, flip_a, flip_b):
    engine = rounding()
    for rows, depth, columns in (1, 32, 32), (7, 33, 65), (20, 1601, 47), (210, 300, 200):
        a, b, bias, g = normal(2, rows, depth), normal(depth, columns), normal(columns), Builder()
        left, right = g.input("a", a.mT.copy() if flip_a else a), b.T.copy() if flip_b else b
        product = g.matmul(left, right if stored else g.input("b", right), transpose_a=flip_a, transpose_b=flip_b)
        with about((rows, depth, columns)):
            expected = np.maximum(rounded(a) @ rounded(b) + bias, 0)
            assert_close(run(engine, g, g.relu(g.add(product, bias))), expected)


def test_what_is_not_float32_keeps_its_precision(rounding):
    x, w, g = normal(5, 40, dtype="float64"), normal(40, 40, dtype="float64"), Builder()
    assert_close(run(rounding(), g, g.matmul(g.input("x", x), w)), x @ w)


@pytest.mark.parametrize("attrs", [{}, {"causal": True}, {"window": [37, 5]}, {"layout": "bthd"}])
def test_attention_is_within_the_rounding_of_its_weights(rounding, attrs):
    engine = rounding()
    for length, depth, width in (5, 1, 3), (67, 33, 17), (300, 64, 32):
        shape = (2, length, 3) if "layout" in attrs else (2, 3, length)
        q, k, v = normal(*shape, depth), normal(*shape, depth, seed=1), normal(*shape, width, seed=2)
        g = Builder()
        out = run(engine, g, g.attention(g.input("q", q), g.input("k", k), g.input("v", v), scale=0.25, **attrs))
        expected, bound = (
            references.attention(rounded(q), rounded(k), values, scale=0.25, **attrs)[0]
            for values in (rounded(v), abs(rounded(v)))
        )
        assert (abs(out - expected) <= bound / 256 + 1e-5).all()
        assert abs(out - expected).max() > 1e-5  # so the weights were rounded


def test_a_nan_at_a_hidden_key_changes_no_bit(rounding):
    q, k, v = (normal(1, 2, 141, 24, seed=seed) for seed in range(3))
    mask, g = np.arange(141)[None] % 3 != 1, Builder()
    out = g.attention(g.input("q", q), g.input("k", k), g.input("v", v), key_mask=g.input("mask", mask))
    clean = run(rounding(), g, out)
    k[:, :, ~mask[0]], v[:, :, ~mask[0]] = np.inf, np.nan
    assert_same_bits(run(rounding(), g, out), clean)


def test_threads_neighbours_and_padding_change_no_bit(rounding):
    def encode(x, mask, threads):
        g = Builder()
        hidden = g.matmul(g.input("x", x, ["batch", "time", 64]), normal(64, 64) / 8)
        heads, mask = g.reshape(hidden, shape=["batch", "time", 2, 32]), g.input("mask", mask, ["batch", "time"])
        seen = g.attention(heads, heads, heads, key_mask=mask, layout="bthd")
        return run(rounding(threads), g, seen, padding_mask="mask")

    x, mask = normal(3, 150, 64), np.arange(150) < np.array([[150], [41], [8]])
    assert_same_bits(encode(x, mask, 3)[1:2, :41], encode(x[1:2, :41], mask[1:2, :41], 1))


def test_gradients_stay_close(rounding):
    engine, g = rounding(), Builder()
    hidden = g.matmul(g.input("x", normal(1, 2, 50, 32)), g.constant(normal(32, 32) / 8, "w"))
    graph = g.graph(out := g.attention(hidden, hidden, hidden))
    exact, near = (
        engine.run(engine.compile(graph, precision=precision), g.feeds, grad={"of": out, "wrt": ["w"]}).grads["w"]
        for precision in (None, "bfloat16")
    )
    assert 0 < abs(near - exact).max() < 5e-3 * abs(exact).max()  # a few products, each off by 2e-3


@pytest.mark.parametrize("precision", ["bfloat16", "int16", "int8"])
def test_a_product_of_constants_is_not_rounded(rounding, precision):
    g, engine = Builder(), rounding()
    out = g.mul(g.input("x", normal(40, 48)), g.matmul(normal(40, 64, seed=1), normal(64, 48, seed=2)))
    rounded_or_not = engine.run(engine.compile(g.graph(out), precision=precision), g.feeds)[out]
    assert_same_bits(rounded_or_not, engine.run(g.graph(out), g.feeds)[out])
