"""Reduces a few gathered rows where they lie, as for a bag of embeddings, or for pooling in float64."""

from collections.abc import Sequence

from ..._native import REDUCTIONS
from ...compiler.matching import either_order
from ...compiler.rewrite import Uses, rewrite
from ...core.ir import Node, Primitive, Value
from ...core.origin import on_behalf_of
from ...core.sizes import product
from ...ops.elementwise import convert
from ...ops.indexing import GATHER
from ...ops.reductions import REDUCE
from .registry import lowers
from .steps import Steps, rows_of

_MOST_TAPS = 256  # as the kernel has it

# (x [..., size, inner], indices [..., taps], weights? [taps, inner]) -> the `kind`, sum or max, over the taps
GATHER_REDUCE = Primitive("gather+reduce", flops=lambda node: 2 * node.out.count * node.inputs[1].shape[-1])


def reduce_gathered(results: Sequence[Value]) -> list[Value]:
    return rewrite(results, _fused)


def _fused(node: Node, uses: Uses) -> Value | None:
    if node.primitive is not REDUCE or node.attrs["axes"] != (node.out.rank - 2,):
        return None
    [terms], kind, dtype = node.inputs, node.attrs["kind"], node.out.dtype
    taps = terms.shape[-2]
    if kind not in ("sum", "max") or dtype not in ("float32", "float64") or uses[terms] > 1:
        return None
    if not (isinstance(taps, int) and 0 < taps <= _MOST_TAPS):
        return None
    for rows, weights in [(terms, None), *(either_order(terms, "mul") if kind == "sum" else ())]:
        gather = rows.made_by(GATHER)
        if not gather or uses[rows] > 1 or (rows.dtype, rows.shape) != (dtype, terms.shape):
            continue
        x, indices = gather.inputs
        if gather.attrs["axis"] == x.rank - 2 and indices.rank and (not weights or weights.shape == terms.shape[-2:]):
            with on_behalf_of(gather.origin):  # which is to blame for a bad index
                return GATHER_REDUCE(
                    [x, indices, weights and convert(weights, dtype)], dtype, node.out.shape, kind=kind
                )
    return None


@lowers(GATHER_REDUCE)
def _gather_reduce(steps: Steps, node: Node) -> None:
    x, indices, weights = node.inputs
    outer, windows = product(x.shape[:-2]), rows_of(indices)
    inputs = [steps.dense(x, (outer, *x.shape[-2:])), steps.dense(indices, windows), weights and steps.dense(weights)]
    out = steps.allocate(node.out, (outer, windows[0], x.shape[-1]))
    steps.call("gather_reduce", [out], inputs, REDUCTIONS.index(node.attrs["kind"]))
