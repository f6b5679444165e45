"""Joins neighbouring primitives into what one launch does. A decode step's time is mostly its count of launches."""

from collections.abc import Sequence

from ...compiler.matching import either_order
from ...compiler.patterns import as_row
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Value
from ...ops.products import MATMUL
from ..fusions import add_into_norm, fuse_rotations
from .elementwise import GATED
from .products import BIASED_MATMUL


def fuse(results: Sequence[Value]) -> list[Value]:
    return rewrite(fuse_rotations(results), _add_into_product, add_into_norm, _gate_into_activation)


def _add_into_product(node: Node, uses: Uses) -> Value | None:
    for value, other in either_order(node.out, "add"):
        product = value.made_by(MATMUL)
        alone = uses[value] == 1 and value.shape == node.out.shape
        if product and alone and product.inputs[1].rank == 2 and (row := as_row(other, value)):
            return BIASED_MATMUL([*product.inputs, row], value.dtype, value.shape)
    return None


def _gate_into_activation(node: Node, uses: Uses) -> Value | None:
    for value, gate in either_order(node.out, "mul"):
        fits = uses[value] == 1 and value.shape == gate.shape and value.dtype != "float64"
        if fits and value.node and value.node.primitive in GATED:
            return GATED[value.node.primitive]([*value.node.inputs, gate], value.dtype, value.shape)
    return None
