"""Proves that a graph's results do not depend on its padding: neither on what is there nor on how much there is.

The mask's length is a named size, so a value's shape shows which axis holds positions. Every node must keep positions
apart, but for attention that hides padded keys, reductions to which the padding adds nothing, and reads of the first
positions. Those are then sealed against what arithmetic alone would let through, such as a NaN times a mask's zero.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opserve.context import checkpoint
from opserve.errors import Invalid

from ..core.ir import Node, Value, scalar, schedule, sizes_constant
from ..core.messages import quoted
from ..core.origin import on_behalf_of
from ..core.sizes import Dim, Size, assumed, at_most, mentions, product, show
from ..core.tensors import DTYPES, FLOATS
from ..ops.attention import ATTENTION
from ..ops.distances import DISTANCE_BIAS
from ..ops.elementwise import add, and_, convert, less, only, or_, where
from ..ops.experts import EXPERT_MATMUL
from ..ops.indexing import GATHER, IOTA, positions
from ..ops.layout import CONCAT, EXPAND, RESHAPE, SLICE, TRANSPOSE, swap, view_as
from ..ops.norms import NORM
from ..ops.products import MATMUL
from ..ops.recurrent import CAUSAL_CONV, RECURRENT, token_inputs
from ..ops.reductions import CUM_SUM, REDUCE
from .matching import holds_size, long_axes, number, working_axes
from .rows import Unproved

# A bias this low leaves a key a weight of exactly zero, unless scores differ by thousands.
HIDING_BIAS = -1e4

# What changes nothing in each kind of reduction.
_NEUTRAL = {"sum": 0, "max": -math.inf, "min": math.inf}
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "min": min,
    "max": max,
    "equal": operator.eq,
    "less": operator.lt,
    "less_or_equal": operator.le,
    "checked_mask": bool,
}


@dataclass(frozen=True)
class Padding:
    mask: Value

    @property
    def batch(self) -> Dim:
        return self.mask.shape[0]

    @property
    def length(self) -> Dim:
        return self.mask.shape[1]

    def involves(self, dim: Dim, name: Dim | None = None) -> bool:
        """Whether `dim` depends on the length, or on `name`."""
        return mentions(dim, self.length if name is None else name)

    def position_axis(self, value: Value) -> int | None:
        return next((axis for axis, dim in enumerate(value.shape) if self.involves(dim)), None)

    def token_axes(self, value: Value) -> list[int]:
        """The axes that run over rows or positions."""
        return [axis for axis, dim in enumerate(value.shape) if self.involves(dim) or self.involves(dim, self.batch)]

    def is_pairwise(self, value: Value) -> bool:
        """Whether it has a number for each two positions, the same in every row, as a relative position bias has."""
        return [value.shape[axis] for axis in self.token_axes(value)] == [self.length, self.length]

    def is_by_distance(self, value: Value | None) -> bool:
        """Whether it is a bias with a number for each two positions of each row, made from those two tokens alone."""
        node = value and value.made_by(DISTANCE_BIAS)
        if not node or any(map(self.token_axes, node.inputs[2:])):
            return False
        return all((x.shape[0], x.shape[2]) == self.mask.shape for x in node.inputs[:2])

    def laid_like(self, tokens: Value, like: Value) -> Value:
        """A [batch, length] value with its axes where `like` has its rows and positions, so that the two broadcast."""
        axes = self.token_axes(like)
        in_order = swap(tokens) if like.shape[axes[-1]] == self.batch else tokens
        return view_as(in_order, [dim if axis in axes else 1 for axis, dim in enumerate(like.shape)])


def zero_at_padding(value: Value, mask: Value) -> Value:
    return only(view_as(convert(mask, "bool"), mask.shape + (1,) * (value.rank - 2)), value)


def refusal(reason: str) -> Invalid:
    advice = "The model can be pushed or compiled without padding_mask"
    return Invalid(f"padding_mask does not fit this graph: {reason}. {advice}", "options.padding_mask")


class Proof:
    """Raises `Unproved`, with the reason, unless skipping padding leaves `results` as they are at real positions."""

    def __init__(self, results: Sequence[Value], mask: Value) -> None:
        self.padding = padding = Padding(mask)
        if mask.rank != 2 or not isinstance(padding.length, Size) or padding.batch == padding.length:
            raise refusal(f"the mask must be [batch, length] with a named length, but is {show(mask.shape)}")
        if padding.batch != 1 and not isinstance(padding.batch, Size):
            raise refusal(f"the mask's batch size must be a name or 1, but the mask is {show(mask.shape)}")
        self.leading = 1  # this many positions of every row are computed, padding or not
        self.skipped: set[Value] = set()  # values that are not worth computing at padding
        self.at_padding: dict[Value, float] = {mask: 0}  # those known to be one number there
        self.uses_distances = False  # whether some attention depends on how far apart two positions are
        self._unsure: set[Value] = set()  # in `at_padding`, but their dtype may round or wrap that number
        self._relies_on: dict[Node, Value] = {}  # the operand that keeps the padding out of a sum or an attention
        slacks = assumed()
        if any(-slack in slacks and padding.involves(slack, name) for slack in slacks for name in mask.shape):
            raise Unproved("the mask's sizes must equal other sizes, under which shapes no longer show the positions")
        for node in schedule(results):
            checkpoint()
            if reason := self._objection(node):
                raise Unproved(f"{node.origin} {reason}")
            if self._relies_on.get(node) in self._unsure:
                raise Unproved(f"{node.origin} relies on a number at the padding that rounding or overflow may change")
            self._learn(node)
        at_most(self.leading, padding.length)  # or a longer length would stand in for the real one without an error
        self.kept = or_(convert(mask, "bool"), less(positions(padding.length), sizes_constant(self.leading)))
        for value in results:
            as_mask = value.shape[:2] == mask.shape and not padding.is_pairwise(value)
            if self._is_length(value) or (padding.position_axis(value) is not None and not as_mask):
                output = f"the output {quoted(value.name)} ({show(value.shape)})"
                raise Unproved(f"{output} follows the length, but not as the mask does")

    def seal(self, results: Sequence[Value]) -> list[Value]:
        """The same results, on which the padding has no effect even where it is computed."""
        new: dict[Value, Value] = {}
        for node in schedule(results):
            with on_behalf_of(node.origin):
                new.update(zip(node.outputs, self.sealed(node, new), strict=True))
        return [new.get(value, value) for value in results]

    def sealed(self, node: Node, new: Mapping[Value, Value]) -> Sequence[Value]:
        """The node's results, from the `new` forms of its inputs."""
        inputs, padding = [new.get(value, value) for value in node.inputs], self.padding
        operand = self._relies_on.get(node)
        if operand and node.primitive is ATTENTION:
            kept = padding.laid_like(self.kept, operand)
            slot = 4 if kept.shape[1:3] == (1, 1) else 3  # key_mask if it fits, else mask
            inputs[slot] = and_(inputs[slot], kept) if inputs[slot] else kept
        elif operand:
            real = padding.laid_like(convert(padding.mask, "bool"), operand)
            inputs[0] = where(real, inputs[0], scalar(self.at_padding[operand], operand.dtype))
        outputs = node.with_inputs(inputs).outputs
        if operand and node.primitive is REDUCE and operand.dtype in FLOATS:
            return [add(outputs[0], scalar(0, operand.dtype))]  # the sign of a zero could follow the padding
        return outputs

    def _is_length(self, value: Value) -> bool:
        return holds_size(value, self.padding.length)

    def _objection(self, node: Node) -> str | None:
        padding, primitive = self.padding, node.primitive
        values = [value for value in (*node.inputs, node.out) if value]
        if any(map(self._is_length, values)) or mentions(tuple(node.attrs.values()), padding.length):
            return "computes with the padded length"
        by_position = [value for value in values if padding.position_axis(value) is not None]
        if not by_position:
            return None
        if padding.is_by_distance(node.out):
            return None
        if primitive is ATTENTION and padding.is_by_distance(node.inputs[6]) and node.inputs[6] not in node.inputs[:6]:
            by_position.remove(node.inputs[6])
            self.uses_distances = True
        batch, length = padding.batch, padding.length
        paired = self._allowed_pairs(node)
        for value in by_position:
            if value in paired and padding.is_pairwise(value):
                continue
            if [value.shape[axis] for axis in padding.token_axes(value)] not in (
                [length],
                [batch, length],
                [length, batch],
                [batch * length],
            ):
                return f"works on {show(value.shape)}, where positions cannot be told apart"
        if primitive.elementwise or primitive in (TRANSPOSE, EXPAND, IOTA):
            return None
        if primitive is ATTENTION:
            return self._attention_objection(node)
        if primitive in RECURRENT:
            return self._recurrence_objection(node)
        x = node.inputs[0]
        if padding.is_pairwise(node.out):
            return None
        if primitive is RESHAPE:
            return None if self._token_strides(x) == self._token_strides(node.out) else "regroups positions"
        if primitive in (MATMUL, EXPERT_MATMUL):
            contracted = (x.shape[-1], *node.inputs[1].shape[-2 if primitive is MATMUL else 0 :])
            if any(map(padding.involves, contracted)):
                return "multiplies across positions"
            return "multiplies across rows" if mentions(x.shape[-1], batch) else None
        crossed = [axis for axis in working_axes(node) if axis in padding.token_axes(x)]
        if x not in by_position:  # a lookup by position is safe, as are a table's first rows
            from_front = primitive is SLICE and not any(map(padding.involves, node.attrs["starts"]))
            return None if primitive is GATHER or from_front else "depends on the padded length"
        if not crossed and primitive is not CONCAT:
            return None
        if primitive is CONCAT:
            return "joins rows or positions" if node.attrs["axis"] in padding.token_axes(node.out) else None
        if [x.shape[axis] for axis in crossed] == [length] and self._reads_safely(node, crossed[0]):
            return None
        return "combines positions without masking the padding"

    def _allowed_pairs(self, node: Node) -> Sequence[Value]:
        """Pairwise values may be made element by element from what is not skipped, for attention's mask or bias."""
        primitive, inputs = node.primitive, node.inputs
        if primitive is ATTENTION:
            return [
                x for x in (inputs[3], inputs[6]) if x and self.padding.token_axes(x) == [2, 3] and x not in inputs[:3]
            ]
        by_element = (
            primitive.elementwise
            or primitive in (TRANSPOSE, EXPAND)
            or (primitive is RESHAPE and long_axes(inputs[0].shape, node.out.shape) is not None)
            or (primitive is GATHER and not self.padding.token_axes(inputs[0]))
        )
        allowed = by_element and self.padding.is_pairwise(node.out) and self.skipped.isdisjoint(inputs)
        return [*inputs, node.out] if allowed else []

    def _token_strides(self, value: Value) -> set[tuple[Dim, Dim]]:
        """How far apart rows and positions lie in row-major order."""
        batch, length, strides = self.padding.batch, self.padding.length, set()
        for axis in self.padding.token_axes(value):
            stride = product(value.shape[axis + 1 :])
            joined = value.shape[axis] not in (batch, length)
            strides |= {(length, stride), (batch, length * stride)} if joined else {(value.shape[axis], stride)}
        return strides

    def _reads_safely(self, node: Node, axis: int) -> bool:
        """Whether a node that works along the positions is safe all the same."""
        x, attrs = node.inputs[0], node.attrs
        if node.primitive is CUM_SUM and not (attrs["reverse"] or x in self.skipped):
            return True
        if node.primitive in (REDUCE, CUM_SUM):
            self._relies_on[node] = x
            return self.at_padding.get(x) == _NEUTRAL.get(attrs.get("kind", "sum"), math.nan)
        read: list[Dim] = [-1]
        if node.primitive is SLICE:
            read = [attrs["starts"][axis], attrs["starts"][axis] + attrs["steps"][axis] * (node.out.shape[axis] - 1)]
        elif node.primitive is GATHER and node.inputs[1].key:
            read = node.inputs[1].known.ravel().tolist()
        first = [position for position in read if isinstance(position, int) and position >= 0]
        self.leading = max([self.leading, *(position + 1 for position in first)])
        return first == read

    def _attention_objection(self, node: Node) -> str | None:
        q, k, v, mask, key_mask, _, bias = node.inputs
        if any(self.padding.position_axis(x) not in (None, 2) for x in (q, k, v)):
            return "has positions on an axis that is not time"
        if node.attrs["bottom_right"]:
            return "aligns to the padded length"
        if mentions([k.shape[2:], v.shape[2:]], self.padding.batch):
            return "attends across rows"
        if not self.padding.involves(k.shape[2]):
            return None
        has_window = node.attrs["left"] >= 0 or node.attrs["right"] > 0
        self.uses_distances |= has_window or any(self.padding.is_pairwise(x) for x in (mask, bias) if x)
        hiding = [x for x in (mask, key_mask) if self.at_padding.get(x) == 0]
        hiding += [bias] if self.at_padding.get(bias, 0) <= HIDING_BIAS else []
        if not hiding:
            return f"does not hide the keys where {quoted(self.padding.mask.name)} is 0"
        by_key = [x for x in hiding if self.padding.position_axis(x) == 3]
        if not by_key:
            return "hides the padded queries, but not the padded keys"
        self._relies_on[node] = by_key[0]
        return None

    def _recurrence_objection(self, node: Node) -> str | None:
        """Zeros leave a state as it is, and are what a convolution sees before a row's first token."""
        by_token = token_inputs(node)
        by_position = [x for x in node.inputs if x and self.padding.position_axis(x) is not None]
        if by_position != by_token or node.out.shape[:2] != self.padding.mask.shape:
            return "has positions on an axis that is not time"
        if any(self.at_padding.get(x) != 0 or x in self._unsure for x in by_token):
            return f"does not hide the tokens where {quoted(self.padding.mask.name)} is 0"
        self.uses_distances |= node.primitive is CAUSAL_CONV
        return None

    def _learn(self, node: Node) -> None:
        if self.padding.is_by_distance(node.out):
            self.skipped.add(node.out)
        if self.padding.position_axis(node.out) is None or self.padding.is_pairwise(node.out):
            return
        if node.primitive in (MATMUL, EXPERT_MATMUL, NORM, ATTENTION) or not self.skipped.isdisjoint(node.inputs):
            self.skipped.update(node.outputs)
        known = [value and self.at_padding.get(value, number(value)) for value in node.inputs]
        name, found = node.primitive.name, None
        if node.primitive.view or (name == "cast" and known[0] in (0, 1)):
            found = known[0]
        elif name == "where" and known[0] is not None:
            found = known[1 if known[0] else 2]
        elif 0 in known and (name == "mul" or (name == "min" and node.out.dtype == "bool")):
            found = 0
        elif name in _ARITHMETIC and None not in known:
            found = _ARITHMETIC[name](*known)
        if found is not None:
            self.at_padding[node.out] = found
            has_rows = self.padding.batch == 1 or mentions(node.out.shape, self.padding.batch)
            if not (has_rows and _holds(node.out.dtype, found) and self._unsure.isdisjoint(node.inputs)):
                self._unsure.add(node.out)


def _holds(dtype: str, number: float) -> bool:
    with np.errstate(all="ignore"):
        return float(np.array(number, float).astype(DTYPES[dtype])) == number
