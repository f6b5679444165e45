"""Kernels whose method changes within their range, against float64."""

import math

import numpy as np
import pytest

from .checks import about, assert_close, assert_same_bits
from .graphs import normal


def test_gelu_in_each_of_its_pieces(engine):
    x = np.linspace(-7, 7, 5601, dtype="float32")
    expected = [value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.tolist()]
    assert_close(engine.run_op("gelu", {"x": x})["out"], expected, by_element=True)


def test_a_norm_whose_rows_start_with_an_outlier(engine):
    """A row's first elements stand in for its mean while it is summed up."""
    for size in 3, 70, 1000, 40000:
        x = normal(21, size)
        x[:, :2] += np.geomspace(0.1, 1e4, 21, dtype="float32")[:, None]
        centered = x - x.mean(1, float, keepdims=True)
        with about(size):
            found = engine.run_op("layer_norm", {"x": x}, {"epsilon": 0})["out"]
            assert_close(found, centered / centered.std(1, keepdims=True))
            assert_same_bits(engine.run_op("layer_norm", {"x": x[5:]}, {"epsilon": 0})["out"], found[5:])


@pytest.mark.parametrize(
    ("op", "reference", "last_places"),
    [("log", np.log, 1.5), ("softplus", lambda x: np.logaddexp(0, x), 3), ("sin", np.sin, 1), ("cos", np.cos, 1)],
)
def test_a_function_on_floats_of_every_size(engine, op, reference, last_places):
    any_bits = np.random.default_rng(0).integers(2**32, size=50_000, dtype="uint32").view("float32")
    near_zeros = np.arange(0, 700_000, 97) * np.pi / 2
    edges = [0, -0.0, 1, np.inf, -np.inf, np.nan, 1e-45, 2.0**-126, 2.0**20, 3.4e38]
    x = np.concatenate([any_bits, np.float32([*np.linspace(-4, 4, 20_000), *near_zeros, *edges])])
    found = engine.run_op(op, {"x": x})["out"]
    with np.errstate(all="ignore"):
        exact = reference(x.astype(float))
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(found[~finite], exact[~finite])
    assert (abs(found[finite] - exact[finite]) / np.spacing(abs(exact[finite]).astype("float32"))).max() <= last_places
    assert_same_bits(engine.run_op(op, {"x": x[5:]})["out"], found[5:])


def test_zeros_after_a_row_leave_its_sum_the_same(engine):
    for size in 1, 5, 16, 17, 33, 300:
        x = normal(40, size) * np.float32(10) ** (6 * normal(40, size, seed=1))
        x = np.concatenate([x, -x[:, :-1]], 1)  # what is left shows the order of the additions
        alone = engine.run_op("reduce_sum", {"x": x}, {"axes": [1]})["out"]
        for zeros in 3, 20, 500:
            with about((size, zeros)):
                padded = np.pad(x, [(0, 0), (0, zeros)])
                assert_same_bits(engine.run_op("reduce_sum", {"x": padded}, {"axes": [1]})["out"], alone)
