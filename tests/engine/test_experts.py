"""Products with chosen experts whose weights are constant. The table has those of other weights, and the gradients."""

import numpy as np
import pytest

from opserve_engine import Engine, Invalid, Limits, Stored
from opserve_engine.compiler import measuring

from .checks import assert_same_bits
from .graphs import Builder, normal
from .table.blocks import dequantized, random_blocks
from .test_integer_products import WAYS, engine_for

COUNT = 5


@pytest.fixture(scope="module", params=WAYS, ids=str)
def engine(request):
    return engine_for(*request.param)


def choices(rows, k=2):
    """The first expert has more rows than a band, and the last has none."""
    return np.random.default_rng(rows).choice(COUNT, (rows, k), p=[0.85, 0.1, 0.04, 0.01, 0])


def stack_of(g, weights, apart=False):
    stack = g.reshape(g.concat(list(weights), axis=0), shape=list(weights.shape)) if apart else weights
    return stack if weights.dtype in ("float32", "uint8") else g.cast(stack, to="float32")


def inputs_of(g, x, chosen):
    return g.input("x", x, ["rows", *x.shape[1:]]), g.input("chosen", chosen, ["rows", chosen.shape[1]])


def exact(x, weights, chosen):
    return np.einsum("...k,...nk->...n", x.astype(float), weights.astype(float)[chosen])


def error(found, wanted):
    return np.linalg.norm(found - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("held", ["float32", "float16", "bfloat16", "int16", "int8", "q4_k", "q6_k as float32"])
def test_a_row_has_the_bits_of_a_plain_product_with_its_expert(engine, held):
    """70 columns make experts share panels."""
    format, precision = held.split()[0] if "_" in held else None, held.split()[-1]
    precision = None if precision in ("q4_k", "float16") else precision
    dtype = "float16" if held == "float16" else "float32"
    weights = random_blocks(format, COUNT, 70, 256) if format else normal(COUNT, 70, 256, dtype=dtype)

    def widened(g, value):
        return g.dequantize_blocks(value, format=format) if format else value

    g, x, chosen = Builder(), normal(130, 1, 256), choices(130)
    rows, experts = inputs_of(g, x, chosen)
    y = g.swish(g.expert_matmul(rows, widened(g, stack_of(g, weights)), experts, transpose_b=True))
    matrix = weights.reshape(COUNT * 70, -1)
    plain = g.swish(g.matmul(rows, widened(g, stack_of(g, matrix)), transpose_b=True))
    model = engine.compile(g.graph(y, plain), precision=precision)
    found = engine.run(model, g.feeds)
    assert_same_bits(found[y], np.take_along_axis(found[plain].reshape(-1, COUNT, 70), chosen[..., None], 1))
    assert_same_bits(engine.run(model, {"x": x[7:8], "chosen": chosen[7:8]})[y], found[y][7:8])
    *_, ours, theirs = (step for step in engine.bind(model, g.feeds).explain()["steps"] if "matmul" in step["op"])
    assert ours["precision"] == theirs["precision"] and ours["op"] == "expert_matmul"
    if held == "float32":
        sums = exact(x, weights, chosen)
        assert error(found[y], sums / (1 + np.exp(-sums))) < 1e-6


@pytest.mark.parametrize("apart", [False, True])
def test_int4_serves_an_expert_that_the_sample_never_reaches(apart):
    """Channels with large activations get finer weights in every expert. Without that, the error is over 0.07."""
    sizes, weights = np.where(np.arange(256) % 32, 1, 30).astype(np.float32), normal(COUNT, 64, 256, dtype="bfloat16")
    g, engine = Builder(), Engine(threads=2)
    rows, experts = inputs_of(g, normal(100, 1, 256) * sizes, choices(100))
    y = g.expert_matmul(rows, stack_of(g, weights, apart), experts, transpose_b=True)
    model = engine.compile(g.graph(y), precision="int4", sample=[g.feeds])
    feeds = {"x": normal(50, 1, 256, seed=1) * sizes, "chosen": np.full((50, 2), COUNT - 1)}
    assert [step.get("precision") for step in engine.bind(model, feeds).explain()["steps"]] == [None, "int4"]
    assert error(engine.run(model, feeds)[y], exact(feeds["x"], weights, feeds["chosen"])) < 0.04


def test_measuring_never_holds_a_copy_of_each_stack(monkeypatch):
    monkeypatch.setattr(measuring, "_EXPERTS_SAMPLED", 2)
    g, stacks = Builder(), normal(3, 40, 64, 64, dtype="bfloat16")
    x, experts = inputs_of(g, normal(8, 2, 64), choices(8))
    for stack in stacks:
        x = g.expert_matmul(x, stack_of(g, stack, apart=True), experts, transpose_b=True)
    engine = Engine(threads=2, limits=Limits(memory_bytes=stacks[0].nbytes))
    model = engine.compile(g.graph(x), precision="int4", sample=[g.feeds])
    assert sum(model.weights().values()) < stacks.nbytes * 0.53


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_experts_that_are_fed_apart_are_read_where_they_lie(default_engine, dtype):
    g, weights = Builder(), normal(COUNT, 300, 200, dtype=dtype)
    rows, experts = inputs_of(g, normal(3, 2, 200), np.array([[4, -5], [1, 2], [4, 4]]))
    joined = g.concat([g.input(f"w{index}", weight) for index, weight in enumerate(weights)], axis=0)
    stack = g.reshape(g.cast(joined, to="float32"), shape=list(weights.shape))
    call = default_engine.bind(
        default_engine.compile(g.graph(g.expert_matmul(rows, stack, experts, transpose_b=True))), g.feeds
    )
    [found] = call.run().values()
    assert error(found, exact(g.feeds["x"], weights, g.feeds["chosen"])) < 1e-6
    assert call.peak_bytes < weights[0].nbytes / 4 and call.flops == 2 * 6 * weights[0].size


def test_a_gradient_passes_through_blocks_and_keeps_no_floats_of_them(default_engine):
    g, stored = Builder(), random_blocks("q8_0", COUNT, 64, 96)
    rows, experts = inputs_of(g, normal(9, 1, 96), choices(9))
    y = g.expert_matmul(rows, g.dequantize_blocks(stored, format="q8_0"), experts, transpose_b=True)
    model = default_engine.compile(g.graph(y))
    found = default_engine.run(model, g.feeds, grad={"of": y, "wrt": ["x"]}).grads["x"]
    assert error(found[:, 0], dequantized(stored, "q8_0")[g.feeds["chosen"]].sum((1, 2))) < 1e-6
    assert sum(model.weights().values()) < 3 * stored.nbytes


def mixture():
    """Of tokens [batch, length, 64], with 32 experts."""
    g, mask = Builder(), np.array([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]])
    x, _ = g.input("x", normal(3, 5, 64), ["batch", "length", 64]), g.input("mask", mask, ["batch", "length"])
    scores, chosen = g.node("top_k", {"x": g.matmul(x, Stored("router", normal(64, 32)))}, {"k": 3}, results=2)
    each = g.expert_matmul(g.unsqueeze(x, axes=[2]), Stored("experts", normal(32, 64, 48)), chosen)
    return g, g.graph(g.squeeze(g.matmul(g.unsqueeze(g.softmax(scores), axes=[2]), each), axes=[2]))


def test_a_mixture_is_batched_and_skips_padding(default_engine):
    g, graph = mixture()
    [plain] = default_engine.run(default_engine.compile(graph), g.feeds).values()
    call = default_engine.bind(default_engine.compile(graph, padding_mask="mask", batch=True), g.feeds)
    [found], real, plan = call.run().values(), g.feeds["mask"] == 1, call.explain()
    assert_same_bits(found[real], plain[real])
    assert plan["notes"] == [] and call.flops < 0.8 * 15 * 2 * 64 * (32 + 3 * 48)


@pytest.mark.parametrize("precision", ["int16", "int8", "int4"])
def test_no_precision_rounds_a_router(default_engine, precision, monkeypatch):
    monkeypatch.setattr(measuring, "_MOST_OTHER_LOSS", 1)
    g, graph = mixture()
    model = default_engine.compile(graph, precision=precision, sample=[g.feeds])
    plan = default_engine.bind(model, g.feeds).explain()
    runs_in = precision if precision != "int16" or default_engine._backend.has_int16 else "float32"
    assert [step["precision"] for step in plan["steps"] if "matmul" in step["op"]] == ["float32", runs_in, "float32"]


def test_a_matrix_beside_experts_stays_in_int4_if_it_loses_no_more_for_a_token(default_engine):
    g, chosen = Builder(), np.arange(64)[:, None] % 32
    rows, experts = inputs_of(g, normal(64, 1, 64), chosen)
    y = g.add(g.matmul(rows, normal(64, 64)), g.expert_matmul(rows, normal(32, 64, 64), experts))
    model = default_engine.compile(g.graph(y), precision="int4", sample=[g.feeds])
    assert default_engine.bind(model, g.feeds).explain()["notes"] == []


def test_an_expert_out_of_range_and_shapes_that_do_not_fit_are_named(default_engine):
    good = {"a": normal(4, 1, 3), "b": normal(2, 3, 5), "experts": np.zeros((4, 2), int)}
    for wrong, message in [
        ({"experts": np.full((4, 2), 2)}, "index 2 is out of range for an axis of size 2"),
        ({"b": normal(3, 5)}, "b must be a stack of matrices"),
        ({"b": normal(2, 5, 3)}, "the inner sizes must match"),
        ({"a": normal(4, 3)}, r"a must broadcast to \[4, 2, 3\]"),
    ]:
        with pytest.raises(Invalid, match=message):
            default_engine.run_op("expert_matmul", good | wrong)
