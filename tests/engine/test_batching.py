"""A call's result, shape or error is the same alone, in any batch and in slices. RANDOM_GRAPHS=1000 tries more."""

import os
from collections import Counter, defaultdict
from itertools import pairwise

import numpy as np

from opserve_engine import Invalid
from opserve_engine.batching import batchable, merge, split

from .checks import about, assert_same_bits
from .random_graphs import USUAL, RandomEncoder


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
        lengths = rng.choice([1, 2, 3, 4, 5, 7, 17, 40, 70, 300], 5)
    except Invalid:
        compiled, lengths = engine.compile(graph, batch=True), [rng.choice([1, 7, 20])] * 5
    for index, length in enumerate(lengths):
        feeds = made.feeds_for({"b": rng.choice([1, 1, 2, 3, 5]), "t": length}, dtype, 5 * seed + index)
        try:
            yield engine.bind(compiled, feeds)
        except Invalid:
            continue


def test_random_calls_have_the_same_bits_alone_merged_and_sliced(engine, my_turn):
    seeds, counts = [seed for seed in range(int(os.environ.get("RANDOM_GRAPHS", 60))) if my_turn(seed)], Counter()
    for seed in seeds:
        with about(f"seed {seed}"):
            counts += check_batches(random_calls(engine, seed))
    assert counts["merged"] > 3 * len(seeds) and min(counts["padded"], counts["sliced"]) > len(seeds), counts
