"""Rotary position embeddings in one pass, where PyTorch would launch seven kernels."""

import triton
import triton.language as tl
from torch import Tensor

from .tiles import strided

_TILE = 1024


@triton.jit
def _load(tensor, a, b, c, columns, inside):
    return tl.load(tensor[0] + (a * tensor[1] + b * tensor[2] + c * tensor[3]) + columns * tensor[4], inside, 0)


@triton.jit(do_not_specialize=["count", "size_b", "size_c"])
def _rotate(out, operands, count, size_b, size_c, half, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    a, b, c, inside = (
        rows // size_c // size_b,
        rows // size_c % size_b,
        rows % size_c,
        (rows < count) & (columns < half),
    )
    x, y = _load(operands[0], a, b, c, columns, inside), _load(operands[1], a, b, c, columns, inside)
    cos, sin = _load(operands[2], a, b, c, columns, inside), _load(operands[3], a, b, c, columns, inside)
    first = out + rows * 2 * half + columns
    tl.store(first, cos * x - sin * y, inside)
    tl.store(first + half, sin * x + cos * y, inside)


def rotate(x: Tensor, y: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The operands have one shape, of four axes."""
    *leading, half = x.shape
    out, count = x.new_empty(*leading, 2 * half), x.numel() // half
    columns = min(triton.next_power_of_2(half), _TILE)
    grid = triton.cdiv(count, _TILE // columns), triton.cdiv(half, columns)
    _rotate[grid](out, tuple(map(strided, (x, y, cos, sin))), count, *leading[1:], half, _TILE // columns, columns)
    return out
