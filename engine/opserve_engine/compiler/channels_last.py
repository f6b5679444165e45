"""Convolution computes with the channels last, and gives a transposed view. Elementwise work on that view moves before
it, where it can join the product, and where the next convolution finds it in the order that it needs.

This runs after the patterns are recognised, since it would hide an attention's scaled and transposed keys.
"""

from collections.abc import Sequence

from ..core.ir import Node, Value
from ..ops.layout import TRANSPOSE, inverse, permute, with_rank
from .rewrite import Uses, rewrite


def keep_channels_last(results: Sequence[Value]) -> list[Value]:
    return rewrite(results, _before_transpose)


def _before_transpose(node: Node, uses: Uses) -> Value | None:
    rank = node.out.rank
    perm = (0, rank - 1, *range(1, rank - 1))
    if not node.primitive.elementwise or rank < 3:
        return None

    def computed_last(value: Value) -> Value | None:
        view = value.made_by(TRANSPOSE)
        source: Value | None = view.inputs[0] if view and view.attrs["perm"] == perm else None
        return source if source and source.node and source.node.primitive is not TRANSPOSE else None

    whole = {value: computed_last(value) for value in node.inputs if value.shape == node.out.shape}
    if not whole or None in whole.values():
        return None
    inputs = [whole.get(value) or permute(with_rank(value, rank), inverse(perm)) for value in node.inputs]
    shape = [node.out.shape[axis] for axis in inverse(perm)]
    return permute(node.primitive(inputs, node.out.dtype, shape, **node.attrs), perm)
