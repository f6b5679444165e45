"""A step that rounds its own rows for an integer product gives the bits that a step for rounding them does."""

import numpy as np
import pytest

from .checks import about, assert_same_bits
from .graphs import Builder, normal
from .test_integer_products import WAYS, each_precision, engine_for, steps


def layer(g, x, mask, heads, depth, inner):
    """With a norm before its attention, a norm after it, and two feed-forward layers, one gated."""
    width = heads * depth

    def linear(x, rows, columns, seed):
        return g.matmul(x, normal(rows, columns, seed=seed) / rows**0.5)

    normed = g.rms_norm(g.add(x, g.tanh(x)), normal(width))
    split = [g.reshape(linear(normed, width, width, seed), shape=["batch", "time", heads, depth]) for seed in range(3)]
    seen = g.reshape(g.attention(*split, key_mask=mask, layout="bthd"), shape=["batch", "time", width])
    x = g.layer_norm(g.add(x, linear(seen, width, width, 3)), normal(width), normal(width))
    plain = g.gelu(g.add(linear(x, width, inner, 4), normal(inner)))
    gated = g.mul(g.swish(linear(x, width, inner, 5)), linear(x, width, inner, 6))
    return g.add(g.add(x, linear(plain, inner, width, 7)), linear(gated, inner, width, 8))


def encoder(lengths, heads, depth, inner):
    g, shown = Builder(), np.arange(max(lengths)) < np.array(lengths)[:, None]
    x = g.input("x", normal(*shown.shape, heads * depth), ["batch", "time", heads * depth])
    return g, layer(g, x, g.input("mask", shown, ["batch", "time"]), heads, depth, inner)


def apart(g, y):
    """The same, with each value that a product reads going through a step that changes nothing."""
    nodes, one = [], g.constant(np.float32(np.inf))
    for index, node in enumerate(g.nodes):
        if node["op"] == "matmul":
            nodes.append({"op": "min", "inputs": {"a": node["inputs"]["a"], "b": one}, "outputs": [f"same{index}"]})
            node = node | {"inputs": node["inputs"] | {"a": f"same{index}"}}
        nodes.append(node)
    return g.graph(y) | {"nodes": nodes}


@each_precision
@pytest.mark.parametrize("way", WAYS, ids=lambda way: way[0] + "+vnni" * way[1])
def test_rounding_early_changes_no_bit(way, precision):
    """Few rows are rounded after all tasks and many by each task, and some widths end within a group."""
    engine = engine_for(*way)
    for sizes in (3, 40, 1100), (4, 32, 128):
        g, y = encoder([70, 3, 41, 70, 1, 20], *sizes)
        early, late = (engine.compile(graph, precision=precision) for graph in (g.graph(y), apart(g, y)))
        for rows, length in (6, 70), (1, 9), (1, 1):
            feeds = {name: x[:rows, :length] for name, x in g.feeds.items()}
            with about((sizes, rows, length)):
                assert_same_bits(engine.run(early, feeds)[y], engine.run(late, feeds)[y])


@each_precision
def test_padding_batches_and_threads_change_no_bit(make_engine, precision):
    lengths = [270, 3, 41, 100]
    g, y = encoder(lengths, 2, 32, 64)
    one, three = make_engine(threads=1), make_engine(threads=3)
    whole = three.run(three.compile(g.graph(y), precision=precision, padding_mask="mask"), g.feeds)[y]
    compiled = one.compile(g.graph(y), precision=precision)
    for row, length in enumerate(lengths):
        alone = one.run(compiled, {name: x[row : row + 1, :length] for name, x in g.feeds.items()})[y]
        assert_same_bits(alone[0], whole[row, :length])


@pytest.mark.parametrize("padding_mask", [None, "mask"])
def test_no_step_only_rounds(default_engine, padding_mask):
    g, y = encoder([5, 2], 2, 32, 64)
    call = default_engine.bind(default_engine.compile(g.graph(y), precision="int8", padding_mask=padding_mask), g.feeds)
    ops = [op for op, _ in steps(call)]
    assert (ops.count("quantize"), ops.count("mul+quantize")) == (steps(call).count(("attention", "float32")), 1)
