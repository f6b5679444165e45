"""Gives one name to sizes that an exporter named apart, since batching and skipping padding are proved on names."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from opserve.errors import Invalid

from ..core.sizes import Atom, Dim, Shape, Size, Undecided, assuming
from .data_sizes import DataDependentSize
from .graph import Graph, GraphNode
from .pipeline import Compiler


def with_shared_sizes(compiler: Compiler) -> Compiler:
    """Sizes share a name if the nodes need them equal. So do the rows of all inputs of a batch, and of those inputs
    that are as long as the padding mask."""
    graph, mask = compiler.graph, compiler.padding_mask
    shapes = {name: spec.shape for name, spec in graph.inputs.items() if any(isinstance(x, str) for x in spec.shape)}
    if not (graph.loose_sizes and (compiler.batch or mask)) or len(set(map(tuple, shapes.values()))) < 2:
        return compiler
    names = list(dict.fromkeys(size for shape in shapes.values() for size in shape if isinstance(size, str)))
    shared: dict[Any, str] = {name: name for name in names}

    def join(sizes: list[Any]) -> None:
        group = {shared[size] for size in sizes if size in shared}
        first = next((name for name in names if name in group), "")
        shared.update({name: first for name, old in shared.items() if old in group})

    for pair in _needed_equal(compiler, names):
        join(pair)
    lengths = {name: shared.get(shape[1]) for name, shape in shapes.items() if len(shape) > 1}
    like_mask = {name for name, length in lengths.items() if length and length == lengths.get(mask or "")}
    join([shape[0] for name, shape in shapes.items() if compiler.batch or name in like_mask])
    return replace(compiler, graph=_renamed(graph, shared))


def _needed_equal(compiler: Compiler, names: list[str]) -> list[list[str]]:
    sizes: dict[Any, Dim] = {name: Size.of(Atom(name)) for name in names}
    types: dict[str, tuple[str, Shape]] = {
        name: (x.dtype, tuple(sizes[dim] if isinstance(dim, str) else dim for dim in x.shape))
        for name, x in compiler.graph.inputs.items()
    }
    with assuming() as assumptions, suppress(Undecided, Invalid):
        compiler.trace(None, types, sizes, DataDependentSize.symbols)
    equalities = (slack for slack in assumptions.slacks if -slack in assumptions.slacks)
    return [
        [atom.text for (atom,) in slack.terms]
        for slack in equalities
        if sorted(slack.terms.values()) == [-1, 1] and all(Size({atoms: 1}) in sizes.values() for atoms in slack.terms)
    ]


def _renamed(graph: Graph, names: dict[Any, str]) -> Graph:
    def new(sizes: Any) -> Any:
        return [names.get(size, size) for size in sizes] if isinstance(sizes, list) else names.get(sizes, sizes)

    def in_attrs(node: GraphNode) -> GraphNode:
        return replace(node, attrs={key: new(x) if node.op.attrs[key].as_input else x for key, x in node.attrs.items()})

    inputs = {name: spec.model_copy(update={"shape": new(spec.shape)}) for name, spec in graph.inputs.items()}
    return replace(graph, inputs=inputs, nodes=[*map(in_attrs, graph.nodes)])
