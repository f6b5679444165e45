"""A node with real sizes, and the table of what runs each primitive."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...core.ir import Node, Primitive
from ...core.tensors import DTYPES
from .device import Device


@dataclass(frozen=True, slots=True)
class CudaStep:
    node: Node
    attrs: dict[str, Any]
    input_shapes: list[tuple[int, ...]]  # () for one that is absent
    shapes: list[tuple[int, ...]]  # of the outputs, like the next two
    dtypes: list[torch.dtype]
    wanted: list[bool]
    flops: int
    device: Device

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.dtypes[0]

    def count(self, operand: int) -> int:
        return math.prod(self.input_shapes[operand])

    def input_bytes(self, operand: int) -> int:
        return self.count(operand) * DTYPES[self.node.inputs[operand].dtype].itemsize

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def nbytes(self, output: int = 0) -> int:
        return math.prod(self.shapes[output]) * self.dtypes[output].itemsize

    def empty(self, output: int = 0) -> Tensor:
        return torch.empty(self.shapes[output], dtype=self.dtypes[output], device=self.device.place)

    def zeros(self, output: int = 0) -> Tensor:
        return self.empty(output).zero_()

    def all_zeros(self) -> list[Tensor | None]:
        return [self.zeros(output) if wanted else None for output, wanted in enumerate(self.wanted)]


class Checked(NamedTuple):
    """A result that stands unless the data broke a rule. The verdict is read when the call ends, so nothing waits."""

    result: Tensor
    verdict: Tensor  # int64: whether the rule was broken, and by what number
    reason: str  # with {} for that number


def checked(result: Tensor, broken: Tensor, reason: str, numbers: Tensor | None = None) -> Checked:
    any_broken, first = broken.reshape(-1).to(torch.uint8).max(0, keepdim=True)
    culprit = first if numbers is None else numbers.reshape(-1).gather(0, first)
    return Checked(result, torch.cat([any_broken.long(), culprit]), reason)


# (the step, its inputs) -> its outputs. It changes no input, and only queues work: it reads nothing back from the
# device and sends nothing there, so that it can be recorded in a CUDA graph.
Function: TypeAlias = Callable[..., Tensor | Checked | Sequence[Tensor | None]]


class Lowering(NamedTuple):
    function: Function
    scratch: Callable[[CudaStep], int]  # the most bytes that it holds beside its inputs and outputs


LOWERINGS: dict[Primitive, Lowering] = {}


def lowers(
    *primitives: Primitive, scratch: Callable[[CudaStep], int] = lambda step: 0
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(primitives, Lowering(function, scratch)))
        return function

    return register


def per_element(nbytes: int) -> Callable[[CudaStep], int]:
    """Scratch of this much for each element of the first input."""
    return lambda step: nbytes * step.count(0)


def wide(x: Tensor) -> Tensor:
    """In the dtype that the CPU computes in."""
    return x if x.dtype == torch.float64 else x.float() if x.is_floating_point() else x.long()
