"""A reduction over a few gathered rows reads them where they lie."""

import numpy as np
import pytest

from opserve_engine import Invalid

from .checks import assert_close
from .graphs import Builder, normal


def steps_of(call):
    return [step["op"] for step in call.explain()["steps"]]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("conv", {"filters": normal(20, 1, 5, 5)}, {"group": 20}),
        ("max_pool", {}, {"kernel_shape": [5, 5]}),
        ("average_pool", {}, {"kernel_shape": [5, 5]}),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_windows_are_not_copied(default_engine, op, inputs, attrs, dtype):
    x, inputs = normal(3, 20, 12, 12, dtype=dtype), {name: array.astype(dtype) for name, array in inputs.items()}
    call = default_engine.bind_op(op, {"x": x, **inputs}, attrs | {"pads": [2] * 4})
    assert any(step.startswith("gather+reduce" if dtype == "float64" else "windows_") for step in steps_of(call))
    assert call.peak_bytes < 5 * x.nbytes


@pytest.mark.parametrize(("taps", "is_fused"), [(2, True), (256, True), (257, False)])
def test_a_bag_of_embeddings(default_engine, taps, is_fused):
    g, table = Builder(), normal(30, 19)
    ids = np.random.default_rng(0).integers(-30, 30, (11, taps))
    y = g.reduce_sum(g.gather(table, g.input("ids", ids, ["b", taps])), axes=[1], keepdims=False)
    graph = default_engine.compile(g.graph(y), batch=True)
    call = default_engine.bind(graph, g.feeds)
    assert ("gather+reduce_sum" in steps_of(call)) == is_fused
    assert_close(whole := call.run()[y], table.astype(float)[ids].sum(1), roundings=16)
    assert default_engine.run(graph, {"ids": ids[9:10]})[y].tobytes() == whole[9].tobytes()
    for wrong in (30, -31):
        ids[10, -1] = wrong
        with pytest.raises(Invalid, match=f"gather.*index {wrong} is out of range"):
            default_engine.run(graph, {"ids": ids})
