"""The CPU backend: lowers a graph to steps that the native module runs."""

import platform
from collections.abc import Sequence

from ... import _native
from ...compiler.fold import ConstantFolder
from ...errors import Invalid, quoted
from ...ir import Value
from ...limits import Limits
from ...sizes import Dim, Sizes
from .dtypes import round_in_place, widen
from .passes import fuse
from .precisions import choose_formats
from .program import CpuPlan, CpuProgram


class CpuBackend:
    device = "cpu"
    skips_padding = True

    def __init__(self, threads: int, isa: str | None, limits: Limits) -> None:
        available = _native.instruction_sets()
        if isa and isa not in available:
            raise Invalid(f"the instruction set must be one of {', '.join(available)} here, but is {quoted(isa)}")
        self.isa = isa or available[-1]
        self._runtime = _native.Runtime(self.isa, threads)
        self.has_bfloat16 = self._runtime.has_bfloat16
        # Other processors have no instruction that multiplies 16-bit integers faster than floats.
        self.has_int16 = platform.machine() == "x86_64"
        self._limits = limits
        self.folder = ConstantFolder(self._plan_folding, limits)

    def compile(self, results: Sequence[Value], precision: str | None, free_length: Dim | None) -> CpuProgram:
        allowed = "int16" if precision == "int16" else self.precision(precision)  # its weights are smaller anywhere
        results = choose_formats(fuse(widen(results)), allowed, self._runtime.panel_bytes, self.has_int16)
        return CpuProgram(round_in_place(self.folder.fold(results)), self._runtime, self._limits)

    def precision(self, wanted: str | None) -> str:
        runs = {"bfloat16": self.has_bfloat16, "int16": self.has_int16, "int8": True}
        return wanted if wanted and runs.get(wanted) else "float32"

    def _plan_folding(self, values: Sequence[Value], limits: Limits) -> CpuPlan:
        return CpuProgram(round_in_place(fuse(widen(values))), self._runtime, limits).bind(Sizes())
