"""Compiling takes work in proportion to the graph, can be stopped anywhere, and leaves nothing wrong when it is."""

import sys
from contextlib import suppress

import numpy as np
import pytest

from opserve_engine import Cancelled, Context, Engine, Limits, TooLarge
from opserve_engine.runtime.batching import batchable

from .checks import assert_same_bits, pairs
from .graphs import Builder, normal
from .test_padding import MASKS, encoder


class Meter(Context):
    """Counts the functions that are called, in all and between checkpoints. Unlike time, that is the same each run."""

    total = since = longest = 0

    def count(self, frame, event, argument):
        self.total += 1

    def check(self):
        self.longest, self.since = max(self.longest, self.total - self.since), self.total


def readers_of_views(g, count):
    x = g.input("square", normal(1, 2, 2), ["b", 2, 2])
    for _ in range(count // 2):
        x = g.slice(g.transpose(x, perm=[0, 2, 1]), starts=[-1], ends=[-9], steps=[-1], axes=[1])
    return g.concat([g.mul(g.add(x, float(index)), x) for index in range(count)], axis=1)


def parts_of_a_concat(g, count):
    def parts(x):
        return g.node("split", {"x": x}, {"axis": 1, "num_outputs": 2 * count}, 2 * count)

    joined = g.concat([*map(g.neg, parts(g.input("wide", normal(1, 2 * count), ["b", 2 * count])))], axis=1)
    return g.concat(parts(joined)[::-1], axis=1)


def readers_of_masks(g, count):
    scores, keep = g.matmul("x", "x", transpose_b=True), g.less(g.reduce_sum("x", axes=[1, 2]), 0)
    for index in range(count):
        scores = g.where(keep, scores, -1e31 * (index + 1))
    return g.concat([g.matmul(g.softmax(g.add(scores, float(index))), "x") for index in range(count // 20)], axis=2)


def many_names(g, count):
    x = "x"
    for index in range(count):
        x = g.add(x, g.input(f"x{index}", normal(1, 1, 1), ["b", f"t{index}", 1]))
    return x


@pytest.mark.parametrize("build", [readers_of_views, parts_of_a_concat, readers_of_masks, many_names])
def test_work_is_linear_and_never_far_from_a_checkpoint(build, monkeypatch):
    engine, meters = Engine(threads=1), []
    lower = engine._backend.compile

    def unmetered(*arguments):
        sys.setprofile(None)
        program = lower(*arguments)
        sys.setprofile(meters[-1].count)
        return program

    monkeypatch.setattr(engine._backend, "compile", unmetered)
    for count in (60, 240):
        g = Builder()
        g.input("x", normal(1, 3, 8), ["b", "t", 8])
        graph = g.graph(build(g, count))
        meters.append(meter := Meter())
        with meter:
            sys.setprofile(meter.count)
            try:
                engine.bind(graph, g.feeds).explain()
            finally:
                sys.setprofile(None)
    assert meters[1].total < 4.6 * meters[0].total
    assert meters[1].longest < meters[1].total / 10


def test_sizes_may_be_nested_deeply(default_engine):
    g = Builder()
    x = g.input("x", normal(2, 7), ["b", "t"])
    for index in range(240):
        x = g.slice(x, starts=[0], ends=[9 - index % 2], axes=[1])
    call = default_engine.bind(default_engine.compile(g.graph(x), batch=True), g.feeds)
    assert batchable(call)
    assert_same_bits(call.run()[x], g.feeds["x"])


def test_too_many_inputs_are_refused_before_any_is_read():
    with pytest.raises(TooLarge, match="9 inputs, and the limit is 8"):
        Engine(limits=Limits(nodes=2)).compile({"inputs": dict.fromkeys("abcdefghi"), "outputs": ["a"]})


class Countdown(Context):
    left = 0

    def check(self):
        self.left -= 1
        if self.left < 0:
            raise Cancelled("stopped")


@pytest.mark.parametrize("stored", [False, True], ids=["sent", "compiled"])
def test_a_call_that_is_stopped_anywhere_leaves_nothing_wrong_behind(stored):
    """The call has a size that the graph computes, and breaks an assumption, so it goes through every cache."""
    g, hidden, _ = encoder(MASKS["right"])
    [rows] = g.node("range", {"limit": g.reduce_max(g.reduce_min("mask", axes=[1]), keepdims=False)})
    extra = g.add(g.input("few", normal(1), ["n"]), normal(3))
    outputs, graph = [hidden, rows, extra], g.graph(hidden, rows, extra)
    expected, engine = Engine(threads=1).run(graph, g.feeds), Engine(threads=1)
    if stored:
        graph = engine.compile(graph, batch=True)
    context = Countdown()
    for allowed in np.geomspace(1, 10**5, 40).astype(int):
        context.left = allowed
        with suppress(Cancelled), context:
            result = engine.run(graph, g.feeds, outputs=outputs)
            break
    assert allowed > 500
    for actual, wanted in pairs(result.outputs, expected.outputs):
        assert_same_bits(actual, wanted)
