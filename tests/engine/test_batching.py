"""A call's result, shape or error is the same alone, in any batch and in slices. RANDOM_GRAPHS=1000 tries more."""

import os
from collections import Counter, defaultdict
from itertools import cycle, pairwise

import numpy as np
import pytest

from opserve_engine import Invalid, Spec
from opserve_engine.compiler.backend import PRECISIONS
from opserve_engine.runtime.batching import batchable, merge, split

from .checks import about, assert_close, assert_same_bits
from .graphs import Builder, normal
from .random_graphs import USUAL, RandomEncoder
from .test_padding import MASKS, encoder


def outcome(call):
    try:
        return call.run().outputs
    except Invalid:
        return None


def assert_same(actual, expected):
    """Bit for bit, though a NaN may have any payload."""
    assert expected is not None, "a call that fails alone has succeeded"
    for name, x in expected.items():
        with about(name):
            assert_same_bits(*(np.where(y == y, y, np.array(np.nan).astype(y.dtype)) for y in (actual[name], x)))


def check_batches(calls):
    """Runs calls alone, merged and sliced. Counts those that were compared in each way."""
    counts, groups = Counter(), defaultdict(list)
    for call in calls:
        if member := batchable(call):
            groups[member.key].append((member, outcome(call)))
    for group in groups.values():
        for member, alone in group:
            cuts = sorted({0, 1, member.rows})
            parts = [(part := merge([member.slice(*rows)])) and outcome(part) for rows in pairwise(cuts)]
            if member.rows > 1 and all(parts):
                assert_same({name: np.concatenate([part[name] for part in parts]) for name in parts[0]}, alone)
                counts["sliced"] += 1
        for some in (group, [pair for pair in group if pair[1]][::-1]):
            members = [member for member, _ in some]
            # A batch may fail at its padding or for one bad member. Each member then runs alone.
            if len(members) > 1 and (merged := merge(members)) and (outputs := outcome(merged)):
                for (_, alone), part in zip(some, split(members, outputs), strict=True):
                    assert_same(part, alone)
                counts["merged"] += len(members)
                counts["padded"] += sum(member.length < max(x.length for x in members) for member in members)
    return counts


def random_calls(engine, seed):
    rng = np.random.default_rng(seed)
    dtype = ["float32", "float64", "float32", "float16"][seed % 4]
    made = RandomEncoder(engine, seed, dtype, steps=4)
    by_row = [name for name in made.outputs if len(made.values[name]) == USUAL["b"]]
    graph = made.g.graph(*by_row or made.outputs)
    try:
        compiled = engine.compile(graph, batch=True, padding_mask="mask")
    except Invalid:  # its shapes need real sizes
        compiled = engine.compile(graph, batch=True)
    lengths = rng.choice([1, 2, 3, 4, 5, 7, 17, 40, 70, 300], 5)
    if not compiled.ignores_padding:  # so only calls of one length may merge
        lengths[:4] = rng.choice([1, 7, 20])
    for index, length in enumerate(lengths):
        feeds = made.feeds_for({"b": rng.choice([1, 1, 2, 3, 5]), "t": length}, dtype, 5 * seed + index)
        try:
            yield engine.bind(compiled, feeds)
        except Invalid:
            continue


def test_random_calls_have_the_same_bits_alone_merged_and_sliced(deal):
    seeds, counts = range(int(os.environ.get("RANDOM_GRAPHS", 60))), Counter()
    for seed in seeds:
        for engine in deal(seed):
            with about((seed, engine.isa)):
                counts += check_batches(random_calls(engine, seed))
    assert counts["merged"] > 3 * len(seeds) and min(counts["padded"], counts["sliced"]) > len(seeds), counts


def compare(engine, compiled, *feeds):
    calls = [engine.bind(compiled, each) for each in feeds]
    return check_batches(calls), [outcome(call) for call in calls]


def tokens_graph(*shape, dtype="float32"):
    g = Builder()
    g.input("x", normal(1, 1, *shape, dtype=dtype), ["b", "t", *shape])
    g.input("mask", np.ones((1, 1), dtype), ["b", "t"])
    return g


def unpadded(x):
    return {"x": x, "mask": np.ones(x.shape[:2], x.dtype)}


@pytest.mark.parametrize(("hiding", "precision"), [*zip(cycle(["key_mask", "mask", "bias"]), PRECISIONS)])
def test_an_encoder_is_padded_merged_and_sliced(engine, hiding, precision):
    g, hidden, real = encoder(MASKS["holes"], hiding)
    pooled = g.div(g.reduce_sum(g.mul(hidden, real), axes=[1]), g.reduce_sum(real, axes=[1]))
    graph = g.graph(hidden, pooled, g.gather(hidden, np.int64(0), axis=1))
    compiled = engine.compile(graph, padding_mask="mask", batch=True, precision=precision, sample=[g.feeds])
    feeds = [{name: x[:b, :t] for name, x in g.feeds.items()} for b, t in [(3, 70), (1, 9), (2, 1), (1, 3)]]
    assert compare(engine, compiled, *feeds)[0] == {"merged": 8, "padded": 6, "sliced": 2}
    member = batchable(engine.bind(compiled, feeds[0]))
    assert (member.rows, member.length) == (3, 70)
    assert np.shares_memory(merge([member.slice(1, 3)]).feeds["ids"], feeds[0]["ids"])


def test_an_infinity_at_the_padding_does_not_pass_the_masks_zero(default_engine):
    g = tokens_graph()
    y = g.reduce_sum(g.mul(g.log("x"), "mask"), axes=[1], keepdims=False)
    compiled = default_engine.compile(g.graph(y), padding_mask="mask", batch=True)
    short, long = unpadded(np.float32([[0.5, 0.25]])), unpadded(np.ones((1, 5), "float32"))
    counts, alone = compare(default_engine, compiled, short, long)
    assert counts["padded"] and alone[0][y] == pytest.approx([np.log(0.125)])


@pytest.mark.parametrize("order", [{}, {"window": [3, 3]}], ids=["skipped", "computed"])
def test_a_low_bias_hides_the_padding_whatever_is_there(default_engine, order):
    g = tokens_graph(1, 2)
    x, bias = g.log("x"), g.mul(g.sub(1, g.unsqueeze("mask", axes=[1, 2])), -1e4)
    y = g.attention(x, x, x, bias=bias, layout="bthd", **order)
    compiled = default_engine.compile(g.graph(y), padding_mask="mask", batch=True)
    counts, alone = compare(default_engine, compiled, *(unpadded(abs(normal(1, t, 1, 2))) for t in (2, 6)))
    assert counts["padded"] and np.isfinite(alone[0][y]).all()


def swap(g, x):
    return g.transpose(x, perm=[0, 2, 1])


SUMS = {
    "of negative zeros": lambda g, x: g.reduce_sum(g.mul(g.mul(x, x), -0.0), axes=[1]),
    "with positions inside": lambda g, x: g.reduce_sum(swap(g, x), axes=[1, 2]),
    "with positions after": lambda g, x: swap(g, g.reduce_sum(swap(g, x), axes=[1])),
    "with rows after": lambda g, x: g.transpose(g.reduce_sum(g.transpose(x), axes=[0, 1])),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_sum_rounds_alike_in_any_batch(default_engine, name):
    g = tokens_graph(40, dtype="float64")
    y = SUMS[name](g, g.mul("x", g.unsqueeze("mask", axes=[2])))
    compiled = default_engine.compile(g.graph(y), padding_mask="mask", batch=True)
    feeds = [unpadded(normal(b, t, 40, dtype="float64")) for b, t in [(1, 1), (1, 9), (3, 30)]]
    assert compare(default_engine, compiled, *feeds)[0] == {"merged": 6, "padded": 4, "sliced": 1}


def test_a_call_that_breaks_an_assumption_runs_alone(default_engine):
    g = Builder()
    ids, _ = (g.input(name, np.array([[1, 2]]), ["b", "t"]) for name in ("ids", "mask"))
    y = g.reduce_mean(g.slice(g.gather(np.float32([100, 1, 2]), ids), starts=[0], ends=[3], axes=[1]), axes=[1])
    compiled = default_engine.compile(g.graph(y), padding_mask="mask", batch=True)
    short = default_engine.bind(compiled, g.feeds)
    assert batchable(short) is None and short.run()[y].tolist() == [[1.5]]
    assert 'not batched: its sizes are not those that slice (node "slice1")' in short.explain()["notes"][-1]
    assert batchable(default_engine.bind(compiled, dict.fromkeys(g.feeds, np.ones((1, 3), int))))


def test_a_slice_that_breaks_an_assumption_is_not_made(default_engine):
    g = Builder()
    y = g.squeeze(g.input("x", normal(3, 1, 2), ["b", 1, 2]))
    member = batchable(default_engine.bind(default_engine.compile(g.graph(y), batch=True), g.feeds))
    assert merge([member.slice(0, 2)]) and merge([member.slice(2, 3)]) is None


def at_length(g):
    start = g.shape("mask", start=1)
    return g.node("slice", {"x": normal(9), "starts": start, "ends": g.add(start, np.int64(1))})[0]


def less_one(g):
    return g.sub(g.cast("mask", to="uint8"), np.uint8(1))


NOT_PADDED = {
    "hides the padded queries, but not": lambda g, x: g.attention(
        x, x, x, mask=g.unsqueeze(g.cast("mask", to="bool"), axes=[1, 3]), layout="bthd"
    ),
    "computes with the padded length": lambda g, x: g.add(x, at_length(g)),
    # 0 − 1 is 255 here, so the padding is not hidden.
    "rounding or overflow": lambda g, x: g.attention(
        x, x, x, key_mask=g.less_or_equal(np.uint8(0), less_one(g)), layout="bthd"
    ),
}


@pytest.mark.parametrize("reason", NOT_PADDED)
def test_calls_are_not_padded_without_a_proof(default_engine, reason):
    g = tokens_graph(1, 2)
    y = NOT_PADDED[reason](g, "x")
    compiled = default_engine.compile(g.graph(y), padding_mask="mask", batch=True)
    feeds = [unpadded(normal(b, t, 1, 2)) for b, t in [(1, 1), (2, 1), (1, 5)]]
    counts, alone = compare(default_engine, compiled, *feeds)
    assert (counts["merged"], counts["padded"]) == (4, 0)
    assert_close(alone[0][y], default_engine.run(g.graph(y), feeds[0])[y])
    [note] = default_engine.bind(compiled, feeds[0]).explain()["notes"]
    assert note.startswith("Padding is not skipped") and reason in note and '(node "' in note


ACROSS_ROWS = {
    "softmax": lambda g: g.softmax("x", axis=0),
    "reduce_mean": lambda g: g.sub("x", g.reduce_mean("x", axes=[0])),
    "cum_sum": lambda g: g.cum_sum("x", axis=0),
    "slice": lambda g: g.slice("x", starts=[-1], ends=[-(2**62)], steps=[-1]),
    "layer_norm": lambda g: g.layer_norm("x", axes=[0]),
    "top_k": lambda g: g.top_k("x", k="b", axis=0),
    "matmul": lambda g: g.matmul(g.matmul("x", "x", transpose_b=True), "x"),
    "cast": lambda g: g.div("x", g.cast(g.size("x"), to="float32")),
    "add": lambda g: g.add("x", normal(3, 1)),
    "gather": lambda g: g.gather("x", g.arg_max(g.slice("x", starts=[0], ends=[1], axes=[1]), axis=1, keepdims=False)),
    "reshape": lambda g: g.reshape(g.transpose("x"), shape=["b", 4]),
    "trilu": lambda g: g.trilu("x"),
    "attention": lambda g: g.squeeze(g.attention(*[g.unsqueeze("x", axes=[0, 1])] * 3), axes=[0, 1]),
    "sequence_mask": lambda g: g.sequence_mask(g.arg_max("x", axis=1, keepdims=False)),
}


@pytest.mark.parametrize("op", ACROSS_ROWS)
def test_a_graph_whose_rows_mix_is_accepted_and_not_batched(default_engine, op):
    g = Builder()
    g.input("x", normal(3, 4), ["b", 4])
    y = ACROSS_ROWS[op](g)
    call = default_engine.bind(default_engine.compile(g.graph(y), batch=True), g.feeds)
    assert batchable(call) is None
    assert_same_bits(call.run()[y], default_engine.run(g.graph(y), g.feeds)[y])
    [note] = call.explain()["notes"]
    assert note.startswith(f"The call is not batched: {op} "), note


def test_only_plain_calls_for_declared_outputs_are_batched(default_engine):
    g = Builder()
    inner = g.mul(g.input("x", normal(3, 4), ["b", 4]), g.constant(normal(4), "w"))
    y, z = g.tanh(inner), g.relu(inner)
    compiled = default_engine.compile(g.graph(y, z), batch=True)

    def member(graph=compiled, inputs=g.feeds, **options):
        return batchable(default_engine.bind(graph, inputs, **options))

    twin = default_engine.compile(g.graph(y, z), batch=True)
    assert len({member().key, member(inputs={"x": normal(1, 4)}).key}) == 1
    assert len({member().key, member(outputs=[z]).key, member(twin).key}) == 3
    assert not any(
        [
            member(default_engine.compile(g.graph(y))),
            member(g.graph(y)),
            member(outputs=[inner]),
            member(grad={"of": y, "wrt": ["x"]}),
            member(constants={"w": normal(4)}),
            member(inputs={"x": Spec("float32", (3, 4))}),
            member(inputs={"x": normal(0, 4)}),
            batchable(default_engine.bind_op("relu", g.feeds)),
        ]
    )
