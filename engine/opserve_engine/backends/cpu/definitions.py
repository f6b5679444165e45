"""Spells in other primitives what the kernels of windows and of scattered elements do not take."""

from collections.abc import Sequence

from ...compiler.rewrite import Uses, by_definition, rewrite
from ...core.ir import Node, Value
from ...core.tensors import HALVES
from ...ops.rules import replaced
from ...ops.scatter import SCATTER_ELEMENTS
from ...ops.windows import WINDOWS

_MOST_TAPS = 1024  # as the kernel has it
# The reduction that the kernel of `scatter_elements` is given for each of the op's.
SCATTERED_AS = {"none": None, "add": "sum", "mul": "prod", "max": "max", "min": "min"}


def spell_out(results: Sequence[Value]) -> list[Value]:
    def rule(node: Node, uses: Uses) -> Value | None:
        return None if _has_kernel(node) else by_definition(node, uses)

    return rewrite(results, rule)


def _has_kernel(node: Node) -> bool:
    if node.primitive is WINDOWS:
        taps = node.out.shape[-2]
        return node.out.dtype in ("float32", *HALVES) and isinstance(taps, int) and taps <= _MOST_TAPS
    if node.primitive is SCATTER_ELEMENTS:
        (x, _, indices), along = node.inputs, node.attrs["along"]
        is_whole = replaced(indices.shape, along) == replaced(x.shape, along)
        is_taken = x.dtype in ("float32", "float64", "int64") and node.attrs["reduction"] in SCATTERED_AS
        return is_whole and is_taken and x.shape[along] != 0  # an empty result would leave bad indices unchecked
    return False
