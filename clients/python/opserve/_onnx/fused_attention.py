"""Converters for ONNX Runtime's own attention ops, and its rotary embedding."""

import functools
from typing import Any

import numpy as np

from .. import wire
from .._graph import Value
from .attention import SWAP_HEADS_AND_TIME, in_window, join_heads, split_heads
from .converter import Site, converts
from .quantized import activations, weights
from .tensors import Unsupported, refuse_any


def _attend(
    at: Site,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    bias: Value | None,
    dtype: str,
    past_count: Value | None = None,
    *,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
) -> Value:
    """From [B,H,T,D] to [B,T,H·D]. A mask lowers scores, and does not hide them.

    `past_count` is how many keys are from earlier calls. It is needed if the others may not be one for each query.
    """
    g = at.graph
    if mask is not None:
        lowest = float(np.finfo(np.float16).min) if dtype == "float16" else -np.inf
        lowered = g.cast(np.float32(max(mask_filter_value, lowest)), to=dtype)
        bias = at.biased(g.where(_kept(at, mask, k), 0, lowered), bias)
    attend = functools.partial(g.attention, q, k, v, bias=bias, scale=scale or None)
    out = attend(causal=True, align="bottom_right") if unidirectional else attend()
    if unidirectional and past_count is not None:
        # Queries count on from the past keys, but ONNX Runtime lets the last one see every key.
        query_count = at.size(q, 2)
        [earlier] = in_window(at, q, k, past_count, [-1, 0])
        is_last = g.unsqueeze(g.range(limit=query_count) == query_count - 1, [1])
        out = at.if_equal(past_count + query_count, at.size(k, 2), out, attend(mask=earlier | is_last))
    return at.typed(join_heads(g, out), dtype, 3)


def _kept(at: Site, mask: Value, k: Value) -> Value:
    """The mask as bools that broadcast to the scores."""
    g, mask = at.graph, _before_counting(at, mask)
    match at.rank(mask):
        case 1:
            return _within_bounds(at, at.cast(mask, "int64"), k)
        case 2:
            return g.unsqueeze(mask > 0, [1, 2])
        case 3:
            return g.unsqueeze(mask > 0, [1])
    raise Unsupported("a mask that has not 1, 2 or 3 axes")


def _within_bounds(at: Site, bounds: Value, k: Value) -> Value:
    """A mask of one axis has each row's end. Each row's start may follow, or 2B + 2 offsets that only a GPU reads."""
    g, count, rows = at.graph, at.size(bounds, 0), at.size(k, 0)
    places, by_row = g.range(limit=at.size(k, 2)), functools.partial(g.reshape, shape=[-1, 1, 1, 1])

    def ends_and(rest: Value) -> list[Value]:
        sizes = g.concat([rows, rest], axis=0)
        return g.node("split", {"x": bounds, "split": sizes}, {}, 2, name="a mask of B, 2B or 3B + 2 values")

    (ends, starts), (ends_alone, _) = ends_and(rows), ends_and(rows * 2 + 2)
    between = (places >= by_row(starts)) & (places < by_row(ends))
    longer = at.if_equal(count, rows * 2, between, places < by_row(ends_alone))
    return at.if_equal(count, rows, places < by_row(bounds), longer)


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
    refuse_any(do_rotary=do_rotary, past_present_share_buffer=past_present_share_buffer)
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
    projection_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    projection_zero: Value | None = None,
    past: Value | None = None,
    **attrs: Any,
) -> list[Value]:
    projected = activations(at, x, x_scale, x_zero) @ weights(at, projection, projection_scale, projection_zero) + bias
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
    q, new_count = split_heads(g, at.biased(q, q_bias), num_heads), at.size(k, 2)
    if past_key is not None and past_value is not None:
        if not (at.wants(1) and at.wants(2)):
            raise Unsupported("a past with no present outputs, which ONNX Runtime would not read")
        k, v = g.concat([past_key, k], axis=2), g.concat([past_value, v], axis=2)
    out = _attend(at, q, k, v, mask, attention_bias, dtype, at.size(k, 2) - new_count, **attrs)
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
    is_packed_batching: int = 0,
) -> Value:
    """`scale` and `is_packed_batching` change nothing in ONNX Runtime's result."""
    g, in_heads = at.graph, at.rank(x) == 4
    if at.rank(position_ids) in (0, 1):  # the first position
        position_ids = g.unsqueeze(g.range(limit=at.size(x, -2)) + g.reshape(position_ids, []), [0])
    if rotary_embedding_dim:  # The caches may be as wide as for a whole head.
        cos, sin = (_read_as(at, cache, np.array([rotary_embedding_dim // 2])) for cache in (cos, sin))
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
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    real_counts: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    sliding_window_cache: int = 0,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 0,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
) -> list[Value]:
    """Each row has a past of its own length, which its new keys follow directly. They may end in padding."""
    refuse_any(
        head_sink=head_sink is not None,
        q_norm_weight=q_norm_weight is not None,
        k_norm_weight=k_norm_weight is not None,
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
        local_window_size=local_window_size == 0,
        smooth_softmax=smooth_softmax == 1,
        sliding_window_cache=sliding_window_cache,
        qk_output=qk_output,
    )
    g, dtype, count = at.graph, at.dtype(q), at.size(q, 1)
    if k is None or v is None:
        heads = split_heads(g, q, num_heads + 2 * kv_num_heads)
        q, k, v = g.node("split", {"x": heads}, {"axis": 1, "split": [num_heads, kv_num_heads, kv_num_heads]}, 3)
    else:
        # A layer that shares another's cache has no new keys, so their shape does not tell the size of a head.
        q = split_heads(g, q, num_heads)
        shape = g.concat([np.array([0, 0, kv_num_heads]), at.size(q, 3)], axis=0)
        k, v = (g.transpose(g.reshape(x, shape), perm=SWAP_HEADS_AND_TIME) for x in (k, v))
    total = g.reshape(at.cast(total_length, "int64"), [1])
    ends = g.reshape(at.cast(last_positions, "int64"), [-1, 1]) + 1
    first = g.relu(ends - (count if real_counts is None else g.reshape(at.cast(real_counts, "int64"), [-1, 1])))
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs its inputs cos_cache and sin_cache")
        steps = g.range(limit=count)
        positions = first + steps if position_ids is None else _read_as(at, position_ids, count)
        if position_ids is not None and real_counts is None:  # A first prompt counts on from the very first of them.
            positions = g.where(total == count, positions[0, 0] + steps, positions)
        q, k = (_turned(at, x, cos, sin, positions, bool(rotary_interleaved)) for x in (q, k))
    if past_key is not None and past_value is not None:
        length, first_new = g.max(at.size(past_key, 2), total), first + count - at.size(k, 2)
        k, v = _appended(at, past_key, k, first_new, length), _appended(at, past_value, v, first_new, length)
    if bias is not None:  # It stops at the total length, and the cache may have room for more.
        bias = g.pad(bias, pads=g.concat([np.array([0]), at.size(k, 2) - at.size(bias, -1)], axis=0), axes=[-1])
    out = g.attention(
        q,
        k,
        v,
        key_mask=g.range(limit=at.size(k, 2)) < ends,
        key_lengths=g.reshape(first + count, [-1]),
        bias=bias,
        scale=scale or None,
        softcap=softcap,
        window=[max(local_window_size - 1, -1), 0 if causal else -1],
        align="bottom_right",
    )
    return [at.typed(join_heads(g, out), dtype, 3), *(at.typed(g.identity(x), dtype, 4) for x in (k, v))]


def _turned(at: Site, x: Value, cos: Value, sin: Value, positions: Value, interleaved: bool) -> Value:
    """Rotates as many features of each head as the caches have angles for."""
    g, width = at.graph, at.size(cos, 1) * 2
    sizes = g.concat([width, at.size(x, 3) - width], axis=0)
    turning, rest = g.node("split", {"x": x, "split": sizes}, {"axis": 3}, 2)
    positions = g.slice(positions, starts=[0], ends=at.size(x, 2), axes=[1])
    return g.concat([g.rotary_embedding(turning, cos, sin, positions, interleaved=interleaved), rest], axis=3)


def _read_as(at: Site, matrix: Value, width: Value | wire.Array) -> Value:
    """ONNX Runtime takes a matrix that is too wide and ignores its shape: it reads on through it, `width` at a time."""
    g, rows = at.graph, at.size(matrix, 0)
    return g.reshape(g.slice(g.reshape(matrix, [-1]), starts=[0], ends=rows * width), g.concat([rows, width], axis=0))


def _appended(at: Site, past: Value, new: Value, first: Value, length: Value) -> Value:
    """[B,H,length,D]: each row's past up to `first` [B,1], then its new entries, then zeros."""
    g, places = at.graph, at.graph.range(limit=length)
    entries = g.pad(g.concat([past, new], axis=2), pads=[0, 1], axes=[2])
    sources = g.where(places < first, places, at.size(past, 2) + g.min(places - first, at.size(new, 2)))
    rows = g.gather_nd(g.transpose(entries, perm=SWAP_HEADS_AND_TIME), g.unsqueeze(sources, [2]), batch_dims=1)
    return g.transpose(rows, perm=SWAP_HEADS_AND_TIME)
