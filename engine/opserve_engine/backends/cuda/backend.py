"""Fits a graph to the GPU's kernels, and makes a program of it."""

from collections.abc import Sequence

from ...compiler.fold import ConstantFolder
from ...compiler.matching import either_order
from ...compiler.patterns import as_row
from ...compiler.rewrite import Uses, rewrite
from ...ir import Node, Value, schedule
from ...limits import Limits
from ...ops.attention import ATTENTION
from ...ops.products import MATMUL
from ...sizes import Dim
from ..cpu.passes import add_into_norm
from .attention import kernels_take
from .device import Device
from .paged_attention import refuse_deep_heads
from .precisions import RUNS_AS, keep_halves, round_operands
from .products import BIASED_MATMUL
from .program import CudaProgram
from .state import CudaState


class CudaBackend:
    def __init__(self, gpu: Device, folder: ConstantFolder, limits: Limits) -> None:
        self.device, self.gpu, self.folder, self._limits = gpu.name, gpu, folder, limits
        # Two fit, so that a model's new version can start while its old one finishes.
        self.max_state_bytes: int | None = gpu.memory.for_states // 2

    def compile(self, results: Sequence[Value], precision: str | None, free_lengths: Sequence[Dim]) -> CudaProgram:
        results = rewrite(results, _add_into_product, add_into_norm, refuse_deep_heads)
        results = self.folder.fold(rewrite(results, keep_halves))
        if self.precision(precision) == "bfloat16":
            results = self.folder.fold(round_operands(results, weights_only=precision != "bfloat16"))
        return CudaProgram(results, self.gpu, self._limits, free_lengths)

    def precision(self, wanted: str | None) -> str:
        return RUNS_AS.get(wanted or "", "float32")

    def skips_padding(self, results: Sequence[Value]) -> bool:
        attentions = (node.inputs for node in schedule(results) if node.primitive is ATTENTION)
        return all(kernels_take(q.dtype, q.shape[3], v.shape[3]) for q, _, v, *_ in attentions)

    def state(self, rows: int, row_bytes: int) -> CudaState:
        return CudaState(self.gpu, rows, row_bytes)


def _add_into_product(node: Node, uses: Uses) -> Value | None:
    for value, other in either_order(node.out, "add"):
        product = value.made_by(MATMUL)
        alone = uses[value] == 1 and value.shape == node.out.shape
        if product and alone and product.inputs[1].rank == 2 and (row := as_row(other, value)):
            return BIASED_MATMUL([*product.inputs, row], value.dtype, value.shape)
    return None
