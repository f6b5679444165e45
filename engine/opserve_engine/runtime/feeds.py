"""The tensors that come with a call, checked against what the graph declares."""

from collections.abc import Container, Mapping
from typing import Any

from opserve.context import checkpoint
from opserve.errors import Invalid, TooLarge

from ..compiler.graph import Graph, not_given
from ..compiler.pipeline import SEED
from ..compiler.trace import bare_dtypes
from ..core.messages import nearest, path, quoted
from ..core.sizes import show
from ..core.tensors import Array, Spec, Stored, Tensor, Untyped, as_tensor, dtype_of
from ..ops.record import FREE, INDEX, Op


class SizesDiffer(Invalid):
    """A size name got two sizes, and nothing else is wrong with the inputs."""


def gather_feeds(
    graph: Graph,
    own_constants: Mapping[str, Stored | Untyped],
    inputs: Mapping[str, Any],
    constants: Mapping[str, Any] | None,
    seed: Any,
) -> dict[str, Tensor]:
    """Inputs, replaced constants and the seed by name, each with a dtype."""
    feeds = {}
    for name, given in inputs.items():
        if name not in graph.inputs:
            hint = (
                " It is a constant: replace it under constants."
                if name in graph.constants
                else nearest(name, not_given(graph.inputs, inputs))
            )
            raise Invalid(f"the graph has no input {quoted(name)}.{hint}", path("inputs", str(name)))
        feeds[name] = _typed(given, graph.inputs[name].dtype, f"inputs.{name}")
    for name, given in (constants or {}).items():
        where = path("constants", str(name))
        if name not in graph.constants:
            hint = nearest(name, not_given(graph.constants, constants or ()))
            raise Invalid(f"the graph has no constant {quoted(name)}.{hint}", where)
        own = own_constants.get(name)
        original = own.array if isinstance(own, Stored) else None if own else graph.constants[name]
        feeds[name] = _typed(given, "float32" if original is None else dtype_of(original), where)
    if seed is not None:
        feeds[SEED] = _typed(seed, "float64", "grad.seed")
    return feeds


def as_constant(name: str, given: Any) -> Stored | Untyped | Array:
    checkpoint()
    where = path("constants", str(name))
    tensor = as_tensor(given, where)
    if isinstance(tensor, Spec):
        raise Invalid(f"the constant {quoted(name)} has no data", where)
    return Stored(given.key, tensor) if isinstance(given, Stored) and not isinstance(tensor, Untyped) else tensor


def _typed(given: Any, dtype: str, where: str) -> Tensor:
    checkpoint()
    tensor = as_tensor(given, where)
    return tensor.typed(dtype, where) if isinstance(tensor, Untyped) else tensor


def op_feeds(op: Op, inputs: Mapping[str, Any], max_items: int) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A single op's inputs as its node names them, and the tensor of each name."""
    names: dict[str, Any] = {}
    tensors: dict[str, Any] = {}
    lists = op.list_inputs
    for part, given in inputs.items():
        if given is None:
            continue
        if part in lists:
            items = _items(given, part, max_items)
            names[part] = [f"{part}[{index}]" for index in range(len(items))]
            tensors |= {name: as_tensor(item, f"inputs.{name}") for name, item in zip(names[part], items, strict=True)}
        else:
            names[part], tensors[part] = part, as_tensor(given, f"inputs.{part}")
    return names, _with_dtypes(op, tensors) if Untyped in map(type, tensors.values()) else tensors


def _with_dtypes(op: Op, tensors: Mapping[str, Tensor | Untyped]) -> dict[str, Tensor]:
    specs = (op.inputs.get(str(name).partition("[")[0]) for name in tensors)
    # An unknown input is reported later, by name.
    takes = (
        spec.takes if spec else INDEX if name in op.attrs else FREE for spec, name in zip(specs, tensors, strict=True)
    )
    kinds = (x if isinstance(x, Untyped) else dtype_of(x) for x in tensors.values())
    dtypes = bare_dtypes(zip(takes, kinds, strict=True))
    return {name: _typed(x, dtype, f"inputs.{name}") for (name, x), dtype in zip(tensors.items(), dtypes, strict=True)}


def _items(given: Any, part: str, limit: int) -> list[Any]:
    """The tensors of a list input; none if it is no list. Equally shaped ones may come as one bare value."""
    items: Any = given.array if isinstance(given, Untyped) and given.array.ndim else given
    if items is given and not isinstance(given, list | tuple):
        return []
    if len(items) > limit:
        raise TooLarge(f"{part} has {len(items):,} tensors, and the limit is {limit:,}", f"inputs.{part}")
    return list(items) if items is given else [Untyped(items[index, ...]) for index in range(len(items))]


def check_inputs(graph: Graph, feeds: Mapping[str, Tensor], needed: Container[str]) -> dict[str, int]:
    """The size that each name gets. An input that nothing in the call reads may be left out."""
    sizes: dict[str, int] = {}
    first_seen: dict[str, str] = {}
    clash = None
    for name, spec in graph.inputs.items():
        checkpoint()
        where = path("inputs", name)
        if name not in feeds:
            if name in needed:
                raise Invalid(f"the input {quoted(name)} is missing", where)
            continue
        dtype, shape = dtype_of(feeds[name]), feeds[name].shape
        if dtype != spec.dtype:
            raise Invalid(f"input {quoted(name)} must be {spec.dtype}, but is {dtype}", where)
        pairs = list(zip(spec.shape, shape, strict=False))
        if len(shape) != len(spec.shape) or any(
            size < 0 or (isinstance(want, int) and want != size) for want, size in pairs
        ):
            declared = f"[{', '.join(map(str, spec.shape))}]"
            raise Invalid(f"input {quoted(name)} must have the shape {declared}, but is {show(shape)}", where)
        for want, size in pairs:
            if isinstance(want, str) and sizes.setdefault(want, size) != size and not clash:
                earlier = f"{sizes[want]} in input {quoted(first_seen[want])}"
                clash = SizesDiffer(f"the size {quoted(want)} is {earlier}, but {size} in input {quoted(name)}", where)
            if isinstance(want, str):
                first_seen.setdefault(want, name)
    if clash:
        raise clash
    return sizes
