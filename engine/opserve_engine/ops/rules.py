"""Shape rules that many ops share. An op's `Invalid` has the bare name of the input or attr at fault as its `where`."""

from collections.abc import Sequence

from opserve.errors import Invalid

from ..core.ir import Value
from ..core.sizes import Dim, Shape, at_most, fixed, same, show


def axis_index(axis: Dim, rank: int, attr: str = "axis") -> int:
    if not -rank <= fixed(axis) < rank:
        raise Invalid(f"axis {axis} is out of range for a tensor of rank {rank}", attr)
    return fixed(axis) % rank


def axis_indices(axes: Sequence[Dim], rank: int, attr: str = "axes") -> list[int]:
    indices = [axis_index(axis, rank, attr) for axis in axes]
    if len(set(indices)) < len(indices):
        raise Invalid(f"{attr} must not repeat an axis, but is {show(axes)} for a tensor of rank {rank}", attr)
    return indices


def common_shape(*shapes: Shape) -> Shape | None:
    """The shape that all of these broadcast to, if there is one."""
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, dim in enumerate(shape, len(result) - len(shape)):
            if dim == 1:
                continue
            if result[axis] != 1 and not same(result[axis], dim):
                return None
            if result[axis] == 1 or isinstance(dim, int):
                result[axis] = dim
    return tuple(result)


def broadcast_shape(**values: Value) -> Shape:
    shape = common_shape(*(value.shape for value in values.values()))
    if shape is None:
        raise mismatch("the shapes must broadcast", **values)
    return shape


def require_broadcasts(name: str, value: Value, shape: Shape) -> None:
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.rank > len(shape) or not all(own == 1 or same(own, dim) for own, dim in pairs):
        raise mismatch(f"{name} must broadcast to {show(shape)}", **{name: value})


def require_rank(layout: str, *ranks: int, **values: Value) -> None:
    for name, value in values.items():
        if value.rank not in ranks:
            raise mismatch(f"{name} must be {layout}", **{name: value})


def require_sizes(attr: str, dims: Sequence[Dim]) -> None:
    if not all(at_most(0, dim) for dim in dims):
        raise Invalid(f"{attr} must not be negative, but is {show(dims)}", attr)


def mismatch(rule: str, /, **values: Value) -> Invalid:
    """An error that gives the rule and the shapes received, and points at the last of them."""
    received = " and ".join(f"{name} is {show(value.shape)}" for name, value in values.items())
    return Invalid(f"{rule}, but {received}", list(values)[-1])


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    return (*shape[:axis], *dims, *shape[axis + 1 :])
