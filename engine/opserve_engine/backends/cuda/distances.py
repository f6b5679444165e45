"""The bias by distance, as PyTorch calls."""

import math

import torch
from torch import Tensor

from ...compiler.packing import SEGMENTED_DISTANCE_BIAS
from ...ops.distances import DISTANCE_BIAS
from .steps import CudaStep, lowers


def _scratch(step: CudaStep) -> int:
    (*lead, length, _), (heads, count, depth) = step.shape, step.input_shapes[2]
    by_token = math.prod(lead) * length * (3 * depth + min(count, 2 * length))
    tables = step.shape[0] * heads * min(count, 2 * length) * depth
    return step.nbytes() + (by_token + tables) * step.dtype.itemsize + 32 * length * (length + step.shape[0])


@lowers(DISTANCE_BIAS, SEGMENTED_DISTANCE_BIAS, scratch=_scratch)
def _distance_bias(
    step: CudaStep, q: Tensor, k: Tensor, for_q: Tensor, for_k: Tensor, segments: Tensor | None = None
) -> Tensor:
    if not step.size:
        return step.zeros()
    length, middle = step.shape[2], for_q.shape[1] // 2
    places, reach = torch.arange(length, device=q.device), min(middle, length - 1)
    if segments is not None:  # what lies past a segment's end is never read
        tokens = (segments[:, :1] + places).clamp(0, q.shape[2] - 1).flatten()
        shape = q.shape[1], len(segments), length, q.shape[3]
        q, k = (x[0].index_select(1, tokens).reshape(shape).transpose(0, 1) for x in (q, k))
    rows = (places - places[:, None]).clamp(-reach, reach) + reach

    def term(x: Tensor, table: Tensor, rows: Tensor) -> Tensor:
        return (x @ table[:, middle - reach : middle + reach + 1].mT).gather(3, rows.expand(step.shape))

    return term(q, for_q, rows).add_(term(k, for_k, rows.T).mT)
