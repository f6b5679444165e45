"""Runs a graph's ops on typed values, which checks every dtype and shape and leaves only primitives."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from opserve.errors import Invalid, TooLarge

from ..core.ir import SMALL, Value, constant
from ..core.messages import nearest, path, quoted
from ..core.origin import Origin, current_origin, on_behalf_of
from ..core.sizes import Dim, Undecided, fixed, guessed, show
from ..core.tensors import FLOATS, Stored, Untyped
from ..ops.record import INDEX, Operand, Takes, flat, largest_element
from .data_sizes import DataDependentSize
from .fold import ConstantFolder
from .graph import BRANCHES, GraphNode, only_in_branches
from .matching import MAX_CHAIN

MAX_SIZES = 4096


def bare_dtypes(parts: Iterable[tuple[Takes, str | Untyped]]) -> list[str]:
    """The dtype of each input of an op, given as a dtype or as bare numbers."""
    parts = list(parts)
    shared = next((given for takes, given in parts if takes.shared and isinstance(given, str)), None)

    def choose(takes: Takes, bare: Untyped) -> str:
        return "bool" if bare.is_bool else shared if takes.shared and shared in takes.dtypes else takes.bare_dtype

    return [given if isinstance(given, str) else choose(takes, given) for takes, given in parts]


def takes_of(node: GraphNode, part: str) -> Takes:
    return node.op.inputs[part].takes if part in node.op.inputs else INDEX


def _is_rounded_constant(value: Value) -> bool:
    """Whether it is a few integers that a few nodes make of a few floating constants."""
    if value.dtype in FLOATS or not (value.node and any(x and x.dtype in FLOATS for x in value.node.inputs)):
        return False
    sources = [value]
    for source in sources:
        if len(sources) > MAX_CHAIN or not (isinstance(source.count, int) and source.count <= SMALL):
            return False
        if not (source.key or source.node):
            return False
        sources += filter(None, source.node.inputs if source.node else ())
    return True


@contextmanager
def _blaming(node: GraphNode) -> Iterator[None]:
    try:
        with on_behalf_of(node.origin):
            yield
    except Undecided as error:
        raise Undecided(f"{node.origin}{error.args[0] if error.args else ' needs real sizes'}") from None
    except (Invalid, TooLarge) as error:
        # About a constant, an input or an earlier node whose value a shape needs, and not about this node.
        if error.where and ("." in error.where or error.where.startswith("nodes[")):
            raise
        raise node.explain(error) from None


class Tracer:
    """`values` starts as the call's own tensors, which take the place of any constants of the same name. Constants in
    `varied` are kept from folding, so that gradients can reach them. `folder` works out integers that come from
    floating constants, so that a size like int(√196) is known."""

    def __init__(
        self,
        values: dict[str, Value],
        size_names: Mapping[str, Dim],
        constants: Mapping[str, Stored | Untyped],
        read_size: Callable[[DataDependentSize], Iterable[Dim]],
        varied: Iterable[str] = (),
        folder: ConstantFolder | None = None,
    ) -> None:
        self.values, self._constants, self.read_size, self._varied = values, constants, read_size, set(varied)
        self._size_names, self._folder = size_names, folder
        self.fed = list(values)
        self.sized_by_data: Origin | None = None  # the first node that read a data-dependent size
        self._from_guesses: set[str] = set()
        self._bare: dict[tuple[str, str], Value] = {}
        self._waiting: dict[str, GraphNode] = {}  # by their outputs: the nodes of branches not yet taken
        self.results: dict[str, Operand] = {}  # of the last node

    def value(self, name: str, dtype: str | None = None) -> Value:
        """The named value. A bare constant takes `dtype`, anew for each use."""
        if name in self._waiting:
            self._run_with_branches(self._waiting[name])
        if name in self.values:
            return self.values[name]
        given = self._constants[name]
        if isinstance(given, Stored):
            value = constant(given.array, given.key)
        else:
            dtype = dtype or ("bool" if given.is_bool else "float32")
            if (name, dtype) not in self._bare:
                array = given.typed(dtype, path("constants", name))
                self._bare[name, dtype] = constant(array, f"{dtype} {given.key}")
            value = self._bare[name, dtype]
        value.name = name
        if name in self._varied:
            value.key = None
        if isinstance(given, Stored) or name in self._varied:
            self.values[name] = value
        return value

    def run(self, nodes: Sequence[GraphNode]) -> None:
        self._waiting = only_in_branches(nodes)
        for node in [node for node in nodes if not (node.outputs and node.outputs[0] in self._waiting)]:
            self._run_with_branches(node)

    def _run_with_branches(self, last: GraphNode) -> None:
        """Runs a node, after those of the waiting nodes that it turns out to need."""
        stack = [last]
        while stack:
            node = stack.pop()
            if node.outputs and node.outputs[0] in self.values:
                continue
            with _blaming(node):
                if node.op.name == "if" and node.outputs:
                    if isinstance(condition := node.inputs.get("condition"), str) and condition in self._waiting:
                        stack += [node, self._waiting[condition]]
                        continue
                    node = self._decided(node)
                if needed := [name for name in flat(node.inputs.values()) if name in self._waiting]:
                    stack += [node, *(self._waiting[name] for name in needed)]
                    continue
                self._apply(node)
            for name in node.outputs or ():
                self._waiting.pop(name, None)
            if self._rests_on_guess(node):
                self._from_guesses.update(node.outputs or ())

    def _decided(self, node: GraphNode) -> GraphNode:
        """An `if` with the branch that it takes on both sides."""
        if isinstance(name := node.inputs.get("condition"), str):
            condition = self._sizes(self.value(name, "int64"), name, "condition", False)
        else:
            condition = self._named(node.attrs["condition"], "condition")
        taken = node.inputs["then" if fixed(condition) else "otherwise"]
        return replace(node, inputs=node.inputs | dict.fromkeys(BRANCHES, taken))

    def _rests_on_guess(self, node: GraphNode) -> bool:
        return node.origin in guessed() or not self._from_guesses.isdisjoint(flat(node.inputs.values()))

    def _apply(self, node: GraphNode) -> None:
        inputs = self._inputs(node)
        names = dict(zip(flat(inputs[part] for part in node.inputs), flat(node.inputs.values()), strict=True))
        attrs = {
            part: self._named(value, part) if node.op.attrs[part].as_input else value
            for part, value in node.attrs.items()
        }
        for part in [part for part in inputs if part in node.op.attrs]:
            [value] = flat([inputs.pop(part)])
            attrs[part] = self._sizes(value, names[value], part, node.op.attrs[part].is_list)
        token = largest_element.set(lambda value, optional: self._largest(value, names[value], optional))
        try:
            self.results = node.op(inputs, attrs)
        except Invalid as error:
            if self._rests_on_guess(node):
                raise Undecided(f" fails for the usual sizes: {error.message}") from None
            raise
        finally:
            largest_element.reset(token)
        results = flat(self.results.values())
        if node.outputs and len(node.outputs) > len(results):
            given = f"{len(results)} ({', '.join(self.results)})"
            raise Invalid(
                f"it names {len(node.outputs)} outputs, but with these arguments the op gives {given}", "outputs"
            )
        for name, value in zip(node.outputs or (), results, strict=False):
            if self._folder and _is_rounded_constant(value):
                [value] = self._folder.fold([value])
            self.values[name] = value
            value.name = value.name or name

    def _inputs(self, node: GraphNode) -> dict[str, Operand]:
        parts = [(part, name) for part, operand in node.inputs.items() for name in flat([operand])]
        dtypes = bare_dtypes((takes_of(node, part), self._dtype(name)) for part, name in parts)
        inputs: dict[str, Any] = {part: [] for part, operand in node.inputs.items() if isinstance(operand, list)}
        first: tuple[str, str] | None = None
        for (part, name), dtype in zip(parts, dtypes, strict=True):
            takes = takes_of(node, part)
            if dtype not in takes.dtypes:
                raise Invalid(f"{part} must be {takes.wording}, but is {dtype}", part)
            if takes.shared and first is None:
                first = part, dtype
            elif takes.shared and first and first[1] != dtype:
                raise Invalid(f"the dtypes must match, but {first[0]} is {first[1]} and {part} is {dtype}", part)
            if part in inputs:
                inputs[part].append(self.value(name, dtype))
            else:
                inputs[part] = self.value(name, dtype)
        return inputs

    def _dtype(self, name: str) -> str | Untyped:
        given = None if name in self.values else self._constants[name]
        return given if isinstance(given, Untyped) else self.value(name).dtype

    def _named(self, attr: Any, part: str) -> Any:
        """An attr with its size names looked up."""
        if isinstance(attr, list):
            return [self._named(item, part) for item in attr]
        if isinstance(attr, str) and attr not in self._size_names:
            raise Invalid(f"no input has a size named {quoted(attr)}.{nearest(attr, self._size_names)}", part)
        return self._size_names[attr] if isinstance(attr, str) else attr

    def _sizes(self, value: Value, name: str, part: str, is_list: bool) -> Any:
        """An attr's value from the integer tensor that stands for it."""
        count = fixed(value.count)
        if value.rank > 1 or count > MAX_SIZES or (count != 1 and not is_list):
            wanted = "a short list of numbers" if is_list else "one number"
            raise Invalid(f"{part} must be {wanted}, but has the shape {show(value.shape)}", part)
        known = value.known
        sizes = self._read(DataDependentSize(name, "elements", count)) if known is None else known.ravel().tolist()
        return sizes if is_list else sizes[0]

    def _largest(self, value: Value, name: str, optional: bool) -> Dim:
        data_size = DataDependentSize(name, "largest", optional=optional)
        [largest] = data_size.read(value.known) if value.key and value.known is not None else self._read(data_size)
        return largest

    def _read(self, data_size: DataDependentSize) -> list[Dim]:
        self.sized_by_data = self.sized_by_data or current_origin()
        return list(self.read_size(data_size))
