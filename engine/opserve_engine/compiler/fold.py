"""Computes once, while compiling, what depends on constants alone."""

import gc
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol
from weakref import WeakValueDictionary

import numpy as np

from opserve.context import checkpoint, current_context, reserving
from opserve.errors import TooLarge
from opserve.mapped import reading
from opserve.progress import counted

from ..core.ir import SMALL, Node, Value, constant, schedule
from ..core.limits import Limits
from ..core.sizes import Size, fixed
from ..core.tensors import DTYPES, Array
from .backend import Plan
from .rewrite import rewrite

# A result is kept if it is not much larger than the constants that it comes from. A mask of ones is cheaper made anew.
GROWTH, SLACK = 4, 1 << 16
# Results are made about this much at a time, so that a model's weights are never all in private memory.
_RUN_BYTES = 8 << 20
_SMALLEST_SHARED = 64 << 10
_MOST_UNCOLLECTED = 64 << 20


class WeightCache(Protocol):
    """Keeps large results where other processes can use the same memory. Arrays go in and come out as bytes."""

    def get(self, key: str) -> Array | None: ...

    def put(self, key: str, data: Array) -> Array | None:
        """The shared copy, or None if there can be none."""


class ConstantFolder:
    cache: WeightCache | None = None

    def __init__(self, plan: Callable[[Sequence[Value], Limits], Plan], limits: Limits) -> None:
        self._plan, self._limits = plan, limits
        # By key, for as long as some program uses them: so every variant and version of a graph shares its weights.
        self._made: WeakValueDictionary[str, Array] = WeakValueDictionary()
        self._uncollected_bytes = 0

    def fold(self, results: Sequence[Value], small_only: bool = False) -> list[Value]:
        nodes = schedule(results)
        keys, sources = constant_results(nodes)

        def worth_keeping(value: Value) -> bool:
            limit = SMALL if small_only else GROWTH * sources[value] + SLACK
            return value.node is not None and not value.node.primitive.view and fixed(value.count) <= limit

        # Walk back from the results, and stop at each constant that is worth keeping.
        needed, kept = set(results), []
        for node in reversed(nodes):
            wanted = [value for value in node.outputs if value in needed]
            if all(value in keys and worth_keeping(value) for value in wanted):
                kept += wanted
            else:
                needed.update(node.inputs)
        if not kept:
            return list(results)
        arrays = self._arrays({keys[value]: value for value in kept}, _constants_read(nodes))
        replaced = {value: constant(arrays[keys[value]], keys[value]) for value in kept}
        for value, folded in replaced.items():
            folded.name = value.name
        return rewrite(results, replaced=replaced)

    def remembered(self, key: str, like: Value, make: Callable[[], Array]) -> Array:
        """An array of that type, which is kept as folded ones are."""
        found = self._find(key, like)
        return self._keep(key, make()) if found is None else found

    def _arrays(self, values: dict[str, Value], constants: Iterable[Value]) -> dict[str, Array]:
        limits = self._limits_for(_nbytes(values.values()), _nbytes(constants))
        arrays = {key: array for key, value in values.items() if (array := self._find(key, value)) is not None}
        missing = {key: value for key, value in values.items() if key not in arrays}
        self._collect_before_making(_nbytes(missing.values()))
        with ExitStack() as held:
            for group in counted("packing", list(_groups(missing))):
                plan = self._plan(list(group.values()), limits)
                limits = replace(limits, flops=limits.flops - plan.flops)
                sources = [x.known for x in _constants_read(schedule(group.values())) if x.known is not None]
                with reserving(plan.peak_bytes, plan.flops), reading(*sources):
                    made = plan.run({}, current_context().cancel, None)
                held.enter_context(reserving(_nbytes(group.values())))
                arrays |= {key: self._keep(key, array) for key, array in zip(group, made, strict=True)}
                del made  # what went to the cache leaves its memory to the next group
        return arrays

    def _limits_for(self, result_bytes: int, constant_bytes: int) -> Limits:
        """Folding may take what one call may, and besides that memory in proportion to the graph's constants."""
        limits = replace(self._limits, memory_bytes=self._limits.memory_bytes + GROWTH * constant_bytes)
        if limits.weight_bytes is not None and result_bytes > limits.weight_bytes:
            budget = f"the budget for weights is {limits.weight_bytes:,}; raise it, or choose a precision of fewer bits"
            raise TooLarge(f"the graph's weights take {result_bytes:,} bytes once they are packed, and {budget}")
        limits.admit(result_bytes, 0)
        return limits

    def _find(self, key: str, value: Value) -> Array | None:
        checkpoint()
        array = self._made.get(key)
        if array is None and self.cache and fixed(value.nbytes) >= _SMALLEST_SHARED:
            data = self.cache.get(key)
            if data is not None and data.size == value.nbytes:
                array = self._made[key] = data.view(DTYPES[value.dtype]).reshape(tuple(map(fixed, value.shape)))
        return array

    def _keep(self, key: str, array: Array) -> Array:
        if self.cache and array.nbytes >= _SMALLEST_SHARED:
            data = self.cache.put(key, array.reshape(-1).view(np.uint8))
            array = array if data is None else data.view(array.dtype).reshape(array.shape)
        self._made[key] = array
        return array

    def _collect_before_making(self, nbytes: int) -> None:
        """A graph's nodes form cycles, which hold its weights until a full collection. Python times that by counts of
        objects, and would leave gigabytes to wait for it."""
        self._uncollected_bytes += nbytes
        if self._uncollected_bytes > min(_MOST_UNCOLLECTED, self._limits.memory_bytes):
            self._uncollected_bytes = 0
            gc.collect()


def _nbytes(values: Iterable[Value]) -> int:
    return sum(fixed(value.nbytes) for value in values)


def _groups(values: dict[str, Value]) -> Iterator[dict[str, Value]]:
    group, size = {}, 0
    for key, value in values.items():
        group[key], size = value, size + fixed(value.nbytes)
        if size >= _RUN_BYTES:
            yield group
            group, size = {}, 0
    if group:
        yield group


def _constants_read(nodes: Iterable[Node]) -> list[Value]:
    return list({value.key: value for node in nodes for value in node.inputs if value and value.key}.values())


def constant_results(nodes: Sequence[Node]) -> tuple[dict[Value, str], dict[Value, int]]:
    """For each value that depends on constants alone: a key for its contents, and how many elements they have."""
    keys: dict[Value, str] = {}
    sources: dict[Value, int] = {}
    # A constant that is reached along several paths must not count for each of them.
    most = sum(fixed(value.count) for value in _constants_read(nodes))
    for node in nodes:
        checkpoint()
        inputs = [value for value in node.inputs if value]
        for value in inputs:
            if value.key:
                keys[value], sources[value] = value.key, fixed(value.count)
        is_constant = node.primitive.folds and all(value in keys for value in inputs)
        if not is_constant or _has_sizes([*node.attrs.values(), *(out.shape for out in node.outputs)]):
            continue
        recipe = (node.primitive.name, node.attrs, [value and keys[value] for value in node.inputs])
        for index, value in enumerate(node.outputs):
            keys[value] = hashlib.sha256(repr((recipe, index, value.dtype, value.shape)).encode()).hexdigest()
            sources[value] = min(sum(sources[source] for source in set(inputs)), most)
    return keys, sources


def _has_sizes(item: object) -> bool:
    return any(map(_has_sizes, item)) if isinstance(item, list | tuple) else isinstance(item, Size)
