"""Kernels whose method changes within their range, against float64."""

import math

import numpy as np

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
