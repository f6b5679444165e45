"""Attention's gradient. Weights are recomputed from each query's statistics, so memory stays linear.

One kernel owns tiles of queries and the next tiles of keys, so nothing is added atomically and runs repeat bit for bit.
"""

import triton
import triton.language as tl

from .attention import SIZES
from .tiles import (
    HIDDEN,
    block_at,
    blocks_of,
    exp_of,
    finite_part,
    head_of,
    load_rows,
    product,
    rules_of,
    scores_of,
    store_rows,
)


@triton.jit
def _through_softmax(scored, d_weights, base, factor, delta, FORM: tl.constexpr, EDGE: tl.constexpr):
    """The weights, and the gradient of the products that the scores came from, but for their scale."""
    scores, slopes = scored
    weights = exp_of(scores - base) * factor
    d_scores = weights * (d_weights - delta)
    if FORM.has_softcap:
        d_scores = tl.where(d_scores == 0, 0, d_scores * slopes)
    if EDGE:
        weights, d_scores = tl.where(scores == HIDDEN, 0, weights), tl.where(scores == HIDDEN, 0, d_scores)
    return weights, d_scores


@triton.jit(do_not_specialize=SIZES)
def query_gradient(
    first_program, d_q, deltas, out, statistics, grad, q, k, v, masks,
    heads, sharing, queries, keys, left, right, scale, softcap, FORM: tl.constexpr,
):  # fmt: skip
    """Also gives each query's delta: the sum of its weights times their gradients, which is out · grad."""
    tiles, program = tl.cdiv(queries, FORM.tile), first_program + tl.program_id(0)
    batch, head = program // tiles // heads, program // tiles % heads
    start = (tiles - 1 - program % tiles) * FORM.tile
    i = start + tl.arange(0, FORM.tile)
    real, at = i < queries, (program // tiles).to(tl.int64) * queries + i
    rules = rules_of(masks, batch, head, (queries, keys), (left, right), scale, softcap, FORM)
    blocks = blocks_of(start, rules[0], FORM)
    key_head, value_head = head_of(k, batch, head // sharing), head_of(v, batch, head // sharing)
    query_rows = load_rows(head_of(q, batch, head), i, real, FORM.depth, FORM.padded_depth, True)
    grad_rows = load_rows(head_of(grad, batch, head), i, real, FORM.value_depth, FORM.padded_value_depth, True)
    out_rows = load_rows(head_of(out, batch, head), i, real, FORM.value_depth, FORM.padded_value_depth, True)
    delta = tl.sum(out_rows.to(tl.float32) * grad_rows.to(tl.float32), 1)
    tl.store(deltas + at, delta, real)
    base, factor = tl.load(statistics + 2 * at, real, 0)[:, None], tl.load(statistics + 2 * at + 1, real, 0)[:, None]

    sums = tl.full([FORM.tile, FORM.padded_depth], 0, tl.float32)
    for EDGE in tl.static_range(tl.constexpr(FORM.first_pass), 2):
        for index in range(blocks[2 + EDGE]):
            j = block_at(blocks, index, FORM, EDGE)
            key_rows = load_rows(key_head, j, j < rules[0][1], FORM.depth, FORM.padded_depth, EDGE)
            values = load_rows(value_head, j, j < rules[0][1], FORM.value_depth, FORM.padded_value_depth, EDGE)
            scored = scores_of(query_rows, key_rows, i[:, None], j[None, :], rules, FORM, EDGE)
            d_weights = product(grad_rows, tl.trans(values), None)
            d_scores = _through_softmax(scored, d_weights, base, factor, delta[:, None], FORM, EDGE)[1]
            if EDGE and FORM.can_hide:
                # A query that sees such a key already has NaN scores. One that does not must not get 0 times NaN.
                key_rows = finite_part(key_rows)
            sums = product(d_scores.to(key_rows.dtype), key_rows, sums)
    store_rows(head_of(d_q, batch, head), i, real, sums * scale, FORM.depth, FORM.padded_depth)


@triton.jit(do_not_specialize=SIZES)
def key_gradients(
    first_program, d_k, d_v, deltas, statistics, grad, q, k, v, masks,
    heads, sharing, queries, keys, left, right, scale, softcap, FORM: tl.constexpr,
):  # fmt: skip
    tiles, program, key_heads = tl.cdiv(keys, FORM.tile), first_program + tl.program_id(0), heads // sharing
    batch, key_head = program // tiles // key_heads, program // tiles % key_heads
    start = program % tiles * FORM.tile
    j = start + tl.arange(0, FORM.tile)
    key_rows = load_rows(head_of(k, batch, key_head), j, j < keys, FORM.depth, FORM.padded_depth, True)
    values = load_rows(head_of(v, batch, key_head), j, j < keys, FORM.value_depth, FORM.padded_value_depth, True)

    key_sums = tl.full([FORM.tile, FORM.padded_depth], 0, tl.float32)
    value_sums = tl.full([FORM.tile, FORM.padded_value_depth], 0, tl.float32)
    for sharer in range(sharing):
        head = key_head * sharing + sharer
        rules = rules_of(masks, batch, head, (queries, keys), (left, right), scale, softcap, FORM)
        first, end, low, high, solid = rules[0]
        # Seen from the keys, the queries lie within the same window turned around.
        any_seen, all_seen = (start < end) & (start + FORM.tile > first), (start >= first) & (start + FORM.tile <= end)
        blocks = blocks_of(start, (first * 0, tl.where(any_seen, queries, 0), -high, -low, solid & all_seen), FORM)
        query_head, grad_head = head_of(q, batch, head), head_of(grad, batch, head)
        for EDGE in tl.static_range(tl.constexpr(FORM.first_pass), 2):
            for index in range(blocks[2 + EDGE]):
                i = block_at(blocks, index, FORM, EDGE)
                real, at = i < queries, (batch * heads + head).to(tl.int64) * queries + i
                base, factor = tl.load(statistics + 2 * at, real, 0), tl.load(statistics + 2 * at + 1, real, 0)
                delta = tl.load(deltas + at, real, 0)[None, :]
                # A query that sees no key is left out, so that not even a NaN of its own reaches one.
                query_rows = load_rows(query_head, i, factor != 0, FORM.depth, FORM.padded_depth, EDGE)
                grad_rows = load_rows(grad_head, i, factor != 0, FORM.value_depth, FORM.padded_value_depth, EDGE)
                scored = scores_of(key_rows, query_rows, i[None, :], j[:, None], rules, FORM, EDGE)
                d_weights = product(values, tl.trans(grad_rows), None)
                weights, d_scores = _through_softmax(
                    scored, d_weights, base[None, :], factor[None, :], delta, FORM, EDGE
                )
                value_sums = product(weights.to(grad_rows.dtype), grad_rows, value_sums)
                key_sums = product(d_scores.to(query_rows.dtype), query_rows, key_sums)
    store_rows(head_of(d_k, batch, key_head), j, j < keys, key_sums * scale, FORM.depth, FORM.padded_depth)
    store_rows(head_of(d_v, batch, key_head), j, j < keys, value_sums, FORM.value_depth, FORM.padded_value_depth)
