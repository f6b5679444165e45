"""The elementwise primitives. Where PyTorch's function means something else than the CPU's, it is spelt out."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...core.ir import Primitive
from ...core.tensors import FLOATS
from ...ops.elementwise import ELEMENTWISE
from ..fusions import ROTARY
from .kernels import activation
from .kernels.rotary import rotate
from .steps import Checked, CudaStep, checked, lowers, wide

_SQRT_TWO_OVER_PI, _CUBIC = math.sqrt(2 / math.pi), 0.044715

# For each activation that has a kernel: (x, gate) -> the activation of x, times gate.
GATED = {ELEMENTWISE[name]: Primitive(f"{name}+mul") for name in activation.NAMES}

_DIRECT: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in "add sub mul pow neg abs floor ceil round sqrt exp log sin cos erf tanh sigmoid relu where".split()  # noqa: SIM905
} | {"max": torch.maximum, "min": torch.minimum, "equal": torch.eq, "less": torch.lt, "less_or_equal": torch.le}


def _normal_cdf(x: Tensor) -> Tensor:
    return 0.5 * torch.erfc(x * -math.sqrt(0.5))


def _tanh_gate(x: Tensor) -> Tensor:
    return torch.sigmoid(2 * _SQRT_TWO_OVER_PI * x * (1 + _CUBIC * x * x))


def _gelu_backward(x: Tensor, grad: Tensor) -> Tensor:
    x = x.clamp(-64, 64)
    return (_normal_cdf(x) + x * (_SQRT_TWO_OVER_PI / 2) * torch.exp(-0.5 * x * x)) * grad


def _gelu_tanh_backward(x: Tensor, grad: Tensor) -> Tensor:
    x = x.clamp(-64, 64)
    gate = _tanh_gate(x)
    return (gate + x * gate * (1 - gate) * (2 * _SQRT_TWO_OVER_PI) * (1 + 3 * _CUBIC * x * x)) * grad


# For float64, which the kernel does not take. The clamps make −Inf give 0, not NaN.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": lambda x: x.clamp(min=-64) * _normal_cdf(x),
    "gelu_tanh": lambda x: x.clamp(min=-64) * _tanh_gate(x),
    "swish": lambda x: x.clamp(min=-1000) * x.sigmoid(),
}

# Computed wide, and rounded once.
_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "sign": lambda x: torch.where(x.isnan() | (x == 0), x, x.sign()),
    "softplus": lambda x: x.relu() + (-x.abs()).exp().log1p(),
    "gelu_backward": _gelu_backward,
    "gelu_tanh_backward": _gelu_tanh_backward,
}


def _temporaries(step: CudaStep) -> int:
    return 7 * step.size * (max(step.dtype.itemsize, 4) if step.dtype.is_floating_point else 8)


def _unless_floats(step: CudaStep) -> int:
    return 0 if step.dtype.is_floating_point else _temporaries(step)


@lowers(*(ELEMENTWISE[name] for name in _DIRECT))
def _direct(step: CudaStep, *inputs: Tensor) -> Tensor:
    return _DIRECT[step.node.primitive.name](*inputs)


@lowers(*(ELEMENTWISE[name] for name in _FORMULAS), scratch=_temporaries)
def _formula(step: CudaStep, *inputs: Tensor) -> Tensor:
    return _FORMULAS[step.node.primitive.name](*map(wide, inputs)).to(step.dtype)


def _activation_scratch(step: CudaStep) -> int:
    return _temporaries(step) if step.dtype == torch.float64 else len(step.node.inputs) * step.input_bytes(0)


@lowers(*GATED, *GATED.values(), scratch=_activation_scratch)
def _activation(step: CudaStep, x: Tensor, gate: Tensor | None = None) -> Tensor:
    name = step.node.primitive.name.removesuffix("+mul")
    return _ACTIVATIONS[name](x) if x.dtype == torch.float64 else activation.activate(name, x, gate, step.dtype)


@lowers(ROTARY, scratch=lambda step: 8 * step.size if len(step.shape) > 4 else 0)
def _rotary(step: CudaStep, *inputs: Tensor) -> Tensor:
    shape = (1, 1, 1, *step.shape[:-1], step.shape[-1] // 2)
    x, y, cos, sin = (operand.expand(shape).flatten(0, -4) for operand in inputs)
    return rotate(x, y, cos, sin).view(step.shape)


@lowers(ELEMENTWISE["cast"], scratch=lambda step: _unless_floats(step) if step.node.inputs[0].dtype in FLOATS else 0)
def _cast(step: CudaStep, x: Tensor) -> Tensor:
    if x.is_floating_point() and not step.dtype.is_floating_point and step.dtype != torch.bool:
        # NaN becomes 0, and the rest saturates in int64 and then wraps.
        x = wide(x)
        too_high = x >= 2.0**63
        x = x.masked_fill(too_high | x.isnan(), 0).clamp(min=-(2.0**63)).long().masked_fill(too_high, 2**63 - 1)
    return x.to(step.dtype)


def _divisor(b: Tensor) -> Tensor:
    """Without the two integers that a division can trap on."""
    return b.masked_fill((b == 0) | (b == -1), 1)


def _unless_zero(step: CudaStep, result: Tensor, b: Tensor) -> Tensor | Checked:
    result = result.to(step.dtype)
    return result if b.is_floating_point() else checked(result, b == 0, "an integer was divided by zero")


@lowers(ELEMENTWISE["div"], scratch=_unless_floats)
def _div(step: CudaStep, a: Tensor, b: Tensor) -> Tensor | Checked:
    if a.is_floating_point():
        return a / b
    a, b = wide(a), wide(b)
    return _unless_zero(step, torch.where(b == -1, -a, a.div(_divisor(b), rounding_mode="trunc")), b)


@lowers(ELEMENTWISE["mod"], ELEMENTWISE["fmod"], scratch=_temporaries)
def _remainder(step: CudaStep, a: Tensor, b: Tensor) -> Tensor | Checked:
    a, b = wide(a), wide(b)
    rest = a.fmod(b if b.is_floating_point() else _divisor(b))
    if step.node.primitive.name == "mod":
        rest = torch.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)
        rest = rest.copysign(b) if b.is_floating_point() else rest
    return _unless_zero(step, rest, b)


def within(indices: Tensor, size: int) -> Checked:
    """int64 indices counted from the front. One that is out of range becomes 0: using it would be a device fault."""
    outside = (indices < -size) | (indices >= size)
    safe = torch.where(indices < 0, indices + size, indices).masked_fill(outside, 0)
    return checked(safe, outside, f"index {{}} is out of range for an axis of size {size}", indices)


@lowers(ELEMENTWISE["checked_index"], scratch=_temporaries)
def _checked_index(step: CudaStep, indices: Tensor) -> Checked:
    return within(indices.long(), step.attrs["size"])


@lowers(ELEMENTWISE["checked_mask"], scratch=_temporaries)
def _checked_mask(step: CudaStep, mask: Tensor) -> Checked:
    kept = mask != 0
    return checked(kept, kept & (mask != 1), "mask must hold only 0 and 1, but has another value")
