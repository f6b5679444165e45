"""Matrix products, by cuBLAS."""

import torch
from torch import Tensor

from ...core.ir import Primitive
from ...ops.products import MATMUL, product_flops
from .pacing import piece_size, pieces
from .steps import CudaStep, lowers

# a·b + bias, for a matrix b and a vector bias. Like MATMUL here, it may give float32 from bfloat16 operands, and b may
# be held in half precision when a is float32.
BIASED_MATMUL = Primitive("matmul+bias", flops=product_flops)
PRODUCTS = (MATMUL, BIASED_MATMUL)

# Half-precision weights are widened this much at a time, which the L2 cache of an A100 holds.
WIDENED_BYTES = 32 << 20
# Tensor cores want each piece of a matrix to start at a multiple of 16 bytes.
_ALIGNMENT = 8


def _is_widened(step: CudaStep) -> bool:
    a, b = step.node.inputs[:2]
    return bool(a.dtype != b.dtype)


def _columns_a_piece(step: CudaStep) -> int:
    columns = piece_size(2 * step.count(0))
    if _is_widened(step):
        columns = min(columns, WIDENED_BYTES // max(4 * step.input_shapes[1][0], 1))
    return min(max(columns - columns % _ALIGNMENT, _ALIGNMENT), step.shape[-1])


def _scratch(step: CudaStep) -> int:
    """cuBLAS needs a copy of an operand with odd strides, which a constant never has."""
    columns = _columns_a_piece(step)
    a_copy, b_copy = (step.input_bytes(operand) if step.node.inputs[operand].node else 0 for operand in (0, 1))
    if _is_widened(step):
        b_copy = 4 * step.input_shapes[1][0] * columns
    return a_copy + b_copy + (step.nbytes() // step.shape[-1] * columns if columns < step.shape[-1] else 0)


@lowers(*PRODUCTS, scratch=_scratch)
def _matmul(step: CudaStep, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    a, b = (a.flatten(0, -2), b) if b.ndim == 2 else (a.flatten(0, -3), b.flatten(0, -3))
    size, columns = _columns_a_piece(step), step.shape[-1]
    if size == columns:
        return multiply(a, b, bias, step.dtype).reshape(step.shape)
    out = step.empty().view(*a.shape[:-1], columns)
    for piece in pieces(columns, size):
        out[..., piece].copy_(multiply(a, b[..., piece], None if bias is None else bias[piece], step.dtype))
    return out.view(step.shape)


def multiply(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if not a.is_cuda:  # only cuBLAS gives a result wider than its operands
        a = a.to(dtype)
    b, product = b.to(a.dtype), torch.mm if b.ndim == 2 else torch.bmm
    if a.dtype != dtype:
        out = product(a, b, out_dtype=dtype)
        return out if bias is None else out.add_(bias)
    return product(a, b) if bias is None else torch.addmm(bias, a, b)
