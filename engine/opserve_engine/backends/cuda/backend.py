"""Fits a graph to the GPU's kernels, and makes a program of it."""

from collections.abc import Sequence

from ...compiler.fold import ConstantFolder
from ...compiler.matching import either_order
from ...compiler.patterns import as_row
from ...compiler.rewrite import Uses, rewrite
from ...ir import Node, Value
from ...limits import Limits
from ...ops.attention import ATTENTION
from ...ops.elementwise import convert
from ...ops.products import MATMUL
from ...sizes import Dim
from ..cpu.passes import add_into_norm
from .device import Device
from .primitives import BIASED_MATMUL
from .program import CudaProgram


class CudaBackend:
    skips_padding = False

    def __init__(self, gpu: Device, folder: ConstantFolder, limits: Limits) -> None:
        self.device, self.gpu, self.folder, self._limits = gpu.name, gpu, folder, limits

    def compile(self, results: Sequence[Value], precision: str | None, free_length: Dim | None) -> CudaProgram:
        results = rewrite(results, _add_into_product, add_into_norm)
        if precision == "bfloat16":
            results = rewrite(results, _round_product, _round_attention)
        return CudaProgram(self.folder.fold(results), self.gpu, self._limits, free_length)

    def precision(self, wanted: str | None) -> str:
        return "bfloat16" if wanted == "bfloat16" else "float32"


def _add_into_product(node: Node, uses: Uses) -> Value | None:
    for value, other in either_order(node.out, "add"):
        product = value.made_by(MATMUL)
        alone = uses[value] == 1 and value.shape == node.out.shape
        if product and alone and product.inputs[1].rank == 2 and (row := as_row(other, value)):
            return BIASED_MATMUL([*product.inputs, row], value.dtype, value.shape)
    return None


def _rounded(operands: Sequence[Value]) -> list[Value]:
    return [convert(value, "bfloat16") for value in operands]


def _round_product(node: Node, uses: Uses) -> Value | None:
    """The sums and the result stay float32."""
    if node.primitive not in (MATMUL, BIASED_MATMUL) or node.out.dtype != "float32":
        return None
    return node.with_inputs([*_rounded(node.inputs[:2]), *node.inputs[2:]]).out


def _round_attention(node: Node, uses: Uses) -> Sequence[Value] | None:
    """Not where a gradient follows, which must find the very scores that the statistics came from."""
    if node.primitive is not ATTENTION or node.out.dtype != "float32" or uses[node.outputs[2]]:
        return None
    return node.with_inputs([*_rounded(node.inputs[:3]), *node.inputs[3:]]).outputs
