"""What is spelled out is fused, what only looks like it is not, and either way the values are those of the nodes."""

import math

import numpy as np
import pytest

from opserve_engine import Stored

from .checks import assert_close
from .graphs import Builder, normal
from .table.case import each, widest
from .table.references import REFERENCES

LOWEST = float(np.finfo("float32").min)


def by_reference(g):
    values = {name: widest(np.asarray(x)) for name, x in (g.constants | g.feeds).items()}
    for node in g.nodes:
        with np.errstate(all="ignore"):
            values[node["outputs"][0]] = REFERENCES[node["op"]](**each(values.get, node["inputs"]), **node["attrs"])
    return values


def steps_of(engine, g, *outputs, roundings=1):
    """The ops of the graph's plan, once its results are found to be right."""
    call, expected = engine.bind(engine.compile(g.graph(*outputs)), g.feeds), by_reference(g)
    for name, actual in call.run().items():
        assert_close(actual, expected[name], roundings=roundings)
    return [step["op"] for step in call.explain()["steps"]]


def sequences(g, name="x", width=6, dtype="float32"):
    # Equal sizes let a wrong axis pass every shape check.
    return g.input(name, normal(6, 6, width, dtype=dtype, seed=len(g.inputs)), ["b", "t", width])


def spelled_norm(g, x, *, center=-1, spread=-1, power=2, mean_of=None, by_reciprocal=False, outside=False, keep=True):
    d = x if center is None else g.sub(x, g.reduce_mean(mean_of or x, axes=[center], keepdims=keep))
    variance = g.reduce_mean(g.pow(d, power) if power else g.mul(d, d), axes=[spread])
    root = g.add(g.sqrt(variance), 0.1) if outside else g.sqrt(g.add(variance, 0.1))
    return g.mul(g.reciprocal(root), d) if by_reciprocal else g.div(d, root)


@pytest.mark.parametrize("spelling", [{}, {"power": None}, {"by_reciprocal": True}], ids=str)
def test_norms_are_fused_with_their_gain_bias_and_residual(engine, spelling):
    g = Builder()
    x, gain, bias = sequences(g), normal(6), normal(1, 1, 6)
    layer = g.add(bias, g.mul(spelled_norm(g, x, **spelling), gain))
    assert steps_of(engine, g, layer) == ["layer_norm"]
    assert steps_of(engine, g, g.mul(gain, spelled_norm(g, x, center=None, **spelling))) == ["rms_norm"]
    assert steps_of(engine, g, spelled_norm(g, g.add(x, sequences(g, "y")), **spelling)) == ["add+layer_norm"]
    assert "layer_norm" in steps_of(engine, g, spelled_norm(g, x, center=1, spread=1, **spelling))


@pytest.mark.parametrize(
    "miss", [{"center": 1}, {"spread": 0}, {"power": 4}, {"mean_of": "y"}, {"outside": True}, {"keep": False}], ids=str
)
def test_what_is_nearly_layer_norm_is_not_taken_for_it(default_engine, miss):
    g = Builder()
    sequences(g, "y")
    assert "layer_norm" not in steps_of(default_engine, g, spelled_norm(g, sequences(g), **miss))


def test_what_follows_a_norm_is_fused_only_if_it_is_a_gain_or_bias(default_engine):
    g = Builder()
    normed, row = g.layer_norm(sequences(g)), normal(6)
    assert steps_of(default_engine, g, g.mul(g.add(normed, row), row)) == ["layer_norm", "mul"]
    assert steps_of(default_engine, g, g.mul(g.mul(normed, row), row)) == ["layer_norm", "mul"]
    assert steps_of(default_engine, g, g.mul(normed, normal(6, 1))) == ["layer_norm", "mul"]
    assert steps_of(default_engine, g, g.mul(normed, row), normed) == ["layer_norm", "mul"]
    assert steps_of(default_engine, g, g.sub(row, normed)) == ["layer_norm", "sub"]


def spelled_gelu(g, x, *, root=2**0.5, half=0.5, one=1, inner=None, order=0):
    gate = g.add(g.erf(g.div(inner or x, root)), one)
    return [g.mul(g.mul(x, gate), half), g.mul(g.mul(half, x), gate), g.mul(x, g.mul(gate, half))][order]


def spelled_tanh_gelu(g, x, *, cubic=0.044715, power=3, slope=(2 / math.pi) ** 0.5):
    return g.mul(g.mul(x, 0.5), g.add(1, g.tanh(g.mul(slope, g.add(x, g.mul(cubic, g.pow(x, power)))))))


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16"])
def test_activations_are_fused(engine, dtype):
    g = Builder()
    x = sequences(g, dtype=dtype)
    assert [steps_of(engine, g, spelled_gelu(g, x, order=order)) for order in range(3)] == [["gelu"]] * 3
    assert steps_of(engine, g, spelled_tanh_gelu(g, x)) == ["gelu_tanh"]
    assert steps_of(engine, g, g.mul(g.sigmoid(x), x)) == ["swish"]


def test_what_is_nearly_an_activation_is_not_taken_for_it(default_engine):
    g = Builder()
    x, y = sequences(g), sequences(g, "y")
    misses = [spelled_gelu(g, x, **miss) for miss in ({"root": 1.414}, {"half": 0.51}, {"one": 2}, {"inner": y})]
    misses += [spelled_tanh_gelu(g, x, **miss) for miss in ({"cubic": 0.045}, {"power": 2}, {"slope": 0.8})]
    misses += [g.mul(g.sigmoid(y), x), g.mul(g.sigmoid(g.mul(x, 1.702)), x), g.mul(g.mul(x, 2), g.sigmoid(x))]
    assert {"gelu", "gelu_tanh", "swish"}.isdisjoint(steps_of(default_engine, g, *misses))


def heads(g, rank=4):
    """q, k and v, and the input "keep", which hides the last two keys of the last sequence."""
    keep = (np.arange(6) < np.array([[6], [4]]))[:, None, None]
    g.input("keep", keep if rank == 4 else keep[1, 0, 0], ["b", 1, 1, "t"] if rank == 4 else ["t"])
    shape = ["b", 2, "t", 6][-rank:]
    return [g.input(name, normal(*(2, 2, 6, 6)[-rank:], seed=seed), shape) for seed, name in enumerate("qkv")]


def scores_of(g, q, k):
    return g.matmul(q, k, transpose_b=True)


SCORES = {
    "bare": scores_of,
    "divided": lambda g, q, k: g.div(scores_of(g, q, k), 6**0.5),
    "both scaled": lambda g, q, k: scores_of(g, g.mul(q, 0.6), g.mul(0.7, k)),
    "biased": lambda g, q, k: g.add(g.input("bias", normal(6, 6), ["t", "t"]), g.mul(scores_of(g, q, k), 0.4)),
    "biased by a table of fixed size": lambda g, q, k: g.add(scores_of(g, q, k), normal(6, 6)),
    "biased under another size name": lambda g, q, k: g.add(g.input("bias", normal(6), ["all"]), scores_of(g, q, k)),
    "biased twice": lambda g, q, k: g.add(
        g.add(scores_of(g, q, k), g.input("bias", normal(6), ["t"])), g.where("keep", 0, LOWEST)
    ),
    "biased by a product": lambda g, q, k: g.add(scores_of(g, q, k), scores_of(g, k, k)),
    "mask added": lambda g, q, k: g.add(scores_of(g, q, k), g.where("keep", 0, -math.inf)),
    "mask chosen": lambda g, q, k: g.where("keep", scores_of(g, q, k), -math.inf),
    "mask filled": lambda g, q, k: g.where(g.not_("keep"), LOWEST, scores_of(g, q, k)),
}


@pytest.mark.parametrize("rank", [2, 3, 4])
@pytest.mark.parametrize("spelling", SCORES)
def test_attention_is_fused(default_engine, spelling, rank):
    g = Builder()
    q, k, v = heads(g, rank)
    steps = steps_of(default_engine, g, g.matmul(g.softmax(SCORES[spelling](g, q, k)), v))
    assert "attention" in steps and "softmax" not in steps


def test_attention_is_fused_through_pytorchs_guard_against_nan(engine):
    g = Builder()
    q, k, v = heads(g)
    g.feeds["keep"][1] = False
    weights = g.softmax(SCORES["mask added"](g, q, k))
    assert "softmax" not in steps_of(engine, g, g.matmul(g.where(g.is_nan(weights), 0, weights), v))


WEIGHTS = {
    "another axis": lambda g, q, k: g.softmax(scores_of(g, q, k), axis=-2),
    "logarithms": lambda g, q, k: g.log_softmax(scores_of(g, q, k)),
    "scaled by a tensor": lambda g, q, k: g.softmax(g.mul(scores_of(g, q, k), normal(6))),
    "a reciprocal": lambda g, q, k: g.softmax(g.div(0.01, scores_of(g, q, k))),
    "a mild mask": lambda g, q, k: g.softmax(g.where("keep", scores_of(g, q, k), -1)),
    "masked afterwards": lambda g, q, k: g.where("keep", g.softmax(scores_of(g, q, k)), 0),
    "transposed": lambda g, q, k: g.transpose(g.softmax(scores_of(g, q, k)), perm=[0, 1, 3, 2]),
}


@pytest.mark.parametrize("miss", WEIGHTS)
def test_what_is_nearly_attention_is_not_taken_for_it(default_engine, miss):
    g = Builder()
    q, k, v = heads(g)
    assert "attention" not in steps_of(default_engine, g, g.matmul(WEIGHTS[miss](g, q, k), v))


def test_rarer_spellings_of_attention_keep_their_values(default_engine):
    g = Builder()
    q, k, v = heads(g)
    scores, shared = scores_of(g, q, k), g.input("shared", normal(6, 6))
    weights = g.softmax(scores)
    steps_of(default_engine, g, g.matmul(weights, v), weights, scores)
    steps_of(default_engine, g, g.matmul(g.softmax(g.mul(g.add(scores, normal(6)), 0.5)), v))
    steps_of(default_engine, g, g.matmul(g.softmax(g.add(scores_of(g, shared, shared), q)), v))
    steps_of(default_engine, g, g.matmul(g.softmax(scores_of(g, q, shared)), shared))
    steps_of(default_engine, g, g.matmul(g.softmax(scores_of(g, shared, shared)), v))
    # A bias of +Inf or NaN beneath the mask is replaced along with the score.
    wild = g.where("keep", 0, g.input("wild", np.array(np.nan, "float32")))
    steps_of(default_engine, g, g.matmul(g.softmax(g.where("keep", g.add(scores, wild), -math.inf)), v))


def replaced(g, scores):
    return g.where("kept", scores, LOWEST)


def biased(g, scores):
    return g.add(scores, normal(6, 6))


def padded(g, scores):
    return g.add(scores, g.where("keep", 0, LOWEST))


def hidden(g, scores):
    return g.where(np.arange(6) != 1, scores, -math.inf)


def replaced_again(g, scores):
    return g.where(np.arange(6) == 2, LOWEST, scores)


# The last sequence has nothing kept, and the first has queries that keep only keys which "keep" lowers.
KEPT = {
    "by key": np.array([[0, 0, 0, 0, 1, 0], [0] * 6], bool)[:, None, None],
    "by query": np.array([[1, 0, 1, 1, 0, 1], [0] * 6], bool)[:, None, :, None],
    "by pair": np.stack([np.tri(6, k=-1, dtype=bool), np.zeros((6, 6), bool)])[:, None],
}


@pytest.mark.parametrize("kept", KEPT)
@pytest.mark.parametrize("other", [None, biased, padded, hidden, replaced_again])
@pytest.mark.parametrize("order", [1, -1])
def test_scores_that_a_mask_replaces_stay_without_effect_when_fused(default_engine, kept, other, order):
    """`where(keep, scores, lowest)` drops a hidden score altogether, so neither a NaN nor a gradient passes it."""
    g = Builder()
    q, k, v = heads(g)
    g.feeds["keep"][0] = np.isin(np.arange(6), [2, 3, 5])
    g.input("kept", KEPT[kept], [name if size > 1 else 1 for name, size in zip("bhtt", KEPT[kept].shape, strict=True)])
    scores = scores_of(g, q, k)
    for step in filter(None, (replaced, other)[::order]):
        scores = step(g, scores)
    weights = g.softmax(scores)
    out = g.matmul(weights, v)

    # Weights that are also an output are not fused.
    grad = {"of": out, "wrt": [q, k, v], "seed": normal(2, 2, 6, 6, seed=9)}
    fused, written = (default_engine.run(g.graph(*names), g.feeds, grad=grad) for names in ([out], [out, weights]))
    assert "attention" not in steps_of(default_engine, g, out, weights)
    for name in grad["wrt"]:
        assert_close(fused.grads[name], written.grads[name], roundings=16)

    g.feeds["k"][:, :, 5] = g.feeds["k"][0, 0, 4] = g.feeds["q"][1, 0] = np.nan
    assert "attention" in steps_of(default_engine, g, out)


# Both sides of the least width that is packed, of a panel, of a run of the depth, and of a band of rows.
@pytest.mark.parametrize(
    ("rows", "depth", "width"), [(1, 5, 3), (7, 0, 40), (13, 64, 64), (150, 390, 67), (9, 771, 300)]
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_product_takes_in_its_bias_activation_and_residual(engine, dtype, rows, depth, width):
    g = Builder()
    x = g.input("x", normal(2, rows, depth, dtype=dtype), ["b", "t", depth])
    residual = g.input("residual", normal(2, rows, width, dtype=dtype, seed=1), ["b", "t", width])
    weights, bias = normal(depth, width, dtype=dtype) / 8, normal(width, dtype=dtype)
    packed, plain = g.matmul(x, weights.T.copy(), transpose_b=True), g.matmul(x, g.input("w", weights))
    for product in (packed, plain):
        biased = g.add(bias, product)
        assert steps_of(engine, g, g.add(biased, residual)) == ["matmul+bias+residual"]
        assert steps_of(engine, g, g.add(residual, g.relu(biased))) == ["matmul+bias+relu+residual"]


@pytest.mark.parametrize("activation", ["relu", "gelu", "swish", "tanh", "sigmoid"])
def test_each_activation_joins_a_product(engine, activation):
    g = Builder()
    product = g.matmul(sequences(g), normal(6, 70))
    assert steps_of(engine, g, getattr(g, activation)(product)) == [f"matmul+{activation}"]


def test_an_epilogue_keeps_the_order_of_its_steps(engine):
    g = Builder()
    x, row = sequences(g), normal(6)
    product = g.matmul(x, normal(6, 6))
    assert steps_of(engine, g, spelled_gelu(g, g.add(product, row))) == ["matmul+bias+gelu"]
    assert steps_of(engine, g, g.add(g.relu(product), row)) == ["matmul+relu+residual"]
    assert steps_of(engine, g, g.relu(g.add(product, x))) == ["matmul+residual", "relu"]
    assert steps_of(engine, g, g.tanh(g.relu(product))) == ["matmul+relu", "tanh"]
    assert steps_of(engine, g, g.relu(product), product) == ["matmul", "relu"]
    for other in (product, 2.0, normal(6, 1), normal(6, 1, 6), g.transpose(x), normal(2, 1, 1, 6)):
        steps_of(engine, g, g.add(product, other))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_constants_are_folded_and_packed_once_and_can_be_replaced(engine, dtype):
    g = Builder()
    x, weights, other = sequences(g, dtype=dtype), normal(70, 6, dtype=dtype), normal(70, 6, dtype=dtype, seed=1)
    y = g.matmul(x, g.transpose(g.mul(g.constant(weights, "w"), 2)))
    assert [step for step in steps_of(engine, g, y) if step != "cast"] == ["matmul"]
    compiled = engine.compile(g.graph(y))
    for replaced, used in (({"w": other}, other), (None, weights)):
        expected = widest(g.feeds[x]) @ widest(used).T * 2
        assert_close(engine.run(compiled, g.feeds, constants=replaced)[y], expected)


@pytest.mark.parametrize("shape", [(6, 3), (6, 70)])
@pytest.mark.parametrize("form", ["inline", "stored", "compiled"])
def test_graphs_that_differ_only_in_their_weights_do_not_share_them(default_engine, form, shape):
    for seed in range(2):
        g, weights = Builder(), normal(*shape, seed=seed)
        y = g.matmul(sequences(g), Stored(f"{shape}{seed}", weights) if form == "stored" else weights)
        graph = default_engine.compile(g.graph(y)) if form == "compiled" else g.graph(y)
        assert_close(default_engine.run(graph, g.feeds)[y], g.feeds["x"] @ widest(weights))
