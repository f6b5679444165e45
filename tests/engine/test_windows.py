"""The kernels of convolution, pooling and scattering, at sizes that cross their tiles, chunks and tasks."""

from functools import cache

import numpy as np
import pytest

from opserve_engine import Invalid

from .checks import about, assert_close, assert_same_bits
from .graphs import Builder, normal
from .table.references import REFERENCES
from .test_gathered import steps_of

# x, the filters or the window, attrs, and the step that does the work
CASES = [
    ("conv", (2, 17, 9, 30), (70, 17, 3, 3), {"pads": [1, 0, 2, 1]}, "winograd"),
    ("conv", (3, 150, 3, 5), (140, 150, 3, 3), {"pads": [1] * 4}, "winograd"),
    ("conv", (2, 16, 401), (19, 16, 3), {}, "winograd"),
    ("conv", (2, 3, 40, 33), (35, 3, 7, 7), {"strides": [2, 2], "pads": [3] * 4}, "product"),
    ("conv", (2, 85, 11, 9), (270, 85, 3, 3), {"strides": [2, 1], "pads": [1] * 4}, "product"),
    ("conv", (2, 20, 23, 23), (9, 20, 1, 1), {"strides": [3, 3]}, "product"),
    ("conv", (2, 5, 700), (6, 5, 3), {"dilations": [320], "pads": [90, 2]}, "product"),
    ("conv", (2, 4, 5, 6, 7), (5, 4, 2, 3, 2), {"pads": [0, 1, 3, 1, 0, 0]}, "product"),
    ("conv", (2, 70, 12, 37), (70, 1, 5, 5), {"group": 70, "pads": [2] * 4}, "sum"),
    ("conv", (2, 19, 13, 41), (19, 1, 3, 3), {"group": 19, "strides": [2, 2], "pads": [1] * 4}, "sum"),
    ("conv", (2, 2, 21, 9), (2, 1, 13, 2), {"group": 2}, "sum"),
    ("max_pool", (2, 1, 6, 1030), (1, 2), {}, "max"),
    ("conv", (2, 19, 600), (19, 1, 4), {"group": 19, "dilations": [3], "pads": [270, 300]}, "sum"),
    ("max_pool", (7, 3, 41, 38), (3, 3), {"strides": [2, 2], "pads": [1] * 4, "ceil_mode": True}, "max"),
    ("max_pool", (2, 5, 20, 29), (2, 7), {"strides": [2, 2]}, "max"),
    ("max_pool", (2, 2, 400), (3,), {"dilations": [150]}, "max"),
    ("max_pool", (2, 20, 500), (2,), {"strides": [9]}, "max"),
    ("average_pool", (2, 3, 4, 5, 9), (2, 3, 2), {"pads": [1] * 6, "strides": [1, 2, 3]}, "mean"),
    ("average_pool", (2, 2, 14, 37), (3, 3), {"pads": [1] * 4, "strides": [2, 2]}, "mean"),
    ("average_pool", (2, 18, 9, 21), (3, 4), {"pads": [1, 2, 1, 0]}, "mean"),
]


@cache
def graphs_of(index):
    """With the channels first and last, each with what its result should be. A convolution has a bias and an
    activation, and with the channels last a residual."""
    op, shape, kernel, attrs, _ = CASES[index]
    x, last = normal(*shape), [0, *range(2, len(shape)), 1]
    own = {"filters": normal(*kernel), "bias": normal(kernel[0])} if op == "conv" else {"kernel_shape": list(kernel)}
    expected = REFERENCES[op](x.astype(float), **own, **attrs)
    expected = expected.clip(0) if op == "conv" else expected

    def given(g, name, array):
        return g.input(name, np.ascontiguousarray(array), ["b", *array.shape[1:]])

    def applied(g, value):
        result = getattr(g, op)(value, **own, **attrs)
        return g.relu(result) if op == "conv" else result

    planes, pixels = Builder(), Builder()
    turned = pixels.transpose(given(pixels, "x", x.transpose(last)), perm=np.argsort(last).tolist())
    y, wanted = pixels.transpose(applied(pixels, turned), perm=last), expected.transpose(last)
    if op == "conv":
        y, wanted = pixels.add(y, given(pixels, "residual", normal(*wanted.shape))), wanted + normal(*wanted.shape)
    return (planes, applied(planes, given(planes, "x", x)), expected), (pixels, y, wanted)


@pytest.fixture(scope="module")
def lone_engine(make_engine):
    return make_engine(threads=1)


@pytest.mark.parametrize("index", range(len(CASES)))
def test_either_layout_is_read_and_a_row_has_the_same_bits_alone(engine, lone_engine, index):
    method = CASES[index][-1]
    for g, y, expected in graphs_of(index):
        call = engine.bind(engine.compile(g.graph(y), batch=True), g.feeds)
        assert f"windows_{method}" in [step.split("+")[0] for step in steps_of(call)]
        assert_close(whole := call.run()[y], expected, roundings=16)
        alone = lone_engine.run(lone_engine.compile(g.graph(y)), {name: x[1:2] for name, x in g.feeds.items()})
        assert_same_bits(alone[y], whole[1:2])


@pytest.mark.parametrize(("op", "filters"), [("conv", (16, 16, 3, 3)), ("conv", (16, 1, 3, 3)), ("max_pool", None)])
def test_a_nan_reaches_just_the_windows_that_hold_it(engine, op, filters):
    inputs = {"x": normal(1, 16, 9, 9)} | ({"filters": normal(*filters)} if filters else {})
    attrs = {"group": 16 // filters[1]} if filters else {"kernel_shape": [3, 3]}
    inputs["x"][0, 2, 3, 4] = np.nan
    assert_close(engine.run_op(op, inputs, attrs)["out"], REFERENCES[op](**inputs, **attrs), roundings=16)


@pytest.mark.parametrize(
    ("precision", "channels", "count", "steps"),
    [
        ("int8", 300, 128, ["windows", "quantize", "matmul"]),
        ("int8", 320, 32, ["quantize", "windows", "matmul"]),
        ("int8", 300, 32, ["windows_product"]),
        ("int16", 64, 128, ["windows_product"]),
    ],
)
def test_a_convolution_is_rounded_where_that_repays_itself(engine, precision, channels, count, steps):
    g, x, filters = Builder(), normal(2, channels, 21), normal(count, channels, 3)
    y = g.conv(g.input("x", x), filters, strides=[2], pads=[1, 1])
    call = engine.bind(engine.compile(g.graph(y), precision=precision), g.feeds)
    assert steps_of(call)[: len(steps)] == steps
    expected = REFERENCES["conv"](x.astype(float), filters, strides=[2], pads=[1, 1])
    assert np.linalg.norm(call.run()[y] - expected) < 0.02 * np.linalg.norm(expected)


def test_pixels_that_are_rounded_once_give_the_bits_of_rounded_windows(engine):
    x, filters = normal(2, 128, 19, 23), normal(40, 128, 3, 3)
    x[1, 5, 7, 7] = np.nan
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
    rows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3)).transpose(0, 2, 3, 4, 5, 1)
    g = Builder()
    convolved = g.conv(g.input("x", x), filters, pads=[1] * 4)
    product = g.matmul(g.input("rows", rows.reshape(2, 19, 23, -1)), filters.transpose(2, 3, 1, 0).reshape(-1, 40))
    found = engine.run(engine.compile(g.graph(convolved, product), precision="int8"), g.feeds)
    np.testing.assert_array_equal(found[convolved].transpose(0, 2, 3, 1), found[product])


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scattered_elements_keep_their_order_across_tasks(default_engine, reduction):
    for shape, axis in ((90, 40), 1), ((7, 300), 0), ((3, 5, 9), 1):
        picked = (*shape[:axis], 30, *shape[axis + 1 :])
        indices = np.random.default_rng(0).integers(-shape[axis], shape[axis], picked, np.int32)
        inputs = {"x": normal(*shape), "indices": indices, "updates": normal(*picked, seed=1)}
        attrs = {"axis": axis, "reduction": reduction}
        with about(shape):
            call = default_engine.bind_op("scatter_elements", inputs, attrs)
            assert steps_of(call) == ["scatter_elements"]
            assert_same_bits(call.run()["out"], REFERENCES["scatter_elements"](**inputs, **attrs))
            indices.flat[-1] = shape[axis]
            with pytest.raises(Invalid, match=f"index {shape[axis]} is out of range"):
                default_engine.run_op("scatter_elements", inputs, attrs)


def test_threads_share_out_the_rows_that_slices_are_added_to(default_engine):
    indices = np.random.default_rng(0).integers(-37, 37, (900, 1))
    inputs = {"x": normal(37, 50), "indices": indices, "updates": normal(900, 50)}
    found = default_engine.run_op("scatter_nd", inputs, {"reduction": "add"})["out"]
    assert_same_bits(found, REFERENCES["scatter_nd"](**inputs, reduction="add"))
