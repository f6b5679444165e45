"""The rewrites that turn exported index arithmetic into views must keep every result, and every error."""

import numpy as np
import pytest

import opserve
from opserve_engine import Invalid


def ops_of(call):
    return [step["op"] for step in call.explain()["steps"]]


def counting(g, value, axis, rank):
    """0, 1, 2... up to a size of `value`, along that axis."""
    count = g.shape(value, start=axis, end=axis + 1)
    return g.unsqueeze(g.range(limit=count), [other for other in range(rank) if other != axis])


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("seed", range(60))
def test_random_index_arithmetic_agrees_with_numpy(seed, named, engine):
    rng = np.random.default_rng(seed)
    shape, axis = rng.choice([1, 2, 3, 9], 3).tolist(), int(rng.integers(2))
    g = opserve.Graph()
    like = g.input("like", "bool", ["a", "b", "c"] if named else shape)
    first = int(rng.choice([0, 0, 2, -1]))
    value, indices = g.identity(np.array(first)), np.array(first)
    span, size = g.identity(np.array(1)), 1
    for at in rng.permutation(3).tolist():
        factor = int(rng.choice([1, 1, 1, 1, 0, 2, -1]))
        value = value + counting(g, like, at, 3) * span * factor
        indices = indices + np.indices(shape, sparse=True)[at] * size * factor
        if factor:
            span, size = span * g.shape(like, start=at, end=at + 1), size * shape[at]
    perm, start, step = rng.permutation(3).tolist(), int(rng.integers(2)), int(rng.choice([1, 1, 1, 2, -1]))
    value = g.slice(g.transpose(value, perm=perm), [start], [step * 2**62], [0], [step])
    indices = indices.transpose(perm)[start::step]
    x = rng.standard_normal(np.roll([max(1, size + int(rng.integers(-1, 4))), 2], axis), np.float32)
    g.output("picked", g.gather(g.input("x", "float32", ["m", "n"] if named else x.shape), value, axis=axis))
    g.output("low", g.less(value, 1))
    g.output("high", g.greater_or_equal(value, 0))

    compiled = engine.compile(g.to_dict())

    def run(*outputs):
        return engine.run(compiled, {"like": np.zeros(shape, bool), "x": x}, outputs=outputs)

    signs = run("low", "high")
    np.testing.assert_array_equal(signs["low"], indices < 1, strict=True)
    np.testing.assert_array_equal(signs["high"], indices >= 0, strict=True)
    if np.all((-x.shape[axis] <= indices) & (indices < x.shape[axis])):
        np.testing.assert_array_equal(run("picked")["picked"], x.take(indices, axis), strict=True)
    else:
        with pytest.raises(Invalid, match="index"):
            run("picked")


@pytest.mark.parametrize("by_coordinates", [True, False])
def test_a_gathered_padding_mask_reaches_attention_as_one_row(by_coordinates, engine):
    g = opserve.Graph()
    q = g.input("q", "float32", ["batch", 2, "time", 8])
    mask = g.cast(g.input("mask", "int64", ["batch", "time"]), to="bool")
    rows, queries = counting(g, q, 0, 4), counting(g, q, 2, 4)
    keys = g.transpose(queries, perm=[0, 1, 3, 2])
    if by_coordinates:
        pairs = [g.unsqueeze(g.expand(index, ["batch", 1, 1, "time"]), [-1]) for index in (rows, keys)]
        picked = g.gather_nd(mask, g.concat(pairs, axis=-1))
    else:
        picked = g.gather(g.reshape(mask, [-1]), keys + rows * g.shape(mask, start=1))
    visible = g.expand(g.and_(g.greater_or_equal(queries, 0), picked), ["batch", 1, "time", "time"])
    g.output("y", g.attention(q, q, q, mask=visible))

    x, real = np.random.default_rng(0).standard_normal((3, 2, 5, 8), np.float32), np.tri(3, 5, 1, np.int64)
    call = engine.bind(g.to_dict(), {"q": x, "mask": real})
    expected = engine.run_op("attention", {"q": x, "k": x, "v": x, "key_mask": real})["out"]
    np.testing.assert_allclose(call.run()["y"], expected, atol=1e-6)
    assert ops_of(call) == ["cast", "attention"]
    assert call.explain()["steps"][0]["outputs"][0]["shape"] == [3, 1, 1, 5]


def test_a_table_read_by_position_is_a_view_with_the_same_gradient(engine):
    table = np.arange(200, dtype=np.float32).reshape(100, 2)
    g = opserve.Graph()
    x = g.input("x", "float32", ["time", 2])
    positions = g.slice(np.arange(2, 300), [0], ["time"])
    g.output("y", x * g.gather(g.constant("table", table), positions))
    compiled, inputs = engine.compile(g.to_dict()), {"x": table[:7]}
    assert ops_of(engine.bind(compiled, inputs)) == ["mul"]
    result = engine.run(compiled, inputs, grad={"of": "y", "wrt": ["table"]})
    np.testing.assert_array_equal(result["y"], table[:7] * table[2:9])
    np.testing.assert_array_equal(result.grads["table"], np.pad(table[:7], [(2, 91), (0, 0)]))
    with pytest.raises(Invalid, match="index"):
        engine.run(compiled, {"x": table[:99]})
