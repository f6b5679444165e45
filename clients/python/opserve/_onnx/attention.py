"""The converter for ONNX's Attention."""

import functools
import math

import numpy as np
from onnx import TensorProto

from .._graph import Graph, Value
from .converter import Site, converts

# What the fourth output holds, by `qk_matmul_output_mode`.
PRODUCT, CAPPED, MASKED, WEIGHTS = range(4)
SWAP_HEADS_AND_TIME = [0, 2, 1, 3]


@converts("Attention")
def _attention(
    at: Site,
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int,
    qk_matmul_output_mode: int,
    softcap: float,
    scale: float | None = None,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value | None]:
    g, dtype = at.graph, at.dtype(q)
    working = "float64" if softmax_precision == TensorProto.DOUBLE else dtype
    mixed = {dtype, at.dtype(v)} != {working}
    joined_heads = at.rank(q) == 3 or (at.rank(q) is None and q_num_heads > 0)
    if joined_heads:
        q, k, v = split_heads(g, q, q_num_heads), split_heads(g, k, kv_num_heads), split_heads(g, v, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v = g.concat([past_key, k], axis=2), g.concat([past_value, v], axis=2)
    present = [k, v]
    if mixed:
        q, k, v = (g.cast(x, to=working) for x in (q, k, v))

    mask = bias = None
    if attn_mask is not None and at.dtype(attn_mask) == "bool":
        mask = _for_every_key(at, attn_mask, k, False)
    elif attn_mask is not None:
        bias = _for_every_key(at, at.cast(attn_mask, working), k, -math.inf)
    window = [left_window_size, 0 if is_causal else right_window_size]
    if past_key is not None and window != [-1, -1]:
        # Queries count on from the past keys, which is neither of our alignments unless q and k are equally long.
        mask, window = _all(g, mask, *in_window(at, q, k, at.size(past_key, 2), window)), [-1, -1]

    with_weights = at.wants(3) and qk_matmul_output_mode == WEIGHTS
    inputs = {"q": q, "k": k, "v": v, "mask": mask, "key_lengths": lengths, "bias": bias}
    attrs = {"scale": scale, "softcap": softcap, "window": window, "with_weights": with_weights}
    out, *extra = g.node(
        "attention",
        {name: value for name, value in inputs.items() if value is not None},
        attrs | {"align": "top_left" if lengths is None else "bottom_right"},
        1 + with_weights,
    )
    if at.wants(3) and not with_weights:
        scores = _scores(at, q, k, scale, working)
        if softcap and qk_matmul_output_mode != PRODUCT:
            scores = g.tanh(scores / softcap) * softcap
        if qk_matmul_output_mode == MASKED:
            scores = scores if bias is None else scores + bias
            visible = _all(g, mask, *_in_reach(at, q, k, lengths, window))
            scores = scores if visible is None else g.where(visible, scores, -math.inf)
        extra = [scores]
    if joined_heads:
        out = join_heads(g, out)
    out, *extra = (g.cast(x, to=dtype) if mixed else x for x in (out, *extra))
    return [out, *(x if at.wants(index) else None for index, x in enumerate(present, 1)), *extra]


def split_heads(g: Graph, x: Value, count: int) -> Value:
    return g.transpose(g.reshape(x, [0, 0, count, -1]), perm=SWAP_HEADS_AND_TIME)


def join_heads(g: Graph, heads: Value) -> Value:
    return g.reshape(g.transpose(heads, perm=SWAP_HEADS_AND_TIME), [0, 0, -1])


def _for_every_key(at: Site, mask: Value, k: Value, hidden: float) -> Value:
    """From opset 24, a mask may stop short of the last keys, and hides them."""
    if at.version < 24:
        return mask
    pads = at.graph.concat([np.zeros(1, np.int64), at.size(k, 2) - at.size(mask, -1)], axis=0)
    return at.graph.pad(mask, pads=pads, constant_value=hidden, axes=[-1])


def _all(g: Graph, *conditions: Value | None) -> Value | None:
    given = [condition for condition in conditions if condition is not None]
    return functools.reduce(g.and_, given) if given else None


def in_window(at: Site, q: Value, k: Value, first: Value | int, window: list[int]) -> list[Value]:
    """A condition on each query and key for each bound of the window, when the first query stands at `first`."""
    g, (left, right) = at.graph, window
    ahead = g.range(limit=at.size(k, 2)) - (g.unsqueeze(g.range(limit=at.size(q, 2)), [1]) + first)
    return [g.less_or_equal(ahead * sign, bound) for sign, bound in ((-1, left), (1, right)) if bound >= 0]


def _in_reach(at: Site, q: Value, k: Value, lengths: Value | None, window: list[int]) -> list[Value]:
    """What the kernel makes of `lengths` and `window`, spelled out."""
    if lengths is None:
        return in_window(at, q, k, 0, window)
    ends = at.graph.reshape(lengths, [-1, 1, 1, 1])
    real = at.graph.less(at.graph.range(limit=at.size(k, 2)), ends)
    return [real, *in_window(at, q, k, ends - at.size(q, 2), window)]


def _scores(at: Site, q: Value, k: Value, scale: float | None, dtype: str) -> Value:
    """scale · q·k, which the kernel never holds."""
    g = at.graph
    heads = at.size(q, 1)
    shared = g.gather(k, g.range(limit=heads) / (heads / at.size(k, 1)), axis=1)
    product = g.matmul(q, shared, transpose_b=True)
    return product / g.sqrt(g.cast(at.size(q, 3), to=dtype)) if scale is None else product * scale
