"""Questions that rewrite rules ask about how a value was made."""

import math
from collections.abc import Iterator, Sequence

from ..core.ir import Node, Value
from ..core.sizes import Dim, Shape, mentions
from ..core.tensors import HALVES
from ..ops.elementwise import ELEMENTWISE
from ..ops.layout import EXPAND, SLICE, TRANSPOSE
from ..ops.norms import NORM, SOFTMAX
from ..ops.quantization import DEQUANTIZE_BLOCKS
from ..ops.reductions import TOP_K

# A rule follows a chain of nodes only this far, or many readers of one long chain would take quadratic time.
MAX_CHAIN = 32


def operands(value: Value, name: str) -> tuple[Value, ...]:
    """The inputs of the elementwise op `name` if it made `value`, else nothing."""
    node = value.made_by(ELEMENTWISE[name])
    return node.inputs if node else ()


def either_order(value: Value, name: str) -> Iterator[tuple[Value, Value]]:
    if pair := operands(value, name):
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def beneath_views(value: Value) -> Value:
    for _ in range(MAX_CHAIN):
        if not (value.node and value.node.primitive.view):
            break
        value = value.node.inputs[0]
    return value


def is_dequantized(value: Value) -> bool:
    """Whether it is the result of `dequantize_linear`, or a view of that: weights that their author quantized."""
    node = beneath_views(value).node
    return node is not None and node.origin.op == "dequantize_linear"


def weights_in_blocks(value: Value) -> Node | None:
    """The `dequantize_blocks` of a matrix, if `value` is its transpose."""
    swapped = value.made_by(TRANSPOSE) if value.rank == 2 else None
    return swapped.inputs[0].made_by(DEQUANTIZE_BLOCKS) if swapped and swapped.attrs["perm"] == (1, 0) else None


def holds_size(value: Value, name: Dim) -> bool:
    """Whether it is a constant whose numbers depend on a named size."""
    return value.known is not None and value.known.dtype == object and mentions(list(value.known.flat), name)


def working_axes(node: Node) -> Sequence[int]:
    """The axes of its first input along which a node picks or combines elements."""
    x, attrs = node.inputs[0], node.attrs
    if node.primitive is SLICE:
        cuts = zip(attrs["starts"], attrs["steps"], node.out.shape, x.shape, strict=True)
        return [axis for axis, (start, step, count, size) in enumerate(cuts) if (start, step, count) != (0, 1, size)]
    if node.primitive in (NORM, SOFTMAX, TOP_K, DEQUANTIZE_BLOCKS):
        return [x.rank - 1]
    return attrs["axes"] if "axes" in attrs else [attrs["axis"]] if "axis" in attrs else range(x.rank)


def unexpanded(value: Value) -> Value:
    node = value.made_by(EXPAND)
    return node.inputs[0] if node else value


def long_axes(old: Shape, new: Shape) -> dict[int, int] | None:
    """If two shapes differ only in axes of size 1: for each other axis of `new`, its place in `old`."""
    before, after = ([axis for axis, dim in enumerate(shape) if dim != 1] for shape in (old, new))
    alike = [old[axis] for axis in before] == [new[axis] for axis in after]
    return dict(zip(after, before, strict=True)) if alike else None


def number(value: Value) -> float | None:
    """The one number that a constant holds, however it is broadcast."""
    source = beneath_views(value)
    if source.key is None or source.known is None or source.known.size != 1:
        return None
    return float(source.known.item())


def near(found: float | None, wanted: float, dtype: str) -> bool:
    """Whether a constant is `wanted`, as far as its dtype would keep it."""
    return found is not None and math.isclose(
        found, wanted, rel_tol=4e-3 if dtype in HALVES else 2e-7 if dtype == "float32" else 1e-15
    )


def factors(value: Value, depth: int = 4) -> tuple[float, list[Value]]:
    """`value` as a number times other values, through multiplications and through divisions by numbers."""
    if (found := number(value)) is not None:
        return found, []
    if depth and (pair := operands(value, "mul")):
        (a, left), (b, right) = factors(pair[0], depth - 1), factors(pair[1], depth - 1)
        return a * b, left + right
    if depth and (pair := operands(value, "div")) and (divisor := number(pair[1])):
        a, left = factors(pair[0], depth - 1)
        return a / divisor, left
    return 1.0, [value]


def scaled(value: Value) -> tuple[float, Value]:
    """`value` as a finite number times one value of the same shape."""
    factor, rest = factors(value)
    plain = len(rest) == 1 and rest[0].shape == value.shape and math.isfinite(factor)
    return (factor, rest[0]) if plain else (1.0, value)
