"""Attention as PyTorch calls, for what the kernels do not take. Only one strip of queries has scores at a time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .fused_attention import Operands
from .pacing import pieces
from .steps import CudaStep, wide

STRIP_SCORES = 1 << 22


class _Strip(NamedTuple):
    rows: slice
    weights: Tensor
    hidden: Tensor
    slopes: Tensor | None  # of the softcap
    statistics: Tensor


def _by_key_head(x: Tensor, keyed: Tensor) -> Tensor:
    """[B, H, T, ·] with the rows of the heads that share a head of `keyed` joined."""
    return x.reshape(*keyed.shape[:2], x.shape[1] // keyed.shape[1] * x.shape[2], x.shape[3])


def _times(x: Tensor, keyed: Tensor) -> Tensor:
    return (_by_key_head(x, keyed) @ keyed).reshape(*x.shape[:3], keyed.shape[3])


def _rows(x: Tensor, rows: slice) -> Tensor:
    return x if x.shape[2] == 1 else x[:, :, rows]


def _hidden(given: Operands, rows: slice) -> Iterator[Tensor]:
    """Each reason why a query does not see a key."""
    queries, keys = given.scores[2:]
    j = torch.arange(keys, device=given.q.device)
    position = torch.arange(queries, device=j.device)[rows, None]
    length: Tensor | int = keys
    if given.key_lengths is not None:
        length = given.key_lengths.clamp(0, 1 << 58).reshape(-1, 1, 1, 1)
        yield j >= length
    if given.bottom_right:
        position = position + (length - queries)
    if given.left >= 0:
        yield j < position - given.left
    if given.right >= 0:
        yield j > position + given.right
    yield from (~_rows(mask, rows) for mask in (given.mask, given.key_mask) if mask is not None)
    if given.bias is not None:
        yield _rows(given.bias, rows) == -math.inf


def _strips(given: Operands, k: Tensor) -> Iterator[_Strip]:
    batch, heads, queries, keys = given.scores
    for rows in pieces(queries, max(STRIP_SCORES // (batch * heads * keys), 1)):
        scores, slopes = _times(wide(given.q[:, :, rows]) * given.factor, k.mT), None
        if given.softcap:
            curve = (scores / given.softcap).tanh()
            scores, slopes = curve * given.softcap, 1 - curve * curve
        if given.bias is not None:
            scores += _rows(given.bias, rows)
        for reason in _hidden(given, rows):
            scores.masked_fill_(reason, -math.inf)
        hidden, base = scores == -math.inf, scores.nan_to_num(-math.inf, math.inf, -math.inf).amax(3, keepdim=True)
        weights = scores.sub_(base.masked_fill_(base == -math.inf, 0)).exp_()
        total = weights.sum(3, keepdim=True)
        factor = total.reciprocal().masked_fill_(total == 0, 0)
        yield _Strip(rows, weights.mul_(factor), hidden, slopes, torch.cat([base, factor], 3))


def forward(step: CudaStep, given: Operands) -> list[Tensor | None]:
    out, weights, statistics = (step.empty(index) if step.wanted[index] else None for index in range(3))
    v = wide(given.v)
    if given.can_hide:
        # 0 times a hidden NaN would be NaN, so what is not finite is counted apart. A NaN counts as both infinities.
        infinite = torch.cat([~(v < math.inf), ~(v > -math.inf)], 3).to(v.dtype)
        v = v.nan_to_num(0, 0, 0)
    for strip in _strips(given, wide(given.k)):
        sums = _times(strip.weights, v)
        if given.can_hide:
            up, down = (_times((~strip.hidden).to(v.dtype), infinite) > 0).tensor_split(2, 3)
            sums = torch.where(up, sums + math.inf, sums)
            sums = torch.where(down, sums - math.inf, sums)
        for whole, part in ((out, sums), (weights, strip.weights), (statistics, strip.statistics)):
            if whole is not None:
                whole[:, :, strip.rows].copy_(part)
    return [out, weights, statistics]


def backward(step: CudaStep, given: Operands, grad: Tensor, grad_weights: Tensor | None) -> list[Tensor | None]:
    """d_q, d_k, d_v and d_bias. It works the weights out anew, so that they add up to 1 whatever made the result."""
    k, v = wide(given.k), wide(given.v)
    finite_keys = k.nan_to_num(0, 0, 0) if given.can_hide else k
    d_q, d_k, d_v = step.empty(), k.new_zeros(k.shape), v.new_zeros(v.shape)
    d_bias = k.new_zeros(step.shapes[3]) if step.wanted[3] else None
    for rows, weights, hidden, slopes, statistics in _strips(given, k):
        blind = statistics[..., 1:] == 0
        query_rows, grad_rows = (wide(x[:, :, rows]).masked_fill(blind, 0) for x in (given.q, grad))
        d_scores = _times(grad_rows, v.mT)
        if grad_weights is not None:
            d_scores += grad_weights[:, :, rows]
        d_scores.masked_fill_(hidden, 0)
        d_scores.sub_((d_scores * weights).sum(3, keepdim=True)).mul_(weights).masked_fill_(hidden, 0)
        if d_bias is not None:
            _rows(d_bias, rows).add_(d_scores.sum(2, keepdim=True) if d_bias.shape[2] == 1 else d_scores)
        if slopes is not None:
            d_scores *= slopes.masked_fill_(d_scores == 0, 0)
        d_q[:, :, rows].copy_(_times(d_scores, finite_keys) * given.factor)
        d_k += _by_key_head(d_scores, k).mT @ _by_key_head(query_rows * given.factor, k)
        d_v += _by_key_head(weights.masked_fill_(hidden, 0), k).mT @ _by_key_head(grad_rows, k)
    return [None if x is None else x.to(step.dtype) for x in (d_q, d_k, d_v, d_bias)]
