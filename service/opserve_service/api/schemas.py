"""The bodies of requests and replies. Tensors and graphs are only described: the codec and the engine check them."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, GetPydanticSchema, SkipValidation
from typing_extensions import TypeAliasType

from opserve import wire
from opserve_engine import GradSpec, GraphSpec, Schema


def described_as(kind: Any) -> GetPydanticSchema:
    return GetPydanticSchema(lambda _, handler: handler.generate_schema(Annotated[kind, SkipValidation]))


class Body(Schema):
    model_config = ConfigDict(strict=True, use_attribute_docstrings=True)


Dtype = Annotated[str, Field(json_schema_extra={"enum": list(wire.DTYPES)})]
Shape = Annotated[list[Annotated[int, Field(ge=0)]], Field(max_length=wire.MAX_RANK)]
Numbers = TypeAliasType("Numbers", "bool | float | Literal['NaN', 'Infinity', '-Infinity'] | list[Numbers]")


class TypedTensor(Body):
    """In msgpack, `data` may be a bin of little-endian, row-major bytes, and replies use that form."""

    dtype: Dtype
    shape: Shape | None = None
    """May be left out when the data is nested."""
    data: Numbers


class Base64Tensor(Body):
    dtype: Dtype
    shape: Shape
    base64: str
    """Little-endian, row-major bytes."""


class StoredTensor(Body):
    ref: str = Field(pattern="^sha256:[0-9a-f]{64}$")


class TensorSpec(Body):
    dtype: Dtype
    shape: Shape


AnyTensor = TypeAliasType("AnyTensor", TypedTensor | Base64Tensor | StoredTensor | Numbers)
Tensors = Annotated[Any, described_as(dict[str, AnyTensor])]


class CallOptions(Body):
    device: str | None = Field(None, examples=["cpu"])
    """A device such as "cuda:1", or a kind such as "cuda". By default, the kind that the server lists first."""
    timeout_ms: float | None = Field(None, gt=0)
    """Counted from the request's arrival."""
    profile: bool = False
    """Report the time of each step. An infer key gets no such report."""


class OpCall(CallOptions):
    inputs: Annotated[Any, described_as(dict[str, AnyTensor | list[AnyTensor]])] = Field(default_factory=dict)
    attrs: dict[str, Any] | None = None


class GraphOptions(CallOptions):
    inputs: Tensors = Field(default_factory=dict)
    outputs: list[str] | None = None
    """Any named values, intermediate ones too. By default, the graph's outputs."""
    constants: Annotated[Any, described_as(dict[str, AnyTensor] | None)] = None
    """Replacements for named constants, in this call alone."""
    grad: Annotated[Any, described_as(GradSpec | None)] = None


class ModelCall(GraphOptions):
    version: int | None = Field(None, ge=1, lt=1 << 63)
    """By default, the current one."""


class GraphCall(GraphOptions):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "graph": {
                        "inputs": {"x": {"dtype": "float32", "shape": ["batch", 3]}},
                        "nodes": [{"op": "softmax", "inputs": {"x": "x"}, "outputs": ["y"]}],
                        "outputs": ["y"],
                    },
                    "inputs": {"x": [[1, 2, 3]]},
                }
            ]
        }
    )

    graph: Annotated[Any, described_as(GraphSpec)]


class ExplainCall(ModelCall):
    graph: Annotated[Any, described_as(GraphSpec | str)]
    """A graph, or the name of a registered one."""
    inputs: Annotated[Any, described_as(dict[str, AnyTensor | TensorSpec])] = Field(default_factory=dict)


class StepTime(BaseModel):
    op: str
    node: str | None
    ms: float


class CallReply(BaseModel):
    outputs: dict[str, TypedTensor | list[TypedTensor]]
    grads: dict[str, TypedTensor] | None = None
    profile: list[StepTime] | None = None
    version: int | None = Field(None, description="Of the registered graph that ran.")


class StepOutput(BaseModel):
    name: str
    dtype: Dtype
    shape: list[int]


class PlanStep(BaseModel):
    op: str
    node: str | None
    inputs: list[str]
    outputs: list[StepOutput]
    flops: int
    bytes: int
    precision: str | None = Field(None, description="What a product or an attention multiplies in.")


class Explanation(BaseModel):
    outputs: dict[str, TensorSpec]
    grads: dict[str, TensorSpec] | None = None
    steps: list[PlanStep]
    flops: int
    peak_bytes: int
    precision: str = Field(description="What the operands of products are rounded to.")
    notes: list[str] = Field(description="Where the plan differs from what the graph's options allow, and why.")
    version: int | None = None


class OpRecord(BaseModel):
    name: str
    doc: str
    family: str
    differentiable: bool
    inputs: list[dict[str, Any]]
    attrs: list[dict[str, Any]]
    outputs: list[dict[str, Any]]
    example: dict[str, Any]


class OpList(BaseModel):
    ops: list[OpRecord]


class Info(BaseModel):
    version: str
    devices: list[str]
    isa: str
    threads: int = Field(description="Of the process that answered.")
    processes: int
    limits: dict[str, float]


class Live(BaseModel):
    live: Literal[True]


class Ready(BaseModel):
    ready: Literal[True]


class Error(BaseModel):
    error: str = Field(description="A sentence that names the rule and what was received.")
    code: str = Field(description="A stable word, such as `invalid`. Only `busy` and `unavailable` are worth retrying.")
    where: str | None = Field(None, description="The field at fault, such as `nodes[3].inputs.b`.")
