"""Skips padding: the real tokens of all rows are packed into one sequence, and attention runs on each row's segment."""

from collections.abc import Callable, Iterable, Sequence

from ..core.ir import Node, Primitive, Value, scalar, schedule
from ..core.origin import on_behalf_of
from ..core.sizes import Dim, Shape
from ..ops.attention import ATTENTION
from ..ops.distances import distance_flops
from ..ops.elementwise import and_, convert, sub
from ..ops.experts import EXPERT_MATMUL
from ..ops.indexing import GATHER, gather, positions
from ..ops.layout import (
    CONCAT,
    EXPAND,
    RESHAPE,
    SLICE,
    TRANSPOSE,
    broadcast_to,
    concat,
    inverse,
    narrow,
    permute,
    view_as,
)
from ..ops.norms import NORM, SOFTMAX
from ..ops.products import MATMUL
from ..ops.quantization import DEQUANTIZE_BLOCKS
from ..ops.reductions import REDUCE, TOP_K, cum_sum, reduce, top_k
from .data_sizes import DataDependentSize
from .matching import working_axes
from .padding import Proof

# ATTENTION with a batch of 1, and one more input: [rows, 2], the start and length of each row's segment. `longest`
# bounds the lengths. A pairwise mask or bias is not packed: it is read by positions within the segment.
SEGMENTED_ATTENTION = Primitive(
    "attention",
    flops=lambda node: (node.out.count + node.inputs[0].count) * node.attrs["longest"] * 2,
)
# DISTANCE_BIAS of packed q and k, with the same segments. Its shape is as before, but it is made only within them.
SEGMENTED_DISTANCE_BIAS = Primitive("distance_bias", flops=distance_flops)
_PER_TOKEN = (RESHAPE, TRANSPOSE, EXPAND, CONCAT, GATHER, MATMUL, EXPERT_MATMUL, NORM, SOFTMAX, DEQUANTIZE_BLOCKS)


class Packer:
    """Makes each value both ways, padded and packed. Only the forms that the results need are ever run."""

    def __init__(self, proof: Proof, read_size: Callable[[DataDependentSize], Iterable[Dim]]) -> None:
        self._proof, self._padding = proof, proof.padding
        mask, (batch, length) = proof.padding.mask, proof.padding.mask.shape
        kept = convert(proof.kept, "int64")
        # Closing a row's gaps would change the distances between its tokens, so then only its end is skipped.
        if proof.uses_distances:
            kept = convert(convert(cum_sum(kept, axis=1, reverse=True), "bool"), "int64")
        size = DataDependentSize(mask.name or "", "prefixes" if proof.uses_distances else "tokens", proof.leading)
        [self.count] = read_size(size)
        flat = view_as(kept, (batch * length,))
        self._places = top_k(flat, k=self.count)[1]  # of the kept tokens, in order
        # Where each position is in the packed sequence. Padding points at the token before it.
        self._ranks = view_as(sub(cum_sum(flat, axis=0), scalar(1, "int64")), mask.shape)
        self._segments = concat([narrow(self._ranks, 1, 0, 1), reduce("sum", kept, [1])], axis=1)
        self._padded: dict[Value, Value] = {}
        self._packed: dict[Value, Value] = {}

    def pack(self, results: Sequence[Value]) -> list[Value]:
        for node in schedule(results):
            with on_behalf_of(node.origin):
                self._padded.update(zip(node.outputs, self._proof.sealed(node, self._padded), strict=True))
                if self._padding.is_by_distance(node.out):
                    inputs = [*(self._packed_input(x, x) for x in node.inputs), self._segments]
                    self._packed[node.out] = SEGMENTED_DISTANCE_BIAS(inputs, node.out.dtype, node.out.shape)
                    continue
                if not self._runs_packed(node):
                    continue
                for value, packed in zip(node.outputs, self._packed_node(node), strict=False):
                    self._packed[value], packed.name = packed, value.name
                    # Unpacking puts anything at the padding, so a value that is masked there is masked after it.
                    if value in self._proof.skipped and value not in self._proof.at_padding:
                        self._padded[value] = self._unpack(packed, value)
        return [self._padded.get(value, value) for value in results]

    def _has_tokens(self, value: Value) -> bool:
        """Whether it runs over both rows and positions, in that order."""
        batch, length = self._padding.mask.shape
        return [value.shape[axis] for axis in self._padding.token_axes(value)] in ([batch, length], [batch * length])

    def _runs_packed(self, node: Node) -> bool:
        if not self._has_tokens(node.out):
            return False
        if node.primitive.elementwise:
            return True
        if node.primitive is ATTENTION:
            q, k, v, mask, key_mask, key_lengths, bias = node.inputs
            bias = None if self._padding.is_by_distance(bias) else bias
            by_key = [x for x in (mask, key_mask, bias) if x and not self._padding.is_pairwise(x)]
            fits = all(map(self._is_shared_or_tokens, (q, v, *by_key))) and all(x.shape[2] == 1 for x in by_key)
            return fits and self._has_tokens(k) and not key_lengths
        if node.primitive in (SLICE, REDUCE, TOP_K):
            [x] = node.inputs
            return self._has_tokens(x) and set(working_axes(node)).isdisjoint(self._padding.token_axes(x))
        return node.primitive in _PER_TOKEN and all(self._is_shared_or_tokens(x) for x in node.inputs if x)

    def _is_shared_or_tokens(self, value: Value) -> bool:
        return self._has_tokens(value) or not self._padding.token_axes(value)

    def _packed_shape(self, value: Value) -> Shape:
        axes = self._padding.token_axes(value)
        return tuple(
            dim if axis not in axes else self.count if axis == axes[-1] else 1 for axis, dim in enumerate(value.shape)
        )

    def _packed_node(self, node: Node) -> Sequence[Value]:
        inputs = [value and self._packed_input(value, node.out) for value in node.inputs]
        shape = self._packed_shape(node.out)
        if node.primitive is ATTENTION:
            if self._proof.uses_distances:  # gaps are packed too, and a bias alone would let their NaNs through
                kept = view_as(self._packed_input(self._proof.kept, node.out), (1, 1, 1, self.count))
                inputs[4] = and_(inputs[4], kept) if inputs[4] else kept
            longest = self._padding.length
            return [
                SEGMENTED_ATTENTION([*inputs, self._segments], node.out.dtype, shape, **node.attrs, longest=longest)
            ]
        return node.primitive.emit(inputs, [(value.dtype, shape) for value in node.outputs], **node.attrs)

    def _packed_input(self, value: Value, result: Value) -> Value:
        if value in self._packed:
            return self._packed[value]
        padded = self._padded.get(value, value)
        if not self._padding.token_axes(value) or self._padding.is_pairwise(value):
            return padded
        like = value if self._has_tokens(value) else result
        axes = self._padding.token_axes(like)
        padded = view_as(padded, (1,) * (like.rank - value.rank) + value.shape)
        perm = axes + [axis for axis in range(like.rank) if axis not in axes]
        moved = permute(padded, perm)
        rest, (batch, length) = moved.shape[len(axes) :], self._padding.mask.shape
        if self._has_tokens(value):
            picked = gather(view_as(moved, (batch * length, *rest)), self._places)
        else:  # by position alone or by row alone, so there is no need to spread it over the other first
            by_position = self._padding.position_axis(value) is not None
            index = positions(length) if by_position else positions(batch, 1)
            spread = view_as(broadcast_to(index, (batch, length)), (batch * length,))
            picked = gather(view_as(moved, (length if by_position else batch, *rest)), gather(spread, self._places))
        return permute(view_as(picked, (1,) * (len(axes) - 1) + picked.shape), inverse(perm))

    def _unpack(self, packed: Value, like: Value) -> Value:
        axes = self._padding.token_axes(like)
        perm = axes + [axis for axis in range(like.rank) if axis not in axes]
        moved = permute(packed, perm)
        spread = gather(view_as(moved, moved.shape[len(axes) - 1 :]), self._ranks)
        return permute(view_as(spread, [like.shape[axis] for axis in perm]), inverse(perm))
