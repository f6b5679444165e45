"""Rewrites that fit a graph to the CPU kernels."""

from collections.abc import Sequence

from ...compiler.fold import constant_results
from ...compiler.matching import either_order
from ...compiler.packing import SEGMENTED_ATTENTION
from ...compiler.patterns import as_row
from ...compiler.rewrite import Uses, rewrite
from ...ir import Node, Primitive, Value, schedule
from ...ops.attention import ATTENTION, ATTENTION_BACKWARD
from ...ops.elementwise import ELEMENTWISE, convert
from ...ops.indexing import SCATTER_ADD
from ...ops.layout import pad, permute, view_as
from ...ops.norms import NORM, NORM_BACKWARD, SOFTMAX
from ...ops.products import MATMUL, product_flops
from ...ops.reductions import CUM_SUM, TOP_K
from ...sizes import fixed
from ...tensors import DTYPES, FLOATS, HALVES

# activation(a·b + bias) + residual, from (a, b, bias?, residual?). `pack_weights` lays out a `packed` b.
FUSED_MATMUL = Primitive("matmul", flops=product_flops)
# NORM of x + residual, from (x, gain?, bias?, residual).
ADD_NORM = Primitive("add+layer_norm", flops=NORM.flops)
ACTIVATIONS = {ELEMENTWISE[name] for name in ("relu", "gelu", "gelu_tanh", "swish", "tanh", "sigmoid")}

_FLOAT_KERNELS = {MATMUL, ATTENTION, SEGMENTED_ATTENTION, ATTENTION_BACKWARD, NORM, NORM_BACKWARD, SOFTMAX, SCATTER_ADD}
_NUMBER_KERNELS = {CUM_SUM, TOP_K}
# Rounding the operands of a product with a smaller side costs more than it saves.
_SMALLEST_ROUNDED = 32


def widen(results: Sequence[Value]) -> list[Value]:
    """These kernels compute in float32, float64 or int64, so narrower operands are converted around them."""

    def rule(node: Node, uses: Uses) -> list[Value] | None:
        if node.primitive not in _FLOAT_KERNELS and node.primitive not in _NUMBER_KERNELS:
            return None
        narrow = node.inputs[0].dtype
        wide = "float32" if narrow in HALVES else narrow if narrow in FLOATS else "int64"
        if wide == narrow:
            return None
        inputs = [_converted(value, wide) if value and value.dtype == narrow else value for value in node.inputs]
        types = [(wide if out.dtype == narrow else out.dtype, out.shape) for out in node.outputs]
        outputs = node.primitive.emit(inputs, types, **node.attrs)
        return [convert(new, old.dtype) for new, old in zip(outputs, node.outputs, strict=True)]

    return rewrite(results, rule)


def _converted(value: Value, dtype: str) -> Value:
    """Converts beneath a broadcast or a transpose, where there is least to convert and it lies in order."""
    node = value.node
    if node and node.primitive.name in ("expand", "transpose"):
        return node.primitive([convert(node.inputs[0], dtype)], dtype, value.shape, **node.attrs)
    return convert(value, dtype)


def fuse(results: Sequence[Value]) -> list[Value]:
    return rewrite(results, _start_product, _extend_product, add_into_norm)


def _start_product(node: Node, uses: Uses) -> Value | None:
    if node.primitive is not MATMUL:
        return None
    return FUSED_MATMUL([*node.inputs, None, None], node.out.dtype, node.out.shape, activation=None, packed=False)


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
                return extended(product, [a, b, row, None])
            return extended(product, [a, b, bias, other])
    return None


def add_into_norm(node: Node, uses: Uses) -> Value | None:
    if node.primitive is NORM and uses[total := node.inputs[0]] == 1:
        for x, residual in either_order(total, "add"):
            if x.shape == residual.shape:
                return ADD_NORM([x, *node.inputs[1:], residual], x.dtype, x.shape, **node.attrs)
    return None


def round_products(results: Sequence[Value]) -> list[Value]:
    """Marks the float32 products and attentions whose operands are to be `rounded` to bfloat16."""

    has_gradient = any(node.primitive is ATTENTION_BACKWARD for node in schedule(results))

    def rule(node: Node, uses: Uses) -> Sequence[Value] | None:
        if node.primitive is FUSED_MATMUL:
            worthwhile = all(not isinstance(dim, int) or dim >= _SMALLEST_ROUNDED for dim in node.inputs[1].shape[-2:])
        else:  # A gradient recomputes the weights in float32, and they must be the same.
            worthwhile = node.primitive in (ATTENTION, SEGMENTED_ATTENTION) and not has_gradient
        return (
            node.with_inputs(node.inputs, rounded=True).outputs if worthwhile and node.out.dtype == "float32" else None
        )

    return rewrite(results, rule)


def pack_weights(results: Sequence[Value], panel_bytes: int) -> list[Value]:
    """Lays each constant right operand out as the kernel reads it. That is ordinary graph, which folding then runs."""
    keys, sources = constant_results(schedule(results))

    def rule(node: Node, uses: Uses) -> Value | None:
        if node.primitive is not FUSED_MATMUL:
            return None
        a, b, *rest = node.inputs
        width = panel_bytes // DTYPES[b.dtype].itemsize
        if b not in keys or b.rank != 2 or fixed(b.shape[1]) < width // 2 or fixed(b.count) > sources[b]:
            return None
        depth, columns = map(fixed, b.shape)
        together = 2 if "rounded" in node.attrs else 1  # rows whose elements lie side by side
        padded = pad(b, pads=[0, 0, -depth % together, -columns % width])
        grouped = view_as(padded, (padded.shape[0] // together, together, padded.shape[1] // width, width))
        panels = permute(grouped, (2, 0, 3, 1))
        copied = ELEMENTWISE["cast"]([panels], "bfloat16" if "rounded" in node.attrs else b.dtype, panels.shape)
        copied.name = b.name
        return node.with_inputs([a, copied, *rest], packed=True).out

    return rewrite(results, rule)
