"""Fuses neighbouring primitives into what one CPU kernel does."""

from collections.abc import Sequence

from ...compiler.matching import either_order
from ...compiler.patterns import as_row
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Primitive, Value
from ...ops.elementwise import ELEMENTWISE, convert
from ...ops.products import MATMUL, product_flops
from ..fusions import add_into_norm

# activation(a·b + bias) + residual, from (a, b, bias?, residual?). `format` says how b is held: see precisions.py.
FUSED_MATMUL = Primitive("matmul", flops=product_flops)
ACTIVATIONS = {ELEMENTWISE[name] for name in ("relu", "gelu", "gelu_tanh", "swish", "tanh", "sigmoid")}


def fuse(results: Sequence[Value]) -> list[Value]:
    return rewrite(results, _start_product, _extend_product, add_into_norm)


def _start_product(node: Node, uses: Uses) -> Value | None:
    if node.primitive is not MATMUL:
        return None
    return FUSED_MATMUL([*node.inputs, None, None], node.out.dtype, node.out.shape, activation=None, format="strided")


def _extend_product(node: Node, uses: Uses) -> Value | None:
    def unfinished(value: Value) -> Node | None:
        product = value.made_by(FUSED_MATMUL)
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
