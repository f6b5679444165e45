"""Activation functions."""

from typing import Literal

from ..core.ir import Value, scalar
from .elementwise import (
    SIGNED,
    add,
    binary,
    convert,
    define,
    equal,
    less,
    mul,
    neg,
    only,
    plus,
    times,
    unary,
    where,
    widened,
)
from .record import Finite, Float, Number, op

activation = op(SIGNED, family="elementwise")


@activation
def tanh(x: Float) -> Value:
    """The hyperbolic tangent."""
    return unary("tanh", x)


@activation
def sigmoid(x: Float) -> Value:
    """1 / (1 + exp(−x))."""
    return unary("sigmoid", x)


@activation
def softplus(x: Float) -> Value:
    """log(1 + exp(x))."""
    return unary("softplus", x)


@activation
def relu(x: Number) -> Value:
    """max(x, 0)."""
    return unary("relu", x)


@activation
def leaky_relu(x: Float, *, alpha: Finite = 0.01) -> Value:
    """`x`, times `alpha` where it is negative."""
    return where(less(x, scalar(0, x.dtype)), convert(times(widened(x), alpha), x.dtype), x)


@activation
def gelu(x: Float, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    """`x` times the normal distribution function of `x`, or its approximation by tanh."""
    return unary("gelu" if approximate == "none" else "gelu_tanh", x)


@activation
def swish(x: Float, *, alpha: Finite = 1.0) -> Value:
    """x · sigmoid(alpha · x), also known as SiLU."""
    if alpha == 1:
        return unary("swish", x)
    wide = widened(x)
    gate = sigmoid(times(wide, alpha))
    return convert(mul(where(equal(gate, scalar(0, gate.dtype)), gate, wide), gate), x.dtype)  # −Inf gives 0, not NaN


define("tanh", lambda g, y, x: [mul(g, plus(neg(mul(y, y)), 1))])
define("sigmoid", lambda g, y, x: [mul(g, mul(y, sigmoid(neg(x))))])
define("softplus", lambda g, y, x: [mul(g, sigmoid(x))])
define("relu", lambda g, y, x: [only(less(scalar(0, x.dtype), x), g)])
define("gelu", lambda g, y, x: [binary("gelu_backward", x, g)])
define("gelu_tanh", lambda g, y, x: [binary("gelu_tanh_backward", x, g)])
define("swish", lambda g, y, x: [mul(g, add(sigmoid(x), mul(y, sigmoid(neg(x)))))])
define("gelu_backward")
define("gelu_tanh_backward")
