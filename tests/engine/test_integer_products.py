"""`precision: "int16"` and `"int8"`, against NumPy's float64."""

import time
from functools import reduce

import numpy as np
import pytest

from opserve_engine import Cancel, Cancelled, Engine, Limits, _native

from .checks import about, assert_close, assert_same_bits
from .graphs import Builder, normal

# A result's error, over the product of its row's and its column's norms: about twice the worst of random operands.
TOLERANCE = {"int16": 2e-4, "int8": 1.5e-2}
each_precision = pytest.mark.parametrize("precision", TOLERANCE)


def engine_for(isa, with_vnni):
    engine = Engine(threads=2, isa=isa)
    engine._backend._runtime.has_vnni = with_vnni
    return engine


# Each instruction set without VNNI, and with it where the processor has it.
WAYS = [(isa, vnni) for isa in _native.instruction_sets() for vnni in sorted({False, _native.Runtime(isa, 1).has_vnni})]


@pytest.fixture(scope="module", params=WAYS, ids=lambda way: way[0] + "+vnni" * way[1])
def engine(request):
    return engine_for(*request.param)


def product(engine, x, w, precision):
    g = Builder()
    y = g.matmul(g.input("x", x), w)
    return engine.run(engine.compile(g.graph(y), precision=precision), g.feeds)[y]


def assert_near(found, x, w, precision):
    x, w = x.astype(float), w.astype(float)
    bound = np.linalg.norm(x, axis=-1, keepdims=True) * np.linalg.norm(w, axis=0)
    assert (found.dtype, found.shape) == (np.float32, bound.shape)
    assert (abs(found - x @ w) <= TOLERANCE[precision] * bound + 1e-43).all()


def layers(g, x, width=96):
    """Three products of one input, and then a feed-forward layer."""
    q, k, v = (g.add(g.matmul(x, normal(width, width, seed=seed) / 10), normal(width)) for seed in range(3))
    mixed = g.mul(g.mul(q, k), v)
    hidden = g.gelu(g.add(g.matmul(mixed, g.constant(normal(width, 1700) / 10, "w")), normal(1700)))
    return g.add(g.add(g.matmul(hidden, normal(width, 1700) / 40, transpose_b=True), normal(width)), x)


def steps(call):
    return [(step["op"], step.get("precision")) for step in call.explain()["steps"]]


@each_precision
def test_odd_sizes(engine, precision):
    for rows, depth, columns in (1, 32, 32), (2, 33, 47), (7, 511, 65), (13, 577, 33), (5, 3210, 40), (530, 70, 130):
        x, w = normal(rows, depth), normal(depth, columns)
        with about((rows, depth, columns)):
            found = product(engine, x, w, precision)
            assert_near(found, x, w, precision)
            error = np.linalg.norm(found - x.astype(float) @ w) / np.linalg.norm(found)
            assert {"int16": 1e-5, "int8": 5e-3}[precision] < error < {"int16": 2.5e-4, "int8": 1.3e-2}[precision]
    assert product(engine, normal(0, 3, 64), normal(64, 64), precision).shape == (0, 3, 64)


@each_precision
def test_no_sum_overflows(engine, precision):
    """A row that is parallel to a column gives the largest sum that their norms allow."""
    rotation, places = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 6), np.arange(64)
    # A word has elements 16 apart, and a 16-bit sum takes half of each of 4 words.
    spikes = [places < count for count in (1, 2, 3, 4, 8, 64)] + [places % 16 < count for count in (1, 2, 4)]
    spikes += [(places < 32) & (places % 16 < count) for count in (1, 2, 4)]
    groups = np.concatenate([spikes, spikes @ rotation, np.sign(normal(20, 64)) @ rotation, normal(100, 64)])
    for repeats in 1, 8, 100:
        x = np.tile(np.concatenate([groups, -groups]), repeats).astype("float32")
        with about(repeats):
            found, exact = product(engine, x, x.T.copy(), precision), x.astype(float) @ x.T
            assert (abs(found - exact) <= 0.025 * np.sqrt(np.outer(*[exact.diagonal()] * 2))).all()


@each_precision
def test_each_row_and_column_has_its_own_range(engine, precision):
    def scaled(x, *factors):
        return (x * np.resize(factors, len(x))[:, None]).astype("float32")

    x, w = normal(18, 600), normal(40, 600)
    for left, right in [
        (scaled(x, 0, 1e-38, 1e-30, 1e-20, 1, 1e20, 1e30, 1e36), scaled(w, 0, 1e-3, 1)),
        (scaled(x, 0, 1e-3, 1), scaled(w, 0, 1e-36, 1e-20, 1, 1e20, 1e31)),
        (scaled(x, 1e30, 1e37), scaled(w, 1e-30, 1e-3)),
        (np.sign(x) * np.float32(3.4e38), scaled(w, 1e-3)),
    ]:
        assert_near(product(engine, left, right.T.copy(), precision), left, right.T, precision)


@each_precision
@pytest.mark.parametrize("in_weights", [False, True])
def test_nan_and_infinity_reach_what_they_would_in_float32(engine, precision, in_weights):
    odd, plain = normal(40, 700), np.sign(normal(700, 40)) * (1 + abs(normal(700, 40, seed=1)))

    def run(odd):
        if in_weights:
            return product(engine, plain.T.copy(), odd.T.copy(), precision).T
        return product(engine, odd, plain, precision)

    clean = run(odd)
    odd[0, 5], odd[1, 699], odd[2, 520], odd[3, [0, 600]], odd[4, :2] = np.nan, np.inf, -np.inf, np.inf, np.inf
    found = run(odd)
    with np.errstate(invalid="ignore"):
        expected = (odd[:5, :, None] * plain).sum(1)
    if in_weights or precision == "int8" or engine._backend.has_int16:  # two infinities share a scale
        expected[4] = np.nan
    np.testing.assert_array_equal(found[:5], expected)
    assert_same_bits(found[5:], clean[5:])


@each_precision
def test_batches_threads_and_fusions_change_no_bit(make_engine, precision):
    g = Builder()
    y = layers(g, g.input("x", x := normal(301, 96), ["batch", 96]))
    one, three = make_engine(threads=1), make_engine(threads=3)
    whole = three.run(three.compile(g.graph(y), precision=precision), g.feeds)[y]
    compiled = one.compile(g.graph(y), precision=precision)
    for rows in slice(0, 1), slice(7, 9), slice(298, 301), slice(100, 113):
        assert_same_bits(one.run(compiled, {"x": x[rows]})[y], whole[rows])
    assert_same_bits(one.run(compiled, g.feeds, outputs=[node["outputs"][0] for node in g.nodes])[y], whole)


@each_precision
def test_instruction_sets_agree(precision):
    """Bit for bit, but for two things: the baseline rounds twice where the others have a fused multiply-add, and VNNI
    lets int8 take finer steps."""
    x, w, first = normal(11, 3400), normal(3400, 70), {}
    for isa, with_vnni in reversed(WAYS):
        found = product(engine_for(isa, with_vnni), x, w, precision)
        expected = first.setdefault(with_vnni and precision == "int8", found)
        (assert_close if isa == "baseline" else assert_same_bits)(found, expected)


@each_precision
def test_fusions_stay_and_an_input_is_quantized_once(default_engine, precision):
    g = Builder()
    # A width that no format pads, so that the sizes compare alike on every processor.
    y = layers(g, g.input("x", normal(2, 5, 128), ["batch", "time", 128]), width=128)
    exact, call = (
        default_engine.bind(default_engine.compile(g.graph(y), precision=p), g.feeds) for p in (None, precision)
    )
    runs_in = default_engine._backend.precision(precision)
    assert (call.explain()["precision"], len(call.explain()["notes"])) == (runs_in, runs_in != precision)
    unrounded = [(op.removesuffix("+quantize"), p) for op, p in steps(call) if op != "quantize"]
    assert unrounded == [(op, p and runs_in) for op, p in steps(exact)]
    assert steps(call).count(("quantize", None)) == (runs_in == precision)
    assert {"matmul+bias+gelu", "matmul+bias+residual"} < {op for op, _ in steps(call)}
    held, before = (sum(x.nbytes for x in each.binding.variant.program.constants) for each in (call, exact))
    assert held < {"int16": 0.54, "int8": 0.29}[precision] * before
    assert abs(call.run()[y] - exact.run()[y]).max() < 10 * TOLERANCE[precision] * abs(exact.run()[y]).max()


@each_precision
def test_operands_of_any_layout_and_dtype(engine, precision):
    x, w, g = normal(3, 64, 5, dtype="float16"), normal(50, 64, dtype="bfloat16"), Builder()
    left, right = g.cast(g.input("x", x), to="float32"), g.cast(w, to="float32")
    y = g.add(g.matmul(left, right, transpose_a=True, transpose_b=True), g.input("r", residual := normal(3, 1, 1)))
    found = engine.run(engine.compile(g.graph(y), precision=precision), g.feeds)[y]
    assert_same_bits(found, product(engine, x.mT.astype("float32"), w.T.astype("float32"), precision) + residual)


def test_explain_names_the_products_that_keep_their_precision(default_engine):
    g = Builder()
    x, doubles = g.input("x", normal(4, 64)), g.input("doubles", normal(4, 64, dtype="float64"))
    adapted = g.add(normal(64, 64), g.matmul(normal(64, 8), normal(8, 64)))
    outputs = [g.matmul(x, b) for b in (adapted, normal(64, 2), g.input("b", normal(64, 64)))]
    graph = g.graph(*outputs, g.matmul(doubles, normal(64, 64, dtype="float64")))
    call = default_engine.bind(default_engine.compile(graph, precision="int8"), g.feeds)
    assert [precision for op, precision in steps(call) if op == "matmul"] == ["int8", "float32", "float32", "float64"]


def test_weights_that_came_quantized_run_in_int8_unless_a_precision_is_given(default_engine):
    g = Builder()
    whole, scale = (40 * normal(64, 48)).clip(-127, 127).astype("int8"), np.float32(0.01)
    y = g.matmul(g.input("x", x := normal(3, 64)), g.dequantize_linear(whole, scale))
    for precision, runs_in in (None, "int8"), ("float32", "float32"):
        call = default_engine.bind(default_engine.compile(g.graph(y), precision=precision), g.feeds)
        assert steps(call)[-1] == ("matmul", runs_in)
        assert_near(call.run()[y], x, whole * scale, "int8")


def test_where_floats_are_faster_int16_only_holds_the_weights(make_engine):
    engine = make_engine(threads=2)
    engine._backend.has_int16 = False
    for rows, depth, columns in (1, 33, 47), (120, 1100, 300):
        x, w, g = normal(rows, depth), normal(depth, columns), Builder()
        w[3, 0], w[4, 1] = -np.inf, np.nan
        y = g.relu(g.matmul(g.input("x", x), w))
        call = engine.bind(engine.compile(g.graph(y), precision="int16"), g.feeds)
        assert (steps(call), call.explain()["precision"]) == ([("matmul+relu", "float32")], "float32")
        # Results are about √depth, and the worst of 36,000 is off by three times the typical 2e-4.
        np.testing.assert_allclose(call.run()[y], np.maximum(x @ w, 0), rtol=0, atol=1e-3 * depth**0.5)
    assert sum(x.nbytes for x in call.binding.variant.program.constants) < 0.56 * w.nbytes


@each_precision
def test_gradients_pass_straight_through_the_rounding(default_engine, precision):
    g = Builder()
    y = layers(g, g.input("x", normal(40, 96)))
    exact, compiled = (default_engine.compile(g.graph(y), precision=each) for each in (None, precision))
    grad = {"of": y, "wrt": ["x", "w"], "seed": normal(40, 96, seed=1)}
    expected, found = (default_engine.run(each, g.feeds, grad=grad) for each in (exact, compiled))
    forward = default_engine.run(compiled, g.feeds, grad=grad | {"wrt": ["x"]})[y]
    assert_same_bits(forward, default_engine.run(compiled, g.feeds)[y])
    for name, gradient in expected.grads.items():
        assert 0 < np.linalg.norm(found.grads[name] - gradient) < 4 * TOLERANCE[precision] * np.linalg.norm(gradient)


@each_precision
def test_a_huge_product_stops_soon(precision):
    _native.poison_memory(False)  # which would write the whole result
    engine, g = Engine(threads=2, limits=Limits(memory_bytes=1 << 34)), Builder()
    y = g.matmul(g.expand(g.input("x", normal(1, 4096)), shape=[1 << 15, 4096]), normal(4096, 4096))
    call = engine.bind(engine.compile(g.graph(y), precision=precision), g.feeds)
    start = time.process_time()
    with pytest.raises(Cancelled):
        call.run(Cancel(0.01))
    assert time.process_time() - start < 0.5
