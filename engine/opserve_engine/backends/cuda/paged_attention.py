"""Launches the kernels of attention over a paged KV cache."""

import math
from typing import Any

import torch
import triton
from torch import Tensor

from opserve.errors import Invalid

from ...compiler.cache_layout import PAGE_TOKENS
from ...compiler.paging import PAGED_ATTENTION, WRITE_SOURCE
from ...compiler.rewrite import Uses
from ...core.ir import Node
from ...core.sizes import fixed
from .device import TORCH_DTYPES
from .fused_attention import MAX_DEPTH, SMALLEST_TILE, padded
from .kernels import paged_attention as kernels
from .steps import CudaStep, lowers

# With fewer programs than this, about two for each of an H100's multiprocessors, a sequence's keys are shared out.
_ENOUGH_PROGRAMS = 256
_MOST_PARTS = 32
_PREFILL_ROWS = 32
# Past MAX_DEPTH, shared memory holds only the smallest tile.
_DEEPEST = 512
# A shorter part would save less than the launch that joins the parts costs.
SHORTEST_PART = 256
_NO_BOUND = (1 << 31) - 1


def refuse_deep_heads(node: Node, uses: Uses) -> None:
    if node.primitive is not PAGED_ATTENTION:
        return
    (_, heads, depth), key_heads, value_depth = node.inputs[0].shape, node.attrs["key_heads"], fixed(node.out.shape[2])
    if max(depth, value_depth) > (_DEEPEST if heads // key_heads <= SMALLEST_TILE else MAX_DEPTH):
        most = f"{_DEEPEST} features, or {MAX_DEPTH} if over {SMALLEST_TILE} share a key head"
        raise Invalid(f"the graph cannot generate on a GPU, which takes heads of at most {most}")


def _layout(
    q: tuple[int, ...], key_heads: int, value_depth: int, chunks: int, pages: int, source: int
) -> tuple[int, tuple[int, int, int]]:
    """The rows of a tile, and the grid: tiles, key heads and parts."""
    tokens, heads, depth = q
    sharing, is_prefill = heads // key_heads, tokens >= SMALLEST_TILE * chunks
    rows = max(padded(sharing), _PREFILL_ROWS if is_prefill and max(depth, value_depth) <= MAX_DEPTH else 0)
    tiles = tokens // (rows // sharing) + chunks
    typical_keys = source or pages * PAGE_TOKENS // max(chunks, 1)
    parts = min(_ENOUGH_PROGRAMS // max(min(tiles, tokens) * key_heads, 1), typical_keys // SHORTEST_PART, _MOST_PARTS)
    return rows, (tiles, key_heads, max(parts, 1))


def _form(rows: int, sharing: int, depths: tuple[int, int], softcap: float, source: int) -> kernels.PagedForm:
    block = min(max(4096 // padded(max(depths)), SMALLEST_TILE), 64)  # so that keys in float32 take 16 KB
    sizes = *depths, padded(depths[0]), padded(depths[1])
    return kernels.PagedForm(PAGE_TOKENS, sharing, rows // sharing, rows, block, *sizes, softcap > 0, source)


def append(k: Tensor, v: Tensor, cache: Tensor, chunks: Tensor, pages: Tensor, source: int = 0) -> None:
    """Adds the chunks' keys and values to `cache`, which has a row of numbers for each page."""
    rows, grid = _layout(k.shape, k.shape[1], v.shape[2], len(chunks), len(pages), source)
    form = _form(rows, 1, (k.shape[2], v.shape[2]), 0, source)
    kernels.append_to_cache[grid[:2]](
        _by_token(k), _by_token(v), (cache, cache.stride(0)), chunks, pages, len(chunks), form
    )


def attend(
    out: Tensor,
    q: Tensor,
    cache: Tensor,
    chunks: Tensor,
    pages: Tensor,
    key_heads: int,
    scale: float | None = None,
    softcap: float = 0.0,
    left: int = -1,
    source: int = 0,
) -> None:
    """Fills `out` for the chunks' tokens, whose own keys and values have been appended."""
    depths = q.shape[2], out.shape[2]
    rows, grid = _layout(q.shape, key_heads, depths[1], len(chunks), len(pages), source)
    form = _form(rows, q.shape[1] // key_heads, depths, softcap, source)
    tables = (cache, cache.stride(0)), chunks, pages, len(chunks)

    partial, statistics, parts = out, None, grid[2]
    if parts > 1:
        partial = out.new_empty(*out.shape[:2], parts, depths[1], dtype=torch.float32)
        statistics = partial.new_zeros(*out.shape[:2], parts, 2)
    factor, reach = (
        float(depths[0] ** -0.5 if scale is None else scale),
        _NO_BOUND if left < 0 else min(left, _NO_BOUND),
    )
    arguments = partial, statistics, _by_token(q), *tables, parts, reach, factor, float(softcap), form
    warps = 8 if rows < 64 else 16  # with fewer, so many rows would be multiplied in TF32 on sm_100: see TILINGS
    kernels.paged_attention[grid](*arguments, num_warps=warps, num_stages=2, enable_fp_fusion=False)
    if parts > 1:
        count = math.prod(out.shape[:2])
        kernels.join_parts[(triton.cdiv(count, rows),)](out, partial, statistics, count, parts, form)


def _by_token(x: Tensor) -> tuple[Any, ...]:
    x = x if x.stride(2) == 1 else x.contiguous()
    return x, x.stride(0), x.stride(1)


def _copied_bytes(step: CudaStep) -> int:
    return sum(step.input_bytes(index) for index in range(3) if step.node.inputs[index])


def _scratch(step: CudaStep) -> int:
    (q, *_, chunks, pages), attrs, value_depth = step.input_shapes, step.attrs, step.shape[2]
    parts = _layout(q, attrs["key_heads"], value_depth, chunks[0], pages[0], attrs["source"])[1][2]
    return (4 * q[0] * q[1] * parts * (value_depth + 2) if parts > 1 else 0) + _copied_bytes(step)


@lowers(WRITE_SOURCE, scratch=_copied_bytes)
@lowers(PAGED_ATTENTION, scratch=_scratch)
def _paged_attention(
    step: CudaStep, q: Tensor | None, k: Tensor | None, v: Tensor | None, cache: Tensor, chunks: Tensor, pages: Tensor
) -> Tensor:
    attrs, out = step.attrs, step.zeros()  # the tokens that fill a bucket belong to no chunk
    own = cache.narrow(1, attrs["offset"], attrs["nbytes"]).view(TORCH_DTYPES[attrs["held_as"]])
    if k is not None and v is not None:
        append(k, v, own, chunks, pages, attrs["source"])
    if q is not None:
        attend(
            out, q, own, chunks, pages, *(attrs[name] for name in ("key_heads", "scale", "softcap", "left", "source"))
        )
    return out
