"""Whatever the compiler does to a graph, it gives what the ops give one by one. RANDOM_GRAPHS=1000 tries more."""

import os
import re

import numpy as np
import pytest

from opserve_engine import Engine, Invalid

from .checks import about, assert_close, assert_derivative, assert_same_bits, pairs
from .graphs import normal
from .random_graphs import USUAL, RandomGraph, SizedGraph, feeds_for, run_unplanned, with_fixed_sizes

SEEDS = range(int(os.environ.get("RANDOM_GRAPHS", 12)))
ROUNDINGS = 10_000  # 1e-12 of the largest result: sums in another order, through a random chain that may magnify them
SIZES = [USUAL, {"b": 1, "t": 1}, {"b": 0, "t": 3}, {"b": 2, "t": 0}, {"b": 1, "t": 8}, {"b": 3, "t": 2}]


@pytest.mark.parametrize("seed", SEEDS)
def test_planned_equals_unplanned(default_engine, seed):
    graph = RandomGraph(default_engine, seed, "float64").graph
    compiled = default_engine.compile(graph)
    for sizes in SIZES:
        feeds = feeds_for(sizes, "float64")
        try:
            expected = run_unplanned(default_engine, graph, feeds, sizes)
        except Invalid:
            with about(sizes), pytest.raises(Invalid):
                default_engine.run(compiled, feeds, outputs=[node["outputs"][0] for node in graph["nodes"]])
            continue
        for name, actual in default_engine.run(compiled, feeds).items():
            with about((sizes, name)):
                assert_close(actual, expected[name], "float64", roundings=ROUNDINGS)


@pytest.mark.parametrize("seed", SEEDS)
def test_named_sizes_behave_as_fixed_ones(default_engine, seed):
    """The graph is made to fit sizes of 0 and 1 and sizes that coincide, and so may fit no others."""
    rng = np.random.default_rng(seed)
    calls = [dict(zip("bt", rng.choice([0, 1, 1, 2, 3, 3, 4, 8], 2).tolist(), strict=True)) for _ in range(4)]
    graph = SizedGraph(default_engine, seed, "float64", steps=5, sizes=calls[0]).graph
    compiled = default_engine.compile(graph)
    for sizes in calls:
        feeds = feeds_for(sizes, "float64")
        with about(sizes):
            try:
                expected = default_engine.run(with_fixed_sizes(graph, sizes), feeds)
            except Invalid as error:
                assert sizes != calls[0]
                # Of two faults, a size that divides by zero may be found first.
                with pytest.raises(Invalid, match=re.escape(error.message) + r"( \(at \S+\))?$|divided by zero"):
                    default_engine.run(compiled, feeds)
                continue
            for actual, fixed in pairs(default_engine.run(compiled, feeds).outputs, expected.outputs):
                assert_close(actual, fixed, "float64", roundings=ROUNDINGS)


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_equal_finite_differences(default_engine, seed):
    made, rng = RandomGraph(default_engine, 10**5 + seed, "float64"), np.random.default_rng(seed)
    compiled, result = default_engine.compile(made.graph), made.outputs[-1]
    feeds = feeds_for(USUAL, "float64")
    weights = {name: x for name, x in made.graph["constants"].items() if isinstance(x, np.ndarray) and x.dtype == float}
    seed = normal(*made.values[result].shape, dtype="float64")
    grads = default_engine.run(compiled, feeds, grad={"of": result, "wrt": [*feeds, *weights], "seed": seed}).grads
    for name, x in (feeds | weights).items():

        def function(moved, name=name):
            return [run_unplanned(default_engine, made.graph, feeds | {name: moved}, USUAL)[result]]

        with about(name):
            assert_derivative(function, x, grads[name], [seed], rng)


@pytest.mark.parametrize("seed", SEEDS)
def test_two_threads_give_the_bits_of_one(deal, seed):
    for engine in deal(seed):
        with about(engine.isa):
            check_threads(engine, seed)


def check_threads(engine, seed):
    made = RandomGraph(engine, 10**6 + seed, "float32", steps=8)
    feeds = feeds_for({"b": 20, "t": 140}, "float32")
    grad = {"of": made.outputs[-1], "wrt": list(feeds)}
    try:
        call = engine.bind(made.graph, feeds, grad=grad)
    except Invalid:  # a step of the graph fits the usual sizes only
        call = None
    if not call or call.peak_bytes > 64 << 20:
        feeds = feeds_for(USUAL, "float32")
    two, one = (each.run(made.graph, feeds, grad=grad) for each in (engine, Engine(threads=1, isa=engine.isa)))
    for actual, expected in pairs(two.outputs, one.outputs) + pairs(two.grads, one.grads):
        assert_same_bits(actual, expected)
