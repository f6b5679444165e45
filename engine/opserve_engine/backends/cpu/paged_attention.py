"""Lowers attention over a KV cache."""

from ...compiler.paging import PAGED_ATTENTION, WRITE_SOURCE
from ...core.ir import Node
from ...core.sizes import fixed
from .registry import lowers
from .steps import Steps

# Where threads that share out one sequence's keys leave their results: enough for 32 heads of 128 over 32,000 keys.
SPLIT_ATTENTION_BYTES = 3 << 20


@lowers(PAGED_ATTENTION, WRITE_SOURCE)
def _paged_attention(steps: Steps, node: Node) -> None:
    (q, k, v, cache, chunks, pages), attrs = node.inputs, node.attrs
    own = steps.view(cache).sliced((cache.shape[0], attrs["nbytes"]), (0, attrs["offset"]), (1, 1))
    own.buffer.is_state = True
    shared = steps.scratch("uint8", (16 * chunks.shape[0] + SPLIT_ATTENTION_BYTES,))
    inputs = [
        *(x and steps.with_adjacent_columns(steps.view(x)) for x in (q, k, v)),
        steps.dense(chunks),
        steps.dense(pages),
    ]
    scale = fixed((q or k).shape[2]) ** -0.5 if attrs["scale"] is None else float(attrs["scale"])
    parameters = scale, float(attrs["softcap"]), attrs["left"], attrs["source"], attrs["key_heads"]
    outputs = [steps.allocate(node.out), own, shared]
    steps.call("paged_attention", outputs, inputs, attrs["held_as"] == "float16", *parameters)
