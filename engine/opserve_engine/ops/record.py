"""The record of an op, read from the signature of the function that defines it.

Positional parameters are inputs, annotated with what they take; keyword-only ones are attrs. The function checks shapes
and returns values made from primitives or other ops, which gives the op its result types, cost and gradient.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_origin

from pydantic import BaseModel, Field, GetPydanticSchema, create_model
from pydantic_core import core_schema

from ..core.ir import Value
from ..core.sizes import Dim
from ..core.tensors import DTYPES, FLOATS, INTEGERS
from ..core.validation import Schema


@dataclass(frozen=True)
class Takes:
    """The dtypes that an input takes. An op's `shared` inputs must all have the same one."""

    name: str
    dtypes: frozenset[str]
    wording: str
    shared: bool = True

    @property
    def bare_dtype(self) -> str:
        return next(dtype for dtype in ("float32", "int64", "uint8", "bool") if dtype in self.dtypes)


INDEX = Takes("index", INTEGERS, "an integer tensor", shared=False)
FREE = Takes("free", frozenset(DTYPES), "a tensor", shared=False)

Float: TypeAlias = Annotated[Value, Takes("float", FLOATS, "floating")]
Number: TypeAlias = Annotated[Value, Takes("number", FLOATS | INTEGERS, "floating or integer")]
Data: TypeAlias = Annotated[Value, Takes("any", frozenset(DTYPES), "a tensor")]
Bool: TypeAlias = Annotated[Value, Takes("bool", frozenset({"bool"}), "bool")]
Bytes: TypeAlias = Annotated[Value, Takes("bytes", frozenset({"uint8"}), "uint8", shared=False)]
Index: TypeAlias = Annotated[Value, INDEX]
Mask: TypeAlias = Annotated[Value, Takes("mask", INTEGERS | {"bool"}, "bool or integer", shared=False)]
Free: TypeAlias = Annotated[Value, FREE]

_NUMBER_OR_NAME = core_schema.union_schema(
    [core_schema.int_schema(), core_schema.str_schema(min_length=1, strict=True)],
    custom_error_type="size",
    custom_error_message="should be a whole number or a size name",
)
SizeSchema = GetPydanticSchema(lambda *_: _NUMBER_OR_NAME)

# Attrs of these types may hold size names, and may be sent as integer inputs instead.
Count: TypeAlias = Annotated[Dim, SizeSchema]
Counts: TypeAlias = Annotated[list[Count], Field(max_length=4096)]

Scalar: TypeAlias = bool | Annotated[int, Field(ge=-(1 << 63), lt=1 << 63)] | float
Finite: TypeAlias = Annotated[float, Field(allow_inf_nan=False)]
NotNegative: TypeAlias = Annotated[float, Field(ge=0, allow_inf_nan=False)]

Operand: TypeAlias = Value | list[Value]

# While a graph is traced: gives the largest element of an integer value, which the call's data decides. The flag says
# whether zero will do for a call that is only explained, and so has no data.
largest_element: ContextVar[Callable[[Value, bool], Dim]] = ContextVar("largest_element")


@dataclass(frozen=True)
class Input:
    takes: Takes
    optional: bool = False
    is_list: bool = False


@dataclass(frozen=True)
class Attr:
    annotation: Any
    default: Any  # `...` when required

    @cached_property
    def as_input(self) -> bool:
        return SizeSchema in _parts(self.annotation)

    @cached_property
    def is_list(self) -> bool:
        return any(get_origin(part) is list for part in _parts(self.annotation))


@dataclass(frozen=True)
class Output:
    is_list: bool = False
    when: str | None = None  # the attr or optional input that it exists for


@dataclass
class Op:
    name: str
    doc: str
    family: str
    function: Callable[..., Any]
    inputs: dict[str, Input]
    attrs: dict[str, Attr]
    outputs: dict[str, Output]
    example: dict[str, Any] = field(default_factory=dict)
    differentiable: bool = False

    @cached_property
    def list_inputs(self) -> frozenset[str]:
        return frozenset(name for name, spec in self.inputs.items() if spec.is_list)

    @cached_property
    def attrs_model(self) -> type[BaseModel]:
        fields: dict[str, Any] = {name: (attr.annotation, attr.default) for name, attr in self.attrs.items()}
        return create_model(self.name, __base__=Schema, **fields)

    def __call__(self, inputs: Mapping[str, Operand], attrs: Mapping[str, Any]) -> dict[str, Operand]:
        """The op's results by name, for arguments whose names and dtypes have been checked."""
        results = self.function(**inputs, **attrs)
        names = [
            name for name, out in self.outputs.items() if not out.when or out.when in inputs or attrs.get(out.when)
        ]
        return dict(zip(names, results if isinstance(results, tuple) else (results,), strict=True))


OPS: dict[str, Op] = {}
Item = TypeVar("Item")
Function = TypeVar("Function", bound=Callable[..., Any])


def op(
    example: dict[str, Any], *, name: str = "", family: str = "", differentiable: bool = True, **more_outputs: Output
) -> Callable[[Function], Function]:
    """Registers a function as an op. `example` holds the inputs and attrs of a small call. Its name and its family
    are by default those of the function and its module."""

    def register(function: Function) -> Function:
        signature = inspect.signature(function)
        inputs, attrs = {}, {}
        for parameter in signature.parameters.values():
            required = parameter.default is parameter.empty
            if parameter.kind is parameter.KEYWORD_ONLY:
                attrs[parameter.name] = Attr(parameter.annotation, ... if required else parameter.default)
            else:
                parts = _parts(parameter.annotation)
                takes = next(part for part in parts if isinstance(part, Takes))
                inputs[parameter.name] = Input(takes, not required, any(get_origin(part) is list for part in parts))
        outputs = {"out": Output(is_list=get_origin(signature.return_annotation) is list), **more_outputs}
        own_name, own_family = name or function.__name__, family or function.__module__.rpartition(".")[2]
        doc = " ".join((function.__doc__ or "").split())
        OPS[own_name] = Op(own_name, doc, own_family, function, inputs, attrs, outputs, example, differentiable)
        return function

    return register


def flat(operands: Iterable[Item | list[Item]]) -> list[Item]:
    return [item for operand in operands for item in (operand if isinstance(operand, list) else [operand])]


def _parts(annotation: Any) -> list[Any]:
    return [annotation, *(part for argument in get_args(annotation) for part in _parts(argument))]
