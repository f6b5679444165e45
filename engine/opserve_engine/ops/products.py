"""Matrix products."""

from opserve.errors import Invalid

from ..core.ir import Node, Primitive, Value
from ..core.sizes import Dim, product, same, same_shape
from .elementwise import add, convert, mul, times, widened
from .layout import MATRIX, broadcast_to, narrow, swap, view_as
from .record import Finite, Float, op
from .rules import common_shape, mismatch, require_broadcasts, require_rank

EXAMPLE = {"a": MATRIX, "b": [[1, 0], [0, 1], [1, 1]]}


def as_rows(x: Value) -> Value:
    return view_as(x, (product(x.shape[:-1]), x.shape[-1]))


def _gradient(node: Node, grad: Value) -> list[Value]:
    a, b = node.inputs
    # A shared b gets one product over all rows, not one for each matrix and then a sum.
    d_b = matmul(swap(as_rows(a)), as_rows(grad)) if b.rank == 2 else matmul(swap(a), grad)
    return [matmul(grad, swap(b)), d_b]


def product_flops(node: Node) -> Dim:
    count: Dim = node.out.count * (2 * node.inputs[0].shape[-1])
    return count


# [..., M, K] times [..., K, N] with the same leading axes, or times one shared [K, N].
MATMUL = Primitive("matmul", _gradient, product_flops)


@op(EXAMPLE)
def matmul(a: Float, b: Float, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    """The matrix product, with NumPy's broadcasting and its rules for vectors. The transposes swap the last two axes
    first."""
    if a.rank == 0 or b.rank == 0:
        raise mismatch("both operands need at least one axis", a=a, b=b)
    left = view_as(a, (1, *a.shape)) if a.rank == 1 else swap(a) if transpose_a else a
    right = view_as(b, (*b.shape, 1)) if b.rank == 1 else swap(b) if transpose_b else b
    if not same(left.shape[-1], right.shape[-2]):
        after = " after transposing" if transpose_a or transpose_b else ""
        raise mismatch(f"the inner sizes must match{after}", a=a, b=b)
    batch = common_shape(left.shape[:-2], right.shape[:-2])
    if batch is None:
        raise mismatch("the leading axes must broadcast", a=a, b=b)
    rows, columns = left.shape[-2], right.shape[-1]
    shared = all(dim == 1 for dim in right.shape[:-2])
    right = view_as(right, right.shape[-2:]) if shared else broadcast_to(right, batch + right.shape[-2:])
    out = MATMUL([broadcast_to(left, batch + left.shape[-2:]), right], a.dtype, (*batch, rows, columns))
    return view_as(out, batch + (rows,) * (a.rank > 1) + (columns,) * (b.rank > 1))


@op(EXAMPLE | {"c": [10, 20]})
def gemm(
    a: Float,
    b: Float,
    c: Float | None = None,
    *,
    alpha: Finite = 1.0,
    beta: Finite = 1.0,
    trans_a: bool = False,
    trans_b: bool = False,
) -> Value:
    """alpha · a · b + beta · c, for two matrices and a `c` that broadcasts to their product."""
    require_rank("a matrix", 2, a=a, b=b)
    out = times(matmul(widened(a), widened(b), transpose_a=trans_a, transpose_b=trans_b), alpha)
    if c:
        require_broadcasts("c", c, out.shape)
        out = add(out, times(widened(c), beta))
    return convert(out, a.dtype)


@op({"a": [MATRIX, [[2]]], "b": [EXAMPLE["b"], [[3, 4]]], "alphas": [1, 0.5]})
def batched_gemm(
    a: list[Float],
    b: list[Float],
    alphas: Float | None = None,
    betas: Float | None = None,
    c: list[Float] | None = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> list[Value]:
    """The list of alphas[i] · a[i] · b[i] + betas[i] · c[i], for matrices whose shapes may differ from pair to pair.
    `alphas` are 1 and `betas` 0 by default."""
    count = len(a)
    for name, items in (("b", b), ("c", c)):
        if items is not None and len(items) != count:
            raise Invalid(f"the lists must be equally long, but a has {count} matrices and {name} {len(items)}", name)
    for name, factors in (("alphas", alphas), ("betas", betas)):
        if factors and not same_shape(factors.shape, (count,)):
            raise mismatch(f"{name} must hold one value for each of the {count} products", **{name: factors})
    results = []
    for index, (left, right) in enumerate(zip(a, b, strict=True)):
        pair = {f"a[{index}]": left, f"b[{index}]": right}
        require_rank("a matrix", 2, **pair)
        if not same(left.shape[not transpose_a], right.shape[transpose_b]):
            raise mismatch("the inner sizes must match", **pair)
        out = matmul(widened(left), widened(right), transpose_a=transpose_a, transpose_b=transpose_b)
        if alphas:
            out = mul(out, widened(narrow(alphas, 0, index, 1)))
        if c:
            require_broadcasts(f"c[{index}]", c[index], out.shape)
        if c and betas:
            out = add(out, mul(widened(c[index]), widened(narrow(betas, 0, index, 1))))
        results.append(convert(out, left.dtype))
    return results
