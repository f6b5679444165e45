"""Views, indexing and reductions, as PyTorch calls."""

import math

import torch
from torch import Tensor

from ...ops.indexing import GATHER, IOTA, SCATTER_ADD
from ...ops.layout import CONCAT, EXPAND, RESHAPE, SLICE, TRANSPOSE, UNSLICE
from ...ops.norms import SOFTMAX
from ...ops.reductions import CUM_SUM, REDUCE, TOP_K
from ...ops.scatter import SCATTER
from .elementwise import within
from .steps import Checked, CudaStep, lowers, per_element, wide

_INDEX_SCRATCH_BYTES = 40


@lowers(RESHAPE)
def _reshape(step: CudaStep, x: Tensor) -> Tensor:
    return x.reshape(step.shape)


@lowers(TRANSPOSE)
def _transpose(step: CudaStep, x: Tensor) -> Tensor:
    return x.permute(step.attrs["perm"])


@lowers(EXPAND)
def _expand(step: CudaStep, x: Tensor) -> Tensor:
    return x.expand(step.shape)


def _ascending(step: CudaStep, counts: tuple[int, ...]) -> tuple[tuple[slice, ...], list[int]]:
    """A slice with its steps made positive, as PyTorch's strides must be, and the axes that are then backwards."""
    cuts = []
    for start, stride, count in zip(step.attrs["starts"], step.attrs["steps"], counts, strict=True):
        first, last = sorted((start, start + stride * (count - 1)))
        cuts.append(slice(first, last + 1, abs(stride) if count > 1 else 1))
    return tuple(cuts), [axis for axis, stride in enumerate(step.attrs["steps"]) if stride < 0]


@lowers(SLICE)
def _slice(step: CudaStep, x: Tensor) -> Tensor:
    cuts, backwards = _ascending(step, step.shape)
    return x[cuts].flip(backwards) if backwards else x[cuts]


@lowers(UNSLICE, scratch=lambda step: step.input_bytes(0))
def _unslice(step: CudaStep, part: Tensor) -> Tensor:
    out, (cuts, backwards) = step.zeros(), _ascending(step, part.shape)
    if part.numel():
        out[cuts].copy_(part.flip(backwards) if backwards else part)
    return out


@lowers(CONCAT)
def _concat(step: CudaStep, *parts: Tensor) -> Tensor:
    return torch.cat(parts, step.attrs["axis"])


@lowers(IOTA)
def _iota(step: CudaStep) -> Tensor:
    return torch.arange(step.shape[0], device=step.device.place)


@lowers(GATHER, scratch=lambda step: _INDEX_SCRATCH_BYTES * step.count(1))
def _gather(step: CudaStep, x: Tensor, indices: Tensor) -> Checked:
    axis = step.attrs["axis"]
    safe = within(indices.reshape(-1), x.shape[axis])
    return safe._replace(result=x.index_select(axis, safe.result).reshape(step.shape) if x.numel() else step.zeros())


@lowers(SCATTER_ADD, scratch=lambda step: 8 * (step.count(0) + step.size) + _INDEX_SCRATCH_BYTES * step.count(1))
def _scatter_add(step: CudaStep, updates: Tensor, indices: Tensor) -> Tensor | Checked:
    if not indices.numel():
        return step.zeros()
    axis, shape = step.attrs["axis"], step.shape
    safe = within(indices.reshape(-1), shape[axis])
    updates = wide(updates).reshape(*shape[:axis], -1, *shape[axis + 1 :])
    return safe._replace(result=updates.new_zeros(shape).index_add_(axis, safe.result, updates).to(step.dtype))


@lowers(SCATTER, scratch=lambda step: 16 * (step.count(1) + step.size) + _INDEX_SCRATCH_BYTES * step.count(2))
def _scatter(step: CudaStep, x: Tensor, updates: Tensor, indices: Tensor) -> Tensor | Checked:
    if not updates.numel():
        return x.clone()
    safe, kind = within(indices, x.shape[0]), {"max": "amax", "min": "amin"}.get(step.attrs["kind"], step.attrs["kind"])
    places = safe.result.unsqueeze(1).expand(updates.shape)
    return safe._replace(result=wide(x).scatter_reduce(0, places, wide(updates), kind).to(step.dtype))


def _widest(x: Tensor) -> Tensor:
    """Long sums are taken in 64 bits, as on the CPU."""
    return x.double() if x.is_floating_point() else x.long()


def _extremes(dtype: torch.dtype) -> tuple[float, float]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@lowers(REDUCE, scratch=lambda step: 16 * (step.count(0) + step.size))
def _reduce(step: CudaStep, x: Tensor) -> Tensor:
    kind, axes = step.attrs["kind"], step.attrs["axes"]
    count = math.prod(x.shape[axis] for axis in axes)
    if kind in ("max", "min"):
        if not count:
            return step.empty().fill_(_extremes(x.dtype)[kind == "min"])
        return x.amax(axes, keepdim=True) if kind == "max" else x.amin(axes, keepdim=True)
    total = _widest(x)
    if kind == "prod":
        for axis in axes:
            total = total.prod(axis, keepdim=True)
    else:
        total = total.sum(axes, keepdim=True)
    if kind == "mean":
        total = total / count if x.is_floating_point() else total.div(max(count, 1), rounding_mode="trunc")
    return total.to(x.dtype)


@lowers(CUM_SUM, scratch=per_element(32))
def _cum_sum(step: CudaStep, x: Tensor) -> Tensor:
    axis, reverse = step.attrs["axis"], step.attrs["reverse"]
    sums = _widest(x.flip(axis) if reverse else x).cumsum(axis).to(x.dtype)
    if step.attrs["exclusive"]:
        sums = sums.roll(1, axis)
        sums.select(axis, 0).zero_()
    return sums.flip(axis) if reverse else sums


@lowers(TOP_K, scratch=per_element(56))
def _top_k(step: CudaStep, x: Tensor) -> tuple[Tensor, Tensor]:
    """PyTorch's own top-k leaves the order of equal elements open."""
    # A radix sort would tell apart the two zeros, and NaNs of either sign.
    keys = (x + 0.0).masked_fill_(x.isnan(), math.nan) if x.is_floating_point() else x
    order = keys.argsort(dim=-1, descending=step.attrs["largest"], stable=True)[..., : step.shape[-1]].clone()
    return x.gather(-1, order), order


@lowers(SOFTMAX, scratch=per_element(32))
def _softmax(step: CudaStep, x: Tensor) -> Tensor:
    if not step.attrs["log"]:
        return x.softmax(-1)
    # The sum leaves out the largest element's 1, beside which the digits of a log-probability near 0 would be lost.
    peak, at = x.max(-1, keepdim=True)
    shifted = wide(x) - peak
    others = shifted.exp().scatter_(-1, at, shifted.gather(-1, at)).sum(-1, keepdim=True)
    return shifted.sub_(others.log1p()).to(x.dtype)
