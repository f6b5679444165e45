"""Residual + layer norm or RMS norm, with each element read once and written once.

A row is first multiplied by the power of two that brings its largest element near 1, which rounds nothing and keeps its
squares from overflowing or vanishing. Its first element is subtracted before its mean, so that a constant row is
exactly zero and a large mean does not swamp the rest.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

# A program holds whole rows in registers: one long row, or short ones up to a tile.
MAX_WIDTH, _TILE = 16384, 4096


@triton.jit
def _summed(x, residual, at, mask):
    total = tl.load(x + at, mask, 0).to(tl.float32)
    if residual is not None:
        total = (total + tl.load(residual + at, mask, 0).to(tl.float32)).to(x.dtype.element_ty).to(tl.float32)
    return total


@triton.jit(do_not_specialize=["count"])
def _norm(
    out, x, residual, gain, bias, count, width, root_epsilon,
    CENTERED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < count) & (columns < width)
    y = _summed(x, residual, rows * width + columns, inside)

    peak = tl.maximum(tl.max(tl.abs(y), 1)[:, None], root_epsilon)
    exponent = tl.minimum(tl.maximum((peak.to(tl.int32, bitcast=True) >> 23) & 255, 1), 253)
    factor = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    y *= factor
    if CENTERED:
        y = tl.where(inside, y - _summed(x, residual, rows * width, rows < count) * factor, 0)
        y = tl.where(inside, y - tl.sum(y, 1)[:, None] / width, 0)
    variance = tl.sum(y * y, 1)[:, None] / width + (root_epsilon * factor) * (root_epsilon * factor)
    y *= tl.where(variance < 1e-36, 0, 1 / tl.sqrt_rn(variance))

    if gain is not None:
        y *= tl.load(gain + columns, columns < width, 0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + columns, columns < width, 0).to(tl.float32)
    tl.store(out + rows * width + columns, y, inside)


def norm(
    x: Tensor,
    residual: Tensor | None,
    gain: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    centered: bool,
    dtype: torch.dtype | None = None,
) -> Tensor:
    out, width = torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device), x.shape[-1]
    count, columns = x.numel() // width, triton.next_power_of_2(width)
    rows = max(_TILE // columns, 1)
    operands = [None if tensor is None else tensor.contiguous() for tensor in (x, residual, gain, bias)]
    arguments = out, *operands, count, width, math.sqrt(epsilon), centered, rows, columns
    _norm[(triton.cdiv(count, rows),)](*arguments, num_warps=8 if columns <= 8192 else 16, enable_fp_fusion=True)
    return out
