"""A bias for attention that depends both on the tokens and on how far apart they are."""

from typing import Literal

from ..core.ir import Node, Primitive, Value, scalar, sizes_constant
from ..core.sizes import Dim, at_most, fixed, same_shape
from .attention import MAX_HEAD_SIZE
from .elementwise import add, clip, convert, mul, sub, widened
from .indexing import positions, scatter_add
from .layout import swap, view_as
from .products import matmul
from .record import Float, op
from .rules import mismatch, require_rank


def _gradient(node: Node, grad: Value) -> list[Value | None]:
    q, k, for_q, for_k = node.inputs
    (batch, heads, length, _), count = q.shape, fixed(for_q.shape[1])
    after = add(sub(positions(length), positions(length, 1)), sizes_constant(count // 2))
    rows = clip(after, scalar(0, "int64"), sizes_constant(count - 1))

    def through(x: Value, table: Value, owners: Value) -> tuple[Value, Value]:
        places = add(mul(owners, sizes_constant(count)), rows)
        summed = scatter_add(grad, places, (batch, heads, length * count), axis=2)
        by_distance = view_as(summed, (batch, heads, length, count))
        return matmul(by_distance, table), matmul(swap(by_distance), x)

    (d_q, d_for_q), (d_k, d_for_k) = through(q, for_q, positions(length, 1)), through(k, for_k, positions(length))
    return [d_q, d_k, d_for_q, d_for_k]


def distance_flops(node: Node) -> Dim:
    count: Dim = node.inputs[0].count * node.out.shape[3] * 4
    return count


# (q, k, for_q, for_k) -> [B, H, T, T], with the heads before time, in float32 or float64.
DISTANCE_BIAS = Primitive("distance_bias", _gradient, distance_flops)


@op(
    {"q": [[[[1], [2]]]], "k": [[[[3], [4]]]], "for_q": [[[-1], [0], [1]]], "for_k": [[[10], [0], [20]]]},
    family="attention",
)
def distance_bias(q: Float, k: Float, for_q: Float, for_k: Float, *, layout: Literal["bhtd", "bthd"] = "bhtd") -> Value:
    """A `bias` [B,H,T,T] for `attention`, as in DeBERTa: qᵢ · for_q[r] + kⱼ · for_k[r], where r is j − i + F, held
    within 0 and 2F. `q` and `k` are [B,H,T,D], or have heads after time if `layout` is "bthd". The two tables are
    [H,2F+1,D], with a row for each distance from −F to F."""
    require_rank(f"[{', '.join(layout.upper())}]", 4, q=q, k=k)
    require_rank("[H, 2F + 1, D]", 3, for_q=for_q, for_k=for_k)
    if not same_shape(q.shape, k.shape):
        raise mismatch("q and k must have the same shape", q=q, k=k)
    queries, keys = (swap(widened(x), 1, 2) if layout == "bthd" else widened(x) for x in (q, k))
    (batch, heads, length, depth), count = queries.shape, fixed(for_q.shape[1])
    if count % 2 == 0 or not all(same_shape(x.shape, (heads, count, depth)) for x in (for_q, for_k)):
        raise mismatch(f"both tables must be [{heads}, an odd number, {depth}]", for_q=for_q, for_k=for_k)
    if not at_most(depth, MAX_HEAD_SIZE):
        raise mismatch(f"a head may have at most {MAX_HEAD_SIZE} features", q=q)
    inputs = [queries, keys, widened(for_q), widened(for_k)]
    return convert(DISTANCE_BIAS(inputs, queries.dtype, (batch, heads, length, length)), q.dtype)
