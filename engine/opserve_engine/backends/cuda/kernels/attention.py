"""Attention with an online softmax. A program takes one tile of a head's queries through the keys that it can see."""

import triton
import triton.language as tl

from .tiles import (
    HIDDEN,
    block_at,
    blocks_of,
    finite_part,
    head_of,
    load_rows,
    product,
    rules_of,
    scores_of,
    softmax_step,
    store_rows,
)

# A kernel is compiled again for each argument that is 1 or a multiple of 16. That pays only for strides.
SIZES = ["first_program", "heads", "sharing", "queries", "keys", "left", "right"]


@triton.jit
def _non_finite_part(seen, values):
    """seen·values, for the values that are not finite, and with a hidden one counting as 0."""
    # One product counts +Inf in the low byte and −Inf above it, as a block has under 256 keys. A NaN counts as both.
    wide = values.to(tl.float32)
    codes = tl.where(wide < -HIDDEN, 0.0, 1.0) + tl.where(wide > HIDDEN, 0.0, 256.0)
    counts = tl.dot(seen.to(tl.float16), codes.to(tl.float16)).to(tl.int32)
    return tl.where((counts & 255) > 0, -HIDDEN, 0.0) + tl.where(counts > 255, HIDDEN, 0.0)


@triton.jit
def _attend(query_rows, k, v, i, blocks, rules, FORM: tl.constexpr, CAREFUL: tl.constexpr):
    """CAREFUL leaves hidden values out rather than weighing them by 0, and otherwise gives the same bits."""
    peak = tl.full([FORM.tile], HIDDEN, tl.float32)
    total = tl.full([FORM.tile], 0, tl.float32)
    sums = tl.full([FORM.tile, FORM.padded_value_depth], 0, tl.float32)
    for EDGE in tl.static_range(tl.constexpr(FORM.first_pass), 2):
        for index in range(blocks[2 + EDGE]):
            j = block_at(blocks, index, FORM, EDGE)
            key_rows = load_rows(k, j, j < rules[0][1], FORM.depth, FORM.padded_depth, EDGE)
            scores = scores_of(query_rows, key_rows, i[:, None], j[None, :], rules, FORM, EDGE)[0]
            weights, peak, total, sums = softmax_step(scores, peak, total, sums)
            values = load_rows(v, j, j < rules[0][1], FORM.value_depth, FORM.padded_value_depth, EDGE)
            if CAREFUL and EDGE:
                sums += _non_finite_part(scores != HIDDEN, values)
                values = finite_part(values)
            sums = product(weights.to(values.dtype), values, sums)
    return sums, peak, total


@triton.jit
def _from(tensor, first, AXIS: tl.constexpr):
    """A tensor without its elements before `first` along an axis."""
    return tensor[0] + first * tensor[1 + AXIS], tensor[1], tensor[2], tensor[3], tensor[4]


@triton.jit(do_not_specialize=SIZES)
def attention(
    first_program, out, statistics, spoilt, segments, CAREFUL: tl.constexpr, q, k, v, masks,
    heads, sharing, queries, keys, left, right, scale, softcap, FORM: tl.constexpr,
):  # fmt: skip
    """Notes which tiles are not finite, as a hidden value may have made them. A CAREFUL launch does those again, and
    as a kernel of its own it takes none of this one's registers.

    With `segments`, the batch's rows lie end to end in `keys` tokens, and `queries` bounds their lengths.
    """
    tiles, program = tl.cdiv(queries, FORM.tile), first_program + tl.program_id(0)
    batch, head = program // tiles // heads, program // tiles % heads
    # Later queries come first: under a causal mask they are the long programs.
    start = (tiles - 1 - program % tiles) * FORM.tile
    if segments is not None:
        first = tl.load(segments + 2 * batch)
        queries = tl.minimum(tl.load(segments + 2 * batch + 1), keys - first).to(tl.int32)
        if start >= queries:
            return
        keys, out, q, k, v = queries, _from(out, first, 2), _from(q, first, 2), _from(k, first, 2), _from(v, first, 2)
        # What is the same for every query is packed like the keys. The rest has a row for each segment.
        masks = _from(masks[0], first, 3), masks[1], _from(masks[2], first * FORM.bias_by_key, 3), masks[3]
    if CAREFUL:  # noqa: SIM102 (one is asked while compiling, and one while running)
        if tl.load(spoilt + program) == 0:
            return
    i = start + tl.arange(0, FORM.tile)
    rules = rules_of(masks, batch, head, (queries, keys), (left, right), scale, softcap, FORM)
    blocks = blocks_of(start, rules[0], FORM)
    query_rows = load_rows(head_of(q, batch, head), i, i < queries, FORM.depth, FORM.padded_depth, True)
    key_head, value_head = head_of(k, batch, head // sharing), head_of(v, batch, head // sharing)

    sums, peak, total = _attend(query_rows, key_head, value_head, i, blocks, rules, FORM, CAREFUL)
    if FORM.can_hide and not CAREFUL:
        tl.store(spoilt + program, tl.sum(sums * 0))  # 0, or else NaN

    factor = tl.where(total == 0, 0, 1 / total)
    results = sums * factor[:, None]
    store_rows(head_of(out, batch, head), i, i < queries, results, FORM.value_depth, FORM.padded_value_depth)
    if statistics is not None:
        pairs = statistics + 2 * ((program // tiles).to(tl.int64) * queries + i)
        tl.store(pairs, tl.where(peak == HIDDEN, 0, peak), i < queries)
        tl.store(pairs + 1, factor, i < queries)
