"""Which names a graph's nodes read, and an order in which each node follows those that it reads."""

from collections.abc import Iterator, Sequence

from onnx import GraphProto, NodeProto


def bodies(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_read(graph: GraphProto) -> Iterator[str]:
    for node in graph.node:
        yield from _names_read_by(node)
    yield from (output.name for output in graph.output)


def _names_read_by(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for body in bodies(node):
        yield from names_read(body)


def in_order(nodes: Sequence[NodeProto]) -> Iterator[NodeProto]:
    """ONNX asks for sorted nodes, but ONNX Runtime takes any order and its tools write any. Sorted ones stay as they
    are, and a cycle comes out with a node before one that it reads."""
    maker = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    seen: set[int] = set()
    stack = [(index, False) for index in reversed(range(len(nodes)))]
    while stack:
        index, ready = stack.pop()
        if ready:
            yield nodes[index]
        elif index not in seen:
            seen.add(index)
            stack.append((index, True))
            stack.extend((maker[name], False) for name in _names_read_by(nodes[index]) if name in maker)
