"""Walks a model's nodes into a graph, inlining functions and noting everything that we lack."""

import inspect
from collections import ChainMap
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper
from onnx.checker import ValidationError
from onnx.defs import OpSchema, SchemaError
from onnx.shape_inference import InferenceError, infer_node_outputs

from .. import wire
from .._graph import Graph, Value
from ..errors import Invalid
from . import attention, einsum, fused, fused_attention, n_bits, ops, quantized, windows  # noqa: F401 (they add converters)
from .converter import CONVERTERS, Site, Source
from .functions import bound_nodes, standard_function, with_defaults
from .order import bodies, in_order, names_read
from .refusals import refusal
from .tensors import Unsupported, constant_array, declared_shape, dtype_of, read_array, read_attribute, without_shape

# An older model is read only if its ops meant then what they mean in this opset.
OLDEST_OPSET = 11
# Functions that call functions can stand for any number of nodes, or call themselves.
MAX_NODES, MAX_DEPTH = 200_000, 50
# Constants up to this size may be axes or shapes, from which ONNX infers ranks.
SMALL = 64
# ONNX Runtime wrote LayerNormalization into models of any opset, before it became standard in this one.
LAYER_NORM_OPSET = 17


@dataclass(frozen=True)
class Scope:
    """The graph, a branch, or one call of a function. A value is None where it comes from something that we lack."""

    opsets: dict[str, int]
    values: MutableMapping[str, Value | None] = field(default_factory=dict)
    depth: int = 0
    may_not_run: bool = False  # it is, or lies in, a branch that the server chooses or not

    @property
    def opset(self) -> int:
        return self.opsets.get("", OLDEST_OPSET)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _full_name(node: NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if _domain(node.domain) else node.op_type


class Importer:
    def __init__(self, model: onnx.ModelProto, file: Path | None) -> None:
        self._model, self._file = model, file
        self._functions = {
            (function.domain, function.name, function.overload): function for function in model.functions
        }
        self._graph = Graph()
        self._graph.loose_sizes = True
        self._types: dict[Value, TypeProto] = {}
        self._constants: dict[Value, wire.Array] = {}
        self._sources: dict[Value, Source] = {}
        self._superseded: set[Value] = set()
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
        self._walk(in_order(source.node), scope)
        outputs = {output.name: self._look_up(output.name, scope, "the model's outputs") for output in source.output}
        if self._lacking:
            raise refusal(self._lacking)
        for name, value in outputs.items():
            if value is None:
                raise Invalid(f'the output "{name}" needs a result that its node does not give, as for training')
            self._graph.output(name, value)
        self._drop_superseded()
        return self._graph

    def _drop_superseded(self) -> None:
        names = {value.name for value in self._superseded} - self._graph.outputs.keys()
        for node in self._graph.to_dict()["nodes"] if names else ():
            for operand in node["inputs"].values():
                names.difference_update(operand if isinstance(operand, list) else [operand])
        if names:
            self._graph.constants = {name: x for name, x in self._graph.constants.items() if name not in names}

    def _store(self, source: GraphProto, scope: Scope) -> None:
        read = set(names_read(source))
        stored = {tensor.name: tensor for tensor in source.initializer}
        for name, tensor in (stored | {tensor.values.name: tensor for tensor in source.sparse_initializer}).items():
            scope.values[name] = None
            if name in read:
                with self._noting():
                    scope.values[name] = self._constant(read_array(tensor, self._file), tensor, name, scope)

    def _declare(self, source: GraphProto, scope: Scope) -> None:
        self._store(source, scope)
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

    def _constant(self, array: wire.Array, stored: TensorProto, name: str, scope: Scope) -> Value:
        value = self._graph.identity(array) if scope.depth or not name else self._graph.constant(name, array)
        code = stored.data_type or helper.np_dtype_to_tensor_dtype(array.dtype)
        self._types[value] = helper.make_tensor_type_proto(code, array.shape)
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
        lacks_input = any(name and value is None for name, value in zip(node.input, inputs, strict=True))
        if _domain(node.domain) or not onnx.defs.has(node.op_type):
            if _full_name(node) not in CONVERTERS:
                raise Unsupported(_full_name(node))
            return () if lacks_input else self._convert_without_schema(node, inputs)
        opset = max(scope.opset, LAYER_NORM_OPSET) if node.op_type == "LayerNormalization" else scope.opset
        try:
            schema = onnx.defs.get_schema(node.op_type, opset)
        except SchemaError:
            raise Unsupported(f"{node.op_type} (not part of opset {opset})") from None
        if node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1:
            array = constant_array(node.attribute[0], self._file)
            return [self._constant(array, node.attribute[0].t, node.output[0], scope)]
        if node.op_type == "If":
            return self._if(node, inputs, scope)
        if (
            opset < OLDEST_OPSET
            and schema.since_version < onnx.defs.get_schema(node.op_type, OLDEST_OPSET).since_version
        ):
            raise Unsupported(f"{node.op_type} (before opset {OLDEST_OPSET})")
        if node.op_type not in CONVERTERS and not schema.all_function_opset_versions:  # type: ignore[attr-defined]
            self._survey(node, scope)
            raise Unsupported(node.op_type)
        if lacks_input:
            return ()
        try:
            types = self._infer(schema, node, inputs, opset)
        except InferenceError:
            if not scope.may_not_run:
                raise
            types = self._infer(schema, node, inputs, opset, with_shapes=False)
        attributes = with_defaults(node, [attribute.default_value for attribute in schema.attributes.values()])
        if node.op_type in CONVERTERS:
            results = self._convert(node, schema.since_version, attributes, inputs)
        else:
            results = self._expand(schema, node, attributes, inputs, scope)
        for name, value in zip(node.output, results, strict=False):
            if name in types and value is not None:
                self._types.setdefault(value, types[name])
        return results

    def _infer(
        self, schema: OpSchema, node: NodeProto, inputs: list[Value | None], opset: int, with_shapes: bool = True
    ) -> dict[str, TypeProto]:
        """Checks a node by ONNX's own rules, and gives the types of its outputs."""
        given = {name: value for name, value in zip(node.input, inputs, strict=True) if value is not None}
        known = {name: self._constants[value] for name, value in given.items() if value in self._constants}
        types = infer_node_outputs(
            schema,
            node,
            {name: self._types[x] if with_shapes else without_shape(self._types[x]) for name, x in given.items()},
            {name: numpy_helper.from_array(array) for name, array in known.items() if array.size <= SMALL},
            opset_imports=[helper.make_opsetid("", opset)],
        )
        for kind in types.values():
            dtype_of(kind)
        return types

    def _site(self, node: NodeProto, version: int) -> Site:
        return Site(self._graph, version, node.output, self._types, self._constants, self._sources, self._superseded)

    def _convert(
        self, node: NodeProto, version: int, attributes: dict[str, AttributeProto], inputs: list[Value | None]
    ) -> Sequence[Value | None]:
        op_type, site = _full_name(node), self._site(node, version)
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        attrs = {ops.snake_case(name): read_attribute(value, self._file) for name, value in attributes.items()}
        signature = inspect.signature(CONVERTERS[op_type])
        try:
            arguments = signature.bind(site, *inputs, **attrs).arguments
        except TypeError:  # The op has gained inputs or attributes.
            more = ", ".join(sorted(attrs.keys() - signature.parameters.keys())) or f"{len(inputs)} inputs"
            raise Unsupported(f"{op_type} (as of opset {version})" if version else f"{op_type} ({more})") from None
        if absent := [
            name for name, x in arguments.items() if x is None and signature.parameters[name].annotation is Value
        ]:
            raise ValueError(f"its input {absent[0]} is left out")
        try:
            made = CONVERTERS[op_type](site, *inputs, **attrs)
        except Unsupported as lack:
            raise Unsupported(f"{op_type} ({lack})") from None
        results: list[Value | None] = [made] if isinstance(made, Value) else [*made]
        for value in results:
            if value is not None:
                self._sources.setdefault(value, Source(op_type, inputs, attrs, results))
        return results

    def _convert_without_schema(self, node: NodeProto, inputs: list[Value | None]) -> Sequence[Value | None]:
        site, given = self._site(node, 0), [value for value in inputs if value is not None]
        results = self._convert(node, 0, with_defaults(node, ()), inputs)
        for value in results:
            if value is not None and value not in self._types:
                dtype = next((dtype for dtype in map(site.dtype, given) if "float" in dtype), "float32")
                site.typed(value, dtype, site.broadcast_rank(*given))
        return results

    def _if(self, node: NodeProto, inputs: list[Value | None], scope: Scope) -> Sequence[Value | None]:
        """Both branches join the graph, unless the condition is stored. The server reads only the one that it takes."""
        [condition] = inputs
        branches = [helper.get_node_attr_value(node, name) for name in ("then_branch", "else_branch")]
        if not all(isinstance(branch, GraphProto) for branch in branches):
            raise ValueError("its branches are not graphs")
        if condition is not None and condition in self._constants:
            return self._branch(branches[not self._constants[condition].item()], scope)
        then, otherwise = (self._branch(branch, replace(scope, may_not_run=True)) for branch in branches)
        if condition is None:
            return ()
        g, site = self._graph, self._site(node, 0)
        flag = g.reshape(g.cast(condition, to="int64"), [])
        return [
            None
            if a is None or b is None
            else site.typed(g.if_(a, b, flag), site.dtype(a), site.rank(a) if site.rank(a) == site.rank(b) else None)
            for a, b in zip(then, otherwise, strict=True)
        ]

    def _branch(self, body: GraphProto, outer: Scope) -> list[Value | None]:
        scope = replace(outer, values=ChainMap({}, outer.values), depth=outer.depth + 1)
        self._store(body, scope)
        self._walk(in_order(body.node), scope)
        return [self._look_up(output.name, scope, "a branch's outputs") for output in body.output]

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
        scope = Scope(caller.opsets | _opsets(function.opset_import), given, caller.depth + 1, caller.may_not_run)
        self._walk(bound_nodes(function, attributes, absent=set(function.input) - set(given)), scope)
        return [scope.values.get(name) for name in function.output]

    def _survey(self, node: NodeProto, scope: Scope) -> None:
        """Notes what the bodies of a loop lack too, so that the refusal is complete."""
        for body in bodies(node):
            unknown: dict[str, Value | None] = dict.fromkeys(names_read(body))
            self._walk(body.node, Scope(scope.opsets, unknown, scope.depth + 1))
