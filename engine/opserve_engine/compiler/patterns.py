"""Recognises layer norm, GELU and attention where a graph spells them out, as exported models do."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

from opserve.errors import Invalid

from ..core.ir import Node, Value, scalar
from ..core.sizes import Shape
from ..core.tensors import FLOATS
from ..ops.activations import gelu, swish
from ..ops.attention import attention
from ..ops.elementwise import ELEMENTWISE, add, and_, convert, less, not_, only, or_, where
from ..ops.layout import broadcast_to, concat, filled, swap, view_as, with_rank
from ..ops.norms import NORM, SOFTMAX, layer_norm, rms_norm
from ..ops.products import MATMUL
from ..ops.reductions import REDUCE, reduce
from ..ops.rules import broadcast_shape
from .matching import MAX_CHAIN, either_order, factors, near, number, operands, scaled, unexpanded
from .rewrite import Uses, rewrite

# No real score moves a number below this, so such a number has no weight beside any that is above it.
FAINT = -1e30


def recognize(results: Sequence[Value], skips_padding: bool = False) -> list[Value]:
    return rewrite(results, _norm, _gain_and_bias, _activation, partial(_attention, skips_padding=skips_padding))


def _mean(value: Value) -> Node | None:
    node = value.made_by(REDUCE)
    return node if node and node.attrs["kind"] == "mean" else None


def _norm(node: Node, uses: Uses) -> Value | None:
    """d / √(mean(d·d) + ε), which is layer norm when d is x − mean(x), and else RMS norm."""
    quotients = [operands(node.out, "div")] + [
        (d, pair[1]) for d, r in either_order(node.out, "mul") if (pair := operands(r, "div")) and number(pair[0]) == 1
    ]
    for d, deviation in filter(None, quotients):
        for root in operands(deviation, "sqrt"):
            for variance, term in either_order(root, "add"):
                mean, epsilon = _mean(variance), number(term)
                if not (mean and epsilon and 0 < epsilon < math.inf and d.shape == node.out.shape):
                    continue
                if operands(mean.inputs[0], "mul") != (d, d):
                    continue
                axes = list(mean.attrs["axes"])
                x, center = operands(d, "sub") or (d, d)
                first = _mean(center)
                if first and first.inputs[0] is x and list(first.attrs["axes"]) == axes:
                    return layer_norm(x, axes=axes, epsilon=epsilon)
                return rms_norm(d, axes=axes, epsilon=epsilon)
    return None


def as_row(value: Value, of: Value) -> Value | None:
    """`value` as a vector, if it runs along the last axis of `of` and is the same for every row."""
    along = value.rank and value.shape[-1] == of.shape[-1] and all(dim == 1 for dim in value.shape[:-1])
    return view_as(value, value.shape[-1:]) if along else None


def _gain_and_bias(node: Node, uses: Uses) -> Value | None:
    for slot, name in ((1, "mul"), (2, "add")):
        for normed, other in either_order(node.out, name):
            norm = normed.made_by(NORM)
            if not norm or uses[normed] > 1 or any(norm.inputs[slot:]) or normed.shape != node.out.shape:
                continue
            if row := as_row(other, normed):
                return norm.with_inputs([row if at == slot else value for at, value in enumerate(norm.inputs)]).out
    return None


def _activation(node: Node, uses: Uses) -> Value | None:
    """x · ½ · (1 + erf(x/√2)), its tanh approximation, and x · sigmoid(x), multiplied in any order."""
    if node.primitive is not ELEMENTWISE["mul"] or node.out.dtype not in FLOATS:
        return None
    dtype = node.out.dtype
    factor, rest = factors(node.out, depth=2)
    if len(rest) != 2:
        return None
    for x, gate in (rest, rest[::-1]):
        if x.shape != node.out.shape:
            continue
        if factor == 1 and operands(gate, "sigmoid") == (x,):
            return swish(x)
        for curve, one in either_order(gate, "add") if factor == 0.5 else ():
            for argument in operands(curve, "erf") if number(one) == 1 else ():
                if _is_multiple(argument, math.sqrt(0.5), [x]):
                    return gelu(x)
            for argument in operands(curve, "tanh") if number(one) == 1 else ():
                slope, inner = scaled(argument)
                cubic = any(a is x and _is_multiple(b, 0.044715, [x] * 3) for a, b in either_order(inner, "add"))
                if cubic and near(slope, math.sqrt(2 / math.pi), dtype):
                    return gelu(x, approximate="tanh")
    return None


def _is_multiple(value: Value, wanted: float, of: list[Value]) -> bool:
    factor, rest = factors(value, depth=len(of))
    return near(factor, wanted, value.dtype) and Counter(rest) == Counter(of)


def _attention(node: Node, uses: Uses, skips_padding: bool) -> Value | None:
    """softmax(scale · q·kᵀ, masked or biased) · v."""
    if node.primitive is not MATMUL or node.out.rank > 4:
        return None
    weights, v = node.inputs
    softmax = _without_nan_guard(weights).made_by(SOFTMAX)
    if not softmax or softmax.attrs["log"] or uses[weights] > 1:
        return None
    unmasked, mask, bias, kept = _without_masks(softmax.inputs[0])
    if skips_padding and any(x and x.shape[-2:-1] not in ((), (1,)) for x in (mask, bias, kept)):
        # A query with all of its scores replaced would weigh the padding too, so here they are only lowered.
        unmasked, mask, bias, kept = _without_masks(softmax.inputs[0], only_lowers=True)
    scale, scores = scaled(unmasked)
    product = scores.made_by(MATMUL)
    if not product or not _alike(scores.shape, weights.shape):
        return None
    (q_scale, q), (k_scale, k) = scaled(product.inputs[0]), scaled(product.inputs[1])
    q = with_rank(q, 4)
    k, v = (broadcast_to(with_rank(x, 4), q.shape[:2] + x.shape[-2:]) for x in (swap(k), v))
    try:
        if kept and bias:
            q, k, v, mask, bias = _without_replaced_scores(q, k, v, mask, with_rank(bias, 4), with_rank(kept, 4))
        return attention(q, k, v, mask=mask, bias=bias, scale=scale * q_scale * k_scale)[0]
    except Invalid:
        return None


def _without_replaced_scores(
    q: Value, k: Value, v: Value, mask: Value | None, bias: Value, kept: Value
) -> tuple[Value, Value, Value, Value, Value]:
    """Operands whose score is the bias alone where `kept` is false, so that neither a NaN nor a gradient passes there.

    Hiding those keys is not enough: a query with nothing but faint scores weighs them too. It sees them as zeros.
    """

    def allowed(pairs: Value) -> Value:
        return and_(pairs, mask) if mask else pairs

    def for_any_key(pairs: Value) -> Value:
        return convert(reduce("sum", convert(pairs, "int32"), [3]), "bool")

    strong = not_(less(bias, scalar(FAINT, bias.dtype)))
    weighed = or_(strong, not_(for_any_key(allowed(strong))))
    q = only(for_any_key(kept), q)
    if kept.shape[2] == 1:
        return q, only(swap(kept), k), v, allowed(or_(kept, weighed)), bias

    # One query may keep a key that another replaces, so each key comes twice: as it is, and as zeros.
    def side_by_side(a: Value, b: Value) -> Value:
        shape = (*broadcast_shape(a=a, b=b)[:3], k.shape[2])
        return concat([broadcast_to(a, shape), broadcast_to(b, shape)], axis=3)

    keys, values = concat([k, filled(0, k.dtype, k.shape)], axis=2), concat([v, v], axis=2)
    return q, keys, values, side_by_side(allowed(kept), allowed(and_(not_(kept), weighed))), side_by_side(bias, bias)


def _alike(scores: Shape, weights: Shape) -> bool:
    """Whether masking left the shape as it was, though a mask may spell a size differently."""
    pairs = zip(scores, weights, strict=False)
    return len(scores) == len(weights) and all((a == 1) == (b == 1) for a, b in pairs)


def _without_nan_guard(weights: Value) -> Value:
    """PyTorch zeroes the NaN that softmax gives a query with no visible key. Attention gives it zeros anyway."""
    condition, zero, plain = operands(weights, "where") or (weights, weights, weights)
    is_number, false = operands(condition, "equal") or (weights, weights)
    guarded = number(zero) == 0 and number(false) == 0 and operands(is_number, "equal") == (plain, plain)
    return plain if guarded else weights


def _holds_product(value: Value, depth: int = 3) -> bool:
    if scaled(value)[1].made_by(MATMUL):
        return True
    parts = operands(value, "add") or operands(value, "where")[1:]
    return depth > 0 and any(_holds_product(part, depth - 1) for part in parts)


def _without_masks(scores: Value, only_lowers: bool = False) -> tuple[Value, Value | None, Value | None, Value | None]:
    """The bare scores, the mask and the bias that were applied to them, and where no faint number took their place."""
    mask = bias = kept = None
    for _ in range(MAX_CHAIN):
        keep = None
        if added := next((pair for pair in either_order(scores, "add") if _holds_product(pair[0])), None):
            scores, term = added[0], unexpanded(added[1])
        elif (choice := _choice(scores)) and choice[2] < FAINT:
            keep, scores = unexpanded(choice[0]), choice[1]
            term = where(keep, scalar(0, scores.dtype), scalar(choice[2], scores.dtype))
            keep = None if only_lowers else keep
        else:
            break
        # The last step comes first here, so a term counts only where the steps after it have `kept` the score.
        if (choice := _choice(term)) and number(choice[1]) == 0 and choice[2] == -math.inf:
            shown = or_(choice[0], not_(kept)) if kept else choice[0]
            mask = and_(mask, shown) if mask else shown
        else:
            term = only(kept, term) if kept else term
            bias = add(bias, term) if bias else term
            kept = and_(kept, keep) if kept and keep else kept or keep
    return scores, mask, bias, kept


def _choice(value: Value) -> tuple[Value, Value, float] | None:
    """`value` as (keep, kept, low): `kept` where `keep` holds, and a negative number elsewhere."""
    if not (parts := operands(value, "where")):
        return None
    condition, a, b = parts
    if (low := number(b)) and low < 0:
        return condition, a, low
    if (low := number(a)) and low < 0:
        return not_(condition), b, low
    return None
