"""Computes once, while compiling, what depends on constants alone."""

import hashlib
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass

from ..ir import SMALL, Node, Value, constant, schedule
from ..sizes import Size, fixed
from ..tensors import Array
from .rewrite import rewrite

# A result is kept if it is not much larger than the constants that it comes from. A mask of ones is cheaper made anew.
GROWTH, SLACK = 4, 1 << 16


@dataclass(frozen=True)
class ConstantFolder:
    evaluate: Callable[[Sequence[Value]], list[Array]]
    # By key, for as long as some program uses them: so every variant and version of a graph shares its packed weights.
    made: MutableMapping[str, Array]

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
        arrays = {value: self.made.get(keys[value]) for value in kept}
        missing = [value for value, array in arrays.items() if array is None]
        for value, array in zip(missing, self.evaluate(missing) if missing else (), strict=True):
            arrays[value] = self.made[keys[value]] = array
        replaced = {value: constant(array, keys[value]) for value, array in arrays.items() if array is not None}
        for value, folded in replaced.items():
            folded.name = value.name
        return rewrite(results, replaced=replaced)


def constant_results(nodes: Sequence[Node]) -> tuple[dict[Value, str], dict[Value, int]]:
    """For each value that depends on constants alone: a key for its contents, and how many elements they have."""
    keys: dict[Value, str] = {}
    sources: dict[Value, int] = {}
    for node in nodes:
        inputs = [value for value in node.inputs if value]
        for value in inputs:
            if value.key:
                keys[value], sources[value] = value.key, fixed(value.count)
        if not all(value in keys for value in inputs) or _has_sizes(
            [*node.attrs.values(), *(out.shape for out in node.outputs)]
        ):
            continue
        recipe = (node.primitive.name, node.attrs, [value and keys[value] for value in node.inputs])
        for index, value in enumerate(node.outputs):
            keys[value] = hashlib.sha256(repr((recipe, index, value.dtype, value.shape)).encode()).hexdigest()
            sources[value] = min(sum(sources[source] for source in inputs), 1 << 56)
    return keys, sources


def _has_sizes(item: object) -> bool:
    return any(map(_has_sizes, item)) if isinstance(item, list | tuple) else isinstance(item, Size)
