"""The fusions that every backend has a kernel for."""

from collections.abc import Sequence

from ..compiler.matching import either_order, operands
from ..compiler.rewrite import Uses, rewrite
from ..core.ir import Node, Primitive, Value
from ..ops.elementwise import convert
from ..ops.layout import CONCAT
from ..ops.norms import NORM

# NORM of x + residual, from (x, gain?, bias?, residual).
ADD_NORM = Primitive("add+layer_norm", flops=NORM.flops)
# (x, y, cos, sin) -> cos·x − sin·y, and after it along the last axis sin·x + cos·y.
ROTARY = Primitive("rotary", flops=lambda node: 3 * node.out.count)


def fuse_rotations(results: Sequence[Value]) -> list[Value]:
    """Rotary position embeddings would otherwise take eight steps over very short rows."""
    return rewrite(results, _rotation)


def _rotation(node: Node, uses: Uses) -> Value | None:
    if node.primitive is not CONCAT or len(node.inputs) < 2 or node.attrs["axis"] != node.out.rank - 1:
        return None
    first, second, *unturned = node.inputs
    products = [*operands(first, "sub"), *operands(second, "add")]
    factors = [factor for product in products for factor in operands(product, "mul")]
    if len(factors) != 8 or any(uses[value] > 1 for value in (first, second, *products)):
        return None
    cos, x, sin, y = inputs = factors[:4]
    if factors[4:] != [sin, x, cos, y] or first.shape != second.shape:
        return None
    if any(value.dtype != "float32" or value.shape[-1:] != first.shape[-1:] for value in inputs):
        return None
    turned = ROTARY([x, y, cos, sin], "float32", (*first.shape[:-1], 2 * first.shape[-1]))
    return node.with_inputs([turned, *unturned]).out if unturned else turned


def add_into_norm(node: Node, uses: Uses) -> Value | None:
    if node.primitive is NORM and uses[total := node.inputs[0]] == 1:
        for x, residual in either_order(total, "add"):
            if x.shape == residual.shape:
                x, residual = convert(x, total.dtype), convert(residual, total.dtype)
                return ADD_NORM([x, *node.inputs[1:], residual], x.dtype, x.shape, **node.attrs)
    return None
