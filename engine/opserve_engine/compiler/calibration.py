"""What int4 has learnt about a graph's weights from running it on a sample: see measuring.py."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ..core.ir import Value, schedule
from ..ops.elementwise import ELEMENTWISE

# Rounding the operands of a product with a smaller side costs more than it saves.
SMALLEST_SIDE = 32


class Recipe(NamedTuple):
    """Each input channel's weights are multiplied by a factor, and its activations by the inverse."""

    for_weights: Value
    for_activations: Value
    takes_int4: bool


@dataclass(frozen=True)
class Calibration:
    recipes: Mapping[str, Recipe]
    notes: list[str]

    def recipe(self, weights: Value) -> Recipe | None:
        """None for a matrix that the sample did not reach, such as a transposed one in a gradient."""
        return self.recipes.get(identity(weights))


def identity(weights: Value) -> str:
    """Equal for the same matrix in every program of a graph, whatever dtype it is read in."""
    nodes = schedule([weights])
    steps = [(node.primitive.name, node.attrs) for node in nodes if node.primitive is not ELEMENTWISE["cast"]]
    return repr((steps, weights.key or [value.key for node in nodes for value in node.inputs if value and value.key]))
