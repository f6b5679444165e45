"""Rebuilds a graph of values node by node, under rules."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from ..core.ir import Node, Value, schedule
from ..core.origin import on_behalf_of
from ..ops.layout import view_as

Uses: TypeAlias = Mapping[Value, int]
# Sees a node whose inputs are already rewritten, and how often each value is read. Returns what replaces its results.
Rule: TypeAlias = Callable[[Node, Uses], Value | Sequence[Value] | None]


def count_uses(nodes: Iterable[Node], results: Iterable[Value]) -> Counter[Value]:
    return Counter([*results, *(value for node in nodes for value in node.inputs if value)])


def rewrite(results: Sequence[Value], *rules: Rule, replaced: Mapping[Value, Value] | None = None) -> list[Value]:
    """Applies the first rule that fits to each node. `replaced` gives values to swap from the start."""
    nodes = schedule(results)
    uses = count_uses(nodes, results)
    new = dict(replaced or {})
    for node in nodes:
        inputs = [new.get(value, value) for value in node.inputs]
        current = node if tuple(inputs) == node.inputs else node.with_inputs(inputs)
        with on_behalf_of(node.origin):
            made = next((found for rule in rules if (found := rule(current, uses))), current.outputs)
            for old, value in zip(node.outputs, [made] if isinstance(made, Value) else made, strict=False):
                if old not in new and value is not old:
                    # Sizes that are assumed equal may be spelt differently, and readers rely on the old spelling.
                    value = new[old] = view_as(value, old.shape)
                    uses[value] += uses[old]
                    if value.node:
                        value.name = value.name or old.name
    return [new.get(value, value) for value in results]


def by_definition(node: Node, uses: Uses) -> Value | None:
    """A rule that spells a node in other primitives, if its own has a definition."""
    return node.primitive.definition(node) if node.primitive.definition else None
