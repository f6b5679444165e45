"""A program as the table of integers that native/plan.cpp reads. Binding only fills in the sizes."""

import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from opserve.errors import Cancelled, Invalid, TooLarge

from ..._native import KERNELS, Cancel, Constants, Refused, Runtime
from ..._native import Plan as NativePlan
from ...compiler.backend import Stage
from ...core.ir import Node, Value, schedule
from ...core.limits import Limits
from ...core.origin import Origin
from ...core.sizes import Dim, Size, Sizes
from ...core.tensors import DTYPES, Array
from ...ops.layout import RESHAPE
from ...ops.norms import NORM
from ..fusions import ADD_NORM
from .lowering import LOWERINGS
from .memory import plan_memory
from .passes import FUSED_MATMUL, OVER_WINDOWS
from .precisions import INTEGER_MATMUL, precision_of
from .steps import CpuStep, Steps
from .views import Buffer

_DTYPE_CODES = {name: code for code, name in enumerate(DTYPES)}


class CpuProgram:
    def __init__(self, results: Sequence[Value], runtime: Runtime, limits: Limits) -> None:
        self.runtime, self._limits = runtime, limits
        nodes = schedule(results)
        builder = Steps(nodes, results)
        for builder.node in nodes:
            LOWERINGS[builder.node.primitive](builder, builder.node)
        self.results = []
        for value in results:
            builder.node = Node(RESHAPE, (value,), {}, value.node.origin if value.node else Origin(), (value,))
            self.results.append(builder.result(value))
        self.steps = builder.steps

        stage_of = {node: index for index, node in enumerate(dict.fromkeys(step.node for step in self.steps))}
        self.stages = [
            Stage(_describe(node), node, [out for out in node.outputs if out in builder.views], precision_of(node))
            for node in stage_of
        ]
        self.stage_of_step = [stage_of[step.node] for step in self.steps]
        self._flops = Counter(node.primitive.flops(node) for node in stage_of)

        # The native side numbers memory in this order: state, other feeds, constants, results, scratch slots.
        buffers = dict.fromkeys(view.buffer for step in self.steps for view in (*step.outputs, *step.inputs) if view)
        feeds = sorted((buffer for buffer in buffers if buffer.feed is not None), key=lambda x: not x.is_state)
        self._states = sum(buffer.is_state for buffer in feeds)
        constants = [buffer for buffer in buffers if buffer.constant is not None]
        self.feeds = [buffer.feed or "" for buffer in feeds]
        self.constants = [buffer.constant for buffer in constants]
        self.held_constants = Constants(self.constants)
        given = [[buffer] for buffer in (*feeds, *constants)]
        slots = [*given, *([view.buffer] for view in self.results), *plan_memory(self.steps)]
        self._given = len(given)
        # Most slots hold constants, so only those of named sizes are left for binding.
        self._fixed_bytes = [max((x.nbytes for x in slot if isinstance(x.nbytes, int)), default=0) for slot in slots]
        named = ({buffer.nbytes for buffer in slot if isinstance(buffer.nbytes, Size)} for slot in slots)
        self._named_bytes = [(index, list(sizes)) for index, sizes in enumerate(named) if sizes]

        slot_of = {buffer: index for index, slot in enumerate(slots) for buffer in slot}
        words = [word for step in self.steps for word in _encode(step, slot_of)]
        self._holes = np.array([at for at, word in enumerate(words) if isinstance(word, Size)], np.intp)
        distinct = {size: index for index, size in enumerate(dict.fromkeys(words[at] for at in self._holes))}
        self._sizes, self._fillers = list(distinct), np.array([distinct[words[at]] for at in self._holes], np.intp)
        with _within_64_bits():
            self._table = np.array([0 if isinstance(word, Size) else word for word in words], np.int64)

    def bind(self, sizes: Sizes) -> "CpuPlan":
        slot_bytes = self._fixed_bytes.copy()
        for index, named in self._named_bytes:
            slot_bytes[index] = max(slot_bytes[index], *map(sizes.evaluate, named))
        peak_bytes = sum(slot_bytes[self._given :])
        flops = sum(sizes.evaluate(cost) * times for cost, times in self._flops.items())
        self._limits.admit(peak_bytes, flops)
        table = self._table.copy()
        with _within_64_bits():
            table[self._holes] = np.array([sizes.evaluate(size) for size in self._sizes], np.int64)[self._fillers]
            native = NativePlan(table, np.array(slot_bytes, np.int64), self._states, self._given, len(self.results))
        types = [(tuple(map(sizes.evaluate, view.shape)), DTYPES[view.dtype]) for view in self.results]
        return CpuPlan(self, native, types, peak_bytes, flops)


@dataclass(eq=False, slots=True)
class CpuPlan:
    program: CpuProgram
    native: NativePlan
    types: list[tuple[tuple[int, ...], np.dtype]]
    peak_bytes: int
    flops: int

    def run(self, feeds: Mapping[str, Array], cancel: Cancel | None, seconds: list[float] | None) -> list[Array]:
        program = self.program
        times = None if seconds is None else np.zeros(len(program.steps))
        fed = [feeds[name] for name in program.feeds]
        try:
            blocks = self.native.run(program.runtime, fed, program.held_constants, cancel, times)
        except Refused as refusal:
            step, reason = refusal.args
            origin = program.steps[step].node.origin
            raise Invalid(f"{origin}: {reason}", origin.where or "inputs") from None
        except MemoryError:
            raise TooLarge(f"there is not enough free memory for the call's {self.peak_bytes:,} bytes") from None
        if blocks is None:
            raise Cancelled("the call was cancelled, or ran out of time")
        if seconds is not None and program.steps:
            seconds += np.bincount(program.stage_of_step, times).tolist()
        return [np.ndarray(shape, dtype, block) for (shape, dtype), block in zip(self.types, blocks, strict=True)]


def _encode(step: CpuStep, slot_of: Mapping[Buffer, int]) -> list[Dim]:
    words: list[Dim] = [KERNELS.index(step.kernel), len(step.outputs), len(step.inputs), len(step.parameters)]
    for view in (*step.outputs, *step.inputs):
        if view is None:
            words.append(-1)
        else:
            words += [slot_of[view.buffer], _DTYPE_CODES[view.dtype], view.offset, len(view.shape)]
            words += [*view.shape, *view.strides]
    return words + [struct.unpack("q", struct.pack("d", p))[0] if isinstance(p, float) else p for p in step.parameters]


@contextmanager
def _within_64_bits() -> Iterator[None]:
    try:
        yield
    except OverflowError:
        raise TooLarge("a tensor of the call is too large") from None


def _describe(node: Node) -> str:
    name, attrs = node.primitive.name, node.attrs
    if node.primitive in (FUSED_MATMUL, INTEGER_MATMUL, OVER_WINDOWS):
        *_, bias, residual = node.inputs
        if method := attrs.get("method"):
            name, residual = f"{name}_{method}", method != "mean" and residual
        return "+".join(filter(None, [name, bias and "bias", attrs["activation"], residual and "residual"]))
    if node.primitive in (NORM, ADD_NORM) and not attrs["centered"]:
        return name.replace("layer", "rms")
    return "copy" if node.primitive.view else f"{name}_{attrs['kind']}" if "kind" in attrs else name
