"""A graph as callers write it, and the checks of its names and attrs. Shapes and dtypes are checked by tracing."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field

from opserve.context import checkpoint
from opserve.errors import Invalid, OpserveError, TooLarge

from ..core.limits import Limits
from ..core.messages import described, nearest, path, quoted
from ..core.origin import Origin
from ..core.tensors import MAX_RANK, DTypeName
from ..core.validation import Schema, validate
from ..ops import OPS
from ..ops.record import Op, SizeSchema, flat

Name = Annotated[str, Field(min_length=1, max_length=1024)]
BRANCHES = ("then", "otherwise")  # the inputs of `if`


class InputSpec(Schema):
    """A size is a number or a name, and equal names must get equal sizes."""

    dtype: DTypeName
    shape: Annotated[list[Annotated[int | str, SizeSchema]], Field(max_length=MAX_RANK)]


class NodeSpec(Schema):
    """One op, reading values that are defined before it. `outputs` names its results in the op's order."""

    op: str
    inputs: dict[str, Any] = Field(default={}, description="A value's name for each input, or a list of names")
    attrs: dict[str, Any] = Field(default={})
    outputs: Annotated[list[Name], Field(min_length=1)]
    name: Name | None = Field(default=None, description="What errors call the node; by default its first output")


class GraphSpec(Schema):
    """Ops on named values."""

    format: Literal[1] = 1
    inputs: dict[Name, InputSpec] = Field(default={})
    constants: dict[Name, Any] = Field(default={})
    nodes: list[NodeSpec] = Field(default=[])
    outputs: Annotated[list[Name], Field(min_length=1)]
    loose_sizes: bool = Field(default=False, description="Size names are an exporter's: the nodes say which are equal")


class GradSpec(Schema):
    """The gradient of the value `of` at the inputs or constants in `wrt`. The seed is all ones by default."""

    of: Name
    wrt: Annotated[list[Name], Field(min_length=1)]
    seed: Any = None


@dataclass(frozen=True)
class GraphNode:
    op: Op
    inputs: dict[str, str | list[str]]
    attrs: dict[str, Any]  # with defaults, but without those that come as inputs
    outputs: list[str] | None  # None for a single op, whose results keep the op's names
    origin: Origin

    def explain(self, error: OpserveError) -> OpserveError:
        """An op's complaint about one of its parts, with the node's name and the part's path."""
        part = error.where or ""
        section = "inputs" if part.partition("[")[0] in self.inputs else "attrs" if part in self.op.attrs else None
        where = path(self.origin.where, section, part) or None
        return type(error)(f"{self.origin}: {error.message}", where)


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, InputSpec]
    constants: dict[str, Any]
    nodes: list[GraphNode]
    outputs: list[str]
    loose_sizes: bool = False

    def names(self) -> list[str]:
        return [*self.inputs, *self.constants, *(name for node in self.nodes for name in node.outputs or ())]

    def needed_for(self, names: Iterable[str]) -> tuple[list[GraphNode], set[str]]:
        """The nodes that these values come from, and the names of all values on the way."""
        wanted, nodes = set(names), []
        for node in reversed(self.nodes):
            if node.outputs is None or not wanted.isdisjoint(node.outputs):
                wanted.update(flat(node.inputs.values()))
                nodes.append(node)
        return nodes[::-1], wanted


def only_in_branches(nodes: Sequence[GraphNode]) -> dict[str, GraphNode]:
    """By their outputs, the nodes that nothing but a branch of an `if` needs."""
    found: dict[str, GraphNode] = {}
    always: set[str] = set()
    maybe: set[str] = set()
    for node in reversed(nodes):
        outputs = node.outputs or ()
        if waits := always.isdisjoint(outputs) and not maybe.isdisjoint(outputs):
            found |= dict.fromkeys(outputs, node)
        for part, operand in node.inputs.items():
            (maybe if waits or (node.op.name == "if" and part in BRANCHES) else always).update(flat([operand]))
    return found


def not_given(known: Iterable[str], given: Container[str]) -> list[str]:
    """The names that a misspelt one may have meant."""
    return [name for name in known if name not in given]


def find_op(name: str, where: str | None = None) -> Op:
    if name not in OPS:
        raise Invalid(f"there is no op {quoted(name)}.{nearest(name, OPS)}", where)
    return OPS[name]


def parse_graph(data: Any, limits: Limits) -> Graph:
    most_values = 4 * limits.nodes
    for part, limit in (("nodes", limits.nodes), ("inputs", most_values), ("constants", most_values)):
        items = data.get(part) if isinstance(data, Mapping) else None
        if isinstance(items, list | dict) and len(items) > limit:
            raise TooLarge(f"the graph has {len(items):,} {part}, and the limit is {limit:,}", part)
    spec = validate(GraphSpec, data, fields=[*NodeSpec.model_fields, *InputSpec.model_fields])
    for name, declared in spec.inputs.items():
        checkpoint()
        if any(isinstance(size, int) and size < 0 for size in declared.shape):
            message = f"input {quoted(name)} has the shape {declared.shape}: give a size that varies a name"
            raise Invalid(message, path("inputs", name, "shape"))
    defined = set(spec.inputs)

    def define(name: str, where: str) -> None:
        checkpoint()
        if name in defined:
            raise Invalid(f"the name {quoted(name)} is defined twice", where)
        defined.add(name)

    for name in spec.constants:
        define(name, path("constants", name))
    parsed, reads = [], 0
    for index, node in enumerate(spec.nodes):
        where = path("nodes", index)
        origin = Origin(node.op, node.name or node.outputs[0], where)
        parsed.append(parse_node(find_op(node.op, f"{where}.op"), node.inputs, node.attrs, node.outputs, origin))
        for part, operand in parsed[-1].inputs.items():
            for name in flat([operand]):
                reads += 1
                if name not in defined:
                    message = f"{origin}: no value {quoted(name)} is defined before it.{nearest(name, defined)}"
                    raise Invalid(message, path(where, "inputs", part))
        for position, name in enumerate(node.outputs):
            define(name, path(where, "outputs", position))
    if max(reads, len(defined)) > most_values:
        raise TooLarge(f"the graph names or reads more than {most_values:,} values", "nodes")
    check_names(spec.outputs, defined, "outputs", limits)
    return Graph(spec.inputs, spec.constants, parsed, spec.outputs, spec.loose_sizes)


def parse_node(
    op: Op, inputs: Mapping[str, Any], attrs: Mapping[str, Any], outputs: list[str] | None, origin: Origin
) -> GraphNode:
    def refuse(message: str, *where: str) -> Invalid:
        return Invalid(f"{origin}: {message}", path(origin.where, *where))

    given = {name: operand for name, operand in inputs.items() if operand is not None}
    sizes = [name for name, attr in op.attrs.items() if attr.as_input]
    for name, operand in given.items():
        if name not in op.inputs and name not in sizes:
            hint = " It is an attr." if name in op.attrs else nearest(name, not_given([*op.inputs, *sizes], given))
            takes = f" The inputs are {', '.join([*op.inputs, *sizes])}."
            raise refuse(f"there is no input {quoted(name)}.{hint or takes}", "inputs", name)
        if name in sizes and attrs.get(name) is not None:
            raise refuse(f"{name} is given both as an input and as an attr", "inputs", name)
        if name in op.inputs and op.inputs[name].is_list:
            if not (isinstance(operand, list) and operand and all(isinstance(item, str) for item in operand)):
                raise refuse(f"{name} must be a list of one or more tensors", "inputs", name)
        elif not isinstance(operand, str):
            raise refuse(f"{name} must be the name of one value, but is {described(operand)}", "inputs", name)
    for name, spec in op.inputs.items():
        if not spec.optional and name not in given:
            raise refuse(f"the input {quoted(name)} is missing", "inputs", name)
    fed = [name for name in sizes if name in given]
    stand_ins: dict[str, Any] = {name: [] if op.attrs[name].is_list else 0 for name in fed}
    try:
        checked = dict(validate(op.attrs_model, {**attrs, **stand_ins}, noun="attr"))
    except Invalid as error:
        raise refuse(error.message, "attrs", error.where or "") from None
    return GraphNode(op, given, {name: value for name, value in checked.items() if name not in fed}, outputs, origin)


def check_names(names: Any, known: Iterable[str], where: str, limits: Limits, kind: str = "value") -> None:
    """`names` must be distinct, and each one of `known`."""
    if len(names) > limits.outputs:
        raise TooLarge(f"{where} has {len(names):,} names, and the limit is {limits.outputs:,}", where)
    known, seen = set(known), set()
    for index, name in enumerate(names):
        if not isinstance(name, str) or name not in known:
            hint = nearest(name, not_given(known, set(names)))
            raise Invalid(f"the graph has no {kind} {quoted(name)}.{hint}", path(where, index))
        if name in seen:
            raise Invalid(f"{where} names {quoted(name)} twice", path(where, index))
        seen.add(name)
