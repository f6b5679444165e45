"""Launches the attention kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .kernels.attention import attention
from .kernels.attention_backward import key_gradients, query_gradient
from .kernels.tiles import Form

MAX_DEPTH = 256
_NO_BOUND = 1 << 60
_SMALLEST_TILE = 16  # that tensor cores take


@dataclass(frozen=True)
class Operands:
    """What the ATTENTION primitive takes."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    key_mask: Tensor | None = None
    key_lengths: Tensor | None = None
    bias: Tensor | None = None
    scale: float | None = None
    softcap: float = 0.0
    left: int = -1
    right: int = -1
    bottom_right: bool = False

    @property
    def scores(self) -> tuple[int, ...]:
        return (*self.q.shape[:3], self.k.shape[2])

    @property
    def factor(self) -> float:
        return float(max(self.q.shape[3], 1) ** -0.5 if self.scale is None else self.scale)

    @property
    def can_hide(self) -> bool:
        masks = (self.mask, self.key_mask, self.key_lengths, self.bias)
        return any(mask is not None for mask in masks) or max(self.left, self.right) >= 0


class Tiling(NamedTuple):
    tile: int
    block: int
    warps: int
    stages: int


# For the forward kernel and the two backward ones, by an element's bytes and the padded depth. Each fits the shared
# memory of every supported GPU. `make bench-cuda ARGS=--tune` searches for better ones.
TILINGS = {
    (2, 64): (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3)),
    (2, 128): (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 2), Tiling(128, 32, 8, 2)),
    (2, 256): (Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1)),
    (4, 64): (Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1)),
    (4, 128): (Tiling(32, 32, 8, 1), Tiling(32, 16, 8, 1), Tiling(32, 16, 8, 1)),
    (4, 256): (Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1)),
}


def reachable(tensor: Tensor) -> bool:
    """Whether offsets within a head fit the kernels' 32 bits."""
    return sum(size * stride for size, stride in zip(tensor.shape[2:], tensor.stride()[2:], strict=True)) < 1 << 31


def forward(given: Operands, out: Tensor, statistics: Tensor | None) -> None:
    spoilt = out.new_empty(*out.shape[:2], triton.cdiv(out.shape[2], _SMALLEST_TILE), dtype=torch.float32)
    results = _strided(out), statistics, spoilt
    _launch(attention, 0, given, given.q, *results, False)
    if given.can_hide:  # left to itself, ptxas gives this one 32 registers on sm_80, and kilobytes of stack
        _launch(attention, 0, given, given.q, *results, True, maxnreg=255)


def backward(given: Operands, out: Tensor, statistics: Tensor, grad: Tensor, into: list[Tensor]) -> None:
    """Fills d_q, d_k and d_v."""
    d_q, d_k, d_v = map(_strided, into)
    statistics, deltas = statistics.contiguous(), statistics.new_empty(given.scores[:3])
    _launch(query_gradient, 1, given, given.q, d_q, deltas, _strided(out), statistics, _strided(grad))
    _launch(key_gradients, 2, given, given.k, d_k, d_v, deltas, statistics, _strided(grad))


def _strided(tensor: Tensor) -> tuple[Any, ...]:
    # The stride of an axis of size 1 is arbitrary, and each new kind of stride would compile the kernel again.
    return tensor, *(stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _padded(size: int) -> int:
    return max(_SMALLEST_TILE, int(triton.next_power_of_2(size)))


def _launch(kernel: Any, which: int, given: Operands, tiled: Tensor, *results: Any, **options: int) -> None:
    """Starts a program for each tile of each head of `tiled`."""
    q, k, v, mask, key_mask, bias = given.q, given.k, given.v, given.mask, given.key_mask, given.bias
    if mask is not None and (mask.shape[2] == 1 or mask.stride(2) == 0):  # as a key mask, it bounds the loops
        key_mask = mask[:, :, :1] if key_mask is None else mask[:, :, :1] & key_mask
        mask = None
    depths = q.shape[3], v.shape[3]
    tile, block, warps, stages = TILINGS[q.element_size(), max(64, _padded(max(depths)))][which]
    bias_by_key = bias is not None and (bias.shape[2] == 1 or bias.stride(2) == 0)
    if mask is not None or (bias is not None and not bias_by_key):
        stages = 1  # their tiles take the shared memory of the other stages
    if tiled.shape[2] <= _SMALLEST_TILE:
        tile, warps = _SMALLEST_TILE, 4
    form = Form(
        tile,
        block,
        *depths,
        _padded(depths[0]),
        _padded(depths[1]),
        has_mask=mask is not None,
        has_key_mask=key_mask is not None,
        has_lengths=given.key_lengths is not None,
        has_bias=bias is not None,
        bias_by_key=bias_by_key,
        has_softcap=given.softcap > 0,
        bottom_right=given.bottom_right,
        can_hide=given.can_hide,
        first_pass=int(mask is not None or bias is not None),
    )
    # q stands in for what is absent, and is then never read.
    masks = tuple(_strided(q if x is None else x) for x in (key_mask, mask, bias, given.key_lengths))
    sizes = q.shape[1], q.shape[1] // k.shape[1], q.shape[2], k.shape[2]
    window = (_NO_BOUND if reach < 0 else reach for reach in (given.left, given.right))
    arguments = *results, *map(_strided, (q, k, v)), masks, *sizes, *window, given.factor, float(given.softcap), form
    programs = tiled.shape[0] * tiled.shape[1] * triton.cdiv(tiled.shape[2], tile)
    # Fused with its scaling, a huge score less the largest would be its rounding error rather than 0, and overflow.
    kernel[(programs,)](*arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=False, **options)
