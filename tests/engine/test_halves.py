"""On the CPU, float16 and bfloat16 are sizes in memory: what is computed from them stays in float32."""

import itertools
import time

import numpy as np
import pytest

from opserve_engine import Cancel, Cancelled, Engine, Limits, _native

from .checks import about, assert_close, assert_same_bits
from .graphs import Builder, normal

each_half = pytest.mark.parametrize("half", ["float16", "bfloat16"])


def ops(call):
    return [step["op"] for step in call.explain()["steps"]]


def held_bytes(call):
    return sum(array.nbytes for array in call.binding.variant.program.constants)


def layer_norm_of_bert(g, x, gain, bias):
    centred = g.sub(x, g.reduce_mean(x, axes=[-1]))
    variance = g.reduce_mean(g.pow(centred, 2), axes=[-1])
    return g.add(g.mul(g.div(centred, g.sqrt(g.add(variance, np.array(1e-12, "float16")))), gain), bias)


def layer_norm_of_tensorflow(g, x, gain, bias):
    mean = g.reduce_mean(x, axes=[-1])
    centred = g.sub(x, mean)
    variance = g.reduce_mean(g.mul(centred, centred), axes=[-1])
    factor = g.mul(g.reciprocal(g.sqrt(g.add(variance, np.array(1e-12, "float16")))), gain)
    return g.add(g.mul(x, factor), g.sub(bias, g.mul(mean, factor)))


@pytest.mark.parametrize("spelling", [layer_norm_of_bert, layer_norm_of_tensorflow])
def test_a_spelled_out_norm_does_not_overflow(engine, spelling):
    x, gain, bias = (normal(*shape, dtype="float16", seed=seed) for seed, shape in enumerate([(5, 64), (64,), (64,)]))
    x[1, 7], g = 400, Builder()
    y = spelling(g, g.input("x", x, ["batch", 64]), gain, bias)
    compiled, wide = engine.compile(g.graph(y)), x.astype(float)
    found = engine.run(compiled, g.feeds)[y]
    assert_close(found, (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True) * gain + bias, "float16")
    assert_same_bits(engine.run(compiled, {"x": x[1:2]})[y], found[1:2])


@each_half
def test_only_outputs_and_casts_round(default_engine, half):
    x, g = normal(7, 80, dtype=half), Builder()
    square = g.mul(g.input("x", x), "x")
    rounded = g.cast(g.cast(square, to="float32"), to=half)
    lost, total = g.sub(square, rounded), g.sub(g.reduce_sum_square("x", axes=[1]), 80)
    found, wide = default_engine.run(g.graph(square, lost, total), g.feeds), x.astype("float32")
    assert_same_bits(found[square], (wide * wide).astype(half))
    assert_same_bits(found[lost], (wide * wide - found[square].astype("float32")).astype(half))
    assert np.allclose(found[total].astype(float), (wide * wide).sum(1, keepdims=True) - 80, rtol=2**-8, atol=1e-4)


@each_half
def test_folding_rounds_where_a_run_would(default_engine, half):
    w, g = normal(9, 80, dtype=half), Builder()
    square = g.mul(g.constant(w, "w"), "w")
    lost = g.sub(g.cast(g.cast(square, to="float32"), to=half), square)
    compiled = default_engine.compile(g.graph(y := g.mul(lost, g.input("x", np.ones(80, half)))))
    folded = default_engine.run(compiled, g.feeds)[y]
    assert folded.any()
    assert_same_bits(folded, default_engine.run(compiled, g.feeds, constants={"w": w})[y])


@each_half
def test_one_op_on_halves_is_one_step(default_engine, half):
    x = normal(3, 70, dtype=half)
    assert ops(default_engine.bind_op("add", {"a": x, "b": x})) == ["add"]


@each_half
@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("flipped", [False, True])
def test_half_weights_give_the_bits_of_widened_ones(engine, half, stored, flipped):
    def product(x, w):
        g, right = Builder(), w.mT.copy() if flipped else w
        right = g.cast(right if stored else g.input("w", right), to="float32")
        y = g.relu(g.add(g.matmul(g.input("x", x), right, transpose_b=flipped), normal(w.shape[-1])))
        return engine.run(engine.compile(g.graph(y)), g.feeds)[y]

    for rows, *shape in (1, 33, 3), (3, 20, 13), (7, 601, 75), (110, 70, 300), (9, 2, 70, 67):
        x, w = normal(rows, shape[-2]), normal(*shape, dtype=half)
        w.flat[:5] = np.inf, np.nan, 1e-7, -0.0, -65504
        with about(shape):
            np.testing.assert_array_equal(product(x, w), product(x, w.astype("float32")), strict=True)


@each_half
@pytest.mark.parametrize("computed_in_float32", [False, True])
def test_a_model_keeps_its_size_and_its_fusions(default_engine, half, computed_in_float32):
    def model(dtype, cast):
        def weight(*shape):
            array = (normal(*shape, seed=next(seeds)) / 8).astype(half).astype(dtype)
            return g.cast(array, to="float32") if cast else array

        g, seeds = Builder(), itertools.count()
        x = g.gather(weight(500, 128), g.input("ids", np.arange(12).reshape(2, 6), ["batch", "time"]))
        x = g.layer_norm(g.add(x, weight(128)), weight(128), weight(128))
        hidden = g.gelu(g.add(g.matmul(x, weight(256, 128), transpose_b=True), weight(256)))
        y = g.layer_norm(g.add(g.add(g.matmul(hidden, weight(256, 128)), weight(128)), x))
        return default_engine.bind(default_engine.compile(g.graph(y)), g.feeds)

    narrow, wide = model(half, computed_in_float32), model("float32", False)
    assert ops(narrow) == ops(wide) + ["cast"] * (not computed_in_float32)
    assert "matmul+bias+gelu" in ops(narrow)
    assert held_bytes(narrow) < 0.51 * held_bytes(wide)
    [found], [expected] = narrow.run().values(), wide.run().values()
    assert_same_bits(found, expected.astype("float32" if computed_in_float32 else half))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(("matrices", "depth"), [(1, 1 << 40), (1 << 28, 1 << 20)])
def test_a_huge_product_stops_soon(dtype, matrices, depth):
    _native.poison_memory(False)  # which would write the whole result
    engine, g = Engine(threads=2, limits=Limits(flops=1 << 60)), Builder()
    x = g.input("x", np.ones((2, 1, 1), dtype))
    left, right = [matrices, 2, 1, depth], [matrices, 2, depth, 1]
    call = engine.bind(g.graph(g.matmul(g.expand(x, shape=left), g.expand(x, shape=right))), g.feeds)
    start = time.process_time()
    with pytest.raises(Cancelled):
        call.run(Cancel(0.01))
    assert time.process_time() - start < 1
