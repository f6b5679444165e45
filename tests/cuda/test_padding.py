"""Skipped padding, and the buckets that lengths are rounded up to."""

import numpy as np
import pytest

import opserve
from benchmarks.cuda_encoder import Encoder
from opserve_engine import Invalid
from opserve_engine.backends.cuda.buckets import bucket
from tests.engine.checks import assert_close, assert_same_bits
from tests.engine.graphs import Builder, normal
from tests.engine.test_padding import (  # noqa: F401 (pytest collects them)
    MASKS,
    encoder,
    test_a_row_of_nothing_but_padding_is_read_as_its_first_position_alone,
    test_nothing_but_padding_gives_zeros,
    test_padded_queries_may_be_masked_too,
    test_padding_that_real_queries_see_is_computed,
    test_work_follows_the_real_tokens,
)
from tests.support.models import write_bert

from .watch import watched

pytestmark = pytest.mark.usefixtures("memory")


@pytest.mark.parametrize(
    ("padding", "options"),
    [
        ("right", {}),
        ("left", {"hiding": "mask", "causal": True}),
        ("holes", {"hiding": "bias"}),
        ("holes", {"window": [3, 2]}),
        ("right", {"relative": "by token"}),
        ("right", {"dtype": "float16"}),
        ("left", {"hiding": "mask", "spelled": True}),
        ("right", {"dtype": "float64"}),
    ],
    ids=str,
)
def test_segments_match_the_cpu(engine, cpu, padding, options):
    g, hidden, _ = encoder(MASKS[padding], **options)
    ours, reference = (each.bind(each.compile(g.graph(hidden), padding_mask="mask"), g.feeds) for each in (engine, cpu))
    assert_close(watched(ours)[hidden], reference.run()[hidden], roundings=8)
    says_so = ["Padding is not skipped: cuda:0 has no kernel for this graph's attention."]
    assert ours.explain()["notes"] == (says_so if options.get("dtype") == "float64" else [])


@pytest.mark.parametrize("task", ["embed", "rerank", "tag"])
def test_text_models_skip_their_padding(engine, cpu, tmp_path, task):
    graph = opserve.from_pretrained(write_bert(tmp_path, task)).to_dict()
    del graph["text"]
    mask = (np.arange(20) < np.array([[20], [3], [7]])).astype(np.int64)
    ids = np.random.default_rng(0).integers(5, 90, mask.shape)
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    ours, reference = (
        e.bind(e.compile(graph, padding_mask="attention_mask", batch=True), inputs) for e in (engine, cpu)
    )
    attentions = [step["outputs"][0]["shape"] for step in ours.explain()["steps"] if step["op"] == "attention"]
    assert attentions[0] == [1, 2, 30, 16]
    [found], [expected] = watched(ours).values(), reference.run().values()
    assert_close(found, expected, roundings=8)


def test_buckets_are_few_and_close():
    lengths = range(4097)
    assert all(length <= bucket(length) <= min(2 * length, max(length + 15, 1.25 * length)) for length in lengths)
    assert len(set(map(bucket, lengths))) == 33


@pytest.mark.parametrize(
    "calls",
    [[(17, 3), (20, 12), (25, 2), (31, 1)], [(33, 39), (40, 40), (37, 34)]],
    ids=["within a bucket", "up to the end of the positions"],
)
def test_nearby_lengths_share_a_recording(engine, cpu, memory, calls):
    model = Encoder(1, 16, 1, 50, positions=40)
    ours, reference = (each.compile(model.graph(), padding_mask="mask") for each in (engine, cpu))
    for lengths in calls:
        inputs = model.tokens(list(lengths), seed=lengths[0])
        actual = engine.run(ours, inputs)["hidden"]
        assert actual.flags.c_contiguous
        assert_close(actual, cpu.run(reference, inputs)["hidden"])
    assert len(memory.recordings) == 1


def test_a_bucket_past_the_end_of_a_looked_up_table_is_no_error(engine):
    g, table = Builder(), normal(5, 3)
    mask = g.input("mask", np.ones((1, 5), "int64"), ["b", "t"])
    y = g.gather(table, g.expand(g.range(limit="t"), shape=["b", "t"]))
    compiled = engine.compile(g.graph(y), padding_mask=mask)
    assert_same_bits(engine.run(compiled, g.feeds)[y], table[None])
    with pytest.raises(Invalid, match=r"index 5|6"):
        engine.run(compiled, {"mask": np.ones((1, 6), "int64")})


def test_a_position_that_only_the_bucket_has_is_out_of_range(engine):
    g = Builder()
    y = g.gather(g.input("mask", np.ones((1, 3), "int64"), ["b", "t"]), np.array([0, 5, 2]), axis=1)
    with pytest.raises(Invalid, match="index 5 is out of range"):
        engine.run(engine.compile(g.graph(y), padding_mask="mask"), g.feeds)


def test_without_a_padding_mask_no_length_is_rounded(engine, uploads):
    encoder = Encoder(1, 16, 1, 50)
    watched(engine.bind(engine.compile(encoder.graph()), encoder.tokens([17])))
    assert uploads.count((1, 17)) == 3
