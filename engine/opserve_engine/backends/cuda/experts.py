"""Products with chosen experts, as PyTorch calls.

How many rows choose an expert is known only on the device. So the rows are dealt into blocks of one height, each block
for one expert, and there are as many blocks as any choice could need. That at most doubles the work.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...ops.experts import EXPERT_MATMUL, EXPERT_OUTER
from .elementwise import within
from .pacing import piece_size, pieces
from .products import WIDENED_BYTES, multiply
from .steps import Checked, CudaStep, lowers, wide

_INDEX_SCRATCH_BYTES = 160


class _Blocks:
    def __init__(self, step: CudaStep) -> None:
        stack = step.shape if step.node.primitive is EXPERT_OUTER else step.input_shapes[1]
        self.choices, (self.experts, self.depth, self.columns) = step.count(2), stack
        self.height = max(-(-self.choices // max(self.experts, 1)), 1)
        self.count = min(self.choices, self.choices // self.height + self.experts)
        each = max(self.depth * self.columns, 1)
        self.at_once = min(piece_size(2 * self.height * each), max(4 * WIDENED_BYTES // (4 * each), 1), self.count)


class _Dealt(NamedTuple):
    places: Tensor  # of each choice, among the rows of all blocks
    owners: Tensor  # the expert of each block


def _deal(experts: Tensor, blocks: _Blocks) -> _Dealt:
    if blocks.height == 1:
        return _Dealt(torch.arange(blocks.choices, device=experts.device), experts)
    in_order, order = experts.sort(stable=True)
    ranks = torch.arange(blocks.choices, device=experts.device) - torch.searchsorted(in_order, in_order)
    numbers = (ranks % blocks.height == 0).cumsum(0) - 1
    places = torch.empty_like(order).scatter_(0, order, numbers * blocks.height + ranks % blocks.height)
    return _Dealt(places, experts.new_zeros(blocks.count).scatter_(0, numbers, in_order))


def _in_blocks(x: Tensor, experts: Tensor, dealt: _Dealt, blocks: _Blocks) -> Tensor:
    rows = x.expand(*experts.shape, x.shape[-1]).reshape(blocks.choices, x.shape[-1])
    padded = rows.new_zeros(blocks.count * blocks.height, x.shape[-1]).index_copy_(0, dealt.places, rows)
    return padded.view(blocks.count, blocks.height, x.shape[-1])


def _scratch(step: CudaStep) -> int:
    blocks, size = _Blocks(step), max(step.dtype.itemsize, 4)
    rows = (3 * blocks.count * blocks.height + blocks.choices) * (blocks.depth + blocks.columns)
    matrices = 2 * blocks.at_once + (blocks.experts if step.node.primitive is EXPERT_OUTER else 0)
    return size * (rows + matrices * blocks.depth * blocks.columns) + _INDEX_SCRATCH_BYTES * blocks.choices


@lowers(EXPERT_MATMUL, scratch=_scratch)
def _expert_matmul(step: CudaStep, a: Tensor, b: Tensor, experts: Tensor) -> Checked:
    blocks = _Blocks(step)
    safe = within(experts.reshape(-1), blocks.experts)
    if not b.numel():
        return safe._replace(result=step.zeros())
    dealt = _deal(safe.result, blocks)
    rows = _in_blocks(a, experts, dealt, blocks)
    out = torch.empty(blocks.count, blocks.height, blocks.columns, dtype=step.dtype, device=a.device)
    for piece in pieces(blocks.count, blocks.at_once):
        owners = dealt.owners[piece]
        matrices = b.mT.index_select(0, owners).mT if b.mT.is_contiguous() else b.index_select(0, owners)
        out[piece] = multiply(rows[piece], matrices, None, step.dtype)
    return safe._replace(result=out.flatten(0, 1).index_select(0, dealt.places).view(step.shape))


@lowers(EXPERT_OUTER, scratch=_scratch)
def _expert_outer(step: CudaStep, a: Tensor, grad: Tensor, experts: Tensor) -> Tensor | Checked:
    blocks = _Blocks(step)
    if not blocks.choices:
        return step.zeros()
    safe = within(experts.reshape(-1), blocks.experts)
    dealt = _deal(safe.result, blocks)
    rows, grads = (_in_blocks(wide(x), experts, dealt, blocks) for x in (a, grad))
    sums = rows.new_zeros(step.shape)
    for piece in pieces(blocks.count, blocks.at_once):
        sums.index_add_(0, dealt.owners[piece], rows[piece].mT @ grads[piece])
    return safe._replace(result=sums.to(step.dtype))
