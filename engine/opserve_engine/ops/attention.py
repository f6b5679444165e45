"""Attention, and the position encoding that goes with it."""

from typing import Annotated, Literal

from pydantic import Field

from opserve.errors import Invalid

from ..core.ir import Node, Primitive, Value
from ..core.sizes import Dim, at_most, product, same, same_shape
from ..core.tensors import HALVES, INTEGERS
from .elementwise import add, convert, mul, sub, widened
from .indexing import gather
from .layout import broadcast_to, concat, filled, narrow, swap, view_as, with_rank
from .record import Finite, Float, Index, NotNegative, Output, Takes, op
from .reductions import reduce
from .rules import common_shape, mismatch, require_broadcasts, require_rank

KeepMask = Annotated[
    Value, Takes("mask", INTEGERS | {"bool"}, "bool or integer (numbers to add to the scores go in bias)", shared=False)
]
Window = Annotated[list[Annotated[int, Field(ge=-1, le=1 << 56)]], Field(min_length=2, max_length=2)]

# Each thread keeps a few hundred rows of a head's features in scratch memory that the limits do not count.
MAX_HEAD_SIZE = 16384


def _gradient(node: Node, grad: Value | None, grad_weights: Value | None, _: None) -> list[Value | None]:
    q, k, v, *_masks, bias = node.inputs
    out, weights, statistics = node.outputs
    grad = grad or filled(0, out.dtype, out.shape)
    through_weights = grad_weights and reduce("sum", mul(widened(grad_weights), widened(weights)), [3])
    # A bias that is the same for every query gets its gradient summed in the kernel, so memory stays linear.
    scores = (*q.shape[:2], 1 if bias and bias.shape[2] == 1 else q.shape[2], k.shape[2])
    d_q, d_k, d_v, d_bias = ATTENTION_BACKWARD.emit(
        [*node.inputs, out, statistics, grad, grad_weights, through_weights],
        [(q.dtype, shape) for shape in (q.shape, k.shape, v.shape, scores)],
        **node.attrs,
    )
    return [d_q, d_k, d_v, None, None, None, d_bias]


def _flops(node: Node) -> Dim:
    q, k, v = node.inputs[:3]
    count: Dim = product(q.shape[:3]) * k.shape[2] * (2 * (q.shape[3] + v.shape[3]) + 1)
    return count


# (q, k, v, mask?, key_mask?, key_lengths?, bias?) -> out, weights, statistics. q, k and v are [B, H, T, D] with one B;
# the masks (bool) and the bias have four axes and broadcast to the scores. A backend makes only the results that are
# used. `statistics` is each query's log-sum-exp in two parts, its largest score and 1 / the sum of exponentials,
# because adding them would lose the sum beside a bias of the lowest float.
ATTENTION = Primitive("attention", _gradient, _flops)
# (the same, out, statistics, grad, grad_weights?, each query's sum of weights × grad_weights?) -> d_q, d_k, d_v, d_bias
ATTENTION_BACKWARD = Primitive("attention_backward", flops=lambda node: 3 * _flops(node))


def common_batch(**values: Value) -> Dim:
    batch = common_shape(*(value.shape[:1] for value in values.values()))
    if batch is None:
        raise mismatch("the batch sizes must be equal or 1", **values)
    return batch[0]


def _with_one_head(name: str, x: Value, most_axes: int) -> Value:
    if x.rank > most_axes:
        raise mismatch(f"{name} may have no more axes than q, which has {most_axes}", **{name: x})
    batch, *rest = with_rank(x, 3).shape
    return view_as(x, (batch, 1, *rest))


@op(
    {"q": [[[[1, 0], [0, 1]]]], "k": [[[[1, 0], [0, 1]]]], "v": [[[[1, 2], [3, 4]]]], "causal": True},
    weights=Output(when="with_weights"),
)
def attention(
    q: Float,
    k: Float,
    v: Float,
    mask: KeepMask | None = None,
    key_mask: KeepMask | None = None,
    key_lengths: Index | None = None,
    bias: Float | None = None,
    *,
    scale: Finite | None = None,
    causal: bool = False,
    align: Literal["top_left", "bottom_right"] = "top_left",
    window: Window = [-1, -1],
    softcap: NotNegative | None = None,
    layout: Literal["bhtd", "bthd"] = "bhtd",
    with_weights: bool = False,
) -> tuple[Value, ...]:
    """softmax(softcap(scale · q·k) + bias) · v, for q [B,H,Tq,D], k [B,Hk,Tk,D] and v [B,Hk,Tk,Dv], or with heads
    after time if `layout` is "bthd". `scale` is 1/√D by default. Neighbouring query heads share a key head, and a batch
    of 1 broadcasts. Query i sees key j only if all of these allow it: `mask` (broadcast to [B,H,Tq,Tk]) and `key_mask`
    ([B,Tk]), where 0 hides; j < `key_lengths[b]`; `bias`, which hides only where it is −Inf; `causal` (j ≤ p); and
    `window` (p − left ≤ j ≤ p + right, where −1 is no bound). The position p is i, or with `align: "bottom_right"`
    i + (the row's key length, else Tk) − Tq. A query with no visible key gives zeros, and a NaN or Inf at a hidden key
    or value changes nothing. `weights` is [B,H,Tq,Tk]. With one head, q, k and v may be [B,T,D]; then H is left out of
    `mask`, `bias` and the results too. With one row as well they may be [T,D], and so may B be left out."""
    require_rank(f"[{', '.join(layout.upper())}], [B, T, D] or [T, D]", 2, 3, 4, q=q)
    if not q.rank == k.rank == v.rank:
        raise mismatch("q, k and v must have the same number of axes", q=q, k=k, v=v)
    if q.rank < 4:
        mask, bias = (x and _with_one_head(name, x, q.rank) for name, x in (("mask", mask), ("bias", bias)))
        queries, keys, values = (_with_one_head("q", x, q.rank) for x in (q, k, v))
    else:
        queries, keys, values = (swap(x, 1, 2) if layout == "bthd" else x for x in (q, k, v))
    if q.rank == 2:
        key_mask = key_mask and with_rank(key_mask, max(key_mask.rank, 2))
        key_lengths = key_lengths and with_rank(key_lengths, max(key_lengths.rank, 1))
    (_, heads, query_count, depth), (_, key_heads, key_count, _) = queries.shape, keys.shape
    if not same(depth, keys.shape[3]):
        raise mismatch("q and k must have the same last size", q=q, k=k)
    if not same_shape(keys.shape[1:3], values.shape[1:3]):
        raise mismatch("k and v must have the same heads and length", k=k, v=v)
    if heads != key_heads and not (at_most(1, key_heads) and same(heads // key_heads * key_heads, heads)):
        raise mismatch("the query heads must be a multiple of the key heads", q=q, k=k)
    if not (at_most(depth, MAX_HEAD_SIZE) and at_most(values.shape[3], MAX_HEAD_SIZE)):
        raise mismatch(f"a head may have at most {MAX_HEAD_SIZE} features", q=q, v=v)

    batched = {"q": q, "k": k, "v": v} if q.rank > 2 else {"q": with_rank(q, 3)}
    if key_mask:
        if key_mask.rank != 2 or not same(key_mask.shape[1], key_count):
            raise mismatch(f"key_mask must be [B, {key_count}]", key_mask=key_mask)
        batched["key_mask"] = key_mask
    if key_lengths:
        require_rank("[B]", 1, key_lengths=key_lengths)
        batched["key_lengths"] = key_lengths
    pairwise = {name: value for name, value in (("mask", mask), ("bias", bias)) if value}
    batch = common_batch(**batched, **{name: value for name, value in pairwise.items() if value.rank == 4})
    if q.rank == 2 and not same(batch, 1):
        raise mismatch("a q of two axes is one row, so no mask may have a batch", **batched)
    scores = (batch, heads, query_count, key_count)
    for name, value in pairwise.items():
        require_broadcasts(name, value, scores)

    out, weights, _ = ATTENTION.emit(
        [
            *(broadcast_to(x, (batch, *x.shape[1:])) for x in (queries, keys, values)),
            mask and with_rank(convert(mask, "bool"), 4),
            key_mask and view_as(convert(key_mask, "bool"), (key_mask.shape[0], 1, 1, key_count)),
            key_lengths and broadcast_to(convert(key_lengths, "int64"), (batch,)),
            bias and with_rank(bias, 4),
        ],
        [
            (q.dtype, (*scores[:3], values.shape[3])),
            (q.dtype, scores),
            ("float32" if q.dtype in HALVES else q.dtype, (*scores[:3], 2)),
        ],
        scale=scale,
        softcap=softcap or 0.0,
        left=window[0],
        right=0 if causal else window[1],
        bottom_right=align == "bottom_right",
    )
    if q.rank < 4:
        out, weights = (view_as(x, (batch, *x.shape[2:])[-q.rank :]) for x in (out, weights))
    elif layout == "bthd":
        out = swap(out, 1, 2)
    return (out, weights) if with_weights else (out,)


@op({"x": [[[[1, 2], [3, 4]]]], "cos_cache": [[1], [0.6]], "sin_cache": [[0], [0.8]], "position_ids": [[0, 1]]})
def rotary_embedding(
    x: Float,
    cos_cache: Float,
    sin_cache: Float,
    position_ids: Index | None = None,
    *,
    interleaved: bool = False,
    num_heads: Annotated[int, Field(ge=0)] = 0,
    rotary_embedding_dim: Annotated[int, Field(ge=0)] = 0,
) -> Value:
    """Rotates pairs of features by their position's angles. `x` is [B,H,T,D], or [B,T,H·D] with `num_heads`. The first
    R = `rotary_embedding_dim` features turn, by default all: neighbours if `interleaved`, else the two halves. The
    caches are [B,T,R/2], or [positions,R/2] with `position_ids` [B,T]."""
    require_rank("[B, H, T, D] or [B, T, H·D]", 3, 4, x=x)
    if x.rank == 3 and not (num_heads and same(x.shape[2] // num_heads * num_heads, x.shape[2])):
        raise mismatch(f"an x of three axes needs a num_heads that divides its last size, not {num_heads}", x=x)
    wide = widened(x)
    heads = swap(wide, 1, 2) if x.rank == 4 else view_as(wide, (*x.shape[:2], num_heads, x.shape[2] // num_heads))
    depth = heads.shape[3]
    turned = rotary_embedding_dim or depth
    half = turned // 2
    if not (same(2 * half, turned) and at_most(turned, depth)):
        raise Invalid(f"the turned features must be an even number up to {depth}, but are {turned}", "x")
    if position_ids:
        require_rank("[B, T]", 2, position_ids=position_ids)
        require_broadcasts("position_ids", position_ids, heads.shape[:2])

    def angles(name: str, cache: Value) -> Value:
        if cache.rank != (2 if position_ids else 3) or not same(cache.shape[-1], half):
            raise mismatch(f"{name} must be [{'positions' if position_ids else 'B, T'}, {half}]", **{name: cache})
        cache = gather(cache, position_ids) if position_ids else cache
        require_broadcasts(name, cache, (*heads.shape[:2], half))
        return view_as(widened(cache), (*cache.shape[:2], 1, half))

    cos, sin = angles("cos_cache", cos_cache), angles("sin_cache", sin_cache)
    step = 2 if interleaved else 1
    first, second = narrow(heads, 3, 0, half, step), narrow(heads, 3, 1 if interleaved else half, half, step)
    parts = [sub(mul(cos, first), mul(sin, second)), add(mul(sin, first), mul(cos, second))]
    if interleaved:
        pairs = concat([view_as(part, (*part.shape, 1)) for part in parts], axis=4)
        parts = [view_as(pairs, (*heads.shape[:3], turned))]
    if turned != depth:
        parts.append(narrow(heads, 3, turned, depth - turned))
    out = concat(parts, axis=3)
    return convert(swap(out, 1, 2) if x.rank == 4 else view_as(out, x.shape), x.dtype)
