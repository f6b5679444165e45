"""An activation in one pass, and its product with a gate. PyTorch's give NaN for −Inf, and mending that takes more."""

import torch
import triton
import triton.language as tl
from torch import Tensor

NAMES = ("gelu", "gelu_tanh", "swish")
_BLOCK = 4096


@triton.jit
def _activate(out, source, gate, count, NAME: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at, at < count, 0).to(tl.float32)
    x = tl.where(x < -1000, -1000, x)
    if NAME == "gelu":
        y = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif NAME == "gelu_tanh":
        y = x / (1 + tl.exp(-1.5957691216057308 * x * (1 + 0.044715 * x * x)))
    else:
        y = x / (1 + tl.exp(-x))
    if gate is not None:
        y *= tl.load(gate + at, at < count, 0).to(tl.float32)
    tl.store(out + at, y, at < count)


def activate(name: str, x: Tensor, gate: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    out = torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device)
    arguments = out, x.contiguous(), None if gate is None else gate.contiguous(), out.numel(), name, _BLOCK
    _activate[(triton.cdiv(out.numel(), _BLOCK),)](*arguments, num_warps=8, enable_fp_fusion=True)
    return out
