"""Chooses what runs an attention: the Triton kernels, PyTorch's fused attention, or plain PyTorch calls."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from opserve.errors import TooLarge

from ...compiler.packing import SEGMENTED_ATTENTION
from ...core.sizes import Dim
from ...ops.attention import ATTENTION, ATTENTION_BACKWARD
from . import fused_attention, plain_attention
from .fused_attention import MAX_DEPTH, Operands, reachable
from .steps import CudaStep, lowers

# One program visits all of a head's keys or queries, and nothing can stop it. This many take under a second.
_LONGEST_LOOP = 1 << 22


def kernels_take(dtype: str, *depths: Dim) -> bool:
    return dtype != "float64" and all(isinstance(depth, int) and 0 < depth <= MAX_DEPTH for depth in depths)


def _is_fused(step: CudaStep) -> bool:
    """The kernels neither write nor read a tensor as large as the scores, but for a mask and a bias."""
    (q, k, v, *_), is_forward = step.input_shapes, step.node.primitive is ATTENTION
    by_pair = step.wanted[1] if is_forward else step.wanted[3] or step.node.inputs[10]
    loop = k[2] if is_forward else max(k[2], q[1] // max(k[1], 1) * q[2])
    return not by_pair and loop <= _LONGEST_LOOP and kernels_take(step.node.out.dtype, q[3], v[3])


def _scratch(step: CudaStep) -> int:
    q, k, v, *_ = step.input_shapes
    heads = q[0] * q[1]
    unwanted = sum(
        step.nbytes(index) for index in range(1 if step.node.primitive is ATTENTION else 3) if not step.wanted[index]
    )
    if _is_fused(step):
        return unwanted + heads * (4 * q[2] + k[2])
    strip = min(q[2], max(plain_attention.STRIP_SCORES // max(heads * k[2], 1), 1))
    by_pair = math.prod(step.shapes[3]) if step.node.primitive is ATTENTION_BACKWARD and step.wanted[3] else 0
    elements = 8 * heads * strip * (k[2] + q[3] + v[3] + 2) + 5 * (math.prod(k) + math.prod(v)) + by_pair
    return unwanted + elements * max(step.dtype.itemsize, 4)


def _all_reachable(*tensors: Tensor | None) -> bool:
    return all(reachable(tensor) for tensor in tensors if tensor is not None)


def _like(x: Tensor, step: CudaStep, output: int) -> Tensor:
    """Memory for an output with its axes in the order of `x`'s, so that undoing a transpose of `x` copies nothing."""
    order = sorted(range(4), key=lambda axis: -(x.stride()[axis] or math.inf))
    return torch.empty_permuted(step.shapes[output], order, dtype=step.dtypes[output], device=x.device)


def _suits_pytorch(step: CudaStep, given: Operands) -> bool:
    """With nothing hidden it has our meaning, and with these operands a fused kernel."""
    q, k, v = given.q, given.k, given.v
    plain = not (given.can_hide or given.softcap or any(step.wanted[1:])) and given.factor > 0
    halves = q.element_size() == 2 and q.dtype == step.dtype
    alike = q.shape[1] == k.shape[1] and q.shape[3] == v.shape[3] and q.shape[3] in (32, 64, 128)
    strides = [stride for x in (q, k, v) for stride in (*x.stride()[:3], x.storage_offset())]
    aligned = all(x.stride(3) == 1 for x in (q, k, v)) and not any(stride % 8 for stride in strides)
    return plain and halves and alike and aligned


def _operands(step: CudaStep, inputs: Sequence[Tensor], segments: Tensor | None = None) -> Operands:
    q, k, v, mask, key_mask, key_lengths, bias = inputs[:7]
    return Operands(q, k, v, mask, key_mask, key_lengths, bias, segments, **step.attrs)


@lowers(ATTENTION, scratch=_scratch)
def _attention(step: CudaStep, *inputs: Tensor) -> list[Tensor | None]:
    given = _operands(step, inputs)
    if 0 in given.scores:
        return step.all_zeros()
    if step.device.settings.attention == "pytorch" and _suits_pytorch(step, given):
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return [scaled_dot_product_attention(given.q, given.k, given.v, scale=given.factor), None, None]
    if _is_fused(step):
        out, statistics = _like(given.q, step, 0), step.empty(2) if step.wanted[2] else None
        if _all_reachable(*inputs, out):
            fused_attention.forward(given, out, statistics)
            return [out, None, statistics]
    return plain_attention.forward(step, given)


def _segments_scratch(step: CudaStep) -> int:
    (_, heads, tokens, _), rows = step.input_shapes[0], step.input_shapes[7][0]
    longest: int = step.attrs["longest"]
    return heads * (rows * (longest + 4) + tokens) + step.input_bytes(7)


@lowers(SEGMENTED_ATTENTION, scratch=_segments_scratch)
def _segmented_attention(step: CudaStep, *inputs: Tensor) -> Tensor:
    given = _operands(step, inputs, inputs[7])
    out = _like(given.q, step, 0).zero_()  # the tokens that fill a bucket belong to no segment
    if not all(reachable(x, given.longest) for x in (*inputs[:7], out) if x is not None):
        raise TooLarge(f"{step.node.origin}: rows of {given.longest:,} tokens are too long for the GPU's kernels")
    fused_attention.forward(given, out, None)
    return out


@lowers(ATTENTION_BACKWARD, scratch=_scratch)
def _attention_backward(step: CudaStep, *inputs: Tensor) -> list[Tensor | None]:
    given, (out, statistics, grad, grad_weights, _) = _operands(step, inputs), inputs[7:]
    if 0 in given.scores:
        return step.all_zeros()
    if _is_fused(step):
        gradients = [_like(x, step, index) for index, x in enumerate(inputs[:3])]
        if _all_reachable(*inputs, *gradients):
            fused_attention.backward(given, out, statistics, grad, gradients)
            return [*gradients, None]
    return plain_attention.backward(step, given, grad, grad_weights)
