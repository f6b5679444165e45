"""GELU in one pass. PyTorch's gives NaN for −Inf, and mending that would take a second."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096


@triton.jit
def _gelu(out, source, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, at < count, 0).to(tl.float32)
    x = tl.where(x < -64, -64, x)
    tl.store(out + at, 0.5 * x * (1 + tl.erf(x * 0.7071067811865476)), at < count)


def gelu(dense: Tensor) -> Tensor:
    out = torch.empty_like(dense)
    _gelu[(triton.cdiv(out.numel(), _BLOCK),)](out, dense, out.numel(), _BLOCK, num_warps=8, enable_fp_fusion=True)
    return out
