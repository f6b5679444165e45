"""Elementwise work after a convolution joins its product."""

from .checks import assert_close
from .graphs import Builder, normal
from .table.references import REFERENCES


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
