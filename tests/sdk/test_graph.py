"""The graph builder, checked by running what it builds beside NumPy."""

import copy
import json
import operator

import numpy as np
import pytest

from opserve import Graph, Invalid, Ref

X = np.random.default_rng(0).uniform(1, 2, (3, 4, 5)).astype(np.float32)
W = X[0].T.copy()

EXPRESSIONS = [
    lambda x: 2 - x * 0.5 + 3 / x - x / 4,
    lambda x: abs(-x) ** 2 + 2**x + x % 0.25,
    lambda x: X + W.T @ (W @ x) + x @ W @ X,
    lambda x: ((x > 1.5) & ~(x >= 1.8)) | ((x < 1.2) ^ (x <= 1.1)),
    lambda x: (x == X[0]) & (x != X[1]),
    lambda x: x.T,
    lambda x: x.sum() + x.mean(1).max(axis=(0, -1)) - x.min(-1, keepdims=True) + x.sum(()),
    lambda x: x.reshape(x.shape[0], -1).transpose() @ x.reshape((-1, 20)),
    lambda x: x.transpose(1, 2, 0) + x.transpose([1, 2, 0]).sum(np.int64(0)),
    lambda x: x[:0].reshape(5, 0),
    lambda x: (x * 9).astype(np.int32).reshape(-1),
    *(
        lambda x, key=key: x[key]
        for key in [
            np.s_[1],
            np.s_[-1, 2, np.int64(3)],
            np.s_[:, 1:3],
            np.s_[::-1, -100:100, 3:0:-2],
            np.s_[..., -1],
            np.s_[None, 1, None, :, None],
            np.s_[0, ..., None, 2, None, ::2],
            np.s_[..., None],
            np.s_[:, [[3, 0]], 1],
            np.s_[..., np.array([3, 3]), :0],
            np.s_[:],
        ]
    ),
]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_operators_and_indexing_mean_what_they_do_in_numpy(client, expression):
    g = Graph()
    g.output("y", expression(g.input("x", np.float32, ["batch", 4, "width"])))
    got, expected = client.run(g, {"x": X})["y"], np.asarray(expression(X))
    np.testing.assert_allclose(got, expected, 1e-5, strict=True)


def test_what_has_no_meaning_is_refused():
    g = Graph()
    x = g.input("x", "float32", [3, 4, 5])
    for misuse, error in [
        (lambda: bool(x), TypeError),
        (lambda: list(x), TypeError),
        (lambda: x[[0], [1]], IndexError),
        (lambda: x[0, :, [1]], IndexError),
        (lambda: x[..., 0, ...], IndexError),
        (lambda: Graph().neg(x), Invalid),
        (lambda: g.constant("x", W), Invalid),
        (lambda: g.reshape(x, [g.size(x), 1]), Invalid),
        (lambda: g.node("reshape", {"x": x}, {"shape": (g.size(x), 1)}), Invalid),
    ]:
        with pytest.raises(error):
            misuse()


def test_names(client):
    g = Graph()
    x = g.input("x", "float32", [3, 4, 5])
    hidden = g.name("hidden", x @ W)
    generated = hidden @ W.T
    g.output(taken := generated.name, -(generated @ W))
    g.output("same", x)
    g.output("also", hidden)
    assert len(g.constants) == 2
    result = client.run(g, {"x": X})
    assert list(result) == [taken, "same", "also"]
    np.testing.assert_allclose(result[taken], -(X @ W @ W.T @ W), 1e-5)
    np.testing.assert_array_equal(result["same"], X)
    np.testing.assert_array_equal(client.run(g, {"x": X}, outputs=["hidden"])["hidden"], result["also"])


def affine():
    g = Graph()
    g.output("y", g.input("x", "float32", [3, 4, 5]) @ g.constant("w", W.copy()) + g.constant("b", [1, 2, 3, 4]))
    return g


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda g: operator.setitem(g.constants, "w", -W), X @ -W + [1, 2, 3, 4]),
        (lambda g: g.constants.update({"w": -W}, b=0), X @ -W),
        (lambda g: operator.ior(g.constants, {"b": np.float32(7)}), X @ W + 7),
        (lambda g: setattr(g, "constants", {"w": W, "b": 7}), X @ W + 7),
        (lambda g: operator.setitem(g.constants["b"], 0, 9), X @ W + [9, 2, 3, 4]),
        (lambda g: g.constants["w"].fill(0), X @ (0 * W) + [1, 2, 3, 4]),
    ],
    ids=["assigned", "updated", "merged", "replaced", "in a list", "in an array"],
)
def test_a_changed_constant_is_what_runs_and_is_published(client, change, expected):
    client.register("sdk-changed", g := affine())
    change(g)
    for form in g, g.to_json(), client.register("sdk-changed", g):
        np.testing.assert_allclose(client.run(form, {"x": X})["y"], expected, 1e-5)


def test_changed_inputs_and_outputs_are_what_runs(client):
    g = affine()
    g.inputs["x"] = {"dtype": np.float32, "shape": ["rows", 5]}
    g.inputs.setdefault("z", {"dtype": "float32", "shape": []})
    g.inputs["z"]["dtype"] = np.int8
    g.outputs |= {"minus": -g["z"]}
    result = client.run(g, {"x": X[0], "z": np.int8(3)})
    assert (result["y"].shape, result["minus"].tolist()) == ((4, 4), -3)
    for entries, name, entry in (g.outputs, "y", g["z"]), (g.constants, "x", W), (g.constants, "w", "text"):
        with pytest.raises(Invalid):
            entries[name] = entry


def test_a_replaced_array_is_a_new_constant_when_used_again(client):
    g = Graph()
    first = g.name("w", W) + 0
    g.constants["w"] = -W
    g.output("y", first - W)
    np.testing.assert_array_equal(client.run(g, {})["y"], -2 * W)


REMOVALS = {
    "del": operator.delitem,
    "pop": lambda entries, name: entries.pop(name, None),
    "popitem": lambda entries, name: entries.popitem(),
    "clear": lambda entries, name: entries.clear(),
}


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_what_nothing_uses_can_be_removed(remove, client):
    g = Graph()
    x, w = g.input("x", "float32", [2]), g.constant("w", W)
    g.output("y", x)
    remove(g.outputs, "y")
    remove(held := g.constants, "w")
    assert held == g.constants == g.outputs == {} and "w" not in g
    with pytest.raises(Invalid, match="was removed"):
        x + w
    g.output("z", g["y"] * g.constant("w", 3))
    assert {name: out.tolist() for name, out in client.run(g, {"x": [1, 2]}).items()} == {"z": [3, 6]}

    unused = Graph()
    unused.input("x", "float32", [2])
    remove(unused.inputs, "x")
    assert unused.to_dict() == Graph().to_dict()


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_what_is_used_cannot_be_removed(remove):
    g = affine()
    before = g.to_json()
    for entries, name, why in (
        (g.constants, "b", "'b' cannot be removed, as a node of the op add reads it"),
        (g.inputs, "x", "'x' cannot be removed, as a node of the op matmul"),
        (g.inputs["x"], "shape", "'x' needs its .*shape"),
    ):
        with pytest.raises(Invalid, match=why):
            remove(entries, name)
        assert name in entries and g.to_json() == before


def test_a_held_dict_follows_the_graph_when_it_is_changed():
    g = affine()
    held = g.constants
    g.output("kept", g.constant("kept", 1))
    with pytest.raises(Invalid, match="it is an output"):
        del held["kept"]
    with pytest.raises(KeyError):
        del held["x"]
    with pytest.raises(Invalid, match="a dtype and a shape"):
        g.inputs["x"]["size"] = 3
    held["b"] = (1, 2)
    held["b"][0] = 9
    assert g.constants["b"] == [9, 2]


def test_copies_leave_the_graph_alone():
    g = affine()
    before = g.to_json()
    for apart in g.constants.copy(), copy.copy(g.constants), copy.deepcopy(g.constants), g.to_dict()["constants"]:
        apart["w"] = -W
        del apart["b"]
    g.to_dict()["inputs"]["x"]["shape"].pop()
    assert g.to_json() == before and json.loads(json.dumps(g.inputs)) == before["inputs"]


def block():
    g = Graph()
    x = g.input("x", "float32", ["batch", "time", 5])
    hidden = g.name("hidden", x @ g.constant("w", W @ W.T / 50))
    g.output("y", g.reshape(hidden[:, :"time"], ["time", "batch", 5]) + g.range("batch", dtype="float32")[:, None])
    return g


def numpy_block(x):
    return (x @ (W @ W.T / 50)).reshape(x.shape[1], len(x), 5) + np.arange(len(x))[:, None]


def test_include_adopts_inputs_and_keeps_names(client):
    g = Graph()
    y = g.include(inner := block())["y"]
    g.output("y", y * 2)
    assert g.inputs == inner.inputs and list(inner.outputs) == ["y"] and inner["y"].name == "y"
    result = client.run(g, {"x": X}, outputs=["y", "hidden"], constants={"w": W @ W.T / 50})
    np.testing.assert_allclose(result["y"], 2 * numpy_block(X), 1e-5)


def test_include_twice_shares_weights_and_rebinds_size_names(client):
    g, inner = Graph(), block()
    once = g.include(inner, {"x": g.input("tokens", "float32", ["time", "batch", 5])})["y"]
    g.output("twice", g.include(inner, inputs={"x": once})["y"])
    assert list(g.inputs) == ["tokens"]
    assert [name for name, held in g.constants.items() if np.shape(held) == (5, 5)] == ["w"]
    np.testing.assert_allclose(client.run(g, {"tokens": X})["twice"], numpy_block(numpy_block(X)), 1e-5)


def test_include_rebinds_size_names_in_a_tuple(client):
    g, inner = Graph(), Graph()
    x = inner.input("x", "float32", ["batch", "time", 5])
    inner.output("y", inner.node("reshape", {"x": x}, {"shape": ("batch", -1)})[0])
    g.output("y", g.include(inner, {"x": g.input("tokens", "float32", ["time", "batch", 5])})["y"])
    np.testing.assert_array_equal(client.run(g, {"tokens": X})["y"], X.reshape(3, -1))


def test_include_refuses_mismatched_inputs():
    g = Graph()
    g.input("x", "int64", [])
    with pytest.raises(Invalid, match="'x' is"):
        g.include(block())
    with pytest.raises(Invalid, match="no input 'z'"):
        g.include(block(), {"z": X})


def test_json_round_trip_keeps_every_name(client):
    g = block()
    g.output("/onnx::Add_0 é", g.max(g["y"], -np.inf) + g.constant("stored", client.put_tensor(X[0, 0])))
    text = json.dumps(g.to_json(), allow_nan=False)
    again = Graph.from_json(text)
    assert again.to_json() == json.loads(text) and isinstance(again.constants["stored"], Ref)
    for form in again, json.loads(text):
        np.testing.assert_allclose(client.run(form, {"x": X})["/onnx::Add_0 é"], numpy_block(X) + X[0, 0], 1e-5)


def test_a_large_json_graph_with_bare_constants():
    table = np.arange(60_000).reshape(300, 200).tolist()
    assert Graph.from_json(json.dumps({"constants": {"t": table}})).constants == {"t": table}


@pytest.mark.parametrize(
    ("data", "where"),
    [
        ([], "graph"),
        ({"node": []}, "graph"),
        ({"format": 2}, "format"),
        ({"inputs": {"x": {"dtype": "float32"}}}, "inputs.x"),
        ({"constants": {"c": [1, None]}}, "constants.c"),
        ({"nodes": [{"op": "neg", "inputs": {"x": "later"}, "outputs": ["y"]}]}, "nodes[0].inputs.x"),
        ({"nodes": [{"op": "neg", "outputs": "y"}]}, "nodes[0].outputs"),
        ({"nodes": [{"op": "neg", "outputs": ["y", "y"]}]}, "nodes[0].outputs"),
        ({"outputs": ["y"]}, "outputs[0]"),
    ],
)
def test_bad_json_names_the_place(data, where):
    with pytest.raises(Invalid) as caught:
        Graph.from_json(data)
    assert caught.value.where == where
