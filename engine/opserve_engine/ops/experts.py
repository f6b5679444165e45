"""The product of a mixture of experts, in which each row chooses its matrix."""

from ..core.ir import Node, Primitive, Value
from ..core.sizes import same
from .elementwise import convert
from .layout import MATRIX, broadcast_to, swap, view_as, with_rank
from .products import product_flops
from .record import Float, Index, op
from .rules import mismatch, require_broadcasts, require_rank


def _product(a: Value, b: Value, experts: Value) -> Value:
    return EXPERT_MATMUL([a, b, experts], a.dtype, (*experts.shape, b.shape[2]), count=b.shape[0])


def _gradient(node: Node, grad: Value) -> list[Value | None]:
    a, b, experts = node.inputs
    return [_product(grad, swap(b), experts), EXPERT_OUTER([a, grad, experts], b.dtype, b.shape), None]


# (a [..., 1 or k, K], b [`count`, K, N], experts [..., k]) -> [..., k, N]. `experts` are as GATHER's indices.
EXPERT_MATMUL = Primitive("expert_matmul", _gradient, product_flops, folds=False)
# (a, grad [..., k, N], experts) -> [count, K, N]: for each expert, the sum of the outer products of its rows.
EXPERT_OUTER = Primitive("expert_outer", flops=lambda node: node.inputs[1].count * 2 * node.out.shape[1], folds=False)


@op({"a": [[1, 10]], "b": [MATRIX, [[0, 0, 1], [1, 0, 0]]], "experts": [1, 0]}, family="products")
def expert_matmul(a: Float, b: Float, experts: Index, *, transpose_b: bool = False) -> Value:
    """For each index in `experts`, a row of `a` times that one of the matrices `b`, which are [experts, K, N]. The rows
    broadcast to the indices, so `a` of [tokens, 1, K] and `experts` of [tokens, k] give [tokens, k, N]. Only the
    chosen matrices are read. Negative indices count from the end, and one out of range is an error."""
    require_rank("a stack of matrices", 3, b=b)
    matrices = swap(b) if transpose_b else b
    if not a.rank or not same(a.shape[-1], matrices.shape[1]):
        raise mismatch(f"the inner sizes must match{' after transposing' * transpose_b}", a=a, b=b)
    require_broadcasts("a", a, (*experts.shape, a.shape[-1]))
    chosen = with_rank(convert(experts, "int64"), max(experts.rank, 1))
    rows = with_rank(a, chosen.rank + 1)
    shape = (*chosen.shape[:-1], 1 if rows.shape[-2] == 1 else chosen.shape[-1], a.shape[-1])
    return view_as(_product(broadcast_to(rows, shape), matrices, chosen), (*experts.shape, matrices.shape[2]))
