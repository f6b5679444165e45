"""Attention over a paged KV cache, for generation. It is causal, or over all the keys of a source.

A program takes one key head of a few consecutive tokens of one chunk. The rows of its tile are all the query heads that
share that key head, so the cache is read once for them. Chunks and block tables are data that each program looks up,
and the grid depends only on how many tokens and chunks there are: so one CUDA graph serves a sequence as it grows.

A tensor of the step is passed as (pointer, token stride, head stride), and the cache as (pointer, page stride). A page
holds, for each key head, its tokens' keys and then their values. A source's page holds as many such parts for
each head as its keys fill.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from .tiles import HIDDEN, product, softmax_step, tanh

SIZES = ["chunk_count", "parts", "left"]


@dataclass(frozen=True)
class PagedForm:
    """What a kernel is compiled for."""

    page: int  # the tokens that a page holds
    sharing: int  # the query heads of each key head
    tokens: int  # that a program owns
    rows: int  # of its tile: a power of two, with room for each of those tokens' heads
    block: int  # the keys that it takes at a time
    depth: int
    value_depth: int
    padded_depth: int
    padded_value_depth: int
    has_softcap: bool
    source: int  # its count of keys, or 0


@triton.jit
def _tile_of(chunks, chunk_count, FORM: tl.constexpr):
    """This program's first token, how many it has (perhaps none), their first position, and their block table's start.

    Chunk c's programs are numbered from its first token // FORM.tokens + c on, which leaves room for all of them.
    """
    found = tl.program_id(0) * 0
    for start in range(0, chunk_count, 128):
        c = start + tl.arange(0, 128)
        firsts, counts = tl.load(chunks + 4 * c, c < chunk_count, 0), tl.load(chunks + 4 * c + 1, c < chunk_count, 0)
        before = (tl.program_id(0) - firsts // FORM.tokens - c) * FORM.tokens
        found += tl.sum(tl.where((before >= 0) & (before < counts), c, 0), 0)
    chunk = chunks + 4 * found
    skipped = (tl.program_id(0) - tl.load(chunk) // FORM.tokens - found) * FORM.tokens
    count = tl.where(skipped < 0, 0, tl.minimum(tl.load(chunk + 1) - skipped, FORM.tokens)).to(tl.int32)
    return tl.load(chunk) + skipped, count, (tl.load(chunk + 2) + skipped).to(tl.int32), tl.load(chunk + 3)


@triton.jit
def _in_cache(cache, table, positions, kept, FORM: tl.constexpr):
    """Where this program's key head has the key, and the value, of each position."""
    if FORM.source > 0:
        pages = tl.load(table)
        part = tl.program_id(1) * ((FORM.source + FORM.page - 1) // FORM.page) + positions // FORM.page
    else:
        pages = tl.load(table + positions // FORM.page, kept, 0)
        part = tl.program_id(1)
    head = cache[0] + pages * cache[1] + part * (FORM.page * (FORM.depth + FORM.value_depth))
    slots = positions % FORM.page
    return head + slots * FORM.depth, head + (FORM.page * FORM.depth + slots * FORM.value_depth)


@triton.jit
def _load(rows, kept, DEPTH: tl.constexpr, PADDED: tl.constexpr):
    features = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + features, kept[:, None] & (features < DEPTH), 0)


@triton.jit
def _store(rows, kept, numbers, DEPTH: tl.constexpr, PADDED: tl.constexpr):
    features = tl.arange(0, PADDED)[None, :]
    tl.store(rows[:, None] + features, numbers, kept[:, None] & (features < DEPTH))


@triton.jit
def _copy(rows, source, tokens, kept, DEPTH: tl.constexpr, PADDED: tl.constexpr):
    numbers = _load(source[0] + tokens * source[1] + tl.program_id(1) * source[2], kept, DEPTH, PADDED).to(tl.float32)
    if rows.dtype.element_ty == tl.float16:  # as on the CPU, what is too large saturates
        numbers = tl.where(numbers > 65504, 65504, tl.where(numbers < -65504, -65504, numbers))
    _store(rows, kept, numbers, DEPTH, PADDED)


@triton.jit(do_not_specialize=SIZES)
def append_to_cache(k, v, cache, chunks, pages, chunk_count, FORM: tl.constexpr):
    token, count, position, table = _tile_of(chunks, chunk_count, FORM)
    index = tl.arange(0, FORM.rows)
    keys, values = _in_cache(cache, pages + table, position + index, index < count, FORM)
    _copy(keys, k, token + index, index < count, FORM.depth, FORM.padded_depth)
    _copy(values, v, token + index, index < count, FORM.value_depth, FORM.padded_value_depth)


@triton.jit(do_not_specialize=SIZES)
def paged_attention(
    out, statistics, q, cache, chunks, pages, chunk_count, parts, left, scale, softcap, FORM: tl.constexpr
):
    """`out` is [tokens, heads, parts, features]. Each part is a softmax over its own share of the keys, and if there
    are several, `statistics` gets each one's largest score and sum of exponentials."""
    token, count, position, table = _tile_of(chunks, chunk_count, FORM)
    if count <= 0:
        return
    rows = tl.arange(0, FORM.rows)
    index, head = rows // FORM.sharing, tl.program_id(1) * FORM.sharing + rows % FORM.sharing
    real, i = index < count, (position + index)[:, None]
    query_rows = _load(q[0] + (token + index) * q[1] + head * q[2], real, FORM.depth, FORM.padded_depth)

    first, last = tl.maximum(position - left, 0), position + count
    if FORM.source > 0:  # each token sees what the source's last would
        i, last = i * 0 + (FORM.source - 1), last * 0 + FORM.source
    share = tl.cdiv(tl.cdiv(last - first, parts), FORM.block) * FORM.block
    begin = first + tl.program_id(2) * share
    end = tl.minimum(begin + share, last)
    peak = tl.full([FORM.rows], HIDDEN, tl.float32)
    total = tl.full([FORM.rows], 0, tl.float32)
    sums = tl.full([FORM.rows, FORM.padded_value_depth], 0, tl.float32)
    for start in range(begin, end, FORM.block):
        j = start + tl.arange(0, FORM.block)
        keys, values = _in_cache(cache, pages + table, j, j < end, FORM)
        key_rows = _load(keys, j < end, FORM.depth, FORM.padded_depth).to(query_rows.dtype)
        scores = product(query_rows, tl.trans(key_rows), None) * scale
        if FORM.has_softcap:
            scores = tanh(scores / softcap) * softcap
        scores = tl.where((j[None, :] <= i) & (j[None, :] >= i - left), scores, HIDDEN)
        weights, peak, total, sums = softmax_step(scores, peak, total, sums)
        value_rows = _load(values, j < end, FORM.value_depth, FORM.padded_value_depth).to(query_rows.dtype)
        sums = product(weights.to(query_rows.dtype), value_rows, sums)

    at = ((token + index) * (tl.num_programs(1) * FORM.sharing) + head) * parts + tl.program_id(2)
    results = sums * tl.where(total == 0, 0, 1 / total)[:, None]
    _store(out + at * FORM.value_depth, real, results, FORM.value_depth, FORM.padded_value_depth)
    if statistics is not None:
        tl.store(statistics + 2 * at, peak, real)
        tl.store(statistics + 2 * at + 1, total, real)


@triton.jit(do_not_specialize=["count", *SIZES])
def join_parts(out, partial, statistics, count, parts, FORM: tl.constexpr):
    """Weighs each part of a row by its share of the whole softmax. A part whose sum is 0 may not have been written."""
    rows = tl.program_id(0).to(tl.int64) * FORM.rows + tl.arange(0, FORM.rows)
    peak = tl.full([FORM.rows], HIDDEN, tl.float32)
    total = tl.full([FORM.rows], 0, tl.float32)
    sums = tl.full([FORM.rows, FORM.padded_value_depth], 0, tl.float32)
    for part in range(parts):
        at = rows * parts + part
        own_total = tl.load(statistics + 2 * at + 1, rows < count, 0)
        own_peak = tl.load(statistics + 2 * at, own_total != 0, HIDDEN)
        higher = tl.maximum(peak, own_peak)
        base = tl.where(higher == HIDDEN, 0, higher)
        weight, keep = own_total * tl.exp(own_peak - base), tl.exp(peak - base)
        results = _load(partial + at * FORM.value_depth, own_total != 0, FORM.value_depth, FORM.padded_value_depth)
        peak, total, sums = higher, total * keep + weight, sums * keep[:, None] + results * weight[:, None]
    results = sums * tl.where(total == 0, 0, 1 / total)[:, None]
    _store(out + rows * FORM.value_depth, rows < count, results, FORM.value_depth, FORM.padded_value_depth)
