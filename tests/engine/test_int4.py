"""`precision: "int4"`, against NumPy's float64."""

from functools import reduce

import numpy as np
import pytest

from opserve_engine import Engine, Invalid, Stored
from opserve_engine.compiler import measuring

from .checks import about, assert_same_bits
from .graphs import Builder, normal
from .test_integer_products import WAYS, engine_for

LEVELS = np.float32([4, 11, 18, 26, 35, 44, 56, 70])
ROTATION = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6)


@pytest.fixture(scope="module", params=WAYS, ids=lambda way: way[0] + "+vnni" * way[1])
def engine(request):
    return engine_for(*request.param)


def compiled(engine, w, sample):
    g = Builder()
    y = g.matmul(g.input("x", sample), w)
    graph = g.graph(y) | {"inputs": {"x": {"dtype": "float32", "shape": ["rows", len(w)]}}}
    model = engine.compile(graph, precision="int4", sample=[{"x": sample}])
    assert [step.get("precision") for step in engine.bind(model, g.feeds).explain()["steps"]] == [None, "int4"]
    return lambda x: engine.run(model, {"x": x})[y]


def error(found, x, w):
    exact = x.astype(float) @ w
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def test_odd_sizes_and_the_same_bits_for_a_row_in_any_batch(engine):
    for rows, depth, columns in (7, 32, 32), (5, 33, 47), (17, 511, 65), (9, 3210, 40), (130, 70, 130):
        x, w = normal(rows, depth), normal(depth, columns)
        with about((rows, depth, columns)):
            product = compiled(engine, w, normal(64, depth, seed=1))
            whole = product(x)
            assert 0.04 < error(whole, x, w) < 0.1
            for count in 1, 2, 4:
                assert_same_bits(product(x[-count:]), whole[-count:])


def test_weights_that_are_levels_once_rotated_lose_nothing_and_overflow_no_sum(engine, monkeypatch):
    """Only the activations are then rounded. The first columns are all of the largest level, as are the first rows."""
    monkeypatch.setattr(measuring, "_evened", np.ones_like)
    draw = np.random.default_rng(0)
    levels = draw.choice(LEVELS, (64, 40)) * draw.choice([-1, 1], (64, 40))
    levels[0], levels[:, 0], levels[:, 1] = 70, 70, -70
    w = np.float32(ROTATION @ levels)
    x = np.vstack([w.T[:2], normal(8, 64) * 500]).astype(np.float32)
    bound = np.linalg.norm(x, axis=1, keepdims=True) * np.linalg.norm(w, axis=0)
    assert (abs(compiled(engine, w, x)(x) - x.astype(float) @ w) < 1e-2 * bound).all()  # half of a step in 57


def test_channels_with_large_activations_get_finer_weights(engine):
    sizes, w = np.where(np.arange(256) % 32, 1, 30).astype(np.float32), normal(256, 64)
    x = normal(50, 256, seed=1) * sizes
    assert error(compiled(engine, w, normal(100, 256, seed=2) * sizes)(x), x, w) < 0.04


def test_zeros_stay_zeros_and_a_nan_stays_in_its_row_or_column(engine):
    w, x = normal(128, 40), normal(3, 128)
    w[:, 0], x[0], x[1, 5] = 0, 0, np.nan
    found = compiled(engine, w, normal(64, 128))(x)
    assert not found[0].any() and np.isnan(found[1]).all() and found[2, 0] == 0 and np.isfinite(found[2]).all()


def branches():
    """A sum of eight products, of which the output feels one far more than the others."""
    g = Builder()
    x = g.input("x", normal(64, 64))
    weights = [Stored(f"w{seed}", normal(64, 64, seed=seed) * (9 if seed == 2 else 1)) for seed in range(8)]
    graph = g.graph(reduce(g.add, [g.matmul(x, g.constant(w, w.key)) for w in weights]))
    return graph, g.feeds


def test_a_matrix_that_would_lose_most_stays_in_int8_and_explain_says_so():
    engine, (graph, feeds) = Engine(threads=2), branches()
    plan = engine.bind(engine.compile(graph, precision="int4", sample=[feeds]), feeds).explain()
    precisions = [step.get("precision") for step in plan["steps"]]
    assert precisions == [None, "int4", "int4", "int8", *["int4"] * 5]  # and all read the same rounded rows
    assert plan["precision"] == "int4" and plan["notes"][0].startswith("1 of 8 matrices, with 12% of the weights")


def test_the_weights_are_the_same_on_any_number_of_threads_and_are_measured_once(monkeypatch):
    class Kept(dict):
        def put(self, key, data):
            return self.setdefault(key, data.copy())

    monkeypatch.setattr("opserve_engine.compiler.fold._SMALLEST_SHARED", 0)
    (graph, feeds), cache, results = branches(), Kept(), []
    for threads, weight_cache in (1, None), (2, cache), (2, cache):
        if cache:
            monkeypatch.delattr(measuring, "_measure")
        engine = Engine(threads=threads, weight_cache=weight_cache)
        [result] = engine.run(engine.compile(graph, precision="int4", sample=[feeds]), feeds).values()
        results.append(result)
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


def test_it_needs_a_sample():
    with pytest.raises(Invalid, match="no tokenizer"):
        Engine(threads=1).compile(branches()[0], precision="int4")
