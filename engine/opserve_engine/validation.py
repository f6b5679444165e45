"""The base of every model that checks a caller's data."""

from itertools import islice
from typing import Any

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, model_validator
from pydantic_core import CoreSchema

from .context import checkpoint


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
