"""What the attention kernels share: strided tiles, the blocks that a tile has to visit, and their scores.

A tensor is passed as (pointer, its four strides), and `head_of` makes that (pointer, time stride, feature stride).
`sight` is (first, end, low, high, solid): query i can see key j only if first ≤ j < end and i + low ≤ j ≤ i + high, and
if `solid` the key mask hides no more than that.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

HIDDEN = tl.constexpr(float("-inf"))


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    tile: int  # the positions that a program owns
    block: int  # the positions of the other side that it takes at a time
    depth: int
    value_depth: int
    padded_depth: int
    padded_value_depth: int
    has_mask: bool
    has_key_mask: bool
    has_lengths: bool
    has_bias: bool
    bias_by_key: bool  # it is the same for every query
    has_softcap: bool
    bottom_right: bool
    can_hide: bool
    first_pass: int  # 0 if inner blocks, whose keys are all seen, get a pass of their own before the edges'; else 1


def strided(tensor: Tensor) -> tuple[Any, ...]:
    # The stride of an axis of size 1 is arbitrary, and each new kind of stride would compile the kernel again.
    return tensor, *(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@triton.jit
def head_of(tensor, batch, head):
    return tensor[0] + batch.to(tl.int64) * tensor[1] + head.to(tl.int64) * tensor[2], tensor[3], tensor[4]


@triton.jit
def load_rows(head, times, kept, DEPTH: tl.constexpr, PADDED: tl.constexpr, MASKED: tl.constexpr):
    """[times, features], with zeros past the last feature and, if MASKED, in the rows that are not `kept`."""
    features = tl.arange(0, PADDED)[None, :]
    places = head[0] + (times[:, None] * head[1] + features * head[2])
    if MASKED:
        rows = tl.load(places, kept[:, None] & (features < DEPTH), 0)
    elif DEPTH < PADDED:
        rows = tl.load(places, features < DEPTH, 0)
    else:
        rows = tl.load(places)
    return rows


@triton.jit
def store_rows(head, times, kept, rows, DEPTH: tl.constexpr, PADDED: tl.constexpr):
    features = tl.arange(0, PADDED)[None, :]
    tl.store(head[0] + (times[:, None] * head[1] + features * head[2]), rows, kept[:, None] & (features < DEPTH))


@triton.jit
def product(a, b, total):
    return tl.dot(a, b, total, input_precision="ieee")  # the default would round float32 to TF32


@triton.jit
def finite_part(x):
    return tl.where(tl.abs(x.to(tl.float32)) < -HIDDEN, x, tl.zeros_like(x))


@triton.jit
def sight_of(key_mask, lengths, batch, queries, keys, left, right, FORM: tl.constexpr):
    length = keys.to(tl.int64)
    if FORM.has_lengths:
        length = tl.minimum(tl.maximum(tl.load(lengths[0] + batch * lengths[1]), 0), 1 << 58)
    position = length - queries if FORM.bottom_right else length * 0
    low = tl.minimum(tl.maximum(position - left, -queries), keys).to(tl.int32)
    high = tl.minimum(tl.maximum(position + right, -queries), keys).to(tl.int32)
    limit = tl.minimum(length, keys).to(tl.int32)
    first, end, count = limit * 0, limit, limit
    if FORM.has_key_mask:
        first, end, count = limit, limit * 0, limit * 0
        for start in range(0, limit, 1024):
            j = start + tl.arange(0, 1024)
            kept = tl.load(key_mask[0] + j * key_mask[2], j < limit, 0) != 0
            first = tl.minimum(first, tl.min(tl.where(kept, j, limit), 0))
            end = tl.maximum(end, tl.max(tl.where(kept, j + 1, 0), 0))
            count += tl.sum(kept.to(tl.int32), 0)
    return first, end, low, high, count == end - first


@triton.jit
def blocks_of(start, sight, FORM: tl.constexpr):
    """The blocks that the tile at `start` sees any of, and within them the inner ones, which it sees all of:
    (the first, the first inner one, how many are inner, how many are not)."""
    first, end, low, high, solid = sight
    last = start + FORM.tile - 1
    begin, stop = tl.maximum(first, start + low), tl.minimum(end, last + high + 1)
    count = tl.where(begin < stop, tl.cdiv(stop, FORM.block) - begin // FORM.block, 0)
    inner = tl.cdiv(tl.maximum(first, last + low), FORM.block)
    inner_count = tl.maximum(tl.maximum(tl.minimum(end, start + high + 1), 0) // FORM.block - inner, 0)
    inner_count = tl.where(solid, inner_count, 0) * (1 - FORM.first_pass)
    return begin // FORM.block, inner, inner_count, count - inner_count


@triton.jit
def block_at(blocks, index, FORM: tl.constexpr, EDGE: tl.constexpr):
    """The positions in an inner block, or in one of those on either side of them."""
    if EDGE:
        block = blocks[0] + index
        block += tl.where(block >= blocks[1], blocks[2], 0)
    else:
        block = blocks[1] + index
    return block * FORM.block + tl.arange(0, FORM.block)


@triton.jit
def tanh(x):
    """By its series near 0, where 1 − exp would lose the digits."""
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    far = 1 - 2 / (1 + tl.exp(2 * tl.abs(x)))
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@triton.jit
def scores_of(a, b, i, j, rules, FORM: tl.constexpr, EDGE: tl.constexpr):
    """The scores of a·bᵀ, −Inf where hidden, and the softcap's slopes. Queries `i` and keys `j` broadcast to them."""
    sight, queries, key_mask, mask, bias, scale, softcap = rules
    scores = product(a, tl.trans(b), None) * scale
    slopes = 1.0
    if FORM.has_softcap:
        curve = tanh(scores / softcap)
        scores, slopes = curve * softcap, 1 - curve * curve
    if EDGE:
        present = j < sight[1]
        seen = present & (i < queries) & (j >= i + sight[2]) & (j <= i + sight[3])
        if FORM.has_key_mask:
            seen &= tl.load(key_mask[0] + j * key_mask[2], present, 0) != 0
        if FORM.has_mask:
            seen &= tl.load(mask[0] + (i * mask[1] + j * mask[2]), present & (i < queries), 0) != 0
        if FORM.has_bias:
            if FORM.bias_by_key:
                added = tl.load(bias[0] + j * bias[2], present, 0).to(tl.float32)
            else:
                added = tl.load(bias[0] + (i * bias[1] + j * bias[2]), present & (i < queries), 0).to(tl.float32)
            seen &= added != HIDDEN
            scores += added
        scores = tl.where(seen, scores, HIDDEN)
    return scores, slopes


@triton.jit
def rules_of(masks, batch, head, sizes, window, scale, softcap, FORM: tl.constexpr):
    """All that `scores_of` needs for one head."""
    key_mask = head_of(masks[0], batch, head)
    sight = sight_of(key_mask, masks[3], batch, sizes[0], sizes[1], window[0], window[1], FORM)
    return sight, sizes[0], key_mask, head_of(masks[1], batch, head), head_of(masks[2], batch, head), scale, softcap


@triton.jit
def exp_of(difference):
    return tl.exp2(difference * 1.4426950408889634)


@triton.jit
def softmax_step(scores, peak, total, sums):
    """Takes one more block into an online softmax: gives its weights, and each row's largest score, sum of weights and
    rescaled sums of values."""
    higher = tl.maximum(peak, tl.max(scores, 1))
    base = tl.where(higher == HIDDEN, 0, higher)  # −Inf less −Inf is NaN
    weights, keep = exp_of(scores - base[:, None]), exp_of(peak - base)
    return weights, higher, total * keep + tl.sum(weights, 1), sums * keep[:, None]
