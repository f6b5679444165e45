"""The graph builder."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import wire
from .._arrays import TensorLike, as_tensor
from .._op_calls import OpCall, Sizes
from ..errors import Invalid, OpserveError
from ..text import TextConfig
from . import json_form
from .node import Node
from .operators import Builder, Operand, Operators
from .types import Types
from .write_through import WriteThrough


class Value(Operators):
    """An input, a constant or a node's result. It has no data: operators add nodes to its graph."""

    __slots__ = ("graph", "name")

    graph: Graph

    def __init__(self, graph: Graph, name: str) -> None:
        self.graph = graph
        self.name = name

    def __repr__(self) -> str:
        return f"Value({self.name!r})"

    @property
    def shape(self) -> tuple[int | str, ...]:
        """A size that varies is its name, or a formula of names."""
        return tuple(self.graph._type_of(self)[1])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.graph._type_of(self)[0])


class Graph(Builder[Value]):
    """A graph under construction. Each op is a method that adds a node.

    An array used as an operand becomes a constant. It is not copied, so a later change to it shows in later calls.
    `text` is the task and tokenizer of a model from `from_pretrained`, and None on any other graph. With
    `loose_sizes`, which `from_onnx` sets, sizes of one name may differ in a call wherever the nodes allow it.
    """

    def __init__(self) -> None:
        self.text: TextConfig | None = None
        self.loose_sizes = False
        self._values: dict[str, Value] = {}
        self._inputs: dict[Value, dict[str, Any]] = {}
        self._constants: dict[Value, wire.Tensor | list[Any]] = {}
        self._nodes: list[Node[Value]] = []
        self._outputs: dict[str, Value] = {}
        self._unnamed: set[Value] = set()  # Their names are generated.
        self._borrowed: set[Value] = set()  # They kept their names from an included graph, until one is wanted.
        self._operands: dict[int, tuple[Any, Value]] = {}  # By id: an array used twice is one constant.
        self._numbers = itertools.count(1)
        self._types: Types[Value] | None = None  # Made when a shape is first asked for, and again after an edit.

    def __repr__(self) -> str:
        return f"Graph(inputs={list(self.inputs)}, outputs={list(self._outputs)}, nodes={len(self._nodes)})"

    def __getitem__(self, name: str) -> Value:
        """The value of that name."""
        return self._values[name]

    def __contains__(self, name: str) -> bool:
        return name in self._values

    @property
    def inputs(self) -> WriteThrough[dict[str, Any]]:
        """The dtype and shape of each input. A change to this dict changes the graph."""
        return WriteThrough(self._read_inputs, self._assign_input, self._remove_unused)

    @inputs.setter
    def inputs(self, entries: Mapping[str, Mapping[str, Any]]) -> None:
        self.inputs.replace(entries)

    @property
    def constants(self) -> WriteThrough[Any]:
        """Each constant: an array, a `Ref`, or a Python number or list. A change to this dict changes the graph."""
        return WriteThrough(self._read_constants, self._assign_constant, self._remove_unused)

    @constants.setter
    def constants(self, entries: Mapping[str, TensorLike]) -> None:
        self.constants.replace(entries)

    @property
    def outputs(self) -> WriteThrough[Value]:
        """The value of each output. Assigning to a new name adds one, and a removed one stays a named value."""
        return WriteThrough(self._outputs.copy, self.output, self._remove_outputs)

    @outputs.setter
    def outputs(self, entries: Mapping[str, Operand]) -> None:
        self.outputs.replace(entries)

    def input(self, name: str, dtype: DTypeLike, shape: Sizes) -> Value:
        """Declare an input. A size is a number or a name, and equal names must get equal sizes."""
        spec = _input_spec(name, dtype, shape)
        value = self._named(name)
        self._inputs[value] = spec
        return value

    def constant(self, name: str, tensor: TensorLike) -> Value:
        """Add a constant under a name, by which a call can replace it or ask for its gradient."""
        held = _held(as_tensor(tensor, f"constants.{name}"))
        value = self._named(name)
        self._constants[value] = held
        return value

    def name(self, name: str, value: Operand) -> Value:
        """Name a value, so that a call can ask for it and errors can mention it."""
        value = self._operand(value, name)
        if value.name == name:
            self._unnamed.discard(value)
            self._borrowed.discard(value)
        elif value in self._unnamed:
            self._vacate(name)
            self._rename(value, name)
            self._unnamed.remove(value)
        else:
            return self.node("identity", {"x": value}, outputs=[name])[0]
        return value

    def output(self, name: str, value: Operand) -> Value:
        """Name a value, and return it from every call that does not choose its own outputs."""
        self._outputs[name] = self.name(name, value)
        return self._outputs[name]

    def node(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        outputs: int | Sequence[str] = 1,
        name: str | None = None,
    ) -> list[Value]:
        """Add a node of any op, given the count or the names of its results. An input may be a value's name."""
        operands = {
            key: [self._operand(item, f"{op}: {key}") for item in given]
            if isinstance(given, list | tuple) and any(isinstance(item, Value | str | np.ndarray) for item in given)
            else self._operand(given, f"{op}: {key}")
            for key, given in inputs.items()
        }
        for key, attr in (attrs or {}).items():
            if any(isinstance(item, Value) for item in _items(attr)):
                raise Invalid(f"{op}: {key} cannot hold a value; use size names, or give all of it as one tensor", key)
        results = (
            [self._generated(op) for _ in range(outputs)]
            if isinstance(outputs, int)
            else list(map(self._named, outputs))
        )
        self._nodes.append(Node(op, dict(operands), dict(attrs or {}), results, name))
        return list(results)

    def include(
        self, graph: Graph, inputs: Mapping[str, Operand] | None = None, constants: Mapping[str, Operand] | None = None
    ) -> dict[str, Value]:
        """Copy another graph into this one, and return its outputs.

        Its inputs become this graph's, unless given in `inputs`. Its values keep their names where those are free, and
        a graph included twice shares its constants. `constants` puts values of this graph in the place of its own.
        """
        given, replaced = dict(inputs or {}), dict(constants or {})
        if unknown := given.keys() - graph.inputs.keys():
            raise Invalid(f"the included graph has no input {min(unknown)!r}, only {list(graph.inputs)}", "inputs")
        if unknown := replaced.keys() - graph.constants.keys():
            hint = json_form.nearest(min(unknown), graph.constants)
            raise Invalid(f"the included graph has no constant {min(unknown)!r}. {hint}".rstrip(), "constants")
        nodes = list(graph._nodes)
        copies: dict[Value, Value] = {}
        sizes: dict[str, tuple[Value, int]] = {}  # Where to read each of the included graph's size names.
        undeclared: set[str] = set()
        for value, spec in list(graph._inputs.items()):
            names = {size: axis for axis, size in enumerate(spec["shape"]) if isinstance(size, str)}
            if value.name in given:
                copies[value] = self._operand(given[value.name], f"inputs.{value.name}")
                undeclared.update(names)
            else:
                copies[value] = self._shared_input(value.name, spec)
            sizes |= {size: (copies[value], axis) for size, axis in names.items()}
        held = {id(tensor): value for value, tensor in self._constants.items()}
        for value, tensor in list(graph._constants.items()):
            twin = held.get(id(tensor))
            if value.name in replaced:
                copies[value] = self._operand(replaced[value.name], f"constants.{value.name}")
            elif twin is not None and (twin.name == value.name or twin in self._unnamed):
                copies[value] = twin
            else:
                copies[value] = self._copy_of(value)
                self._constants[copies[value]] = tensor
        for node in nodes:
            operands: dict[str, Value | list[Value]] = {
                key: [copies[item] for item in operand] if isinstance(operand, list) else copies[operand]
                for key, operand in node.inputs.items()
            }
            attrs = dict(node.attrs)
            for key, attr in node.attrs.items():
                if any(isinstance(size, str) and size in undeclared for size in _items(attr)):
                    operands[key] = self._measured(attrs.pop(key), sizes)
            results = [self._copy_of(value) for value in node.outputs]
            copies.update(zip(node.outputs, results, strict=True))
            self._nodes.append(Node(node.op, operands, attrs, results, node.name, node.made_at))
        return {name: copies[value] for name, value in graph._outputs.items()}

    def to_dict(self) -> dict[str, Any]:
        """The graph as data, with its constants as they are held."""
        nodes = [node.to_dict(attrgetter("name")) for node in self._nodes]
        inputs = {value.name: copy.deepcopy(spec) for value, spec in self._inputs.items()}
        constants, outputs = self._read_constants(), list(self._outputs)
        more: dict[str, Any] = {"text": self.text.to_json()} if self.text else {}
        more |= {"loose_sizes": True} if self.loose_sizes else {}
        return {"format": 1, "inputs": inputs, "constants": constants, "nodes": nodes, "outputs": outputs, **more}

    def to_json(self) -> dict[str, Any]:
        """The graph as data that `json.dump` can write, with its arrays in base64."""
        return json_form.spelled(self.to_dict())

    @classmethod
    def from_json(cls, data: Mapping[str, Any] | str | bytes) -> Graph:
        """Read what `to_json` or `to_dict` gives, or JSON text. Every name is kept."""
        form, graph = json_form.read(data), cls()
        for name, spec in form.get("inputs", {}).items():
            graph.input(name, **spec)
        for name, tensor in form.get("constants", {}).items():
            graph.constant(name, tensor)
        for node in form.get("nodes", []):
            inputs = {
                key: [graph[name] for name in names] if isinstance(names, list) else graph[names]
                for key, names in node.get("inputs", {}).items()
            }
            graph.node(node["op"], inputs, node.get("attrs"), node["outputs"], node.get("name"))
        for name in form.get("outputs", []):
            graph.output(name, graph[name])
        graph.loose_sizes = form.get("loose_sizes", False)
        if "text" in form:
            graph.text = TextConfig.from_json(form["text"])
        return graph

    @contextmanager
    def _naming_lines(self) -> Iterator[None]:
        """An error about one of its nodes also says which line made that."""
        try:
            yield
        except OpserveError as error:
            if found := re.match(r"(?:graph\.)?nodes\[(\d+)]", error.where or ""):
                error.source = self._nodes[int(found[1])].source
            raise

    def _type_of(self, value: Value) -> tuple[str, Sequence[int | str]]:
        if spec := self._inputs.get(self._operand(value, "shape")):
            return spec["dtype"], spec["shape"]
        if isinstance(array := self._constants.get(value), np.ndarray):
            return array.dtype.name, array.shape
        self._types = self._types or Types(self._inputs, self._constants, self._nodes)
        with self._naming_lines():
            return self._types.of(value)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_types": None}

    def _read_inputs(self) -> dict[str, dict[str, Any]]:
        return {value.name: self._spec_of(value) for value in self._inputs}

    def _spec_of(self, value: Value) -> WriteThrough[Any]:
        def assign(key: str, entry: Any) -> None:
            self._assign_input(value.name, self._inputs[value] | {key: entry})

        def remove(keys: Collection[str]) -> None:
            raise Invalid(f"the input {value.name!r} needs its {' and '.join(sorted(keys))}", f"inputs.{value.name}")

        return WriteThrough(lambda: self._inputs[value], assign, remove)

    def _read_constants(self) -> dict[str, Any]:
        return {
            value.name: tensor.array.tolist() if isinstance(tensor, wire.Bare) else tensor
            for value, tensor in self._constants.items()
        }

    def _remove_unused(self, names: Collection[str]) -> None:
        """Takes inputs or constants out of the graph."""
        users = dict.fromkeys(self._outputs.values(), "it is an output")
        for node in self._nodes:
            users |= dict.fromkeys(node.operands, f"a node of the op {node.op} reads it")
        removed = {self[name] for name in names}
        if used := sorted(value.name for value in removed & users.keys()):
            raise Invalid(f"{used[0]!r} cannot be removed, as {users[self[used[0]]]}")
        for value in removed:
            del self._values[value.name]
            self._inputs.pop(value, None)
            self._constants.pop(value, None)
        self._operands = {key: pair for key, pair in self._operands.items() if pair[1] not in removed}

    def _remove_outputs(self, names: Collection[str]) -> None:
        for name in names:
            del self._outputs[name]

    def _assign_input(self, name: str, spec: Mapping[str, Any]) -> None:
        if spec.keys() != {"dtype", "shape"}:
            raise Invalid(f"an input has a dtype and a shape, but {name!r} has {list(spec)}", f"inputs.{name}")
        if (value := self._values.get(name)) in self._inputs:
            self._inputs[value], self._types = _input_spec(name, **spec), None
        else:
            self.input(name, **spec)

    def _assign_constant(self, name: str, tensor: TensorLike) -> None:
        if (value := self._values.get(name)) in self._constants:
            self._constants[value], self._types = _held(as_tensor(tensor, f"constants.{name}")), None
            self._operands = {key: pair for key, pair in self._operands.items() if pair[1] is not value}
        else:
            self.constant(name, tensor)

    def _perform(self, call: OpCall, options: Mapping[str, Any]) -> Any:
        inputs = {
            key: [self._operand(item, f"{call.op}: {key}") for item in given]
            if key in call.lists
            else self._operand(given, f"{call.op}: {key}")
            for key, given in call.inputs.items()
        }
        counts = [_list_length(call, name) for name in call.outputs]
        total = sum(1 if count is None else count for count in counts)
        results = iter(self.node(call.op, inputs, {**call.attrs, **options}, total))
        grouped = [next(results) if count is None else list(itertools.islice(results, count)) for count in counts]
        return call.returned(dict(zip(call.outputs, grouped, strict=True)))

    def _operand(self, given: Any, where: str) -> Value:
        if isinstance(given, str):
            if given not in self._values:
                raise Invalid(f"{where}: no value is named {given!r}")
            return self._values[given]
        if isinstance(given, Value):
            if given.graph is not self:
                raise Invalid(f"{where}: {given!r} belongs to another graph; `include` that graph first")
            if self._values.get(given.name) is not given:
                raise Invalid(f"{where}: {given!r} was removed from the graph")
            return given
        if id(given) in self._operands:
            return self._operands[id(given)][1]
        tensor = as_tensor(given, where)
        value = self._generated("constant")
        self._constants[value] = _held(tensor)
        if not isinstance(tensor, wire.Bare):
            self._operands[id(given)] = given, value
        return value

    def _shared_input(self, name: str, spec: dict[str, Any]) -> Value:
        own = self.inputs.get(name)
        if own not in (None, spec):
            raise Invalid(f"the input {name!r} is {own} here, but {spec} in the included graph; pass it in `inputs`")
        return self[name] if own else self.input(name, **spec)

    def _measured(self, attr: Any, sizes: Mapping[str, tuple[Value, int]]) -> Value:
        """An attr with size names that no input of this graph declares, as a tensor read from shapes."""
        parts: list[Operand] = []
        for size in _items(attr):
            if size in sizes:
                value, axis = sizes[size]
                parts.append(self.shape(value, start=axis, end=axis + 1))
            else:
                parts.append(np.array([size], np.int64))
        return self.concat(parts, axis=0) if isinstance(attr, list | tuple) else self.reshape(parts[0], [])

    def _copy_of(self, value: Value) -> Value:
        if value in value.graph._unnamed:
            return self._generated(value.name.rpartition("_")[0])
        if value.name in self._values and self[value.name] not in self._unnamed:
            return self._generated(value.name)
        borrowed = self._named(value.name)
        self._borrowed.add(borrowed)
        return borrowed

    def _free_name(self, stem: str) -> str:
        return next(name for number in self._numbers if (name := f"{stem}_{number}") not in self._values)

    def _generated(self, stem: str) -> Value:
        value = self._named(self._free_name(stem))
        self._unnamed.add(value)
        return value

    def _named(self, name: str) -> Value:
        self._vacate(name)
        value = self._values[name] = Value(self, name)
        return value

    def _vacate(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise Invalid(f"a value's name must be text, but is {name!r}")
        if (holder := self._values.get(name)) is not None:
            if holder not in self._unnamed and holder not in self._borrowed:
                raise Invalid(f"the graph already has a value named {name!r}")
            self._rename(holder, self._free_name(name))

    def _rename(self, value: Value, name: str) -> None:
        self._values[name] = self._values.pop(value.name)
        value.name = name


def _input_spec(name: str, dtype: DTypeLike, shape: Sizes) -> dict[str, Any]:
    named = dtype if isinstance(dtype, str) else wire.dtype_name(np.dtype(dtype), f"inputs.{name}")
    return {"dtype": named, "shape": [int(n) if isinstance(n, np.integer) else n for n in shape]}


def _held(tensor: wire.Tensor) -> wire.Tensor | list[Any]:
    """Bare numbers are kept as the list that `constants` gives, so that a change to that list shows."""
    return tensor.array.tolist() if isinstance(tensor, wire.Bare) and tensor.array.ndim else tensor


def _items(attr: Any) -> Sequence[Any]:
    return attr if isinstance(attr, list | tuple) else [attr]


def _list_length(call: OpCall, output: str) -> int | None:
    """How many values an output holds, if it is a list. A node must name each of them."""
    if call.op == "split":
        if "split" not in call.attrs and "num_outputs" not in call.attrs:
            raise Invalid("split: give a list of sizes or num_outputs; for a tensor of sizes, use `node`", "split")
        return int(call.attrs.get("num_outputs") or len(call.attrs["split"]))
    like = "a" if call.op == "batched_gemm" else output.removeprefix("d_")
    return len(call.inputs[like]) if like in call.lists else None
