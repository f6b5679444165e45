"""Chooses what each product multiplies in, and packs constant weights. Packing is more graph, which folding runs."""

from collections.abc import Sequence
from typing import NamedTuple

from ...compiler.fold import constant_results
from ...compiler.packing import SEGMENTED_ATTENTION
from ...compiler.rewrite import Uses, rewrite
from ...ir import Node, Value, schedule
from ...ops.attention import ATTENTION, ATTENTION_BACKWARD
from ...ops.elementwise import ELEMENTWISE
from ...ops.layout import pad, permute, view_as
from ...sizes import fixed
from ...tensors import DTYPES
from .passes import FUSED_MATMUL


class WeightFormat(NamedTuple):
    is_packed: bool
    precision: str | None  # that the product multiplies in, unless that is its own dtype


# How a product's right operand is held. The kernels' files give the layouts.
FORMATS = {
    "strided": WeightFormat(False, None),
    "strided_to_bfloat16": WeightFormat(False, "bfloat16"),
    "panels": WeightFormat(True, None),
    "bfloat16_pairs": WeightFormat(True, "bfloat16"),
}
_ATTENTIONS = (ATTENTION, SEGMENTED_ATTENTION)
# Rounding the operands of a product with a smaller side costs more than it saves.
_SMALLEST_SIDE = 32


def choose_formats(results: Sequence[Value], precision: str, panel_bytes: int) -> list[Value]:
    nodes = schedule(results)
    constants, sources = constant_results(nodes)
    # A gradient recomputes attention's weights in float32, and they must be the same.
    rounds_attention = precision == "bfloat16" and not any(node.primitive is ATTENTION_BACKWARD for node in nodes)

    def rule(node: Node, uses: Uses) -> Value | Sequence[Value] | None:
        if node.primitive in _ATTENTIONS and rounds_attention and node.out.dtype == "float32":
            return node.with_inputs(node.inputs, bfloat16=True).outputs
        if node.primitive is not FUSED_MATMUL:
            return None
        a, b, *rest = node.inputs
        width = panel_bytes // DTYPES[a.dtype].itemsize
        is_large = all(not isinstance(dim, int) or dim >= _SMALLEST_SIDE for dim in b.shape[-2:])
        rounds = precision == "bfloat16" and a.dtype == "float32" and is_large
        if b in constants and b.rank == 2 and fixed(b.shape[1]) >= width // 2 and fixed(b.count) <= sources[b]:
            panels = _in_panels(b, width, "bfloat16", 2) if rounds else _in_panels(b, width, b.dtype, 1)
            return node.with_inputs([a, panels, *rest], format="bfloat16_pairs" if rounds else "panels").out
        return node.with_inputs(node.inputs, format="strided_to_bfloat16").out if rounds else None

    return rewrite(results, rule)


def _in_panels(b: Value, width: int, dtype: str, together: int) -> Value:
    """`together` neighbours along the depth lie side by side."""
    depth, columns = map(fixed, b.shape)
    padded = pad(b, pads=[0, 0, -depth % together, -columns % width])
    grouped = view_as(padded, (padded.shape[0] // together, together, padded.shape[1] // width, width))
    panels = permute(grouped, (2, 0, 3, 1))
    copied = ELEMENTWISE["cast"]([panels], dtype, panels.shape)
    copied.name = b.name
    return copied


def precision_of(node: Node) -> str | None:
    """What a step multiplies in, if it is a product or an attention."""
    if node.primitive is FUSED_MATMUL:
        return FORMATS[node.attrs["format"]].precision or node.out.dtype
    if node.primitive in (*_ATTENTIONS, ATTENTION_BACKWARD):
        return "bfloat16" if "bfloat16" in node.attrs else node.out.dtype
    return None
