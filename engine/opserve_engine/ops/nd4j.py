"""ND4J's sequence ops, whose features come before time: views around attention and matrix products."""

from ..core.ir import Value
from ..core.sizes import larger, same, same_shape
from ..core.tensors import DTypeName
from .attention import attention, common_batch
from .elementwise import checked_mask, convert, less, widened
from .indexing import positions
from .layout import swap, view_as
from .products import matmul
from .record import Count, Float, Free, Index, Output, largest_element, op
from .rules import mismatch, require_rank, require_sizes

SEQUENCES = {"queries": [[[1, 0], [0, 1]]], "keys": [[[1, 0, 1], [0, 1, 1]]], "values": [[[1, 2, 3], [4, 5, 6]]]}
PROJECTION = [[[1, 0]], [[0, 1]]]


def _check_sequences(queries: Value, keys: Value, values: Value, mask: Value | None) -> None:
    if not same(keys.shape[-1], values.shape[-1]):
        raise mismatch("keys and values must be equally long", keys=keys, values=values)
    if mask and (mask.rank != 2 or not same(mask.shape[1], keys.shape[-1])):
        raise mismatch(f"mask must be [B, {keys.shape[-1]}]", mask=mask)
    common_batch(queries=queries, keys=keys, values=values, **({"mask": mask} if mask else {}))


def _attend(q: Value, k: Value, v: Value, mask: Value | None, scaled: bool) -> tuple[Value, Value]:
    """Attention on [B, H, T, F], with ND4J's mask and its layout of the weights."""
    out, weights = attention(
        q, k, v, key_mask=mask and checked_mask(mask), scale=None if scaled else 1.0, with_weights=True
    )
    return out, swap(weights)


@op(SEQUENCES | {"mask": [[1, 1, 0]]}, weights=Output(when="with_weights"))
def dot_product_attention(
    queries: Float,
    keys: Float,
    values: Float,
    mask: Free | None = None,
    *,
    scaled: bool = True,
    with_weights: bool = False,
) -> tuple[Value, ...]:
    """Attention of queries [B,(H),F,Tq] over keys [B,(H),F,Tk] and values [B,(H),Fv,Tk], giving [B,(H),Fv,Tq] and
    `weights` [B,(H),Tk,Tq]. Scores are divided by √F if `scaled`. `mask` is [B,Tk] in any dtype: 1 keeps a key, 0 drops
    it, and any other value is an error."""
    require_rank("[B, F, T] or [B, H, F, T]", 3, 4, queries=queries)
    if not same_shape(queries.shape[1:-1], keys.shape[1:-1]):
        raise mismatch("queries and keys must have the same heads and features", queries=queries, keys=keys)
    if values.rank != keys.rank or not same_shape(keys.shape[1:-2], values.shape[1:-2]):
        raise mismatch("keys and values must have the same rank and heads", keys=keys, values=values)
    _check_sequences(queries, keys, values, mask)
    one_head = queries.rank == 3
    q, k, v = (swap(view_as(x, (x.shape[0], 1, *x.shape[1:])) if one_head else x) for x in (queries, keys, values))
    out, weights = _attend(q, k, v, mask, scaled)
    results = (swap(out), weights) if with_weights else (swap(out),)
    return tuple(view_as(x, (x.shape[0], *x.shape[2:])) if one_head else x for x in results)


def _check_projection(**pair: Value) -> None:
    (sequence, x), (matrix, weights) = pair.items()
    require_rank("[B, F, T]", 3, **{sequence: x})
    require_rank("[H, P, F]", 3, **{matrix: weights})
    if not same(x.shape[1], weights.shape[2]):
        raise mismatch("the feature sizes must match", **pair)


def _stacked(weights: Value) -> Value:
    heads, width, features = weights.shape
    return view_as(weights, (heads * width, features))


@op({"x": SEQUENCES["keys"], "weights": PROJECTION})
def multi_head_project(x: Float, weights: Float) -> Value:
    """Projects x [B,F,T] with weights [H,P,F] to [B,H,P,T]."""
    _check_projection(x=x, weights=weights)
    return view_as(matmul(_stacked(weights), x), (x.shape[0], *weights.shape[:2], x.shape[2]))


@op(
    SEQUENCES | {"wq": PROJECTION, "wk": PROJECTION, "wv": PROJECTION, "wo": [[1, 0], [0, 1]]},
    weights=Output(when="with_weights"),
)
def multi_head_dot_product_attention(
    queries: Float,
    keys: Float,
    values: Float,
    wq: Float,
    wk: Float,
    wv: Float,
    wo: Float,
    mask: Free | None = None,
    *,
    scaled: bool = True,
    with_weights: bool = False,
) -> tuple[Value, ...]:
    """Projects queries, keys and values ([B,F,T]) with wq, wk ([H,P,F]) and wv ([H,Pv,F]), attends as
    `dot_product_attention` does, joins the heads as row h·Pv + p, and applies wo [H·Pv,O]. Gives [B,O,Tq] and `weights`
    [B,H,Tk,Tq]."""
    _check_projection(queries=queries, wq=wq)
    _check_projection(keys=keys, wk=wk)
    _check_projection(values=values, wv=wv)
    _check_sequences(queries, keys, values, mask)
    if not same_shape(wq.shape[:2], wk.shape[:2]):
        raise mismatch("wq and wk must have the same heads and projected size", wq=wq, wk=wk)
    if not same(wk.shape[0], wv.shape[0]):
        raise mismatch("wk and wv must have the same heads", wk=wk, wv=wv)
    joined = wv.shape[0] * wv.shape[1]
    if wo.rank != 2 or not same(wo.shape[0], joined):
        raise mismatch(f"wo must be [{joined}, O], a row for each head and feature of wv", wv=wv, wo=wo)

    # With time first the weights are the right operand of each product, where constant ones are packed once.
    def project(x: Value, weights: Value) -> Value:
        rows = matmul(swap(widened(x)), swap(_stacked(widened(weights))))
        return swap(view_as(rows, (*rows.shape[:2], *weights.shape[:2])), 1, 2)

    heads, weights = _attend(project(queries, wq), project(keys, wk), project(values, wv), mask, scaled)
    out = swap(matmul(view_as(swap(heads, 1, 2), (heads.shape[0], heads.shape[2], joined)), widened(wo)))
    return tuple(convert(x, queries.dtype) for x in ((out, weights) if with_weights else (out,)))


@op({"lengths": [1, 3, 2], "maxlen": 4}, differentiable=False)
def sequence_mask(lengths: Index, *, maxlen: Count | None = None, dtype: DTypeName = "bool") -> Value:
    """out[..., j] = j < lengths[...]. The width is `maxlen` or the longest length if larger: it never truncates."""
    width = largest_element.get()(lengths, maxlen is not None)
    if maxlen is not None:
        require_sizes("maxlen", [maxlen])
        width = larger(maxlen, width)
    return convert(less(positions(width), view_as(convert(lengths, "int64"), (*lengths.shape, 1))), dtype)
