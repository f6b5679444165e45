"""Generation with recurrent layers and with shared keys, against the CPU."""

import numpy as np
import pytest

from opserve_engine.generation import Decoder
from opserve_service.scheduler.generation.block_table import BlockTable
from opserve_service.scheduler.generation.pages import PageAllocator, PagedModel
from tests.engine.test_decoder import text
from tests.engine.test_recurrent import MASK, graph_of

from .watch import watching


@pytest.mark.parametrize("kinds", [("long_conv", "delta", "attention"), ("conv", "attention", "shared")], ids="+".join)
def test_prompts_and_streams_go_on_from_their_states(engine, cpu, kinds):
    graph, texts, allocator = graph_of(*kinds), [text(35), text(4, 1), text(3, 2)], PageAllocator(1 << 21)
    expected = [cpu.run(graph, {"input_ids": [x], MASK: [[1] * len(x)]})["logits"][0] for x in texts]
    model = PagedModel(Decoder(engine.compile(graph)), allocator.budget, 32)
    states = allocator.cache_of(model).states
    assert sum(state.tensor.fill_(0xFF).numel() for state in states) <= allocator.budget
    tables = [BlockTable(allocator, model, "owner", tokens) for tokens in texts]
    for counts in (18, 2, 0), (1, 1, 1), (15, 0, 1), (1, 1, 1):
        chunks = {}
        for at, count in enumerate(counts):
            if count:
                tables[at].extend()
                chunks[at] = tables[at].chunk(count, [])._replace(logits=1)
        step = model.decoder.bind(allocator.cache_of(model), list(chunks.values()))
        with watching(step.peak_bytes):
            rows = step.run()
        for at, logits in zip(chunks, rows, strict=True):
            tables[at].advance(counts[at])
            np.testing.assert_allclose(logits, expected[at][tables[at].filled - 1], atol=3e-5)
