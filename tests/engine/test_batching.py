"""A call's result, shape or error is the same alone, in any batch and in slices."""

import numpy as np

from opserve_engine.batching import batchable, merge, split

from .checks import assert_same_bits
from .test_padding import MASKS, encoder


def test_an_encoders_calls_are_padded_merged_and_sliced(engine):
    g, hidden, real = encoder(MASKS["right"])
    pooled = g.reduce_sum(g.mul(hidden, real), axes=[1], keepdims=False)
    compiled = engine.compile(g.graph(hidden, pooled), padding_mask="mask", batch=True)
    calls = [
        engine.bind(compiled, {name: x[:rows, :t] for name, x in g.feeds.items()}) for rows, t in [(3, 70), (1, 9)]
    ]
    members = [*map(batchable, calls)]
    assert [(member.rows, member.length) for member in members] == [(3, 70), (1, 9)]
    assert members[0].key == members[1].key
    for call, part in zip(calls, split(members, merge(members).run()), strict=True):
        for name, alone in call.run().items():
            assert_same_bits(part[name], alone)
    slices = [merge([members[0].slice(*rows)]).run()[hidden] for rows in [(0, 1), (1, 3)]]
    assert_same_bits(np.concatenate(slices), calls[0].run()[hidden])
