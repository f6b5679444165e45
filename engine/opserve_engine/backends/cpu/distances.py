"""Lowers the bias by distance."""

from ...compiler.packing import SEGMENTED_DISTANCE_BIAS
from ...core.ir import Node
from ...ops.distances import DISTANCE_BIAS
from .registry import lowers
from .steps import Steps


@lowers(DISTANCE_BIAS, SEGMENTED_DISTANCE_BIAS)
def _distance_bias(steps: Steps, node: Node) -> None:
    inputs = [*map(steps.view, node.inputs[:4]), *map(steps.dense, node.inputs[4:])]
    steps.call("distance_bias", [steps.allocate(node.out)], inputs)
