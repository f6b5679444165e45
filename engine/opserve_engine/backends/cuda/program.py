"""A program's nodes in order, with when each value is first needed and last read."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from opserve.context import checkpoint
from opserve.errors import TooLarge

from ...compiler.backend import Plan, Stage
from ...compiler.matching import long_axes
from ...compiler.paging import caches_of
from ...compiler.rewrite import count_uses
from ...core.cache import Cache
from ...core.ir import Node, Value, schedule
from ...core.limits import Limits
from ...core.sizes import Dim, Size, Sizes, Undecided, assumed
from ...ops.layout import RESHAPE, SLICE
from . import (  # noqa: F401 (they fill LOWERINGS)
    attention,
    blocks,
    distances,
    experts,
    norms,
    paged_attention,
    primitives,
    recurrent,
)
from .buckets import PaddedPlan, rounded_up
from .device import TORCH_DTYPES, Device
from .memory import allocated
from .plan import CudaPlan, Move
from .precisions import precision_of
from .products import PRODUCTS
from .steps import LOWERINGS, CudaStep

# For the small tensors of a step, each of which takes a whole block.
_SLACK_BYTES = 16 << 10
_MOST_BUCKETS = 64


class CudaProgram:
    def __init__(self, results: Sequence[Value], device: Device, limits: Limits, free_lengths: Sequence[Dim]) -> None:
        self._results, self._device, self._limits = list(results), device, limits
        self._nodes = schedule(results)
        self._uses = count_uses(self._nodes, results)
        self.stages = [
            Stage(_describe(node), node, [out for out in node.outputs if self._uses[out]], precision_of(node))
            for node in self._nodes
            if not node.primitive.view
        ]
        self._sources = [value for value in self._uses if not value.node]
        self._states = {cache for node in self._nodes for cache in caches_of(node)}
        last_reader = {value: node for node in self._nodes for value in node.inputs if value}
        self._last_read: dict[Node, list[Value]] = defaultdict(list)
        for value in last_reader.keys() - set(results):
            self._last_read[last_reader[value]].append(value)
        self._free_lengths = [length for length in free_lengths if isinstance(length, Size)]
        self._assumptions = assumed() if self._free_lengths else frozenset()
        self._buckets: Cache[CudaPlan] = Cache(_MOST_BUCKETS)

    def bind(self, sizes: Sizes) -> Plan:
        if self._free_lengths:
            with suppress(Undecided, TooLarge):  # what fits only as it is runs as it is
                return self._bind_bucket(sizes)
        return self._plan(sizes)

    def _bind_bucket(self, sizes: Sizes) -> Plan:
        longer = rounded_up(sizes, self._free_lengths, self._assumptions)
        key = frozenset(longer.items())
        plan = self._buckets.get(key) or self._buckets.put(key, self._plan(longer))
        if all(longer.evaluate(length) == sizes.evaluate(length) for length in self._free_lengths):
            return plan
        shapes = [tuple(map(sizes.evaluate, value.shape)) for value in self._results]
        return PaddedPlan(plan, shapes, lambda: self._plan(sizes))

    def _plan(self, sizes: Sizes) -> CudaPlan:
        def real(item: Any) -> Any:
            if isinstance(item, list | tuple):
                return tuple(map(real, item))
            return sizes.evaluate(item) if isinstance(item, Size) else item

        moves = []
        for node in self._nodes:
            checkpoint()
            step = CudaStep(
                node,
                {name: real(item) for name, item in node.attrs.items()},
                [real(value.shape) if value else () for value in node.inputs],
                [real(value.shape) for value in node.outputs],
                [TORCH_DTYPES[value.dtype] for value in node.outputs],
                [self._uses[value] > 0 for value in node.outputs],
                sizes.evaluate(node.primitive.flops(node)),
                self._device,
            )
            moves.append(Move(step, self._last_read[node]))
        peak_bytes, flops = self._peak_bytes(moves, sizes), sum(move.step.flops for move in moves)
        self._limits.admit(peak_bytes, flops)
        weights = {x.key or x: allocated(x.known.nbytes) for x in self._sources if x.known is not None}
        self._device.memory.admit(peak_bytes, sum(weights.values()))
        return CudaPlan(self._device, moves, self._sources, self._results, sizes, peak_bytes, flops)

    def _peak_bytes(self, moves: Sequence[Move], sizes: Sizes) -> int:
        """The most device memory that a run holds, beside its weights and its KV cache."""

        def own(value: Value) -> int:
            return allocated(sizes.evaluate(value.nbytes))

        # Feeds, and the row-major copies of results, are held for the whole call.
        held = sum(own(value) for value in self._sources if value.known is None and value not in self._states)
        held += sum(own(value) for value in self._results if value.node)
        peak, readers = held, self._uses.copy()
        made: dict[Value, int] = {}
        for step, _ in moves:
            checkpoint()
            node = step.node
            for value in node.outputs:
                made[value] = own(value) if self._uses[value] and _may_copy(node) else 0
                held += made[value]
            peak = max(peak, held + LOWERINGS[node.primitive].scratch(step))
            # A view reads its input for as long as it is read itself.
            done = [] if node.primitive.view else [value for value in node.inputs if value]
            while done:
                readers[value := done.pop()] -= 1
                if not readers[value] and value.node:
                    held -= made[value]
                    done += value.node.inputs if value.node.primitive.view else []
        return peak + _SLACK_BYTES


def _may_copy(node: Node) -> bool:
    if node.primitive is RESHAPE:
        [x] = node.inputs
        is_dense = not x.node or x.node.primitive in PRODUCTS
        return not is_dense and long_axes(x.shape, node.out.shape) is None
    return min(node.attrs["steps"]) < 0 if node.primitive is SLICE else not node.primitive.view


def _describe(node: Node) -> str:
    name, attrs = node.primitive.name, node.attrs
    name = name if attrs.get("centered", True) else name.replace("layer", "rms")
    return f"{name}_{attrs['kind']}" if "kind" in attrs else name
