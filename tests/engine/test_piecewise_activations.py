"""Activations that a graph spells with comparisons and bounds take one step, or join the product before them."""

import numpy as np
import pytest

from .checks import assert_close, assert_same_bits
from .graphs import Builder, normal
from .table.references import REFERENCES
from .test_gathered import steps_of


def relu6(x):
    return x.clip(0, 6)


def hard_swish(x):
    return x * relu6(x + 3) / 6


# How a graph spells it, what it computes, and its steps.
SPELLINGS = [
    (lambda g, x: g.clip(x, 0, 6), relu6, "relu6"),
    (lambda g, x: g.min(g.relu(x), 6), relu6, "relu6"),
    (lambda g, x: g.max(0, g.min(x, 6)), relu6, "relu6"),
    (lambda g, x: g.clip(x, 0), lambda x: x.clip(0), "relu"),
    (lambda g, x: g.div(g.mul(x, g.clip(g.add(x, 3), 0, 6)), 6), hard_swish, "hard_swish"),
    (lambda g, x: g.mul(x, g.mul(g.clip(g.add(x, 3), 0, 6), 1 / 6)), hard_swish, "hard_swish"),
    (lambda g, x: g.mul(g.max(g.min(g.add(g.mul(x, 1 / 6), 0.5), 1), 0), x), hard_swish, "hard_swish"),
    (lambda g, x: g.leaky_relu(x, alpha=0.1), lambda x: np.where(x < 0, 0.1 * x, x), "prelu"),
    (lambda g, x: g.clip(x, -1, 6), lambda x: x.clip(-1, 6), "max min"),
    (lambda g, x: g.clip(x, 0, 5), lambda x: x.clip(0, 5), "relu min"),
    (lambda g, x: g.where(g.less(x, 0), 1, x), lambda x: np.where(x < 0, 1, x), "less where"),
    (lambda g, x: g.mul(x, g.clip(g.add(x, 3), 0, 6)), lambda x: 6 * hard_swish(x), "add relu6 mul"),
    (
        lambda g, x: g.mul(x, g.clip(g.add(g.mul(x, 0.2), 0.5), 0, 1)),
        lambda x: x * (0.2 * x + 0.5).clip(0, 1),
        "mul add relu min mul",
    ),
]


@pytest.mark.parametrize(("spell", "reference", "steps"), SPELLINGS)
def test_each_spelling_keeps_its_values(engine, spell, reference, steps):
    g, x = Builder(), np.float32([*np.linspace(-8, 8, 65), np.nan, np.inf, -np.inf])
    y = spell(g, g.input("x", x))
    call = engine.bind(engine.compile(g.graph(y)), g.feeds)
    assert steps_of(call) == steps.split()
    with np.errstate(invalid="ignore"):
        assert_close(call.run()[y], reference(x.astype(float)), by_element=True, roundings=4)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int64"])
def test_bounds_keep_other_dtypes(default_engine, dtype):
    g, x = Builder(), np.arange(-8, 9).astype(dtype)
    y = g.add(g.clip(g.add(g.input("x", x), 1), 0, 6), 1)
    assert_close(default_engine.run(default_engine.compile(g.graph(y)), g.feeds)[y], relu6(x + 1) + 1, dtype)


@pytest.mark.parametrize(("spell", "reference", "step"), [SPELLINGS[index] for index in (0, 3, 4)])
@pytest.mark.parametrize("filters", [(70, 400, 1, 1), (9, 400, 1, 1), (40, 400, 3, 3), (400, 1, 3, 3)])
def test_they_join_a_convolution_before_its_residual(engine, spell, reference, step, filters):
    g, x, weights, bias = Builder(), normal(2, 7, 9, 400), normal(*filters) / 4, normal(filters[0])
    x[0, 3, 3, 5] = np.nan
    attrs = {"group": 400 // filters[1], "pads": [filters[2] // 2] * 4}
    residual = normal(2, 7, 9, filters[0])
    convolved = g.conv(g.transpose(g.input("x", x), perm=[0, 3, 1, 2]), weights, bias, **attrs)
    y = g.add(g.transpose(spell(g, convolved), perm=[0, 2, 3, 1]), g.input("residual", residual))
    call = engine.bind(engine.compile(g.graph(y)), g.feeds)
    assert [name.partition("+")[2] for name in steps_of(call)] == [f"bias+{step}+residual"]
    expected = REFERENCES["conv"](x.transpose(0, 3, 1, 2).astype(float), weights, bias, **attrs)
    assert_close(call.run()[y], reference(expected).transpose(0, 2, 3, 1) + residual, roundings=64)


def test_a_gradient_passes_only_between_the_bounds(default_engine):
    g, x = Builder(), np.float32([-1, 2, 7])
    y = g.clip(g.input("x", x), 0, 6)
    result = default_engine.run(default_engine.compile(g.graph(y)), g.feeds, grad={"of": y, "wrt": ["x"]})
    assert (result[y].tolist(), result.grads["x"].tolist()) == ([0, 2, 6], [0, 1, 0])


@pytest.mark.parametrize(("to", "zero_point"), [("uint8", 0), ("uint8", 131), ("int8", -7), ("int8", None)])
def test_quantizing_and_its_inverse_are_one_step_with_the_same_bits(engine, to, zero_point):
    x = np.float32([*np.arange(-300, 300) / 8, *normal(99) * 20, np.nan, np.inf, -np.inf, 3e38, -1e7, -0.0])
    own = {"scale": np.float32(0.25)} | ({} if zero_point is None else {"zero_point": np.array(zero_point, to)})
    codes = engine.run_op("quantize_linear", {"x": x} | own, {"to": to})["out"]
    for other in own, own | {"scale": np.float32(0.3)}, own | {"zero_point": np.array(5, to)}:
        g = Builder()
        y = g.dequantize_linear(g.quantize_linear(g.input("x", x), **own, to=to), **other)
        call = engine.bind(engine.compile(g.graph(y)), g.feeds)
        assert (steps_of(call) == [f"through_{to}"]) == (other is own)
        assert_same_bits(call.run()[y], engine.run_op("dequantize_linear", {"x": codes} | other)["out"])
