"""What backends and int4's measuring need to know about a mixture of experts."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..core.ir import Node, Value
from ..core.origin import Origin
from ..core.sizes import Dim, exact_quotient
from ..core.tensors import HALVES
from ..ops.elementwise import ELEMENTWISE
from ..ops.experts import EXPERT_MATMUL
from ..ops.layout import CONCAT, RESHAPE, TRANSPOSE, swap, view_as
from ..ops.products import MATMUL
from ..ops.quantization import DEQUANTIZE_BLOCKS
from .matching import MAX_CHAIN


def routers(nodes: Iterable[Node]) -> set[Origin]:
    """Where the products that score the experts come from. They are small, and no precision rounds them: a slight error
    there sends a token to another expert."""
    found = set()
    for experts, count in {(node.inputs[2], node.attrs["count"]) for node in nodes if node.primitive is EXPERT_MATMUL}:
        sources = [experts]
        for source in sources:
            if (scores := source.made_by(MATMUL)) and source.shape[-1] == count:
                found.add(scores.origin)
            elif source.node and source.node.primitive is not MATMUL and len(sources) < MAX_CHAIN:
                sources += [x for x in source.node.inputs if x and x not in sources]
    return found


def side_by_side(stack: Value) -> Value:
    """[count, K, N] as one matrix [K, count · N]. That copies nothing if it is a transposed stack, as models hold."""
    count, depth, columns = stack.shape
    lines = _unswapped(stack) or swap(stack)
    if (blocks := _beneath_reshape(lines).made_by(DEQUANTIZE_BLOCKS)) and blocks.out.shape[-1] == depth:
        stored = view_as(blocks.inputs[0], (count * columns, blocks.inputs[0].shape[-1]))
        stored.name = blocks.inputs[0].name
        matrix = swap(DEQUANTIZE_BLOCKS([stored], stack.dtype, (count * columns, depth), **blocks.attrs))
    else:
        matrix = swap(view_as(lines, (count * columns, depth)))
    matrix.name = stack.name
    return matrix


class Parts(NamedTuple):
    """Tensors that each hold some whole matrices of a stack, or their transposes."""

    values: Sequence[Value]
    counts: Sequence[Dim]
    transposed: bool


def parts_of(stack: Value) -> Parts:
    """Checkpoints may hold experts apart, and joining them in each call would read them all."""
    count, depth, columns = stack.shape
    lines = _unswapped(stack)
    source = _beneath_reshape(lines or stack)
    if (cast := source.made_by(ELEMENTWISE["cast"])) and cast.inputs[0].dtype in HALVES and source.dtype == "float32":
        source = _beneath_reshape(cast.inputs[0])
    if (joined := source.made_by(CONCAT)) and joined.attrs["axis"] == 0 and depth * columns != 0:
        counts = [whole for part in joined.inputs if (whole := exact_quotient(part.count, depth * columns))]
        if len(counts) == len(joined.inputs):
            return Parts(joined.inputs, counts, lines is not None)
    return Parts([stack], [count], False)


def _unswapped(stack: Value) -> Value | None:
    node = stack.made_by(TRANSPOSE)
    return node.inputs[0] if node and node.attrs["perm"] == (0, 2, 1) else None


def _beneath_reshape(value: Value) -> Value:
    node = value.made_by(RESHAPE)
    return node.inputs[0] if node else value
