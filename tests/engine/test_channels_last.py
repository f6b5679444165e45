"""What lies between convolutions is done with the channels last, and joins them where it can."""

import numpy as np
import pytest

from .checks import about, assert_close, assert_same_bits
from .graphs import Builder, normal
from .table.references import REFERENCES
from .test_gathered import steps_of


def test_activations_and_residuals_join_convolutions(default_engine):
    g, conv = Builder(), REFERENCES["conv"]
    x, first, second, gain = normal(2, 3, 6, 7), normal(64, 3, 2, 3), normal(64, 64, 1, 1), normal(64, 1, 1)
    hidden = g.relu(g.conv(g.input("x", x, ["b", 3, 6, 7]), first))
    y = g.mul(g.add(g.conv(hidden, second), hidden), gain)
    call = default_engine.bind(default_engine.compile(g.graph(y), batch=True), g.feeds)
    assert [step["op"] for step in call.explain()["steps"]] == [
        "windows_product+relu",
        "matmul+residual",
        "mul",
        "copy",
    ]
    expected = conv(x.astype(float), first).clip(0)
    assert_close(call.run()[y], (conv(expected, second) + expected) * gain, roundings=16)


def test_a_detector_turns_nothing_around_but_its_result(default_engine):
    g = Builder()
    padded = g.pad(g.input("x", normal(2, 3, 9, 9), ["b", 3, 9, 9]), pads=[0, 0, 0, 0, 0, 0, 1, 2])
    left, right = g.node("split", {"x": g.conv(padded, normal(8, 3, 3, 3))}, {"axis": 1, "num_outputs": 2}, 2)
    joined = g.concat([left, g.add(g.conv(right, normal(4, 4, 1, 1)), right)], axis=1)
    gated = g.mul(joined, g.reduce_mean(joined, axes=[2, 3]))
    y = g.reshape(g.conv(g.resize(gated, sizes=[16, 18], axes=[2, 3]), normal(5, 8, 1, 1)), shape=[0, 5, -1])
    call = default_engine.bind(default_engine.compile(g.graph(y), batch=True), g.feeds)
    steps = "windows_product matmul+residual concat reduce_mean mul gather gather matmul copy"
    assert steps_of(call) == steps.split()
    assert [step["outputs"][0]["shape"][-1] for step in call.explain()["steps"][:-1]] == [8, 4, 8, 8, 8, 8, 8, 5]


def random_layer(rng, x, earlier):
    """An op, its inputs after x, and its attrs. An index stands for that earlier value."""
    channels, *sides = x.shape[1:]
    axes, axis = len(sides), int(rng.integers(2, x.ndim))

    def counts(count, low, high):
        return rng.integers(low, high + 1, count).tolist()

    kernel = [int(rng.integers(1, min(side, 3) + 1)) for side in sides]
    window = {"strides": counts(axes, 1, 2), "pads": [int(rng.integers(taps)) for taps in kernel * 2]}
    margins = {"pads": counts(2 * x.ndim - 2, 0, 2), "axes": [*range(1, x.ndim)]}
    if rng.random() < 0.8:
        margins = {"pads": counts(2 * axes, 0, 2), "axes": [*range(2, x.ndim)]}
    alike = [at for at, other in enumerate(earlier) if other.shape == x.shape]
    layers = [
        *[("conv", {"filters": normal(int(rng.integers(1, 7)), channels, *kernel) / 3}, window)] * 4,
        ("conv", {"filters": normal(channels, 1, *kernel)}, window | {"group": channels}),
        (rng.choice(["max_pool", "average_pool"]), {}, window | {"kernel_shape": kernel}),
        *[("pad", {"constant_value": np.float32(rng.choice([0, 0, -2]))}, margins)] * 3,
        ("pad", {}, margins | {"mode": "edge"}),
        ("concat", rng.choice(alike), {"axis": int(rng.integers(1, x.ndim))}),
        ("slice", {}, {"starts": [-1], "ends": [-99], "axes": [axis - rng.integers(2).item()], "steps": [-2]}),
        ("gather", {"indices": rng.integers(-1, 1, [2] * (1 + (axes < 3)))}, {"axis": axis}),
        (
            rng.choice(["reduce_mean", "reduce_max", "reduce_sum"]),
            {},
            {"axes": [*range(axis - rng.integers(2), x.ndim)]},
        ),
        ("resize", {}, {"sizes": counts(1, 1, 7), "axes": [axis], "mode": rng.choice(["nearest", "linear"]).item()}),
        ("reshape", {}, {"shape": [0, channels, -1]}),
        ("clip", {"min": np.float32(0), "max": np.float32(6)}, {}),
        ("mul", {"b": normal(channels, *[1] * axes)}, {}),
    ]
    return layers[rng.integers(len(layers))]


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_give_what_their_ops_do_and_the_same_bits_alone(default_engine, seed):
    for case in range(30):
        rng, g = np.random.default_rng([seed, case]), Builder()
        x = normal(2, *rng.integers(1, 8, rng.integers(2, 5)).tolist())
        names, values = [g.input("x", x, ["b", *x.shape[1:]])], [x.astype(float)]
        for _ in range(7):
            op, inputs, attrs = random_layer(rng, values[-1], values)
            if op == "concat":
                names.append(g.concat([names[-1], names[inputs]], **attrs))
                values.append(np.concatenate([values[-1], values[inputs]], **attrs))
            else:
                names.append(getattr(g, op)(names[-1], **inputs, **attrs))
                values.append(np.asarray(REFERENCES[op](values[-1], **inputs, **attrs)))
        with about(g.nodes):
            graph = default_engine.compile(g.graph(names[-1]), batch=True)
            found = default_engine.run(graph, g.feeds)[names[-1]]
            assert_close(found, values[-1], roundings=64)
            assert_same_bits(default_engine.run(graph, {"x": x[1:]})[names[-1]], found[1:])
