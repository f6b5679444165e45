"""Every `_bp` op on the rows of the table, and gradients of graphs."""

import ml_dtypes
import numpy as np
import pytest

from opserve_engine import Invalid, catalogue

from .checks import about, assert_close, assert_derivative, for_each_row, pairs
from .graphs import Builder, normal
from .table import CASES, FLOATS
from .table.case import each, tensors, widest

SMOOTH = [case for case in CASES if case.is_smooth and case.attrs.get("to", "float32") in FLOATS]
SMOOTH = [case for case in SMOOTH if case.op != "cast_like" or case.operands["target_type"].dtype == float]


def seeds_for(case, inputs, dtype):
    """A random gradient for each floating result, under the name that the `_bp` op takes it by."""
    rng = case.rng()
    results = case.expected(inputs, dtype)
    seeds = each(lambda result: np.asarray(rng.standard_normal(result.values.shape)).astype(result.dtype), results)
    return {"grad" if name == "out" else f"grad_{name}": seed for name, seed in seeds.items() if name != "indices"}


def with_replaced(operands, old, new):
    return each(lambda x: new if x is old else x, operands)


def check_against_differences(engine, case):
    inputs = case.inputs("float64")
    seeds = seeds_for(case, inputs, "float64")
    grads = engine.run_op(f"{case.op}_bp", inputs | seeds, case.attrs)
    varied = {f"d_{name}": x for name, x in inputs.items() if not isinstance(case.operands[name], np.ndarray)}
    flat_seeds = [seed.astype(float) for seed in tensors(seeds).values()]
    for index, (gradient, x) in enumerate(pairs(grads, varied)):

        def function(moved, x=x):
            results = tensors(case.expected(with_replaced(inputs, x, moved), "float64"))
            return [result.values for result in results.values()][: len(flat_seeds)]

        with about(list(tensors(varied))[index]):
            assert_derivative(function, x, gradient, flat_seeds, case.rng())


def check_against_float64(engine, case, dtype):
    inputs = case.inputs(dtype)
    seeds = seeds_for(case, inputs, dtype)
    fixed = {name: x for name, x in case.operands.items() if isinstance(x, np.ndarray)}
    exact = engine.run_op(f"{case.op}_bp", each(widest, inputs | seeds) | fixed | kept(case, seeds), case.attrs)
    for actual, expected in pairs(engine.run_op(f"{case.op}_bp", inputs | seeds, case.attrs), exact):
        # A gradient is several steps that each round, and an input that was broadcast gets a sum of such terms.
        terms = seeds["grad"].size / max(actual.size, 1) if case.record["family"] == "elementwise" else 1
        assert_close(actual, expected, dtype, roundings=100 if dtype == "float32" else 4 * max(terms, 1) ** 0.5)


def kept(case, seeds):
    """A cast's gradient arrives in the dtype that it casts to."""
    return seeds if case.op.startswith("cast") else {}


@for_each_row(SMOOTH)
def test_gradient(deal, case):
    """float64 against finite differences of the reference, and the narrower floats against float64."""
    for dtype in (dtype for dtype in case.dtypes if dtype in FLOATS):
        for engine in deal(case, dtype):
            with about((dtype, engine.isa)):
                if dtype == "float64":
                    check_against_differences(engine, case)
                else:
                    check_against_float64(engine, case, dtype)


def test_every_backward_op_is_checked():
    assert {f"{case.op}_bp" for case in SMOOTH} == {op for op in catalogue() if op.endswith("_bp")}


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("relu", {"x": [-1, 0, 2]}, {}, {"d_x": [0, 0, 1]}),
        ("abs", {"x": [-1, 0, 2]}, {}, {"d_x": [-1, 0, 1]}),
        ("max", {"a": [1, 2, 3], "b": [2, 2, 2]}, {}, {"d_a": [0, 0.5, 1], "d_b": [1, 0.5, 0]}),
        ("clip", {"x": [0, 1, 2, 3], "min": 1, "max": 2}, {}, {"d_x": [0, 1, 1, 0], "d_min": 1, "d_max": 1}),
        ("pow", {"a": [0, 0, 0], "b": [0, 1, 2]}, {}, {"d_a": [0, 1, 0], "d_b": [0, 0, 0]}),
        ("reduce_max", {"x": [3, 1, 3]}, {}, {"d_x": [0.5, 0, 0.5]}),
        ("reduce_prod", {"x": [[2, 0, 3], [0, 0, 3]]}, {"axes": [1]}, {"d_x": [[0, 6, 0], [0, 0, 0]]}),
        ("reduce_l2", {"x": [[0, 0], [3, 4]]}, {"axes": [1]}, {"d_x": [[0, 0], [0.6, 0.8]]}),
        ("reduce_log_sum_exp", {"x": [1000, 1000, -np.inf]}, {}, {"d_x": [0.5, 0.5, 0]}),
        ("log_softmax", {"x": [1000, 1000, -np.inf]}, {}, {"d_x": [-0.5, -0.5, 1]}),
        ("sigmoid", {"x": [-1e4, 1e4]}, {}, {"d_x": [0, 0]}),
        ("erf", {"x": [-1e4, 1e4]}, {}, {"d_x": [0, 0]}),
        ("softplus", {"x": [-1e4, 1e4]}, {}, {"d_x": [0, 1]}),
        ("swish", {"x": [-1e4, 1e4]}, {}, {"d_x": [0, 1]}),
        ("swish", {"x": [-1e4, 1e4]}, {"alpha": 1.702}, {"d_x": [0, 1]}),
        ("gelu", {"x": [-6e4, 6e4]}, {}, {"d_x": [0, 1]}),
        ("gelu", {"x": [-6e4, 6e4]}, {"approximate": "tanh"}, {"d_x": [0, 1]}),
        ("where", {"condition": [1, 0], "a": [1, np.nan], "b": [np.inf, 1]}, {}, {"d_a": [1, 0], "d_b": [0, 1]}),
        # More equal extremes than float16 can count.
        ("reduce_max", {"x": [1] * 2**16}, {}, {"d_x": [2.0**-16] * 2**16}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("dtype", FLOATS)
def test_gradient_at_ties_zeros_and_extremes(engine, dtype, op, inputs, attrs, expected):
    grads = engine.run_op(f"{op}_bp", inputs | {"grad": np.ones((), dtype)}, attrs)
    for name, values in expected.items():
        # One rounding, and for the far tail of gelu a number that is tiny but not 0.
        np.testing.assert_allclose(
            grads[name].astype(float), values, rtol=float(ml_dtypes.finfo(dtype).eps), atol=1e-12
        )


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [1, 10, 300])
def test_a_constant_row_with_no_epsilon_has_zero_gradient(engine, dtype, width):
    x, gain, grad = normal(3, width, dtype=dtype), normal(width, dtype=dtype), normal(3, width, dtype=dtype, seed=1)
    x[1] = 1.5678
    grads = engine.run_op("layer_norm_bp", {"x": x, "gain": gain, "bias": gain, "grad": grad}, {"epsilon": 0})
    assert all(np.isfinite(gradient).all() for gradient in grads.values())
    assert not grads["d_x"][1].any()
    assert not engine.run_op("standardize_bp", {"x": x, "grad": grad})["d_x"][1].any()
    x[1] = 0
    assert not engine.run_op("rms_norm_bp", {"x": x, "grad": grad}, {"epsilon": 0})["d_x"][1].any()


@pytest.mark.parametrize("size", [1e30, 1e-30])
def test_a_norm_whose_variance_is_beyond_float32_has_its_gradient(engine, size):
    inputs = {"x": normal(2, 37) * np.float32(size), "grad": normal(2, 37, seed=1)}
    exact = engine.run_op("standardize_bp", each(widest, inputs))["d_x"]
    assert_close(engine.run_op("standardize_bp", inputs)["d_x"] * np.float32(size), exact * size)


def test_one_array_given_twice_gets_a_gradient_for_each_place(default_engine):
    x = normal(3)
    grads = default_engine.run_op("sub_bp", {"a": x, "b": x, "grad": 1})
    assert (grads["d_a"].tolist(), grads["d_b"].tolist()) == ([1, 1, 1], [-1, -1, -1])


def test_one_value_read_twice_by_a_backward_node_gets_a_gradient_for_each_place(default_engine):
    g = Builder()
    x = g.input("x", normal(3))
    d_a, d_b = default_engine.run(g.graph(*g.node("sub_bp", {"a": x, "b": x, "grad": 1}, results=2)), g.feeds).values()
    assert (d_a.tolist(), d_b.tolist()) == ([1, 1, 1], [-1, -1, -1])


@pytest.fixture
def model():
    """loss = Σ x·x·w + Σ x, with w broadcast over the rows."""
    g = Builder()
    x, w = g.input("x", normal(4, 3), ["n", 3]), g.constant(normal(3), "w")
    g.input("unused", normal(2))
    g.input("ids", np.array([1, 0]))
    g.y = g.add(g.mul(g.mul(x, x), w), x)
    g.loss, g.best = g.reduce_sum(g.y, keepdims=False), g.arg_max(x)
    return g


@pytest.mark.parametrize("compiled", [False, True])
def test_graph_gradients_sum_over_uses_and_broadcasts_and_are_zero_where_unused(default_engine, model, compiled):
    graph = default_engine.compile(model.graph(model.y)) if compiled else model.graph(model.y)
    x, w = model.feeds["x"], model.constants["w"]
    result = default_engine.run(graph, model.feeds, grad={"of": model.loss, "wrt": ["w", "unused", "x"]})
    assert list(result) == [model.y] and list(result.grads) == ["w", "unused", "x"]
    assert_close(result[model.y], x * x * w + x)
    assert_close(result.grads["x"], 2 * x * w + 1)
    assert_close(result.grads["w"], (x * x).sum(0))
    assert_close(result.grads["unused"], np.zeros(2), "float32")


def test_a_seed_and_a_replaced_constant_reach_the_gradient(default_engine, model):
    x, w, seed = model.feeds["x"], normal(3, seed=1), normal(4, 3, seed=2)
    grad = {"of": model.y, "wrt": ["x", "w"], "seed": seed}
    grads = default_engine.run(model.graph(model.y), model.feeds, constants={"w": w}, grad=grad).grads
    assert_close(grads["x"], seed * (2 * x * w + 1))
    assert_close(grads["w"], (seed * x * x).sum(0))


@pytest.mark.parametrize("value", [1.0, np.float32(1), np.float32(2)])
def test_a_constant_that_the_compiler_would_drop_still_has_a_gradient(default_engine, value):
    g = Builder()
    x = np.abs(normal(5))
    y = g.pow(g.mul(g.input("x", x), g.constant(value, "scale")), g.constant(np.float32(2), "power"))
    grads = default_engine.run(g.graph(y), g.feeds, grad={"of": y, "wrt": ["scale", "power"]}).grads
    assert_close(grads["scale"], (2 * value * x * x).sum())
    assert_close(grads["power"], ((value * x) ** 2 * np.log(value * x)).sum())


def test_equal_constants_keep_their_own_gradients(default_engine):
    g = Builder()
    x = g.input("x", normal(3))
    y = g.sub(g.mul(x, g.constant(np.ones(3, "float32"), "a")), g.mul(x, g.constant(np.ones(3, "float32"), "b")))
    assert_close(default_engine.run(g.graph(y), g.feeds, grad={"of": y, "wrt": ["b"]}).grads["b"], -g.feeds["x"])


def test_only_the_gradients_asked_for_are_computed(default_engine):
    g = Builder()
    y = g.matmul(g.input("a", normal(4, 5)), g.input("b", normal(5, 6)))
    for wrt in (["a"], ["a", "b"]):
        steps = default_engine.bind(g.graph(y), g.feeds, grad={"of": y, "wrt": wrt}).explain()["steps"]
        assert [step["op"] for step in steps].count("matmul") == 1 + len(wrt)


def test_a_bad_request_for_gradients_is_refused(default_engine, model):
    for grad, where, words in [
        ({"of": model.loss, "wrt": ["x", "ids"]}, "grad.wrt[1]", '"ids" is int64'),
        ({"of": model.best, "wrt": ["x"]}, "grad.of", "is int64"),
        ({"of": "nothing", "wrt": ["x"]}, "grad.of", '"nothing"'),
        ({"of": model.loss, "wrt": [model.y]}, "grad.wrt[0]", "input or constant"),
        ({"of": model.loss, "wrt": ["x", "x"]}, "grad.wrt[1]", "twice"),
        ({"of": model.y, "wrt": ["x"], "seed": normal(5, 3)}, "grad.seed", "[4, 3]"),
    ]:
        with about(grad), pytest.raises(Invalid) as refusal:
            default_engine.run(model.graph(model.y), model.feeds, grad=grad)
        assert refusal.value.where == where and words in refusal.value.message


def test_a_backward_op_refuses_integers(default_engine):
    with pytest.raises(Invalid, match=r"add_bp.*floating.*int64"):
        default_engine.run_op("add_bp", {name: np.arange(3) for name in ("a", "b", "grad")})
    with pytest.raises(Invalid, match=r"cast_bp.*floating.*int32"):
        default_engine.run_op("cast_bp", {"x": normal(3), "grad": normal(3)}, {"to": "int32"})


THROUGH_NOTHING = {
    "a mean of nothing": lambda g, spread: g.mul(spread("x"), spread(g.reduce_mean("rows", axes=[0]))),
    "the root of zero": lambda g, spread: g.sqrt(spread(g.mul("x", 0))),
    "a division by zero": lambda g, spread: g.div(spread("x"), g.reduce_sum("rows", axes=[0])),
}


@pytest.mark.parametrize("rows", [0, "n"])
@pytest.mark.parametrize("name", THROUGH_NOTHING)
def test_what_is_broadcast_to_no_rows_has_a_gradient_of_zero(default_engine, name, rows):
    """As in PyTorch. Working before the broadcast, as is otherwise done, would multiply that zero by a NaN."""
    g = Builder()
    g.input("x", normal(2))
    g.input("rows", normal(0, 2), [rows, 2])
    y = g.reduce_sum(THROUGH_NOTHING[name](g, lambda x: g.expand(x, shape=[rows, 2])))
    assert default_engine.run(g.graph(y), g.feeds, grad={"of": y, "wrt": ["x"]}).grads["x"].tolist() == [0, 0]
