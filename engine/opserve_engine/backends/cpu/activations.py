"""Recognises the piecewise functions that graphs spell with comparisons, bounds and casts, each a step of its own.

This follows the gradient, so they need none of their own.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ...compiler.matching import either_order, factors, near, number, operands, scaled
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Primitive, Value, scalar
from ...ops.activations import relu
from ...ops.elementwise import maximum, minimum

# prelu multiplies (x, slope) where x is negative. The last two quantize and dequantize (x, scale, zero point).
PIECEWISE = {
    name: Primitive(name, flops=lambda node: node.out.count, elementwise=True)
    for name in ("relu6", "hard_swish", "prelu", "through_uint8", "through_int8")
}


def recognize_activations(results: Sequence[Value]) -> list[Value]:
    return rewrite(rewrite(results, _in_place_of_choice, _through_bytes), _rectifier, _hard_swish)


def _in_place_of_choice(node: Node, uses: Uses) -> Value | None:
    condition, chosen, x = operands(node.out, "where") or (None, None, None)
    compared = operands(condition, "less") if condition else ()
    if not (compared and chosen and x) or (x.dtype, x.shape) != ("float32", node.out.shape):
        return None
    if (bound := number(chosen)) is not None and not math.isnan(bound):
        if compared[0] is x and number(compared[1]) == bound:
            return maximum(scalar(bound, x.dtype), x)
        if compared[1] is x and number(compared[0]) == bound:
            return minimum(scalar(bound, x.dtype), x)
    if compared[0] is x and number(compared[1]) == 0:
        for same, slope in either_order(chosen, "mul"):
            if same is x:
                return PIECEWISE["prelu"]([x, slope], x.dtype, x.shape)
    return None


def _through_bytes(node: Node, uses: Uses) -> Value | None:
    """A statically quantized file has a `quantize_linear` and its inverse after nearly every op."""

    def undone(value: Value, name: str, neutral: float) -> tuple[Value, float | None]:
        pair = operands(value, name)
        return (pair[0], number(pair[1])) if pair else (value, neutral)

    centered, scale = undone(node.out, "mul", 1)
    steps, zero_point = undone(centered, "sub", 0)
    codes = next(iter(operands(steps, "cast")), None)
    if centered is node.out or not codes or codes.dtype not in ("uint8", "int8") or not scale or zero_point is None:
        return None
    limits = np.iinfo(codes.dtype)
    capped, highest = undone(next(iter(operands(codes, "cast")), codes), "min", math.inf)
    shifted, lowest = undone(capped, "max", -math.inf)
    rounded, added = undone(shifted, "add", 0)
    for quotient in operands(rounded, "round"):
        x, divisor = undone(quotient, "div", 1)
        is_inverse = (lowest, highest, added, divisor) == (limits.min, limits.max, zero_point, scale)
        if is_inverse and (x.dtype, node.out.dtype, x.shape) == ("float32", "float32", node.out.shape):
            inputs = [x, scalar(scale, x.dtype), scalar(zero_point, x.dtype)]
            return PIECEWISE[f"through_{codes.dtype}"](inputs, x.dtype, x.shape)
    return None


def _with_number(value: Value, name: str, wanted: float) -> Iterator[Value]:
    """The other operand, if the op `name` made `value` from that and this number."""
    for x, other in either_order(value, name):
        if number(other) == wanted and x.shape == value.shape and x.dtype == "float32":
            yield x


def _held_within(value: Value, top: float) -> Iterator[Value]:
    """The x of min(max(x, 0), top), in either order."""
    for rectified in _with_number(value, "min", top):
        yield from operands(rectified, "relu")
    for capped in (*operands(value, "relu"), *_with_number(value, "max", 0)):
        yield from _with_number(capped, "min", top)


def _rectifier(node: Node, uses: Uses) -> Value | None:
    for x in _held_within(node.out, 6):
        return PIECEWISE["relu6"]([x], x.dtype, x.shape)
    for x in _with_number(node.out, "max", 0):
        return relu(x)
    return None


def _hard_swish(node: Node, uses: Uses) -> Value | None:
    """x · relu6(x + 3) / 6, or as ONNX has it: x times x / 6 + ½, held within 0 and 1."""
    factor, rest = factors(node.out, depth=2)
    for x, gate in (rest, rest[::-1]) if len(rest) == 2 else ():
        capped = gate.made_by(PIECEWISE["relu6"]) if near(factor, 1 / 6, "float32") else None
        lines = [scaled(line) for held in _held_within(gate, 1) for line in _with_number(held, "add", 0.5)]
        is_onnx = factor == 1 and any(near(slope, 1 / 6, "float32") and same is x for slope, same in lines)
        if x.shape == node.out.shape and (is_onnx or (capped and x in _with_number(capped.inputs[0], "add", 3))):
            return PIECEWISE["hard_swish"]([x], x.dtype, x.shape)
    return None
