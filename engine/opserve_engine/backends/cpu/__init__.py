"""The CPU backend: lowers a graph to steps that the native module runs."""

import platform
from collections.abc import Sequence

from opserve.errors import Invalid

from ..._native import Runtime, instruction_sets
from ...compiler.calibration import Calibration
from ...compiler.experts import routers
from ...compiler.fold import ConstantFolder
from ...compiler.key_biases import with_biased_keys
from ...core.ir import Value, schedule
from ...core.limits import Limits
from ...core.messages import quoted
from ...core.sizes import Dim, Sizes
from ..fusions import fuse_rotations
from . import distances, paged_attention, recurrent  # noqa: F401 (they register their lowerings)
from .activations import recognize_activations
from .blocks import multiply_blocks
from .definitions import spell_out
from .dtypes import round_in_place, widen
from .experts import as_plain_products, group_by_expert
from .gathered import reduce_gathered
from .passes import fuse
from .precisions import choose_formats
from .program import CpuPlan, CpuProgram
from .rounded_rows import round_rows_early
from .state import CpuState
from .windows import reduce_windows


class CpuBackend:
    device = "cpu"
    max_state_bytes: int | None = None

    def __init__(self, threads: int, isa: str | None, limits: Limits) -> None:
        available = instruction_sets()
        if isa and isa not in available:
            raise Invalid(f"the instruction set must be one of {', '.join(available)} here, but is {quoted(isa)}")
        self.isa = isa or available[-1]
        self._runtime = Runtime(self.isa, threads)
        self.has_bfloat16 = self._runtime.has_bfloat16
        # Other processors have no instruction that multiplies 16-bit integers faster than floats.
        self.has_int16 = platform.machine() == "x86_64"
        self._limits = limits
        self.folder = ConstantFolder(self._plan_folding, limits)

    def compile(
        self,
        results: Sequence[Value],
        precision: str | None,
        free_lengths: Sequence[Dim],
        calibration: Calibration | None = None,
    ) -> CpuProgram:
        # int16's weights are smaller anywhere, and with no precision half-precision weights keep their size.
        allowed = precision if precision in (None, "int16") else self.precision(precision)
        exact = with_biased_keys(results, allowed, self.folder) if allowed not in (None, "float32") else set()
        exact |= routers(schedule(results))
        results = reduce_gathered(reduce_windows(widen(as_plain_products(spell_out(results)))))
        results = multiply_blocks(fuse(fuse_rotations(recognize_activations(results))), allowed, self._runtime)
        results = choose_formats(results, allowed, exact, self._runtime, self.has_int16, calibration)
        results = round_rows_early(round_in_place(self.folder.fold(group_by_expert(results))))
        return CpuProgram(results, self._runtime, self._limits)

    def precision(self, wanted: str | None) -> str:
        runs = {"bfloat16": self.has_bfloat16, "int16": self.has_int16, "int8": True, "int4": True}
        return wanted if wanted and runs.get(wanted) else "float32"

    def skips_padding(self, results: Sequence[Value]) -> bool:
        return True

    def state(self, rows: int, row_bytes: int) -> CpuState:
        return CpuState(rows, row_bytes)

    def _plan_folding(self, values: Sequence[Value], limits: Limits) -> CpuPlan:
        return CpuProgram(round_in_place(fuse(widen(spell_out(values)))), self._runtime, limits).bind(Sizes())
