"""`padding_mask` skips work without changing a real position, or computes it and says why."""

import re

import numpy as np
import pytest

from opserve_engine import Engine, Invalid, Spec

from .checks import assert_close
from .graphs import Builder, normal

WIDTH, HEADS, LENGTH = 48, 3, 70
MASKS = {
    "right": [np.arange(LENGTH) < n for n in (70, 1, 33, 65)],
    "left": [np.arange(LENGTH) >= n for n in (0, 69, 20)],
    "holes": np.random.default_rng(0).random((3, LENGTH)) < 0.5,
    "none": np.ones((1, LENGTH)),
}


def spelled_attention(g, q, k, v, mask):
    """As DistilBERT's export has it, with a bias for each head."""
    q, k, v = (g.transpose(x, perm=[0, 2, 1, 3]) for x in (q, k, v))
    scores = g.where(mask, g.add(g.matmul(q, k, transpose_b=True), normal(HEADS, 1, 1)), np.finfo("float32").min)
    return g.transpose(g.matmul(g.softmax(scores), v), perm=[0, 2, 1, 3])


def distances(g):
    """[t, t]: how far each key is after each query."""
    places = g.range(limit="t")
    return g.sub(places, g.unsqueeze(places, axes=[1]))


def encoder(mask, hiding="key_mask", dtype="float32", spelled=False, relative=False, **attrs):
    """One layer on looked-up tokens. Gives the builder, the hidden states and the mask as [b, t, 1] floats."""
    g = Builder()
    mask = g.input("mask", np.array(mask, np.int64), ["b", "t"])
    ids = g.input("ids", np.random.default_rng(1).integers(0, 50, g.feeds[mask].shape), ["b", "t"])

    def weights(*shape):
        return normal(*shape, dtype=dtype, seed=len(g.constants)) / np.array(4, dtype)

    x = g.add(g.gather(weights(50, WIDTH), ids), g.slice(weights(128, WIDTH), starts=[0], ends=["t"]))
    q, k, v = (g.reshape(g.matmul(x, weights(WIDTH, WIDTH)), shape=[0, 0, HEADS, WIDTH // HEADS]) for _ in range(3))
    real = g.cast(mask, to=dtype)
    hide = {
        "key_mask": lambda: {"key_mask": mask},
        "mask": lambda: {"mask": g.unsqueeze(mask, axes=[1, 2])},
        "bias": lambda: {"bias": g.mul(g.sub(1, g.unsqueeze(real, axes=[1, 2])), -1e4)},
        "queries": lambda: {"mask": g.unsqueeze(mask, axes=[1, 3])},
        "queries by bias": lambda: {"bias": g.mul(g.sub(1, g.unsqueeze(real, axes=[1, 3])), -1e4)},
        "inverted": lambda: {"key_mask": g.equal(mask, 0)},
        "nothing": dict,
    }[hiding]()
    if relative == "by token":
        hide["bias"] = g.distance_bias(q, k, *(weights(HEADS, 41, WIDTH // HEADS) for _ in "qk"), layout="bthd")
    elif relative:
        hide["bias"] = g.gather(normal(HEADS, 2 * LENGTH), distances(g), axis=1)
    attended = (
        spelled_attention(g, q, k, v, **hide) if spelled else g.attention(q, k, v, layout="bthd", **hide, **attrs)
    )
    attended = g.reshape(attended, shape=[0, 0, WIDTH])
    x = g.layer_norm(g.add(x, attended), weights(WIDTH), weights(WIDTH))
    return g, g.gelu(g.add(g.matmul(x, weights(WIDTH, WIDTH)), weights(WIDTH))), g.unsqueeze(real, axes=[2])


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hiding": "mask"},
        {"hiding": "bias"},
        {"causal": True},
        {"window": [3, 2]},
        {"relative": True},
        {"relative": "by token"},
        {"dtype": "float16"},
        {"hiding": "mask", "spelled": True},
    ],
    ids=str,
)
def test_real_positions_are_as_without_the_option(engine, padding, options):
    g, hidden, real = encoder(MASKS[padding], **options)
    pooled = g.reduce_sum(g.mul(hidden, real), axes=[1], keepdims=False)
    first = g.gather(hidden, np.int64(0), axis=1)
    largest = g.reduce_max(g.where(g.cast(real, to="bool"), hidden, -np.inf), axes=[1])
    graph = g.graph(hidden, pooled, first, largest)
    full = engine.run(graph, g.feeds)
    skipping = engine.run(engine.compile(graph, padding_mask="mask"), g.feeds)
    is_real = g.feeds["mask"] == 1
    assert_close(skipping[hidden][is_real], full[hidden][is_real].astype(float), roundings=4)
    assert not skipping[hidden][~is_real].any()
    for name in (pooled, first, largest):
        assert_close(skipping[name], full[name].astype(float), roundings=4)


@pytest.mark.parametrize("hiding", ["queries", "queries by bias"])
def test_padding_that_real_queries_see_is_computed(default_engine, hiding):
    g, hidden, _ = encoder([np.arange(LENGTH) < n for n in (70, 9)], hiding)
    expected = default_engine.run(g.graph(hidden), g.feeds)[hidden] * g.feeds["mask"][..., None]
    compiled = default_engine.compile(g.graph(hidden), padding_mask="mask")
    assert_close(default_engine.run(compiled, g.feeds)[hidden], expected, roundings=4)


RESPELT = {
    "a fixed length": lambda g, x: g.reduce_mean(g.add(x, normal(LENGTH, WIDTH)), axes=[1]),
    "another length": lambda g, x: g.add(x, g.input("more", normal(LENGTH, WIDTH), ["s", WIDTH])),
    "another batch": lambda g, x: g.add(x, g.input("more", normal(4, 1, WIDTH), ["c", 1, WIDTH])),
    "a bias of fixed length": lambda g, x: g.squeeze(
        g.attention(*[g.unsqueeze(x, axes=[1])] * 3, key_mask="mask", bias=normal(LENGTH)), axes=[1]
    ),
}


@pytest.mark.parametrize("head", RESPELT)
def test_rows_and_positions_under_other_names_are_computed(default_engine, head):
    g, hidden, _ = encoder(MASKS["right"])
    out = RESPELT[head](g, hidden)
    expected = default_engine.run(g.graph(out), g.feeds)[out]
    expected = expected * g.feeds["mask"][..., None] if expected.shape[1] == LENGTH else expected
    compiled = default_engine.compile(g.graph(out), padding_mask="mask")
    assert_close(default_engine.run(compiled, g.feeds)[out], expected, roundings=4)


ATTENTIONS = [{}, {"window": [3, 2]}, {"relative": True}, {"relative": "by token"}]


@pytest.mark.parametrize("options", ATTENTIONS, ids=str)
def test_work_follows_the_real_tokens(default_engine, options):
    g, hidden, _ = encoder([np.arange(LENGTH) < n for n in (70, 5, 5, 4)], **options)
    compiled = default_engine.compile(g.graph(hidden), padding_mask="mask")
    assert compiled.ignores_padding
    steps = default_engine.bind(compiled, g.feeds).explain()["steps"]
    assert [step["outputs"][0]["shape"] for step in steps if "matmul" in step["op"]] == [[1, 84, WIDTH]] * 4
    without_data = default_engine.bind(compiled, {name: Spec("int64", (4, LENGTH)) for name in g.feeds}).explain()
    assert without_data["outputs"][hidden]["shape"] == [4, LENGTH, WIDTH]


@pytest.mark.parametrize("options", ATTENTIONS, ids=str)
def test_a_row_has_the_same_bits_alone(engine, options):
    g, hidden, _ = encoder(MASKS["right"], **options)
    compiled = engine.compile(g.graph(hidden), padding_mask="mask")
    together = engine.run(compiled, g.feeds)[hidden]
    for row, length in enumerate(g.feeds["mask"].sum(1)):
        alone = engine.run(compiled, {name: x[row : row + 1, :length] for name, x in g.feeds.items()})[hidden]
        np.testing.assert_array_equal(alone[0], together[row, :length])


@pytest.mark.parametrize("batch", ["b", 1])
def test_a_bias_by_distance_reads_only_real_tokens(default_engine, batch):
    g, hidden, _ = encoder(MASKS["right"][2:3], relative="by token")
    graph = g.graph(hidden)
    for spec in graph["inputs"].values():
        spec["shape"] = [batch, "t"]
    call = default_engine.bind(default_engine.compile(graph, padding_mask="mask"), g.feeds)
    [step] = (step for step in call.explain()["steps"] if step["op"] == "distance_bias")
    assert step["flops"] == 4 * 33 * LENGTH * WIDTH
    assert_close(call.run()[hidden][0, :33], default_engine.run(graph, g.feeds)[hidden][0, :33], roundings=4)


FIRST_TOKEN = {
    "gather": lambda g, x: g.gather(x, np.int64(0), axis=1),
    "slice": lambda g, x: g.slice(x, starts=[0], ends=[1], axes=[1]),
}


@pytest.mark.parametrize("head", FIRST_TOKEN)
@pytest.mark.parametrize(
    ("options", "whole"), [({}, 2), ({"hiding": "bias"}, 2), ({"window": [3, 2]}, 3), ({"relative": True}, 3)], ids=str
)
def test_the_last_layer_runs_for_the_first_token_alone(engine, head, options, whole):
    g, hidden, _ = encoder(MASKS["right"], **options)
    first = FIRST_TOKEN[head](g, hidden)
    compiled = engine.compile(g.graph(first), padding_mask="mask", batch=True)
    call = engine.bind(compiled, g.feeds)
    plan, together = call.explain(), call.run()[first]
    rows = [np.prod(step["outputs"][0]["shape"][:-1]) for step in plan["steps"] if "matmul" in step["op"]]
    assert (sorted(rows), plan["notes"]) == ([4] * (4 - whole) + [g.feeds["mask"].sum()] * whole, [])
    assert_close(together, engine.run(g.graph(first), g.feeds)[first].astype(float), roundings=4)
    for row, length in enumerate(g.feeds["mask"].sum(1)):
        alone = engine.run(compiled, {name: x[row : row + 1, :length] for name, x in g.feeds.items()})[first]
        np.testing.assert_array_equal(alone[0], together[row])


def test_the_first_token_alone_gives_the_same_gradients(default_engine):
    g, hidden, _ = encoder(MASKS["right"])
    total = g.reduce_sum(FIRST_TOKEN["gather"](g, hidden))
    grad = {"of": total, "wrt": [name for name, x in g.constants.items() if np.ndim(x) == 2]}
    narrowed = default_engine.run(default_engine.compile(g.graph(total), padding_mask="mask"), g.feeds, grad=grad)
    for name, expected in default_engine.run(g.graph(total), g.feeds, grad=grad).grads.items():
        assert_close(narrowed.grads[name], expected)


def test_a_gap_that_is_computed_stays_hidden(default_engine):
    g = Builder()
    mask = g.input("mask", np.array([[1, 0, 1, 1, 0]], "float32"), ["b", "t"])
    x = g.input("x", np.where(g.feeds[mask][..., None], normal(1, 1, 5, 8), np.float32("nan")), ["b", 1, "t", 8])
    y = g.attention(x, x, x, bias=g.mul(g.sub(1, g.unsqueeze(mask, axes=[1, 2])), -1e4), window=[2, 2])
    y = g.squeeze(y, axes=[1])
    assert np.isfinite(default_engine.run(default_engine.compile(g.graph(y), padding_mask="mask"), g.feeds)[y]).all()


@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (2, 5)])
def test_nothing_but_padding_gives_zeros(default_engine, shape):
    g, hidden, _ = encoder(np.zeros(shape))
    out = default_engine.run(default_engine.compile(g.graph(hidden), padding_mask="mask"), g.feeds)[hidden]
    np.testing.assert_array_equal(out, np.zeros((*shape, WIDTH)))


@pytest.mark.parametrize(
    ("options", "head", "reason"),
    [
        ({"hiding": "nothing"}, None, 'does not hide the keys where "mask" is 0'),
        ({"hiding": "queries"}, None, "hides the padded queries, but not the padded keys"),
        ({"hiding": "inverted"}, None, "does not hide the keys"),
        ({"causal": True, "align": "bottom_right"}, None, "aligns to the padded length"),
        ({}, lambda g, x: g.reduce_mean(x, axes=[1]), "reduce_mean .* combines positions"),
        ({}, lambda g, x: g.reduce_sum(x, axes=[1]), "without masking the padding"),
        ({}, lambda g, x: g.reduce_max(x, axes=[1]), "reduce_max .* combines positions"),
        ({}, lambda g, x: distances(g), "follows the length, but not as the mask does"),
        ({}, lambda g, x: g.reduce_sum(distances(g), axes=[1]), "positions cannot be told apart"),
        ({}, lambda g, x: g.softmax(x, axis=1), "softmax .* combines positions"),
        ({}, lambda g, x: g.cum_sum(x, axis=1), "cum_sum .* combines positions"),
        ({}, lambda g, x: g.gather(x, np.int64(-1), axis=1), "gather .* combines positions"),
        ({}, lambda g, x: g.matmul(x, x, transpose_a=True), "multiplies across positions"),
        ({}, lambda g, x: g.matmul(x, x, transpose_b=True), "positions cannot be told apart"),
        ({}, lambda g, x: g.reshape(x, shape=["b", WIDTH, "t"]), "regroups positions"),
        ({}, lambda g, x: g.transpose(x, perm=[0, 2, 1]), "follows the length, but not as the mask does"),
        ({}, lambda g, x: g.div(x, g.cast(g.size("mask"), to="float32")), "computes with the padded length"),
    ],
)
def test_padding_is_computed_unless_it_is_proved_not_to_matter(default_engine, options, head, reason):
    g, hidden, _ = encoder(MASKS["right"], **options)
    out = head(g, hidden) if head else hidden
    compiled = default_engine.compile(g.graph(out), padding_mask="mask")
    call, plain = default_engine.bind(compiled, g.feeds), default_engine.run(g.graph(out), g.feeds)[out]
    [note] = call.explain()["notes"]
    assert re.match(f"Padding is not skipped: .*{reason}", note) and not compiled.ignores_padding
    if plain.shape[:2] == g.feeds["mask"].shape:
        plain = np.where(g.feeds["mask"][..., None], plain, 0)
    assert_close(call.run()[out], plain, roundings=4)


@pytest.mark.parametrize("shape", [["t"], ["b", 3], [2, "t"], ["t", "t"]], ids=str)
def test_a_mask_that_is_not_a_batch_of_any_length_is_refused(default_engine, shape):
    g = Builder()
    graph = g.graph(g.neg(g.input("mask", np.ones(1), shape)))
    with pytest.raises(Invalid, match="padding_mask does not fit this graph: the mask") as caught:
        default_engine.compile(graph, padding_mask="mask")
    assert caught.value.where == "options.padding_mask"


@pytest.mark.parametrize("order", [{}, {"window": [70, 70]}], ids=str)
def test_a_row_of_nothing_but_padding_is_read_as_its_first_position_alone(default_engine, order):
    """A bias of −10,000 on every key hides none in the plain graph, whose result then depends on the length."""
    g, hidden, _ = encoder(np.zeros((1, LENGTH)), "bias", **order)
    first = g.gather(hidden, np.int64(0), axis=1)
    skipping = default_engine.run(default_engine.compile(g.graph(first), padding_mask="mask"), g.feeds)[first]
    plain = default_engine.run(g.graph(first), {name: x[:, :1] for name, x in g.feeds.items()})[first]
    assert_close(skipping, plain, roundings=4)


def test_explain_says_when_bfloat16_runs_as_float32():
    engine = Engine(threads=1, isa="baseline")
    g, hidden, _ = encoder(MASKS["none"])
    plan = engine.bind(engine.compile(g.graph(hidden), precision="bfloat16"), g.feeds).explain()
    assert plan["precision"] == "float32"
    assert plan["notes"] == ["bfloat16 is allowed, but cpu runs the products in float32."]


@pytest.mark.parametrize(("hidden", "replaced"), [(1, 2), (2, 1)], ids=["queries replaced", "keys replaced"])
def test_padded_queries_may_be_masked_too(default_engine, hidden, replaced):
    g = Builder()
    x = g.input("x", normal(2, 5, 8), ["b", "t", 8])
    mask = g.input("mask", np.arange(5) < np.array([[5], [3]]), ["b", "t"])
    bias = g.where(g.unsqueeze(mask, axes=[hidden]), np.float32(0), np.float32(-np.inf))
    scores = g.add(g.matmul(x, x, transpose_b=True), bias)
    y = g.matmul(g.softmax(g.where(g.unsqueeze(mask, axes=[replaced]), scores, np.finfo("float32").min)), x)
    skipping = default_engine.compile(g.graph(y), padding_mask="mask")
    real = g.feeds[mask]
    assert_close(default_engine.run(skipping, g.feeds)[y][real], default_engine.run(g.graph(y), g.feeds)[y][real])
