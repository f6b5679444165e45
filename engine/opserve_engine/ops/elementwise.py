"""Arithmetic, logic and casts: each element comes from those at the same place, with NumPy's broadcasting."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..core.ir import Node, Primitive, Value, scalar
from ..core.sizes import Dim, Size, Undecided, at_most, fixed, larger, never_negative, smaller
from ..core.tensors import HALVES, DTypeName
from .record import Bool, Data, Float, Free, Mask, Number, op
from .rules import broadcast_shape

PAIR = {"a": [[1, 2], [3, 4]], "b": [2, 3]}
SIGNED = {"x": [-1.5, 0.25, 2]}
POSITIVE = {"x": [0.25, 1, 4]}
LOGICAL = {"a": [True, True, False], "b": [True, False, False]}

ELEMENTWISE: dict[str, Primitive] = {}


def define(
    name: str,
    gradient: Callable[..., Sequence[Value | None]] | None = None,
    on_sizes: Callable[..., Any] | None = None,
) -> None:
    """`gradient` takes the gradient of the result, the result, and the inputs. `on_sizes` takes single elements."""
    primitive = ELEMENTWISE[name] = Primitive(name, flops=lambda node: node.out.count, elementwise=True)
    if gradient:
        primitive.gradient = lambda node, grad: gradient(grad, node.out, *node.inputs)
    if on_sizes:
        primitive.on_sizes = lambda node, *arrays: np.frompyfunc(on_sizes, len(arrays), 1)(*arrays)


def unary(name: str, x: Value, dtype: str | None = None, **attrs: Any) -> Value:
    return ELEMENTWISE[name]([x], dtype or x.dtype, x.shape, **attrs)


def binary(name: str, a: Value, b: Value, dtype: str | None = None) -> Value:
    return ELEMENTWISE[name]([a, b], dtype or a.dtype, broadcast_shape(a=a, b=b))


def times(x: Value, number: float) -> Value:
    return x if number == 1 else mul(x, scalar(number, x.dtype))


def plus(x: Value, number: float) -> Value:
    return add(x, scalar(number, x.dtype))


def only(condition: Value, x: Value) -> Value:
    """`x` where `condition` holds, and zero elsewhere."""
    return where(condition, x, scalar(0, x.dtype))


def convert(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else unary("cast", x, dtype)


def widened(x: Value) -> Value:
    """`x` in float32 if it is narrower, so that a formula of several steps rounds once."""
    return convert(x, "float32") if x.dtype in HALVES else x


def checked_index(indices: Value, size: Dim) -> Value:
    """int64 indices counted from the front. The run fails if one is outside an axis of this size."""
    return unary("checked_index", indices, "int64", size=size)


def checked_mask(mask: Value) -> Value:
    """A mask as bool. The run fails if it holds anything but 0 and 1."""
    return mask if mask.dtype == "bool" else unary("checked_mask", mask, "bool")


@op(PAIR)
def add(a: Number, b: Number) -> Value:
    """a + b."""
    return binary("add", a, b)


@op(PAIR)
def sub(a: Number, b: Number) -> Value:
    """a − b."""
    return binary("sub", a, b)


@op(PAIR)
def mul(a: Number, b: Number) -> Value:
    """a × b."""
    return binary("mul", a, b)


@op(PAIR)
def div(a: Number, b: Number) -> Value:
    """a / b. Integers round toward zero, and dividing one by zero is an error."""
    return binary("div", a, b)


@op(PAIR)
def mod(a: Number, b: Number, *, fmod: bool = False) -> Value:
    """The remainder of a / b, with the sign of `b`, or with `fmod` that of `a`."""
    return binary("fmod" if fmod else "mod", a, b)


@op(PAIR, name="pow")
def power(a: Number, b: Number) -> Value:
    """`a` to the power `b`."""
    return binary("pow", a, b)


@op(PAIR, name="max")
def maximum(a: Number, b: Number) -> Value:
    """The larger of the two, or NaN if either is."""
    return binary("max", a, b)


@op(PAIR, name="min")
def minimum(a: Number, b: Number) -> Value:
    """The smaller of the two, or NaN if either is."""
    return binary("min", a, b)


@op(SIGNED | {"min": 0, "max": 1})
def clip(x: Number, min: Number | None = None, max: Number | None = None) -> Value:
    """`x` held within `min` and `max`."""
    if min:
        broadcast_shape(x=x, min=min)
        x = where(less(x, min), min, x)
    if max:
        broadcast_shape(x=x, max=max)
        x = where(less(max, x), max, x)
    return x


@op(PAIR, differentiable=False)
def equal(a: Data, b: Data) -> Value:
    """a = b, as bool."""
    return binary("equal", a, b, "bool")


@op(PAIR, differentiable=False)
def less(a: Number, b: Number) -> Value:
    """a < b, as bool."""
    return binary("less", a, b, "bool")


@op(PAIR, differentiable=False)
def less_or_equal(a: Number, b: Number) -> Value:
    """a ≤ b, as bool."""
    return binary("less_or_equal", a, b, "bool")


@op(PAIR, differentiable=False)
def greater(a: Number, b: Number) -> Value:
    """a > b, as bool."""
    return ELEMENTWISE["less"]([b, a], "bool", broadcast_shape(a=a, b=b))


@op(PAIR, differentiable=False)
def greater_or_equal(a: Number, b: Number) -> Value:
    """a ≥ b, as bool."""
    return ELEMENTWISE["less_or_equal"]([b, a], "bool", broadcast_shape(a=a, b=b))


@op(LOGICAL, name="and", differentiable=False)
def and_(a: Bool, b: Bool) -> Value:
    """Whether both are true."""
    return minimum(a, b)


@op(LOGICAL, name="or", differentiable=False)
def or_(a: Bool, b: Bool) -> Value:
    """Whether either is true."""
    return maximum(a, b)


@op(LOGICAL, differentiable=False)
def xor(a: Bool, b: Bool) -> Value:
    """Whether exactly one is true."""
    return not_(equal(a, b))


@op({"x": [True, False]}, name="not", differentiable=False)
def not_(x: Bool) -> Value:
    """Whether `x` is false."""
    return equal(x, scalar(False, "bool"))


@op({"condition": [True, False]} | PAIR)
def where(condition: Mask, a: Data, b: Data) -> Value:
    """`a` where `condition` is true or not zero, and `b` elsewhere."""
    shape = broadcast_shape(condition=condition, a=a, b=b)
    return ELEMENTWISE["where"]([convert(condition, "bool"), a, b], a.dtype, shape)


@op(SIGNED | {"to": "float64"})
def cast(x: Data, *, to: DTypeName) -> Value:
    """`x` in another dtype. Floats round toward zero to become integers, and integers wrap around."""
    return convert(x, to)


@op(SIGNED | {"target_type": {"dtype": "float64", "data": [0]}})
def cast_like(x: Data, target_type: Free) -> Value:
    """`x` in the dtype of `target_type`."""
    return convert(x, target_type.dtype)


@op(SIGNED)
def neg(x: Number) -> Value:
    """−x."""
    return unary("neg", x)


@op(SIGNED, name="abs")
def absolute(x: Number) -> Value:
    """The absolute value."""
    return unary("abs", x)


@op(SIGNED)
def sign(x: Number) -> Value:
    """−1, 0 or 1, by the sign of `x`."""
    return unary("sign", x)


@op(SIGNED)
def floor(x: Float) -> Value:
    """Rounds down."""
    return unary("floor", x)


@op(SIGNED)
def ceil(x: Float) -> Value:
    """Rounds up."""
    return unary("ceil", x)


@op(SIGNED, name="round")
def round_(x: Float) -> Value:
    """Rounds to the nearest whole number, and halves to the even one."""
    return unary("round", x)


@op(POSITIVE)
def reciprocal(x: Float) -> Value:
    """1 / x."""
    return div(scalar(1, x.dtype), x)


@op(POSITIVE)
def sqrt(x: Float) -> Value:
    """The square root."""
    return unary("sqrt", x)


@op(SIGNED)
def exp(x: Float) -> Value:
    """e to the power `x`."""
    return unary("exp", x)


@op(POSITIVE)
def log(x: Float) -> Value:
    """The natural logarithm."""
    return unary("log", x)


@op(SIGNED)
def sin(x: Float) -> Value:
    """The sine, of radians."""
    return unary("sin", x)


@op(SIGNED)
def cos(x: Float) -> Value:
    """The cosine, of radians."""
    return unary("cos", x)


@op(SIGNED)
def erf(x: Float) -> Value:
    """The error function."""
    return unary("erf", x)


@op(SIGNED, differentiable=False)
def is_nan(x: Float) -> Value:
    """Whether `x` is NaN."""
    return not_(equal(x, x))


@op(SIGNED, differentiable=False)
def is_inf(x: Float, *, detect_negative: bool = True, detect_positive: bool = True) -> Value:
    """Whether `x` is an infinity of a detected sign."""
    # Nothing equals NaN.
    low, high = (-math.inf if detect_negative else math.nan), (math.inf if detect_positive else math.nan)
    return or_(equal(x, scalar(low, x.dtype)), equal(x, scalar(high, x.dtype)))


def _divide_sizes(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    if not (at_most(0, a) and at_most(1, b)):
        raise Undecided
    return a // b


def _size_is_less(a: Dim, b: Dim) -> bool:
    if never_negative(b - a - 1) or never_negative(a - b):
        return never_negative(b - a - 1)
    raise Undecided


def _cast_sizes(node: Node, x: Any) -> Any:
    return np.frompyfunc(bool if node.out.dtype == "bool" else lambda n: n if isinstance(n, Size) else int(n), 1, 1)(x)


def _pow_gradient(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    zero = scalar(0, a.dtype)
    d_a = where(equal(b, zero), zero, mul(g, mul(b, power(a, plus(b, -1)))))
    return [d_a, where(equal(a, zero), zero, mul(g, mul(y, log(a))))]


def _extreme_gradient(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    share = where(equal(a, b), times(g, 0.5), g)
    return [only(equal(a, y), share), only(equal(b, y), share)]


def _remainder_gradient(g: Value, y: Value, a: Value, b: Value) -> list[Value]:
    return [g, mul(g, round_(div(sub(y, a), b)))]


def _flat(g: Value, y: Value, x: Value) -> list[None]:
    return [None]


define("add", lambda g, y, a, b: [g, g], operator.add)
define("sub", lambda g, y, a, b: [g, neg(g)], operator.sub)
define("mul", lambda g, y, a, b: [mul(g, b), mul(g, a)], operator.mul)
define("div", lambda g, y, a, b: [div(g, b), neg(mul(div(g, b), y))], _divide_sizes)
define("mod", _remainder_gradient, lambda a, b: fixed(a) % fixed(b))
define("fmod", _remainder_gradient)
define("pow", _pow_gradient)
define("max", _extreme_gradient, larger)
define("min", _extreme_gradient, smaller)
define("equal", on_sizes=lambda a, b: not _size_is_less(a, b) and not _size_is_less(b, a))
define("less", on_sizes=_size_is_less)
define("less_or_equal", on_sizes=lambda a, b: not _size_is_less(b, a))
define("where", lambda g, y, c, a, b: [None, only(c, g), only(not_(c), g)], lambda c, a, b: a if c else b)
define("cast", lambda g, y, x: [convert(g, x.dtype)])
define("neg", lambda g, y, x: [neg(g)], operator.neg)
define("abs", lambda g, y, x: [mul(g, sign(x))], lambda x: larger(x, -x))
define("sqrt", lambda g, y, x: [div(g, times(y, 2))])
define("exp", lambda g, y, x: [mul(g, y)])
define("log", lambda g, y, x: [div(g, x)])
define("sin", lambda g, y, x: [mul(g, cos(x))])
define("cos", lambda g, y, x: [neg(mul(g, sin(x)))])
define("erf", lambda g, y, x: [mul(g, times(exp(neg(mul(x, x))), 2 / math.sqrt(math.pi)))])
for _name in ("sign", "floor", "ceil", "round"):
    define(_name, _flat)
define("checked_index")
define("checked_mask")
ELEMENTWISE["cast"].on_sizes = _cast_sizes
