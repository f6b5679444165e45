"""A graph compiles once on named sizes, and is still right when data decides a shape or a size is unusual."""

import numpy as np
import pytest

from opserve_engine import Invalid, Spec

from .checks import about, assert_close
from .graphs import Builder, normal


def test_a_shape_may_come_from_an_input(default_engine):
    g = Builder()
    [y] = g.node("reshape", {"x": g.input("x", normal(12), ["n"]), "shape": g.input("shape", np.array([3, 4]))})
    compiled, x = default_engine.compile(g.graph(y)), g.feeds["x"]
    for shape, expected in [([3, 4], (3, 4)), ([6, 2], (6, 2)), ([-1, 3], (4, 3)), ([0, 1], (12, 1)), ([3, 4], (3, 4))]:
        assert_close(default_engine.run(compiled, {"x": x, "shape": shape})[y], x.reshape(expected))
    with pytest.raises(Invalid, match=r"\[12\].*\[5, 2\]"):
        default_engine.run(compiled, {"x": x, "shape": [5, 2]})
    with pytest.raises(Invalid, match=r'"shape".*data'):
        default_engine.bind(compiled, {"x": x, "shape": Spec("int64", (2,))})


def test_a_mask_may_be_as_wide_as_lengths_that_the_graph_computes(default_engine):
    g = Builder()
    ids = g.input("ids", np.zeros((2, 4), int), ["b", "t"])
    mask = g.sequence_mask(g.reduce_sum(g.cast(g.greater(ids, 0), to="int32"), axes=[1], keepdims=False), dtype="int64")
    [width] = g.node("range", {"limit": g.reduce_max(g.reduce_sum(mask, axes=[1]), keepdims=False)})
    compiled = default_engine.compile(g.graph(mask, width))
    for ids, expected in [
        ([[7, 7, 7, 0], [7, 0, 0, 0]], [[1, 1, 1], [1, 0, 0]]),
        ([[7, 0, 0, 0], [7, 7, 0, 0]], [[1, 0], [1, 1]]),
        ([[0, 0, 0, 0], [0, 0, 0, 0]], [[], []]),
    ]:
        result = default_engine.run(compiled, {"ids": ids})
        assert result[mask].tolist() == expected and result[width].tolist() == list(range(len(expected[0])))


def test_a_replaced_constant_may_decide_a_shape(default_engine):
    g = Builder()
    [y] = g.node("top_k", {"x": g.input("x", normal(9), ["n"]), "k": g.constant(np.array(2), "k")})
    compiled, ranked = default_engine.compile(g.graph(y)), np.sort(g.feeds["x"])[::-1]
    for constants, count in [(None, 2), ({"k": 5}, 5), ({"k": 1}, 1), (None, 2)]:
        assert_close(default_engine.run(compiled, g.feeds, constants=constants)[y], ranked[:count])


def test_a_named_size_of_1_broadcasts_and_so_does_its_gradient(default_engine):
    g = Builder()
    y = g.mul(g.input("a", normal(3, 2), ["m", 2]), g.input("b", normal(3, 2), ["n", 2]))
    compiled = default_engine.compile(g.graph(y))
    for m, n in [(3, 3), (1, 3), (3, 1), (1, 1), (0, 1), (3, 3)]:
        a, b = normal(m, 2), normal(n, 2, seed=1)
        result = default_engine.run(compiled, {"a": a, "b": b}, grad={"of": y, "wrt": ["a"]})
        spread = np.broadcast_to(b, (a * b).shape)
        with about((m, n)):
            assert_close(result[y], a * b)
            assert_close(result.grads["a"], spread.sum(0, keepdims=True) if m == 1 else spread)
    with pytest.raises(Invalid, match=r"a is \[2, 2\] and b is \[3, 2\]"):
        default_engine.run(compiled, {"a": normal(2, 2), "b": normal(3, 2)})


# For an x of [n, t], whose sizes the compiler takes to be unremarkable.
SHAPED_BY_SIZE = {
    "squeeze": (lambda g: g.squeeze("x"), np.squeeze),
    "first three": (lambda g: g.slice("x", starts=[0], ends=[3], axes=[1]), lambda x: x[:, :3]),
    "last two": (lambda g: g.slice("x", starts=[-2], ends=[2**62]), lambda x: x[-2:]),
    "inner": (lambda g: g.slice("x", starts=[1], ends=[-1], steps=[2]), lambda x: x[1:-1:2]),
    "square": (lambda g: g.slice("x", starts=[0], ends=["t"]), lambda x: x[: x.shape[1]]),
    "reversed": (lambda g: g.slice("x", starts=["n"], ends=[-(2**62)], steps=[-1]), lambda x: x[::-1]),
    "first, backwards": (lambda g: g.slice("x", starts=[-(2**62)], ends=[-(2**62)], steps=[-1]), lambda x: x[:1]),
    "halves": (lambda g: g.node("split", {"x": "x"}, {"num_outputs": 2}, 2)[1], lambda x: x[(len(x) + 1) // 2 :]),
    "table": (lambda g: g.slice(normal(4, 2), starts=[0], ends=["t"]), lambda x: normal(4, 2)[: x.shape[1]]),
    "countdown": (lambda g: g.range(start="n", limit="t", delta=-1), lambda x: np.arange(*x.shape, -1)),
}


@pytest.mark.parametrize("name", SHAPED_BY_SIZE)
def test_sizes_that_break_the_compilers_assumptions(default_engine, name):
    build, expected = SHAPED_BY_SIZE[name]
    g = Builder()
    g.input("x", normal(6, 5), ["n", "t"])
    y = build(g)
    compiled = default_engine.compile(g.graph(y))
    for shape in [(6, 4), (1, 1), (0, 2), (2, 0), (1, 7), (5, 1), (6, 4)]:
        x = normal(*shape)
        with about(shape):
            assert_close(default_engine.run(compiled, {"x": x})[y], expected(x))


def test_a_call_is_not_refused_for_what_is_true_only_of_usual_sizes(default_engine):
    g = Builder()
    head = g.slice(g.input("x", normal(2), ["n"]), starts=[0], ends=[3])
    y = g.mul(head, g.constant(normal(3), "w"))
    compiled, seed = default_engine.compile(g.graph(y)), normal(2, seed=1)
    grads = default_engine.run(compiled, g.feeds, outputs=[head], grad={"of": head, "wrt": ["x"], "seed": seed}).grads
    assert_close(grads["x"], seed)
    assert_close(default_engine.run(compiled, g.feeds, constants={"w": seed})[y], g.feeds["x"] * seed)


def test_a_compiled_graph_states_its_types_by_name(default_engine):
    g = Builder()
    x = g.input("x", normal(2, 5, 8), ["batch", "time", 8])
    y, best = g.matmul(x, normal(8, 3)), g.arg_max(x, axis=1, keepdims=False)
    assert default_engine.compile(g.graph(y, best)).outputs == {
        y: {"dtype": "float32", "shape": ["batch", "time", 3]},
        best: {"dtype": "int64", "shape": ["batch", 8]},
    }


def test_a_name_is_never_taken_for_an_expression(default_engine):
    g = Builder()
    joined = g.concat([g.input("p", normal(1), ["a"]), g.input("q", normal(2), ["b"])], axis=0)
    first, second = (g.slice(x, starts=[0], ends=[5]) for x in (joined, g.input("r", normal(9), ["a + b"])))
    result = default_engine.run(default_engine.compile(g.graph(first, second)), g.feeds)
    assert result[first].shape == (3,)
    assert_close(result[second], normal(9)[:5])


@pytest.mark.parametrize(("dtype", "factor"), [("int32", 2**30), ("int64", 2**62)])
def test_arithmetic_on_a_named_size_wraps_around(default_engine, dtype, factor):
    g = Builder()
    large = g.mul(g.cast(g.shape(g.input("x", normal(3), ["n"])), to=dtype), np.array([factor], dtype))
    outputs = large, g.less(large, np.zeros(1, dtype)), g.div(large, np.array([factor], dtype))
    compiled = default_engine.compile(g.graph(*outputs))
    for n, expected in [(1, [factor, False, 1]), (3, [-factor, True, -1]), (4, [0, False, 0])]:
        assert [x.item() for x in default_engine.run(compiled, {"x": normal(n)}).values()] == expected


def test_the_smaller_of_two_sizes_may_be_negative(default_engine):
    g = Builder()
    least = g.min(g.sub(g.shape(g.input("x", normal(3), ["n"])), np.int64(5)), np.int64(3))
    y = g.less(least, np.int64(0))
    compiled = default_engine.compile(g.graph(y))
    assert [default_engine.run(compiled, {"x": normal(n)})[y].item() for n in (3, 9)] == [True, False]


ONLY_FOR_SOME = {
    "inner": (lambda g: g.mul("x", g.slice("x", starts=[1], ends=[-1])), [1, 2, 3], [2, 4, 6]),
    "short": (lambda g: g.mul(g.slice("x", starts=[0], ends=[3]), np.float32([5, 7])), [1, 2], [5, 14]),
    "squeezed": (lambda g: g.transpose(g.squeeze("x"), perm=[]), [4], 4),
    "filler": (lambda g: g.pad(np.float32([1]), "x", pads=[1, 0]), [4], [4, 1]),
}


@pytest.mark.parametrize("name", ONLY_FOR_SOME)
def test_a_graph_may_fit_only_unusual_sizes(default_engine, name):
    build, x, expected = ONLY_FOR_SOME[name]
    g = Builder()
    g.input("x", np.float32(x), ["n"])
    y = build(g)
    for graph in (g.graph(y), default_engine.compile(g.graph(y))):
        assert default_engine.run(graph, g.feeds)[y].tolist() == expected
        with pytest.raises(Invalid, match=y):
            default_engine.run(graph, {"x": normal(6)})


def test_a_graph_that_fits_no_sizes_is_refused_when_it_is_compiled(default_engine):
    g = Builder()
    x = g.add(g.input("x", normal(2, 5, 3), ["b", "t", 3]), g.slice(normal(9, 3), starts=[0], ends=["t"]))
    with pytest.raises(Invalid, match=r"a is \[b, t, 3\] and b is \[4, 2\]"):
        default_engine.compile(g.graph(g.matmul(x, normal(4, 2))))


def test_only_the_branch_that_is_taken_is_checked_and_run(default_engine):
    g = Builder()
    x = g.input("x", normal(2, 1), ["b", "t"])
    is_one = g.cast(g.equal(g.shape(x, start=1), 1), to="int64")
    squeezed = g.neg(g.squeeze(x, axes=[1]))
    [inner] = g.node("if", {"then": g.reshape(x, shape=[7]), "otherwise": x, "condition": g.mul(is_one, 1)})
    [y] = g.node("if", {"then": squeezed, "otherwise": inner, "condition": is_one})
    compiled = default_engine.compile(g.graph(y))
    assert_close(default_engine.run(compiled, {"x": normal(2, 1)})[y], -normal(2, 1)[:, 0])
    assert_close(default_engine.run(compiled, {"x": normal(2, 3)})[y], normal(2, 3))
    with pytest.raises(Invalid, match="squeeze"):
        default_engine.run(compiled, {"x": normal(2, 3)}, outputs=[y, squeezed])


def test_loose_sizes_of_one_name_may_differ_where_the_nodes_allow_it(default_engine):
    g = Builder()
    a, b = (g.input(name, normal(2), ["n"]) for name in "ab")
    joined, total = g.concat([a, b], axis=0), g.add(a, b)
    inputs, loose = {"a": normal(3), "b": normal(5)}, {"loose_sizes": True}
    assert_close(default_engine.run(g.graph(joined) | loose, inputs)[joined], np.concatenate([*inputs.values()]))
    for graph in g.graph(joined), g.graph(total) | loose:
        with pytest.raises(Invalid, match='"n" is 3 in input "a", but 5 in input "b"'):
            default_engine.run(graph, inputs)


def test_a_size_may_be_worked_out_from_floating_constants(default_engine):
    g = Builder()
    side = g.cast(g.sqrt(np.float32([16])), to="int64")
    shape = g.concat([np.array([-1]), side, side], axis=0)
    [y] = g.node("reshape", {"x": g.input("x", normal(3, 16), ["b", 16]), "shape": shape})
    assert default_engine.compile(g.graph(y)).outputs[y]["shape"] == ["b", 4, 4]
