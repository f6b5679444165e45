"""Launches the attention kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .kernels.attention import attention
from .kernels.attention_backward import key_gradients, query_gradient
from .kernels.tiles import Form, strided
from .pacing import piece_size, pieces

MAX_DEPTH = 256
_NO_BOUND = 1 << 60
SMALLEST_TILE = 16  # that tensor cores take


@dataclass(frozen=True)
class Operands:
    """What the ATTENTION and SEGMENTED_ATTENTION primitives take."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    key_mask: Tensor | None = None
    key_lengths: Tensor | None = None
    bias: Tensor | None = None
    segments: Tensor | None = None
    longest: int = 0
    scale: float | None = None
    softcap: float = 0.0
    left: int = -1
    right: int = -1
    bottom_right: bool = False

    @property
    def scores(self) -> tuple[int, ...]:
        if self.segments is not None:
            return len(self.segments), self.q.shape[1], self.longest, self.longest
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
# memory of every supported GPU. `make bench-cuda ARGS=--tune` searches for better ones. In float32 a tile must
# stay under 64 rows: on sm_100, Triton 3.7 multiplies a larger one in TF32, whatever it is told.
TILINGS = {
    (2, 64): (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 3)),
    (2, 128): (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 2), Tiling(128, 32, 8, 2)),
    (2, 256): (Tiling(64, 32, 8, 2), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1)),
    (4, 64): (Tiling(32, 64, 8, 2), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1)),
    (4, 128): (Tiling(32, 32, 8, 1), Tiling(32, 16, 8, 1), Tiling(32, 16, 8, 1)),
    (4, 256): (Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1)),
}


def reachable(tensor: Tensor, longest: int | None = None) -> bool:
    """Whether offsets within a head, or within a segment of it, fit the kernels' 32 bits."""
    sizes = (size if longest is None else min(size, max(longest, MAX_DEPTH)) for size in tensor.shape[2:])
    return sum(size * stride for size, stride in zip(sizes, tensor.stride()[2:], strict=True)) < 1 << 31


def forward(given: Operands, out: Tensor, statistics: Tensor | None) -> None:
    batch, heads, queries, _ = given.scores
    spoilt = out.new_empty(batch, heads, triton.cdiv(queries, SMALLEST_TILE), dtype=torch.float32)
    results = strided(out), statistics, spoilt, None if given.segments is None else given.segments.contiguous()
    _launch(attention, given, *results, False)
    if given.can_hide:  # left to itself, ptxas gives this one 32 registers on sm_80, and kilobytes of stack
        _launch(attention, given, *results, True, maxnreg=255)


def backward(given: Operands, out: Tensor, statistics: Tensor, grad: Tensor, into: list[Tensor]) -> None:
    """Fills d_q, d_k and d_v."""
    d_q, d_k, d_v = map(strided, into)
    statistics, deltas = statistics.contiguous(), statistics.new_empty(given.scores[:3])
    _launch(query_gradient, given, d_q, deltas, strided(out), statistics, strided(grad))
    _launch(key_gradients, given, d_k, d_v, deltas, statistics, strided(grad))


def padded(size: int) -> int:
    return max(SMALLEST_TILE, int(triton.next_power_of_2(size)))


def _is_by_key(given: Operands, x: Tensor) -> bool:
    """Whether a mask or a bias is the same for every query, and so is packed like the keys if they are."""
    if given.segments is not None:
        return x.shape[0] == x.shape[2] == 1
    return x.shape[2] == 1 or x.stride(2) == 0


def _launch(kernel: Any, given: Operands, *results: Any, **options: int) -> None:
    """Starts a program for each tile of each head's queries, or of its keys for their gradients."""
    q, k, v, mask, key_mask, bias = given.q, given.k, given.v, given.mask, given.key_mask, given.bias
    if mask is not None and _is_by_key(given, mask):  # as a key mask, it bounds the loops
        key_mask = mask[:, :, :1] if key_mask is None else mask[:, :, :1] & key_mask
        mask = None
    (batch, heads, queries, keys), depths = given.scores, (q.shape[3], v.shape[3])
    sharing = heads // k.shape[1]
    tiled_heads, tiled, visited = (
        (k.shape[1], keys, sharing * queries) if kernel is key_gradients else (heads, queries, keys)
    )
    tilings = TILINGS[q.element_size(), max(64, padded(max(depths)))]
    tile, block, warps, stages = tilings[(attention, query_gradient, key_gradients).index(kernel)]
    bias_by_key = bias is not None and _is_by_key(given, bias)
    if mask is not None or (bias is not None and not bias_by_key):
        stages = 1  # their tiles take the shared memory of the other stages
    if tiled <= SMALLEST_TILE:
        tile, warps = SMALLEST_TILE, 4
    form = Form(
        tile,
        block,
        *depths,
        padded(depths[0]),
        padded(depths[1]),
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
    masks = tuple(strided(q if x is None else x) for x in (key_mask, mask, bias, given.key_lengths))
    sizes = heads, sharing, queries, k.shape[2]
    window = (_NO_BOUND if reach < 0 else reach for reach in (given.left, given.right))
    arguments = *results, *map(strided, (q, k, v)), masks, *sizes, *window, given.factor, float(given.softcap), form
    flops_each = 2 * tile * visited * (form.padded_depth + form.padded_value_depth)
    for piece in pieces(batch * tiled_heads * triton.cdiv(tiled, tile), piece_size(flops_each)):
        # Fused with its scaling, a huge score less the largest would be its rounding error rather than 0, and overflow.
        kernel[(piece.stop - piece.start,)](
            piece.start, *arguments, num_warps=warps, num_stages=stages, enable_fp_fusion=False, **options
        )
