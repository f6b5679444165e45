"""Products with weights that come quantized in blocks, which stay at their size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from ..._native import WEIGHT_FORMATS, Runtime
from ...compiler.calibration import SMALLEST_SIDE
from ...compiler.fold import constant_results
from ...compiler.matching import weights_in_blocks
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Primitive, Value, schedule
from ...core.sizes import fixed
from ...ops.quantization import DEQUANTIZE_BLOCKS
from .passes import FUSED_MATMUL
from .precisions import FORMAT_NUMBERS, INTEGER_MATMUL, QUANTIZE

# [N, bytes] -> [panels, words].
PACK_BLOCKS = Primitive("pack_blocks")
# [..., K] -> [..., words], for a product of this `format`.
QUANTIZE_GROUPS = replace(QUANTIZE)
# For a product across the blocks, such as a gradient's. The floats last only while it runs.
DEQUANTIZE_IN_EACH_CALL = replace(DEQUANTIZE_BLOCKS, folds=False)


def multiply_blocks(results: Sequence[Value], precision: str | None, runtime: Runtime) -> list[Value]:
    nodes = schedule(results)
    if not any(node.primitive is DEQUANTIZE_BLOCKS for node in nodes):
        return list(results)
    constants, _ = constant_results(nodes)
    quantized_once = cache(_quantized)

    def product(node: Node, uses: Uses) -> Value | None:
        if node.primitive is not FUSED_MATMUL or node.inputs[1] not in constants or node.inputs[1].count == 0:
            return None
        a, b, *rest = node.inputs
        if blocks := b.made_by(DEQUANTIZE_BLOCKS):
            floats = DEQUANTIZE_IN_EACH_CALL(blocks.inputs, b.dtype, b.shape, **blocks.attrs)
            return node.with_inputs([a, floats, *rest]).out
        if not (blocks := weights_in_blocks(b)):
            return None
        [stored], format, (depth, columns) = blocks.inputs, blocks.attrs["format"], map(fixed, b.shape)
        width, row_words, panel_words = runtime.sizes_of(FORMAT_NUMBERS[format], depth)
        weights = PACK_BLOCKS([stored], "int32", (-(-columns // width), panel_words), format=format)
        weights.name = stored.name
        allowed = ("int8", "int4") if blocks.attrs["exact"] else ("int8", "int4", "int16", None)
        if precision not in allowed or not WEIGHT_FORMATS[format] or min(depth, columns) < SMALLEST_SIDE:
            return node.with_inputs([a, weights, *rest], format=format).out
        rows, attrs = quantized_once(a, format, row_words), node.attrs | {"format": format, "depth": depth}
        return INTEGER_MATMUL([rows, weights, *rest], a.dtype, node.out.shape, **attrs)

    return rewrite(results, product)


def _quantized(a: Value, format: str, words: int) -> Value:
    return QUANTIZE_GROUPS([a], "int32", (*a.shape[:-1], words), format=format)
