"""Converters for ONNX Runtime's own attention ops, and its rotary embedding."""

import functools
from typing import Any

import numpy as np

from .._graph import Value
from .attention import SWAP_HEADS_AND_TIME, join_heads, split_heads
from .converter import Site, converts
from .quantized import activations, weights
from .tensors import Unsupported


def _attend(
    at: Site,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    dtype: str,
    *,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
) -> Value:
    """From [B,H,T,D] to [B,T,H·D]. A mask lowers scores, and does not hide them."""
    g = at.graph
    if mask is not None:
        lowest = float(np.finfo(np.float16).min) if dtype == "float16" else -np.inf
        lowered = g.cast(np.float32(max(mask_filter_value, lowest)), to=dtype)
        bias = at.biased(g.where(_kept(at, mask, k), 0, lowered), bias)
    align = {"align": "bottom_right"} if unidirectional else {}
    inputs = {"q": q, "k": k, "v": v} | ({} if bias is None else {"bias": bias})
    [out] = g.node("attention", inputs, {"scale": scale or None, "causal": bool(unidirectional), **align})
    return at.typed(join_heads(g, out), dtype, 3)


def _kept(at: Site, mask: Value, k: Value) -> Value:
    """The mask as bools that broadcast to the scores."""
    g, mask = at.graph, _before_counting(at, mask)
    match at.rank(mask):
        case 1:
            return g.range(limit=at.size(k, 2)) < g.reshape(at.cast(mask, "int64"), [-1, 1, 1, 1])
        case 2:
            return g.unsqueeze(mask > 0, [1, 2])
        case 3:
            return g.unsqueeze(mask > 0, [1])
    raise Unsupported("a mask that has not 1, 2 or 3 axes")


def _before_counting(at: Site, mask: Value) -> Value:
    """The optimizer turns a mask into lengths in its embedding. The mask shows the server where padding is."""
    embedding = at.source(mask, "com.microsoft.EmbedLayerNormalization", "com.microsoft.QEmbedLayerNormalization")
    counted = embedding.inputs[7] if embedding and len(embedding.inputs) > 7 else None
    return mask if counted is None else counted


def _project_and_attend(
    at: Site,
    projected: Value,
    dtype: str,
    mask: Value | None,
    past: Value | None,
    bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    past_present_share_buffer: int = 0,
    **attrs: Any,
) -> list[Value]:
    g = at.graph
    if do_rotary or past_present_share_buffer:
        raise Unsupported("do_rotary" if do_rotary else "past_present_share_buffer")
    sizes = {"split": qkv_hidden_sizes} if qkv_hidden_sizes else {"num_outputs": 3}
    q, k, v = (split_heads(g, x, num_heads) for x in g.node("split", {"x": projected}, {"axis": 2, **sizes}, 3))
    if past is not None:
        k, v = g.concat([past[0], k], axis=2), g.concat([past[1], v], axis=2)
    out = _attend(at, q, k, v, mask, bias, dtype, **attrs)
    if not at.wants(1):
        return [out]
    return [out, at.typed(g.concat([g.unsqueeze(k, [0]), g.unsqueeze(v, [0])], axis=0), dtype, 5)]


@converts("com.microsoft.Attention")
def _attention(
    at: Site,
    x: Value,
    projection: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    return _project_and_attend(at, at.biased(x @ projection, bias), at.dtype(x), mask, past, attention_bias, **attrs)


@converts("com.microsoft.QAttention")
def _quantized_attention(
    at: Site,
    x: Value,
    projection: Value,
    bias: Value,
    x_scale: Value,
    scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    zero: Value | None = None,
    past: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    projected = activations(at, x, x_scale, x_zero) @ weights(at, projection, scale, zero) + bias
    return _project_and_attend(at, projected, at.dtype(bias), mask, past, None, **attrs)


@converts("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    at: Site,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_length: Value | None = None,
    beams: Value | None = None,
    *,
    num_heads: int,
    **attrs: Any,
) -> list[Value]:
    g, dtype = at.graph, at.dtype(q)
    if k is None or v is None:
        raise Unsupported("packed queries, keys or values")
    if past_length is not None or beams is not None or at.wants(3):
        raise Unsupported("a shared cache, or its scores as an output")
    q_bias = k_bias = v_bias = None
    if bias is not None:
        sizes = g.concat([at.size(q, 2), at.size(q, 2), at.size(bias, 0) - at.size(q, 2) * 2], axis=0)
        q_bias, k_bias, v_bias = g.node("split", {"x": bias, "split": sizes}, {}, 3)
    if at.rank(k) != 4:  # or they were kept from an earlier call, with their bias and in heads
        k, v = split_heads(g, at.biased(k, k_bias), num_heads), split_heads(g, at.biased(v, v_bias), num_heads)
    if past_key is not None and past_value is not None:
        k, v = g.concat([past_key, k], axis=2), g.concat([past_value, v], axis=2)
    out = _attend(at, split_heads(g, at.biased(q, q_bias), num_heads), k, v, mask, attention_bias, dtype, **attrs)
    return [out, *(at.typed(g.identity(x), dtype, 4) for x in (k, v))]


@converts("com.microsoft.RotaryEmbedding")
def _rotary_embedding(
    at: Site,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    g, in_heads = at.graph, at.rank(x) == 4
    if at.rank(position_ids) in (0, 1):  # the first position
        position_ids = g.unsqueeze(g.range(limit=at.size(x, -2)) + position_ids, [0])
    turn = functools.partial(g.rotary_embedding, interleaved=bool(interleaved))
    if in_heads or num_heads:
        return turn(x, cos, sin, position_ids, num_heads=num_heads, rotary_embedding_dim=rotary_embedding_dim)
    heads = g.reshape(x, g.concat([np.array([0, 0, -1]), at.size(cos, 1) * 2], axis=0))
    return join_heads(g, turn(g.transpose(heads, perm=SWAP_HEADS_AND_TIME), cos, sin, position_ids))


@converts("com.microsoft.GroupQueryAttention")
def _group_query_attention(
    at: Site,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
) -> list[Value]:
    """Each row has a past of its own length, which its new keys follow directly."""
    g, dtype, count = at.graph, at.dtype(q), at.size(q, 1)
    if k is None or v is None:
        heads = split_heads(g, q, num_heads + 2 * kv_num_heads)
        q, k, v = g.node("split", {"x": heads}, {"axis": 1, "split": [num_heads, kv_num_heads, kv_num_heads]}, 3)
    else:
        q, k, v = split_heads(g, q, num_heads), split_heads(g, k, kv_num_heads), split_heads(g, v, kv_num_heads)
    first = g.relu(g.reshape(at.cast(last_positions, "int64"), [-1, 1]) + 1 - count)
    if do_rotary:
        if cos is None or sin is None or cos not in at.constants:
            raise Unsupported("rotation without stored angles")
        positions = first + g.range(limit=count) if position_ids is None else position_ids
        attrs: dict[str, Any] = {"rotary_embedding_dim": 2 * at.constants[cos].shape[-1]}
        q, k = (
            g.rotary_embedding(x, cos, sin, positions, interleaved=bool(rotary_interleaved), **attrs) for x in (q, k)
        )
    if past_key is not None and past_value is not None:
        length = g.max(at.size(past_key, 2), g.reshape(at.cast(total_length, "int64"), [1]))
        k, v = _appended(at, past_key, k, first, length), _appended(at, past_value, v, first, length)
    out = g.attention(
        q,
        k,
        v,
        key_lengths=g.reshape(first + count, [-1]),
        bias=bias,
        scale=scale or None,
        softcap=softcap,
        window=[max(local_window_size - 1, -1), 0],
        align="bottom_right",
    )
    return [at.typed(join_heads(g, out), dtype, 3), *(at.typed(g.identity(x), dtype, 4) for x in (k, v))]


def _appended(at: Site, past: Value, new: Value, first: Value, length: Value) -> Value:
    """[B,H,length,D]: each row's past up to `first` [B,1], then its new entries, then zeros."""
    g, places = at.graph, at.graph.range(limit=length)
    entries = g.pad(g.concat([past, new], axis=2), pads=[0, 1], axes=[2])
    sources = g.where(places < first, places, at.size(past, 2) + g.min(places - first, at.size(new, 2)))
    rows = g.gather_nd(g.transpose(entries, perm=SWAP_HEADS_AND_TIME), g.unsqueeze(sources, [2]), batch_dims=1)
    return g.transpose(rows, perm=SWAP_HEADS_AND_TIME)
