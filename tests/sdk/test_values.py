"""What a value knows before its graph runs, and what stands for its name."""

import copy
import sys

import numpy as np
import pytest

from opserve import Graph, Invalid, Ref
from opserve_engine.compiler.trace import Tracer

W = np.arange(12, dtype=np.float32).reshape(4, 3)


def build():
    g = Graph()
    x = g.input("x", "float32", ["batch", "time", 4])
    return g, x, x @ g.constant("w", W)


def test_shapes_and_dtypes_follow_names_and_edits():
    g, x, y = build()
    assert (y.shape, y.ndim, y.dtype) == (("batch", "time", 3), 3, np.float32)
    g.output("y", y)
    assert g.concat([y, y], axis=1).shape == ("batch", "2*time", 3)
    assert ((y > 0).dtype, y.astype("bfloat16").sum().dtype.name, y.sum().shape) == (bool, "bfloat16", ())
    assert g.reshape(x, g.shape(x.T)).shape == (4, "time", "batch")
    assert ((x.astype("int8") + [[[[1]]], [[[2]]]]).dtype, (x * 2.5).shape) == (np.int8, x.shape)  # noqa: RUF005
    g.constants["w"] = W[:, :2]
    g.inputs["x"]["shape"] = [5, "time", 4]
    assert y.shape == copy.deepcopy(g)["y"].shape == (5, "time", 2)


def test_each_node_is_traced_once(monkeypatch):
    traced, apply = [], Tracer._apply
    monkeypatch.setattr(Tracer, "_apply", lambda self, node: (traced.append(node), apply(self, node)))
    g, x, _ = build()
    for layer in range(50):
        x = g.name(f"layer{layer}", x + x)
        assert x.shape == ("batch", "time", 4)
    assert len(traced) == 50


def test_what_cannot_be_known_says_why(monkeypatch):
    g, x, y = build()
    with pytest.raises(Invalid, match="stored tensor"):
        _ = (x + Ref("sha256:" + "0" * 64)).shape
    monkeypatch.setitem(sys.modules, "opserve_engine", None)
    g, x, y = build()
    assert (x.shape, g["w"].shape, g["w"].dtype) == (("batch", "time", 4), (4, 3), np.float32)
    with pytest.raises(Invalid, match="SDK alone"):
        _ = y.shape


def test_an_error_names_the_line_that_made_its_node(client):
    inner, _, y = build()
    wrong, line = y @ W, sys._getframe().f_lineno
    inner.output("z", wrong + 1)
    g, inputs = Graph(), {"x": np.ones((1, 2, 4), np.float32)}
    g.output("z", g.include(inner)["z"])
    for call in (
        lambda: inner["z"].shape,
        lambda: client.run(g, inputs),
        lambda: client.grad(g, inputs, of="z", wrt="x"),
        lambda: client.explain(g, inputs),
        lambda: client.register("wrong", g),
    ):
        with pytest.raises(Invalid, match=rf"(?s)matmul.*test_values\.py:{line}: wrong, line = y @ W"):
            call()
    assert y.shape == ("batch", "time", 3)
    assert "test_values" not in str(g.to_dict())


def test_values_stand_for_their_names(client):
    g, x, y = build()
    loss, inputs = g.output("loss", y.sum()), {"x": np.ones((1, 2, 4), np.float32)}
    for grads in (
        client.grad(g, inputs, of=loss, wrt=[x, "w"]),
        client.register("by-values", g).grad(inputs, of=y, wrt=[x, g["w"]]),
    ):
        np.testing.assert_array_equal(grads[x], np.broadcast_to(W.sum(1), (1, 2, 4)))
        np.testing.assert_array_equal(grads[g["w"]], np.full((4, 3), 2))
    np.testing.assert_array_equal(client.run(g, inputs, outputs=y)[y], inputs["x"] @ W)
    with pytest.raises(Invalid, match="another graph"):
        client.grad(g, inputs, of=loss, wrt=build()[1])
