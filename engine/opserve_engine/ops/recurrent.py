"""Ops that carry a state of a fixed size from each token to the next, where attention would keep every key."""

from typing import Literal

from ..core.ir import Node, Primitive, Value, scalar, sizes_constant
from ..core.sizes import Dim, at_most, fixed, product, same, same_shape, show
from .activations import swish
from .elementwise import add, convert, exp, mul, neg, only, sub, times, widened
from .indexing import gather, positions
from .layout import broadcast_to, concat, filled, flip, narrow, swap, view_as
from .norms import rms_norm
from .record import Finite, Float, Mask, Output, op
from .reductions import cum_sum, reduce, sum_to
from .rules import mismatch, replaced, require_rank

# Each thread keeps one head's state in scratch memory that the limits do not count.
MAX_HEAD_SIZE = 1024
_LENGTH_EPSILON = 1e-6


def _convolved(x: Value, taps: Value, swish: bool = False) -> Value:
    return CAUSAL_CONV([x, taps], x.dtype, x.shape, swish=swish)


def _after_zeros(x: Value, count: Dim) -> Value:
    return concat([filled(0, x.dtype, replaced(x.shape, 1, count)), x], axis=1)


def _conv_gradient(node: Node, grad: Value) -> list[Value]:
    x, taps = node.inputs
    (batch, length, channels), count = x.shape, taps.shape[0] - 1
    if node.attrs["swish"]:
        activation = swish(_convolved(x, taps)).node
        assert activation and activation.primitive.gradient
        grad = activation.primitive.gradient(activation, grad)[0] or grad
    unbiased = concat([narrow(taps, 0, 0, count), filled(0, x.dtype, (1, channels))], axis=0)
    seen = gather(_after_zeros(x, count), add(add(positions(length, 1), positions(count)), sizes_constant(1)), axis=1)
    d_filters = sum_to(mul(seen, view_as(grad, (batch, length, 1, channels))), (count, channels))
    return [flip(_convolved(flip(grad, 1), unbiased), 1), concat([d_filters, sum_to(grad, (1, channels))], axis=0)]


# (x [B, T, C], taps [K + 1, C]) -> [B, T, C], through `swish` if that is set. The last row of the taps is the bias.
CAUSAL_CONV = Primitive("causal_conv", _conv_gradient, lambda node: 2 * node.out.count * node.inputs[1].shape[0])


def _scan(
    q: Value, k: Value, v: Value, decay: Value, write: Value, erase: Value, state: Value | None
) -> tuple[Value, ...]:
    shapes = v.shape, v.shape, (v.shape[0], v.shape[2], k.shape[3], v.shape[3])
    return DELTA_RULE.emit([q, k, v, decay, write, erase, state], [(v.dtype, shape) for shape in shapes])


def _linear_scan(q: Value, k: Value, v: Value, decay: Value, state: Value | None) -> Value:
    """The rule without erasing, from the transpose of a state."""
    ones, zeros = (filled(number, v.dtype, decay.shape) for number in (1, 0))
    return _scan(q, k, v, decay, ones, zeros, state and swap(state))[0]


def _dot(a: Value, b: Value) -> Value:
    return view_as(reduce("sum", mul(a, b), [3]), a.shape[:3])


def _scaled(x: Value, factors: Value) -> Value:
    return mul(x, view_as(factors, (*factors.shape, 1)))


def _backwards(first: Value, second: Value) -> Value:
    """Two steps for each token, from the last token to the first."""
    batch, length, *rest = first.shape
    pairs = concat([view_as(flip(x, 1), (batch, length, 1, *rest)) for x in (first, second)], axis=2)
    return view_as(pairs, (batch, 2 * length, *rest))


def _forwards(steps: Value, which: int) -> Value:
    return flip(narrow(steps, 1, which, steps.shape[1] // 2, 2), 1)


def _delta_gradient(node: Node, grad: Value | None, _: Value | None, grad_state: Value | None) -> list[Value | None]:
    """The state's gradient follows the same rule backwards: a token writes `grad` under its query, and then erases
    under its key. So this is four more scans, and never holds a state for each token."""
    q, k, v, decay, write, erase, state = node.inputs
    out, recalled, last_state = node.outputs
    (batch, length, key_heads, depth), heads = k.shape, v.shape[2]
    grad = grad or filled(0, out.dtype, out.shape)
    grouped = (batch, length, key_heads, heads // key_heads if key_heads else 1, depth)
    by_group = replaced(grouped, 3, 1)
    queries, keys = (view_as(broadcast_to(view_as(x, by_group), grouped), (*v.shape[:3], depth)) for x in (q, k))
    ones, zeros = (filled(number, v.dtype, decay.shape) for number in (1, 0))
    decays = concat([decay, filled(0, v.dtype, (batch, 1, heads))], axis=1)
    back_decay, back_keys = _backwards(narrow(decays, 1, 1, length), zeros), _backwards(queries, keys)

    back_values, back_rates = _backwards(grad, grad), (_backwards(ones, zeros), _backwards(zeros, erase))
    _, back_recalled, d_state = _scan(back_keys, back_keys, back_values, back_decay, *back_rates, grad_state)
    d_change, change = _forwards(back_recalled, 1), sub(_scaled(v, write), _scaled(recalled, erase))
    d_v, d_recalled = _scaled(d_change, write), _scaled(d_change, neg(erase))

    d_q = _linear_scan(grad, change, keys, decay, state)
    as_writer = _linear_scan(
        _backwards(change, change), _backwards(grad, d_recalled), back_keys, back_decay, grad_state
    )
    as_reader = sub(_linear_scan(d_recalled, change, keys, decay, state), _scaled(keys, _dot(change, d_recalled)))
    d_k = add(_forwards(as_writer, 0), as_reader)

    # A decay scales all that is read from its token on, but for what is written from there on.
    d_decay = cum_sum(sub(_dot(grad, out), _dot(d_v, v)), axis=1, reverse=True)
    if grad_state:
        d_decay = add(d_decay, view_as(reduce("sum", mul(grad_state, last_state), [2, 3]), (batch, 1, heads)))
    d_q, d_k = (view_as(sum_to(view_as(x, grouped), by_group), k.shape) for x in (d_q, d_k))
    d_state = mul(d_state, view_as(exp(narrow(decays, 1, 0, 1)), (batch, heads, 1, 1)))
    return [d_q, d_k, d_v, d_decay, _dot(d_change, v), neg(_dot(d_change, recalled)), d_state]


def _delta_flops(node: Node) -> Dim:
    count: Dim = product(node.out.shape[:-1]) * (node.inputs[0].shape[-1] + 16) * (node.out.shape[-1] + 16) * 6
    return count


# (q, k [B, T, Hk, D], v [B, T, H, Dv], decay, write, erase [B, T, H], state? [B, H, D, Dv]) -> out, recalled, state
# For each token: S *= exp(decay); recalled = k·S; S += k ⊗ (write · v − erase · recalled); out = q·S.
# A backend makes only the results that are used.
DELTA_RULE = Primitive("gated_delta_rule", _delta_gradient, _delta_flops)
RECURRENT = CAUSAL_CONV, DELTA_RULE


def token_inputs(node: Node) -> list[Value]:
    """Those of a recurrent node that have rows and tokens. They come first, and one more follows."""
    return list(node.inputs[:-1])


def _masked(mask: Value | None, x: Value) -> Value:
    if mask is None:
        return x
    if not same_shape(mask.shape, x.shape[:2]):
        raise mismatch(f"mask must be {show(x.shape[:2])}", mask=mask)
    return only(view_as(convert(mask, "bool"), x.shape[:2] + (1,) * (x.rank - 2)), x)


@op({"x": [[[1], [2], [3]]], "filters": [[10, 1]]})
def causal_conv(
    x: Float,
    filters: Float,
    bias: Float | None = None,
    mask: Mask | None = None,
    *,
    activation: Literal["none", "swish"] = "none",
) -> Value:
    """Convolves each channel of `x` [B,T,C] with its own row of `filters` [C,K], over a token and the K − 1 before it:
    out[t] = activation(Σ filters[j] · x[t − K + 1 + j] + `bias`). Tokens before the first, and those where `mask` [B,T]
    is 0, count as zeros."""
    require_rank("[B, T, C]", 3, x=x)
    channels = x.shape[2]
    if filters.rank != 2 or not same(filters.shape[0], channels):
        raise mismatch("filters must be [C, K], with a row for each channel of x", x=x, filters=filters)
    if bias and not same_shape(bias.shape, (channels,)):
        raise mismatch("bias must hold one value for each channel", x=x, bias=bias)
    last = view_as(bias, (1, channels)) if bias else filled(0, x.dtype, (1, channels))
    taps = widened(concat([swap(filters), last], axis=0))
    return convert(_convolved(_masked(mask, widened(x)), taps, activation == "swish"), x.dtype)


@op(
    {
        "q": [[[[1]], [[1]]]],
        "k": [[[[1]], [[1]]]],
        "v": [[[[4]], [[8]]]],
        "decay": [[[0], [0]]],
        "beta": [[[1], [0.5]]],
    },
    last_state=Output(when="with_state"),
)
def gated_delta_rule(
    q: Float,
    k: Float,
    v: Float,
    decay: Float,
    beta: Float,
    state: Float | None = None,
    mask: Mask | None = None,
    *,
    scale: Finite | None = None,
    normalize: bool = False,
    with_state: bool = False,
) -> tuple[Value, ...]:
    """Gated DeltaNet's linear attention, for q and k [B,T,Hk,D], v [B,T,H,Dv], and `decay` and `beta` [B,T,H].
    Neighbouring heads of v share a head of q and k. Each has a matrix S, which starts as `state` [B,H,D,Dv] or zeros.
    For each token in turn, S ← exp(decay) · S, then S ← S + beta · k ⊗ (v − k·S), and out = scale · q·S. `scale` is
    1/√D by default. `normalize` first divides q and k by √(Σx² + 1e-6). A token where `mask` [B,T] is 0 leaves S as it
    is, and gives zeros. `last_state` is S after the last token."""
    require_rank("[B, T, H, D]", 4, q=q, k=k, v=v)
    (batch, length, key_heads, depth), (heads, value_depth) = k.shape, v.shape[2:]
    if not same_shape(q.shape, k.shape):
        raise mismatch("q and k must have the same shape", q=q, k=k)
    if not same_shape(v.shape[:2], (batch, length)):
        raise mismatch("k and v must have the same batch size and length", k=k, v=v)
    if heads != key_heads and not (at_most(1, key_heads) and same(heads // key_heads * key_heads, heads)):
        raise mismatch("the heads of v must be a multiple of those of k", k=k, v=v)
    if not (at_most(depth, MAX_HEAD_SIZE) and at_most(value_depth, MAX_HEAD_SIZE)):
        raise mismatch(f"a head may have at most {MAX_HEAD_SIZE} features", k=k, v=v)
    for name, value in (("decay", decay), ("beta", beta)):
        if not same_shape(value.shape, v.shape[:3]):
            raise mismatch(f"{name} must be {show(v.shape[:3])}", **{name: value})
    if state and not same_shape(state.shape, (batch, heads, depth, value_depth)):
        raise mismatch(f"state must be {show((batch, heads, depth, value_depth))}", state=state)

    features = max(fixed(depth), 1)
    scale = features**-0.5 if scale is None else scale

    def prepared(x: Value, factor: float) -> Value:
        if not normalize:
            return times(x, factor)
        gain = mul(filled(1, x.dtype, (depth,)), scalar(factor * features**-0.5, x.dtype))
        return rms_norm(x, gain, epsilon=_LENGTH_EPSILON / features)

    given = prepared(widened(q), scale), prepared(widened(k), 1), widened(v), widened(decay), widened(beta)
    queries, keys, values, decays, rates = (_masked(mask, x) for x in given)
    out, _, last_state = _scan(queries, keys, values, decays, rates, rates, state and widened(state))
    return tuple(convert(x, v.dtype) for x in ((out, last_state) if with_state else (out,)))
