"""The protocol's request bodies, for the OpenAPI document. A call's is read by `protocol`, which is faster."""

from typing import Any

from pydantic import BaseModel, StrictBool


class IndexRequest(BaseModel):
    ready: StrictBool = False


class InferInput(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[Any] | None = None
    parameters: dict[str, Any] | None = None


class InferOutput(BaseModel):
    name: str
    parameters: dict[str, Any] | None = None


class InferRequest(BaseModel):
    id: str | None = None
    inputs: list[InferInput]
    outputs: list[InferOutput] | None = None
    parameters: dict[str, Any] | None = None
