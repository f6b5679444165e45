"""The bodies of ONNX functions: those that a model carries, and those that define standard ops."""

from collections.abc import Iterator, Sequence

from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto
from onnx.defs import OpSchema


def standard_function(schema: OpSchema, opset: int, node: NodeProto, types: Sequence[TypeProto]) -> FunctionProto:
    """The definition of a standard op by others, for this call of it."""
    versions = schema.all_function_opset_versions  # type: ignore[attr-defined]
    version = max((version for version in versions if version <= opset), default=min(versions))
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        body = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, node.SerializeToString(), [kind.SerializeToString() for kind in types]
        )
    function: FunctionProto = FunctionProto.FromString(body)
    return function


def with_defaults(node: NodeProto, defaults: Sequence[AttributeProto]) -> dict[str, AttributeProto]:
    return {attribute.name: attribute for attribute in (*defaults, *node.attribute) if attribute.name}


def bound_nodes(function: FunctionProto, given: dict[str, AttributeProto], absent: set[str]) -> Iterator[NodeProto]:
    """The function's nodes, with the caller's attributes in place of references to them, and without the
    inputs that it left out."""
    for node in function.node:
        bound = NodeProto()
        bound.CopyFrom(node)
        bound.input[:] = ["" if name in absent else name for name in node.input]
        del bound.attribute[:]
        for attribute in node.attribute:
            if source := given.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
                bound.attribute.append(source)
                bound.attribute[-1].name = attribute.name
        yield bound
