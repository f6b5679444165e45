"""On one instruction set, neither the number of threads nor a row's neighbours change a bit of it."""

import numpy as np
import pytest

from .checks import about, assert_same_bits, pairs
from .graphs import Builder, normal

LARGE_CALLS = [
    ("matmul", {"a": (301, 400), "b": (400, 270)}, {}),
    ("matmul", {"a": (1, 800), "b": (1000, 800)}, {"transpose_b": True}),
    ("matmul", {"a": (700, 5, 9), "b": (700, 9, 7)}, {}),
    ("attention", {"q": (1, 1, 400, 16), "k": (1, 1, 400, 16), "v": (1, 1, 400, 16), "bias": (400,)}, {"causal": True}),
    ("attention", {"q": (1, 2, 300, 16), "k": (1, 1, 250, 16), "v": (1, 1, 250, 16)}, {"window": [70, 9]}),
    ("attention", {"q": (2, 8, 1, 32), "k": (2, 2, 900, 32), "v": (2, 2, 900, 32)}, {}),
    ("layer_norm", {"x": (1001, 130), "gain": (130,), "bias": (130,)}, {}),
    ("softmax", {"x": (1001, 130)}, {}),
    ("reduce_sum", {"x": (200_001,)}, {}),
    ("reduce_sum", {"x": (501, 300)}, {"axes": [0]}),
    ("cum_sum", {"x": (501, 300)}, {"axis": 0}),
    ("gelu", {"x": (100_003,)}, {}),
    ("mul", {"a": (501, 300), "b": (300,)}, {}),
    ("gather", {"x": (9, 300), "indices": np.arange(500) % 9}, {}),
]


@pytest.mark.parametrize(("op", "shapes", "attrs"), LARGE_CALLS, ids=[call[0] for call in LARGE_CALLS])
def test_the_number_of_threads_changes_no_bit(make_engine, op, shapes, attrs):
    inputs = {name: normal(*x, seed=len(name)) if isinstance(x, tuple) else x for name, x in shapes.items()}
    results = []
    for engine in (make_engine(threads=count) for count in (1, 2, 5)):
        forward = engine.run_op(op, inputs, attrs)
        results.append(forward | engine.run_op(f"{op}_bp", inputs | {"grad": normal(*forward["out"].shape)}, attrs))
    for actual, expected in pairs(results[1], results[0]) + pairs(results[2], results[0]):
        assert_same_bits(actual, expected)


def dense_layer(g, x, width):
    return g.add(g.gelu(g.add(g.matmul(x, normal(width, width) / 8), normal(width))), x)


ROW_WISE = {
    "packed product": lambda g, x, width: g.matmul(x, normal(width, 70)),
    "narrow product": lambda g, x, width: g.matmul(x, normal(width, 1)),
    "product": lambda g, x, width: g.matmul(x, g.input("w", normal(width, 70))),
    "transposed product": lambda g, x, width: g.matmul(x, g.input("w", normal(70, width)), transpose_b=True),
    "dense layer": dense_layer,
    "layer_norm": lambda g, x, width: g.layer_norm(g.add(x, g.tanh(x)), normal(width), normal(width, seed=1)),
    "rms_norm": lambda g, x, width: g.rms_norm(x, normal(width)),
    "softmax": lambda g, x, width: g.softmax(x),
    "reduce_mean": lambda g, x, width: g.reduce_mean(x, axes=[-1]),
}


@pytest.mark.parametrize("width", [13, 401])
@pytest.mark.parametrize("name", ROW_WISE)
def test_a_row_has_the_same_bits_alone_and_in_any_batch(engine, name, width):
    g, rows = Builder(), normal(203, width)
    rows[1], rows[18] = np.nan, rows[18] * 1e30  # neighbours that take a norm's slow path
    y = ROW_WISE[name](g, g.input("x", rows, ["n", width]), width)
    compiled = engine.compile(g.graph(y))
    whole = engine.run(compiled, g.feeds)[y]
    for start, count in [(0, 1), (202, 1), (2, 2), (3, 7), (5, 13), (19, 100)]:
        part = np.s_[start : start + count]
        with about(part):
            assert_same_bits(engine.run(compiled, g.feeds | {"x": rows[part]})[y], whole[part])


PADDINGS = {
    "key_lengths": lambda real: real.sum(1),
    "key_mask": lambda real: real,
    "mask": lambda real: np.repeat(real[:, None, None], real.shape[1], axis=2),
    "bias": lambda real: np.where(real, 0, -np.inf).astype("float32")[:, None, None],
    "lowest bias": lambda real: np.where(real, 0, np.finfo("float32").min).astype("float32")[:, None, None],
}


@pytest.mark.parametrize("attrs", [{}, {"causal": True}, {"window": [40, 3], "softcap": 3}], ids=str)
@pytest.mark.parametrize("padding", PADDINGS)
def test_a_sequence_has_the_same_bits_alone_and_padded_in_a_batch(engine, padding, attrs):
    lengths = np.array([1, 3, 4, 5, 17, 64, 97, 130, 200])
    inputs = {name: normal(len(lengths), 2, 203, 20, seed=seed) for seed, name in enumerate("qkv")}
    mask = {padding.split()[-1]: PADDINGS[padding](np.arange(203) < lengths[:, None])}
    joined = engine.run_op("attention", inputs | mask, attrs)["out"]
    for row, length in enumerate(lengths):
        part = np.s_[row : row + 1, :, :length]
        with about(length):
            alone = engine.run_op("attention", {name: x[part] for name, x in inputs.items()}, attrs)["out"]
            assert_same_bits(alone, joined[part])


@pytest.mark.parametrize("queries", [1, 4, 30])
def test_queries_have_the_same_bits_beside_any_padding_of_the_keys(engine, queries):
    lengths = np.array([2, 15, 16, 33, 200])
    q, k, v = normal(5, 2, queries, 20), normal(5, 2, 203, 20), normal(5, 2, 203, 20, seed=1)
    joined = engine.run_op("attention", {"q": q, "k": k, "v": v, "key_mask": np.arange(203) < lengths[:, None]})["out"]
    for row, length in enumerate(lengths):
        keys = np.s_[row : row + 1, :, :length]
        with about(length):
            alone = engine.run_op("attention", {"q": q[row : row + 1], "k": k[keys], "v": v[keys]})["out"]
            assert_same_bits(alone[0], joined[row])


@pytest.mark.parametrize("width", [1, 5, 70])
def test_pooling_over_time_has_the_same_bits_beside_zero_padding(engine, width):
    x = normal(1, 700, width)
    for length in (3, 37, 300):
        padded = np.where(np.arange(700)[:, None] < length, x, 0)
        alone, joined = (engine.run_op("reduce_sum", {"x": x}, {"axes": [1]})["out"] for x in (x[:, :length], padded))
        with about(length):
            assert_same_bits(alone, joined)
