"""Ops that normalise groups of elements."""

from collections.abc import Sequence
from typing import Literal

from opserve.errors import Invalid

from ..core.ir import Node, Primitive, Value, scalar
from ..core.sizes import Dim, Shape, product, same, same_shape
from .elementwise import absolute, add, convert, div, equal, exp, mul, plus, sqrt, sub, where, widened
from .layout import MATRIX, broadcast_to, inverse, permute, swap, view_as, with_rank
from .record import Counts, Float, NotNegative, op
from .reductions import reduce
from .rules import axis_index, axis_indices, mismatch, require_broadcasts


def _norm_gradient(node: Node, grad: Value) -> Sequence[Value]:
    x, gain, _ = node.inputs
    row = (x.dtype, x.shape[-1:])
    return NORM_BACKWARD.emit([x, gain, grad], [(x.dtype, x.shape), row, row], **node.attrs)


def _softmax_gradient(node: Node, grad: Value) -> list[Value]:
    out, wide, last = widened(node.out), widened(grad), [grad.rank - 1]
    if node.attrs["log"]:
        return [convert(sub(wide, mul(exp(out), reduce("sum", wide, last))), grad.dtype)]
    return [convert(mul(out, sub(wide, reduce("sum", mul(wide, out), last))), grad.dtype)]


# All three work along the last axis. NORM takes (x, gain?, bias?), and leaves the mean in unless `centered`.
NORM = Primitive("layer_norm", _norm_gradient, lambda node: 8 * node.out.count)
NORM_BACKWARD = Primitive("layer_norm_backward", flops=lambda node: 16 * node.out.count)
SOFTMAX = Primitive("softmax", _softmax_gradient, lambda node: 16 * node.out.count)


def _aligned(name: str, value: Value | None, x: Value, channel: int) -> Value | None:
    """A gain or bias with as many axes as `x`."""
    if value is None:
        return None
    if value.rank == 1:
        if value.shape != (1,) and not same(value.shape[0], x.shape[channel]):
            raise mismatch(f"a {name} of one axis must be as long as axis {channel} of x", x=x, **{name: value})
        value = view_as(value, value.shape + (1,) * (x.rank - 1 - channel))
    require_broadcasts(name, value, x.shape)
    return with_rank(value, x.rank)


def _normalize(
    x: Value,
    gain: Value | None,
    bias: Value | None,
    axes: Sequence[Dim],
    epsilon: float,
    *,
    centered: bool,
    channels_first: bool = False,
) -> Value:
    if not axes:
        raise Invalid("axes must name at least one axis", "axes")
    inner = sorted(axis_indices(axes, x.rank))
    outer = [axis for axis in range(x.rank) if axis not in inner]
    if channels_first and x.rank < 2:
        raise mismatch("channels_first needs an axis 1", x=x)
    channel = 1 if channels_first else x.rank - 1
    gain, bias = _aligned("gain", gain, x, channel), _aligned("bias", bias, x, channel)
    moved = permute(x, outer + inner)
    group: Shape = moved.shape[len(outer) :]
    rows = view_as(moved, (*moved.shape[: len(outer)], product(group)))

    def along_row(value: Value | None) -> Value | None:
        return value and view_as(broadcast_to(view_as(value, [value.shape[a] for a in inner]), group), rows.shape[-1:])

    # The kernel applies a gain and bias that are the same for every row. Others follow as ops of their own.
    fused = all(value.shape[axis] == 1 for value in (gain, bias) if value for axis in outer)
    operands = [rows, along_row(gain), along_row(bias)] if fused else [widened(rows), None, None]
    out = NORM(operands, rows.dtype if fused else widened(rows).dtype, rows.shape, epsilon=epsilon, centered=centered)
    out = permute(view_as(out, moved.shape), inverse(outer + inner))
    if not fused:
        out = mul(out, widened(gain)) if gain else out
        out = add(out, widened(bias)) if bias else out
    return convert(out, x.dtype)


@op({"x": MATRIX, "gain": [1, 1, 2], "bias": [0, 0, 1]})
def layer_norm(
    x: Float,
    gain: Float | None = None,
    bias: Float | None = None,
    *,
    axes: Counts = [-1],
    epsilon: NotNegative = 1e-5,
    channels_first: bool = False,
) -> Value:
    """(x − mean) / √(variance + epsilon) over `axes`, times `gain`, plus `bias`. A gain or bias of one axis runs along
    axis 1 if `channels_first`, else along the last; other ranks broadcast. `epsilon: 0` is ND4J's op, where a constant
    group gives the bias."""
    return _normalize(x, gain, bias, axes, epsilon, centered=True, channels_first=channels_first)


@op({"x": MATRIX})
def standardize(x: Float, *, axes: Counts = [-1]) -> Value:
    """`layer_norm` with no gain, bias or epsilon."""
    return _normalize(x, None, None, axes, 0.0, centered=True)


@op({"x": MATRIX, "gain": [1, 1, 2]})
def rms_norm(x: Float, gain: Float | None = None, *, axes: Counts = [-1], epsilon: NotNegative = 1e-5) -> Value:
    """x / √(mean of x² + epsilon) over `axes`, times `gain`."""
    return _normalize(x, gain, None, axes, epsilon, centered=False)


def _per_channel(x: Value, **values: Value) -> list[Value]:
    """Each of them widened, along axis 1 of `x`."""
    if x.rank < 2:
        raise mismatch("x must be [batch, channels, ...]", x=x)
    for name, value in values.items():
        if not same_shape(value.shape, x.shape[1:2]):
            raise mismatch(f"{name} must hold one value for each channel, on axis 1 of x", x=x, **{name: value})
    return [view_as(widened(value), value.shape + (1,) * (x.rank - 2)) for value in values.values()]


@op({"x": MATRIX, "gain": [1, 1, 2], "bias": [0, 0, 1], "mean": [2, 3, 4], "variance": [1, 4, 9]})
def batch_norm(
    x: Float, gain: Float, bias: Float, mean: Float, variance: Float, *, epsilon: NotNegative = 1e-5
) -> Value:
    """(x − mean) / √(variance + epsilon), times `gain`, plus `bias`, all four along axis 1: batch normalisation with
    the statistics that training left."""
    gain, bias, mean, variance = _per_channel(x, gain=gain, bias=bias, mean=mean, variance=variance)
    factor = div(gain, sqrt(plus(variance, epsilon)))
    return convert(add(mul(widened(x), factor), sub(bias, mul(mean, factor))), x.dtype)


@op({"x": [MATRIX], "gain": [1, 2], "bias": [0, 1]})
def instance_norm(
    x: Float, gain: Float | None = None, bias: Float | None = None, *, epsilon: NotNegative = 1e-5
) -> Value:
    """`layer_norm` of each channel of each row of `x` [B,C,...], with a `gain` and `bias` [C]."""
    if x.rank < 3:
        raise mismatch("x must be [batch, channels] and at least one more axis", x=x)
    return _normalize(x, gain, bias, range(2, x.rank), epsilon, centered=True, channels_first=True)


@op({"x": [[3, 4]]})
def lp_normalization(x: Float, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    """`x` over its L1 or L2 norm along `axis`. A vector of zeros stays zeros."""
    wide = widened(x)
    total = reduce("sum", absolute(wide) if p == 1 else mul(wide, wide), [axis_index(axis, x.rank)])
    total = where(equal(total, scalar(0, wide.dtype)), scalar(1, wide.dtype), total)
    return convert(div(wide, total if p == 1 else sqrt(total)), x.dtype)


def _softmax(x: Value, axis: int, log: bool) -> Value:
    along = axis_index(axis, x.rank)
    rows = swap(x, along)
    return swap(SOFTMAX([rows], x.dtype, rows.shape, log=log), along)


@op({"x": MATRIX})
def softmax(x: Float, *, axis: int = -1) -> Value:
    """exp(x) over its sum along `axis`."""
    return _softmax(x, axis, log=False)


@op({"x": MATRIX})
def log_softmax(x: Float, *, axis: int = -1) -> Value:
    """The logarithm of `softmax`, without its underflow."""
    return _softmax(x, axis, log=True)
