"""Traces an error at an inner node back to the call's inputs, which are all that its caller can change."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from opserve.errors import Invalid

from ..compiler.graph import Graph
from ..core.messages import path, quoted
from ..core.origin import Origin
from ..core.sizes import Size, show, upper_bound
from ..core.tensors import Tensor

_MOST_NAMED = 4


class Excess(NamedTuple):
    """A named size that is past what a node was compiled for, such as the length of a table of positions."""

    limit: int
    name: str
    node: Origin


def excesses(broken: Iterable[tuple[Size, Origin]]) -> Iterator[Excess]:
    for slack, node in broken:
        if bound := upper_bound(slack):
            yield Excess(bound[1], bound[0], node)


def with_excess(error: Invalid, graph: Graph, feeds: Mapping[str, Tensor], found: Iterable[Excess]) -> Invalid | None:
    """The error, led by the input that is too large, if the node that failed depends on one that had no room."""
    upstream = {node.origin for node in graph.needed_for(_failed(error, graph))[0]}
    # For each named size, the first input that has it.
    sources = {size: name for name, spec in reversed(graph.inputs.items()) if name in feeds for size in spec.shape}
    if excess := min((x for x in found if x.node in upstream and x.name in sources), default=None):
        name = sources[excess.name]
        given = f"its size {quoted(excess.name)} is {feeds[name].shape[graph.inputs[name].shape.index(excess.name)]}"
        cause = f"input {quoted(name)} is too large: {given}, and {excess.node} has room for {excess.limit}"
        return Invalid(f"{cause}. {error.message}", path("inputs", name))
    return None


def with_sources(error: Invalid, graph: Graph, feeds: Mapping[str, Tensor]) -> Invalid:
    """An error in the data, followed by the inputs that the data came from."""
    upstream = graph.needed_for(_failed(error, graph))[1] if graph.outputs else ()
    sources = [
        f"{quoted(name)} {show(x.shape)}" for name, x in feeds.items() if name in upstream and name in graph.inputs
    ]
    if not 0 < len(sources) <= _MOST_NAMED:
        return error
    noun = "inputs" if len(sources) > 1 else "input"
    return Invalid(f"{error.message}. That node computes from the {noun} {' and '.join(sources)}", error.where)


def _failed(error: Invalid, graph: Graph) -> list[str]:
    """The outputs of the node that the error points at."""
    where = (error.where or "").partition(".")[0]
    return next((node.outputs or [] for node in graph.nodes if node.origin.where == where), [])
