"""Layer norm and RMS norm: a fused kernel, and PyTorch calls for the gradient, float64 and very long rows."""

import math

import torch
from torch import Tensor

from ...ops.norms import NORM, NORM_BACKWARD
from ..fusions import ADD_NORM
from .kernels import norm as kernel
from .steps import CudaStep, lowers, per_element, wide


def _is_fused(step: CudaStep) -> bool:
    epsilon = step.attrs["epsilon"]
    return (
        step.shape[-1] <= kernel.MAX_WIDTH and step.dtype != torch.float64 and (epsilon == 0 or 1e-60 < epsilon < 1e60)
    )


def _scratch(step: CudaStep) -> int:
    """The kernel copies operands that are not rows."""
    return (
        sum(step.input_bytes(at) for at, x in enumerate(step.node.inputs) if x and x.node)
        if _is_fused(step)
        else 40 * step.size
    )


def _normalized(x: Tensor, epsilon: float, centered: bool) -> tuple[Tensor, Tensor]:
    """The rows, and what each was multiplied by. The kernel's file explains the method."""
    root, limits = math.sqrt(epsilon), torch.finfo(x.dtype)
    if root and not limits.tiny * 2**20 < root < limits.max / 2**20:
        x, limits = x.double(), torch.finfo(torch.float64)
    peak = x.abs().amax(-1, keepdim=True).clamp(max(root, limits.tiny), limits.max / 4)
    factor = torch.frexp(peak).mantissa / peak
    x = x * factor
    if centered:
        x = x - x[..., :1]
        x = x - x.mean(-1, keepdim=True)
    spread = x.square().mean(-1, keepdim=True)
    variance = spread + (root * factor).square()
    scale = variance.rsqrt().masked_fill(variance < limits.tiny, 0)
    return x * scale, (scale * factor).masked_fill(spread == 0, 1 / root if root else 0)


@lowers(NORM, ADD_NORM, scratch=_scratch)
def _norm(
    step: CudaStep, x: Tensor, gain: Tensor | None, bias: Tensor | None, residual: Tensor | None = None
) -> Tensor:
    if _is_fused(step):
        return kernel.norm(x, residual, gain, bias, dtype=step.dtype, **step.attrs)
    out, _ = _normalized(wide(x if residual is None else x + residual), **step.attrs)
    out = out if gain is None else out * gain
    return (out if bias is None else out + bias).to(step.dtype)


@lowers(NORM_BACKWARD, scratch=per_element(56))
def _norm_backward(step: CudaStep, x: Tensor, gain: Tensor | None, grad: Tensor) -> list[Tensor | None]:
    (y, scale), grad = _normalized(wide(x), **step.attrs), wide(grad)
    scaled = grad if gain is None else grad * gain
    d_x = scaled - y * (scaled * y).mean(-1, keepdim=True)
    if step.attrs["centered"]:
        d_x -= scaled.mean(-1, keepdim=True)

    def over_rows(terms: Tensor) -> Tensor:
        return terms.reshape(-1, x.shape[-1]).sum(0).to(x.dtype)

    d_gain, d_bias = over_rows(grad * y) if step.wanted[1] else None, over_rows(grad) if step.wanted[2] else None
    return [d_x.mul_(scale).to(x.dtype), d_gain, d_bias]
