"""Which function lowers each primitive. Any module that this package imports may register its own."""

from collections.abc import Callable

from ...core.ir import Node, Primitive
from .steps import Steps

Lowering = Callable[[Steps, Node], None]
LOWERINGS: dict[Primitive, Lowering] = {}


def lowers(*primitives: Primitive) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(primitives, function))
        return function

    return register
