"""Walks a model's nodes into a graph, inlining functions and noting everything that we lack."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.defs import OpSchema, SchemaError
from onnx.shape_inference import InferenceError, infer_node_outputs

from .. import wire
from .._graph import Graph, Value
from ..errors import Invalid
from . import attention, einsum, ops  # noqa: F401 (they register converters)
from .converter import CONVERTERS, Site
from .functions import bound_nodes, standard_function, with_defaults
from .tensors import Unsupported, constant_array, declared_shape, dtype_of, read_array, read_attribute

# An older model is read only if its ops meant then what they mean in this opset.
OLDEST_OPSET = 11
# Functions that call functions can stand for any number of nodes, or call themselves.
MAX_NODES, MAX_DEPTH = 200_000, 50
# Constants up to this size may be axes or shapes, from which ONNX infers ranks.
SMALL = 64


@dataclass(frozen=True)
class Scope:
    """The graph, or one call of a function. A value is None where it comes from something that we lack."""

    opsets: dict[str, int]
    values: dict[str, Value | None] = field(default_factory=dict)
    depth: int = 0

    @property
    def opset(self) -> int:
        return self.opsets.get("", OLDEST_OPSET)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class Importer:
    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        self._model, self._folder = model, folder
        self._functions = {
            (function.domain, function.name, function.overload): function for function in model.functions
        }
        self._graph = Graph()
        self._types: dict[Value, TypeProto] = {}
        self._constants: dict[Value, wire.Array] = {}
        self._lacking: set[str] = set()
        self._visited = 0

    def run(self) -> Graph:
        source, scope = self._model.graph, Scope(_opsets(self._model.opset_import))
        if not source.output:
            raise Invalid("this is not a whole ONNX model: it has no outputs")
        opset, newest = scope.opset, onnx.defs.onnx_opset_version()
        if opset > newest:
            raise Invalid(f"the model has opset {opset}, but the installed onnx package stops at {newest}: upgrade it")
        self._declare(source, scope)
        self._walk(source.node, scope)
        outputs = {output.name: self._look_up(output.name, scope, "the model's outputs") for output in source.output}
        if self._lacking:
            raise Invalid(f"the model needs what opserve lacks: {', '.join(sorted(self._lacking))}")
        for name, value in outputs.items():
            if value is None:
                raise Invalid(f'the output "{name}" needs a result that one of the model\'s functions does not give')
            self._graph.output(name, value)
        return self._graph

    def _declare(self, source: onnx.GraphProto, scope: Scope) -> None:
        read = {name for node in source.node for name in node.input} | {output.name for output in source.output}
        stored = {tensor.name: tensor for tensor in source.initializer}
        for name, tensor in (stored | {tensor.values.name: tensor for tensor in source.sparse_initializer}).items():
            scope.values[name] = None
            if name in read:
                with self._noting():
                    scope.values[name] = self._constant(read_array(tensor, self._folder), name)
        # An input that also has stored data is a weight, which `constants` can replace for a call.
        for declared in (declared for declared in source.input if declared.name not in scope.values):
            scope.values[declared.name] = None
            with self._noting():
                dtype, shape = dtype_of(declared.type), declared_shape(declared)
                value = scope.values[declared.name] = self._graph.input(declared.name, dtype, shape)
                self._types[value] = helper.make_tensor_type_proto(declared.type.tensor_type.elem_type, shape)

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except Unsupported as lack:
            self._lacking.add(str(lack))

    def _constant(self, array: wire.Array, name: str | None) -> Value:
        value = self._graph.constant(name, array) if name else self._graph.identity(array)
        self._types[value] = helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        self._constants[value] = array
        return value

    def _look_up(self, name: str, scope: Scope, reader: str) -> Value | None:
        if name not in scope.values:
            raise Invalid(f'{reader}: no value "{name}" is defined before it')
        return scope.values[name]

    def _walk(self, nodes: Iterable[NodeProto], scope: Scope) -> None:
        for node in nodes:
            self._visited += 1
            if self._visited > MAX_NODES or scope.depth > MAX_DEPTH:
                raise Invalid(f"the model has over {MAX_NODES:,} nodes, or functions nested over {MAX_DEPTH} deep")
            label = f'{node.op_type} (node "{node.name or next(iter(node.output), "")}")'
            inputs = [self._look_up(name, scope, label) if name else None for name in node.input]
            results: Sequence[Value | None] = ()
            try:
                with self._noting():
                    results = self._node(node, inputs, scope)
            # The last two come from what ONNX's checks let through, such as a name that is not UTF-8.
            except (ValidationError, InferenceError, ValueError, TypeError) as error:
                raise Invalid(f"{label} is not valid ONNX: {' '.join(str(error).split())}") from error
            scope.values.update(dict.fromkeys(node.output))
            for name, value in zip(node.output, results, strict=False):
                if name and value is not None:
                    scope.values[name] = value if scope.depth else self._named(name, value)

    def _named(self, name: str, value: Value) -> Value:
        named = self._graph.name(name, value)
        self._types[named] = self._types[value]
        if value in self._constants:
            self._constants[named] = self._constants[value]
        return named

    def _node(self, node: NodeProto, inputs: list[Value | None], scope: Scope) -> Sequence[Value | None]:
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, node, with_defaults(node, function.attribute_proto), inputs, scope)
        if _domain(node.domain):
            raise Unsupported(f"{node.domain}.{node.op_type}")
        opset = scope.opset
        try:
            schema = onnx.defs.get_schema(node.op_type, opset)
        except SchemaError:
            raise Unsupported(f"{node.op_type} (not part of opset {opset})") from None
        if node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1:
            array = constant_array(node.attribute[0], self._folder)
            return [self._constant(array, None if scope.depth else node.output[0])]
        if (
            opset < OLDEST_OPSET
            and schema.since_version < onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version
        ):
            raise Unsupported(f"{node.op_type} (before opset {OLDEST_OPSET})")
        if node.op_type not in CONVERTERS and not schema.all_function_opset_versions:  # type: ignore[attr-defined]
            self._survey(node, scope)
            raise Unsupported(node.op_type)
        if any(name and value is None for name, value in zip(node.input, inputs, strict=True)):
            return ()
        types = self._infer(schema, node, inputs, opset)
        attributes = with_defaults(node, [attribute.default_value for attribute in schema.attributes.values()])
        if node.op_type in CONVERTERS:
            results = self._convert(schema, node, attributes, inputs)
        else:
            results = self._expand(schema, node, attributes, inputs, scope)
        for name, value in zip(node.output, results, strict=False):
            if name in types and value is not None:
                self._types.setdefault(value, types[name])
        return results

    def _infer(self, schema: OpSchema, node: NodeProto, inputs: list[Value | None], opset: int) -> dict[str, TypeProto]:
        """Checks a node by ONNX's own rules, and gives the types of its outputs."""
        given = {name: value for name, value in zip(node.input, inputs, strict=True) if value is not None}
        known = {name: self._constants[value] for name, value in given.items() if value in self._constants}
        types = infer_node_outputs(
            schema,
            node,
            {name: self._types[value] for name, value in given.items()},
            {name: numpy_helper.from_array(array) for name, array in known.items() if array.size <= SMALL},
            opset_imports=[helper.make_opsetid("", opset)],
        )
        for kind in types.values():
            dtype_of(kind)
        return types

    def _convert(
        self, schema: OpSchema, node: NodeProto, attributes: dict[str, AttributeProto], inputs: list[Value | None]
    ) -> Sequence[Value | None]:
        converter = CONVERTERS[node.op_type]
        site = Site(self._graph, schema.since_version, node.output, self._types, self._constants)
        attrs = {ops.snake_case(name): read_attribute(value, self._folder) for name, value in attributes.items()}
        try:
            inspect.signature(converter).bind(site, *inputs, **attrs)
        except TypeError:  # A newer onnx package has given the op more inputs or attributes.
            raise Unsupported(f"{node.op_type} (as of opset {schema.since_version})") from None
        try:
            results = converter(site, *inputs, **attrs)
        except Unsupported as lack:
            raise Unsupported(f"{node.op_type} ({lack})") from None
        return [results] if isinstance(results, Value) else results

    def _expand(
        self,
        schema: OpSchema,
        node: NodeProto,
        attributes: dict[str, AttributeProto],
        inputs: list[Value | None],
        scope: Scope,
    ) -> Sequence[Value | None]:
        """Inlines ONNX's definition of an op. What that lacks is reported as the op, which is all the model shows."""
        types = [TypeProto() if value is None else self._types[value] for value in inputs]
        function = standard_function(schema, scope.opset, node, types)
        outer, self._lacking = self._lacking, set()
        results = self._call(function, node, attributes, inputs, scope)
        inner, self._lacking = self._lacking, outer
        if inner or not function.node:
            raise Unsupported(node.op_type)
        return results

    def _call(
        self,
        function: FunctionProto,
        node: NodeProto,
        attributes: dict[str, AttributeProto],
        inputs: list[Value | None],
        caller: Scope,
    ) -> list[Value | None]:
        given = {formal: value for formal, name, value in zip(function.input, node.input, inputs, strict=False) if name}
        scope = Scope(caller.opsets | _opsets(function.opset_import), given, caller.depth + 1)
        self._walk(bound_nodes(function, attributes, absent=set(function.input) - set(given)), scope)
        return [scope.values.get(name) for name in function.output]

    def _survey(self, node: NodeProto, scope: Scope) -> None:
        """Notes what the branches and loop bodies of a node lack too, so that the refusal is complete."""
        for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
            unknown: dict[str, Value | None] = dict.fromkeys(name for inner in body.node for name in inner.input)
            self._walk(body.node, Scope(scope.opsets, unknown, scope.depth + 1))
