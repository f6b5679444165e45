"""Fuses neighbouring primitives into what one CPU kernel does."""

from collections.abc import Sequence

from ...compiler.matching import either_order
from ...compiler.patterns import as_row
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Primitive, Value
from ...ops.elementwise import ELEMENTWISE, convert
from ...ops.products import MATMUL, product_flops
from ..fusions import add_into_norm
from .activations import PIECEWISE

# activation(a·b + bias) + residual, from (a, b, bias?, residual?). `format` says how b is held: see precisions.py.
FUSED_MATMUL = Primitive("matmul", flops=product_flops)
# The same after a `method` of native/kernels/windows.cpp, from (x, weights?, bias?, residual?) and WINDOWS's attrs.
OVER_WINDOWS = Primitive("windows", flops=lambda node: 2 * node.out.count * node.attrs["depth"])
ACTIVATIONS = {
    (ELEMENTWISE | PIECEWISE)[name]
    for name in ("relu", "relu6", "hard_swish", "gelu", "gelu_tanh", "swish", "tanh", "sigmoid")
}


def fuse(results: Sequence[Value]) -> list[Value]:
    return rewrite(results, _start_product, _extend_product, add_into_norm)


def plain_product(a: Value, b: Value) -> Value:
    """FUSED_MATMUL of what MATMUL takes."""
    return FUSED_MATMUL([a, b, None, None], a.dtype, (*a.shape[:-1], b.shape[-1]), activation=None, format="strided")


def _start_product(node: Node, uses: Uses) -> Value | None:
    return plain_product(*node.inputs) if node.primitive is MATMUL else None


def _extend_product(node: Node, uses: Uses) -> Value | None:
    def unfinished(value: Value) -> Node | None:
        depthwise = value.made_by(OVER_WINDOWS)
        product = depthwise if depthwise and depthwise.inputs[1] else value.made_by(FUSED_MATMUL)
        return (
            product
            if product and uses[value] == 1 and value.shape == node.out.shape and not product.inputs[3]
            else None
        )

    def extended(product: Node, inputs: Sequence[Value | None], **attrs: str) -> Value:
        out = product.with_inputs(inputs, **attrs).out
        out.name = None  # it now stands for the result of `node`
        return out

    if node.primitive in ACTIVATIONS and (product := unfinished(node.inputs[0])) and not product.attrs["activation"]:
        return extended(product, product.inputs, activation=node.primitive.name)
    for value, other in either_order(node.out, "add"):
        if product := unfinished(value):
            a, b, bias, _ = product.inputs
            if not bias and not product.attrs["activation"] and (row := as_row(other, value)):
                return extended(product, [a, b, convert(row, value.dtype), None])
            return extended(product, [a, b, bias, convert(other, value.dtype)])
    return None
