"""Checks a caller's data against a model, and names its first fault."""

from collections.abc import Iterable
from itertools import islice
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, model_validator
from pydantic_core import CoreSchema

from opserve.context import checkpoint
from opserve.errors import Invalid

from .messages import described, nearest, path, quoted

Model = TypeVar("Model", bound=BaseModel)


def _fail_fast(schema: object) -> None:
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "tuple", "dict"):
            schema["fail_fast"] = True
        _fail_fast([part for key, part in schema.items() if key not in ("default", "metadata")])
    elif isinstance(schema, list | tuple):
        for part in schema:
            _fail_fast(part)


class Schema(BaseModel):
    """It refuses unknown fields, and stops looking soon after the first fault.

    Left to itself, pydantic builds an error for every fault of a body, and holds the GIL until it has them all.
    """

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _cut_unknown_fields(cls, data: Any) -> Any:
        checkpoint()
        known = len(cls.__pydantic_fields__)
        return dict(islice(data.items(), known + 1)) if type(data) is dict and len(data) > known else data

    @classmethod
    def __get_pydantic_core_schema__(cls, source: type[BaseModel], handler: GetCoreSchemaHandler, /) -> CoreSchema:
        schema = handler(source)
        _fail_fast(schema)
        return schema


def validate(model: type[Model], data: Any, where: str = "", noun: str = "field", fields: Iterable[str] = ()) -> Model:
    """`data` as a `model`, or an `Invalid` that names its first fault. `fields` are those of the models inside it."""
    try:
        valid: Model = model.__pydantic_validator__.validate_python(data)
        return valid
    except ValidationError as error:
        # A misspelt field is also a missing one, and the spelling is the better thing to report.
        fault = min(error.errors(include_url=False), key=lambda fault: fault["type"] != "extra_forbidden")
    location = path(where, *fault["loc"])
    if fault["type"] == "extra_forbidden":
        name = fault["loc"][-1]
        hint = nearest(name, (len(fault["loc"]) > 1 and fields) or model.model_fields)
        raise Invalid(f"there is no {noun} {quoted(name)}.{hint}", location)
    if fault["type"] == "missing":
        raise Invalid(f"the {noun} {quoted(fault['loc'][-1])} is missing", location)
    rule = "should be an object" if fault["type"] == "model_type" else fault["msg"].removeprefix("Value error, ")
    rule = rule.removeprefix("Input ").removeprefix("List ").removeprefix("String ").removeprefix("Dictionary ")
    kind_fits = fault["type"] in ("value_error", "too_short", "too_long") and isinstance(fault["input"], dict | list)
    found = "" if kind_fits else f", but is {described(fault['input'])}"
    raise Invalid(f"{location or 'the body'} {rule}{found}", location or None)
