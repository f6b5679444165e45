"""Fits a graph to the GPU's kernels, and makes a program of it."""

from collections.abc import Sequence

from ...compiler.calibration import Calibration
from ...compiler.experts import routers
from ...compiler.fold import ConstantFolder
from ...compiler.key_biases import with_biased_keys
from ...compiler.rewrite import by_definition, rewrite
from ...core.ir import Value, schedule
from ...core.limits import Limits
from ...core.sizes import Dim
from ...ops.attention import ATTENTION
from .attention import kernels_take
from .device import Device
from .fusions import fuse
from .paged_attention import refuse_deep_heads
from .precisions import RUNS_AS, keep_halves, round_operands
from .program import CudaProgram
from .state import CudaState


class CudaBackend:
    def __init__(self, gpu: Device, folder: ConstantFolder, limits: Limits) -> None:
        self.device, self.gpu, self.folder, self._limits = gpu.name, gpu, folder, limits
        # Two fit, so that a model's new version can start while its old one finishes.
        self.max_state_bytes: int | None = gpu.memory.for_states // 2

    def compile(
        self,
        results: Sequence[Value],
        precision: str | None,
        free_lengths: Sequence[Dim],
        calibration: Calibration | None = None,
    ) -> CudaProgram:
        results = rewrite(results, by_definition)
        exact = with_biased_keys(results, precision, self.folder) if precision == "bfloat16" else set()
        exact |= routers(schedule(results))
        # Folding runs on the CPU, which knows nothing of these fusions, so it comes first.
        results = fuse(self.folder.fold(rewrite(results, keep_halves, refuse_deep_heads)))
        if self.precision(precision) == "bfloat16":
            results = self.folder.fold(round_operands(results, exact, weights_only=precision != "bfloat16"))
        return CudaProgram(results, self.gpu, self._limits, free_lengths)

    def precision(self, wanted: str | None) -> str:
        return RUNS_AS.get(wanted or "", "float32")

    def skips_padding(self, results: Sequence[Value]) -> bool:
        attentions = (node.inputs for node in schedule(results) if node.primitive is ATTENTION)
        return all(kernels_take(q.dtype, q.shape[3], v.shape[3]) for q, _, v, *_ in attentions)

    def state(self, rows: int, row_bytes: int) -> CudaState:
        return CudaState(self.gpu, rows, row_bytes)
