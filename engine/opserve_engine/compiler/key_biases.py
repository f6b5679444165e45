"""Finds the attentions whose keys must not be rounded to 16 bits.

A product's error is in proportion to the product, but rounding's is in proportion to the key. A large bias, such as
some of Qwen2's layers have, makes the key far larger than the product, and rounding would then drown what it says.
"""

import math
from collections.abc import Container, Iterator, Sequence

import numpy as np

from ..core.ir import Value, schedule
from ..core.origin import Origin
from ..core.tensors import FLOATS
from ..ops.elementwise import ELEMENTWISE
from ..ops.norms import NORM
from ..ops.products import MATMUL
from .fold import ConstantFolder, constant_results
from .matching import beneath_views

# Up to these biases, rounding is within the error of a product of size 1. An integer precision rounds keys to float16,
# by about 2e-4, and bfloat16 rounds them by about as much as it errs in the product.
_LARGEST_BIAS = {"int16": 1, "int8": 16, "int4": 16, "bfloat16": 4}
_ATTENTIONS = "attention", "paged_attention"  # by name, as each kind has its keys second
_SUMS = ELEMENTWISE["add"], ELEMENTWISE["sub"]


def with_biased_keys(results: Sequence[Value], precision: str, folder: ConstantFolder) -> set[Origin]:
    """Where they come from, which outlasts any rewriting."""
    nodes = schedule(results)
    attentions = [node for node in nodes if node.primitive.name in _ATTENTIONS and node.inputs[1]]
    constants = constant_results(nodes)[0] if attentions else {}
    return {
        node.origin
        for node in attentions
        for bias in folder.fold(list(_biases(node.inputs[1], constants)))
        if _largest(bias) > _LARGEST_BIAS[precision]
    }


def _biases(keys: Value, constants: Container[Value]) -> Iterator[Value]:
    """The constants that are added to the keys after the products that make them."""
    waiting, seen = [keys], set()
    while waiting:
        value = waiting.pop()
        node = value.node
        if not node or node in seen or node.primitive is MATMUL or value in constants or value.dtype not in FLOATS:
            continue
        seen.add(node)
        waiting += filter(None, node.inputs)
        terms = node.inputs[2:] if node.primitive is NORM else node.inputs if node.primitive in _SUMS else ()
        yield from (term for term in map(beneath_views, filter(None, terms)) if term in constants)


def _largest(constant: Value) -> float:
    known = beneath_views(constant).known
    return math.inf if known is None else float(np.abs(known).max(initial=0))
