"""Launches the kernels of the recurrent ops."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
import triton
from torch import Tensor

from ...compiler.paging import PAGED_CONV, PAGED_DELTA_RULE
from ...ops.recurrent import CAUSAL_CONV, DELTA_RULE
from .kernels import recurrent as kernels
from .steps import CudaStep, lowers

Paging: TypeAlias = tuple[Any, ...] | None

_CONV_COLUMNS, _CONV_TURNS = 1024, 64
# Of a state, in the registers of one program.
_CELLS = 4096


def _paging(step: CudaStep, operands: Sequence[Tensor]) -> Paging:
    if not operands:
        return None
    caches = zip(operands[:2], step.attrs["places"], operands[3:], strict=True)
    own = [(cache.narrow(1, *place).view(torch.float32), table) for cache, place, table in caches]
    return operands[2], *((cache, cache.stride(0), table) for cache, table in own)


def _by_token(x: Tensor, paging: Paging) -> tuple[Any, ...]:
    x = x.contiguous() if paging else x.contiguous().flatten(0, 1)
    return x, x.stride(0), x.stride(1)


def _stretches(x: Tensor, paging: Paging) -> tuple[int, int]:
    """How many there are, and their length if it is the same."""
    return (len(paging[0]), 0) if paging else (x.shape[0], x.shape[1])


def convolve(out: Tensor, x: Tensor, taps: Tensor, swish: bool, paging: Paging) -> None:
    (count, length), channels = _stretches(x, paging), x.shape[-1]
    columns = min(triton.next_power_of_2(channels), _CONV_COLUMNS)
    grid = count, triton.cdiv(channels, columns), min(triton.cdiv(x.numel() // channels, 4 * count), _CONV_TURNS)
    operands = out, _by_token(x, paging), taps.contiguous(), paging
    kernels.causal_conv[grid](*operands, length, len(taps) - 1, channels, swish, columns)


def scan(outputs: Sequence[Tensor | None], inputs: Sequence[Tensor], state: Tensor | None, paging: Paging) -> None:
    (key_heads, depth), (heads, value_depth) = inputs[1].shape[-2:], inputs[2].shape[-2:]
    count, length = _stretches(inputs[2], paging)
    rows = triton.next_power_of_2(max(depth, 1))
    columns = min(triton.next_power_of_2(value_depth), _CELLS // rows)
    q, k, v, *rates = (_by_token(x, paging) for x in inputs)
    first_state, sizes = None if state is None else state.contiguous(), (heads, heads // key_heads, depth, value_depth)
    grid = count, heads * triton.cdiv(value_depth, columns)
    kernels.delta_rule[grid](*outputs, q, k, v, tuple(rates), first_state, paging, length, sizes, rows, columns)


@lowers(CAUSAL_CONV, PAGED_CONV, scratch=lambda step: step.input_bytes(0) + step.input_bytes(1))
def _causal_conv(step: CudaStep, x: Tensor, taps: Tensor, *paged: Tensor) -> Tensor:
    out = step.zeros()  # the tokens that fill a bucket belong to no chunk
    convolve(out, x, taps, step.attrs["swish"], _paging(step, paged))
    return out


def _scan_scratch(step: CudaStep) -> int:
    """Copies of its inputs, and `out` even if that is not wanted."""
    return step.nbytes() + sum(step.input_bytes(at) for at in range(7) if step.node.inputs[at])


@lowers(DELTA_RULE, PAGED_DELTA_RULE, scratch=_scan_scratch)
def _delta_rule(step: CudaStep, *operands: Tensor) -> list[Tensor | None]:
    others = [step.empty(at) if any(step.wanted[at : at + 1]) else None for at in (1, 2)]
    outputs = [step.zeros(), *others]
    scan(outputs, operands[:6], operands[6], _paging(step, operands[7:]))
    return outputs[: len(step.wanted)]
