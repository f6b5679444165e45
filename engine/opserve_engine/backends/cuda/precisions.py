"""Chooses how each product's weights are held, and what it multiplies in."""

from collections.abc import Container, Sequence
from functools import cache, partial

from ...compiler.matching import MAX_CHAIN, beneath_views
from ...compiler.packing import SEGMENTED_ATTENTION
from ...compiler.paging import PAGED_ATTENTION
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Value
from ...core.origin import Origin, on_behalf_of
from ...core.tensors import HALVES
from ...ops.attention import ATTENTION, ATTENTION_BACKWARD
from ...ops.elementwise import ELEMENTWISE, convert
from ...ops.experts import EXPERT_MATMUL
from ...ops.indexing import GATHER
from ...ops.layout import CONCAT
from ...ops.norms import NORM
from ..fusions import ADD_NORM
from .elementwise import GATED
from .products import PRODUCTS

# No kernel here multiplies integers. Each precision runs as the fastest one that keeps its promise.
RUNS_AS = {"bfloat16": "bfloat16", "int8": "bfloat16", "int4": "bfloat16"}

_ATTENTIONS = (ATTENTION, SEGMENTED_ATTENTION, PAGED_ATTENTION)
_STORE_ANY_DTYPE = {NORM, ADD_NORM, *GATED, *GATED.values()}


def keep_halves(node: Node, uses: Uses) -> Value | None:
    """A matrix or a table that is only widened is read as it is, so that folding makes no copy of twice the size."""
    has_weights = node.primitive is EXPERT_MATMUL or (node.primitive in PRODUCTS and node.inputs[1].rank == 2)
    if has_weights and (b := _unwidened(node.inputs[1])):
        return node.with_inputs([node.inputs[0], b, *node.inputs[2:]]).out
    if node.primitive is GATHER and (table := _unwidened(node.inputs[0])):
        return convert(GATHER([table, node.inputs[1]], table.dtype, node.out.shape, **node.attrs), "float32")
    return None


def _unwidened(value: Value, depth: int = MAX_CHAIN) -> Value | None:
    """The same view of a constant in half precision, if `value` is a view of its cast to float32."""
    node = value.node
    if not (node and depth and value.dtype == "float32"):
        return None
    if node.primitive is ELEMENTWISE["cast"]:
        source: Value = node.inputs[0]
        whole = beneath_views(source)
        parts = joined.inputs if (joined := whole.made_by(CONCAT)) else [whole]
        return source if source.dtype in HALVES and all(part.key for part in parts) else None
    narrow = _unwidened(node.inputs[0], depth - 1) if node.primitive.view else None
    return narrow and node.primitive([narrow], narrow.dtype, value.shape, **node.attrs)


def round_operands(results: Sequence[Value], exact: Container[Origin], weights_only: bool) -> list[Value]:
    """To bfloat16. Sums and results stay float32, as do the operands of the `exact` nodes."""
    rounded = cache(partial(convert, dtype="bfloat16"))

    def product(node: Node, uses: Uses) -> Value | None:
        if node.primitive not in (*PRODUCTS, EXPERT_MATMUL) or node.out.dtype != "float32" or node.origin in exact:
            return None
        a, b, *rest = node.inputs
        if weights_only and not beneath_views(b).key:
            return None
        return node.with_inputs([rounded(a), rounded(b), *rest]).out

    def attention(node: Node, uses: Uses) -> Sequence[Value] | None:
        if weights_only or node.primitive not in _ATTENTIONS or node.origin in exact or node.out.dtype != "float32":
            return None
        if node.primitive is ATTENTION and uses[node.outputs[2]]:
            return None  # a gradient follows, which must find the very scores that the statistics came from
        count = 1 if node.primitive is PAGED_ATTENTION else 3  # its keys and values are rounded as they leave the cache
        return node.with_inputs([*map(rounded, node.inputs[:count]), *node.inputs[count:]]).outputs

    return rewrite(rewrite(results, product, attention), _round_in_place)


def _round_in_place(node: Node, uses: Uses) -> Value | None:
    """A kernel whose result is only rounded stores the bfloat16 itself."""
    if node.primitive is not ELEMENTWISE["cast"] or (node.inputs[0].dtype, node.out.dtype) != ("float32", "bfloat16"):
        return None
    [x] = node.inputs
    if uses[x] > 1 or not x.node or x.node.primitive not in _STORE_ANY_DTYPE:
        return None
    with on_behalf_of(x.node.origin):
        rounded: Value = x.node.primitive(x.node.inputs, "bfloat16", x.shape, **x.node.attrs)
    return rounded


def precision_of(node: Node) -> str | None:
    """What a step multiplies in, if it is a product or an attention."""
    multiplies = node.primitive in (*PRODUCTS, EXPERT_MATMUL, *_ATTENTIONS, ATTENTION_BACKWARD)
    return node.inputs[0].dtype if multiplies else None
