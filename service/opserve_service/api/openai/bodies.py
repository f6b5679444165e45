"""Reads the body of a text route, as stock clients really send it."""

import json
import re
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict, Field, model_validator

from opserve import wire
from opserve.errors import Invalid, TooLarge, Unreadable
from opserve_engine import validate

from ...http.request import Request
from ..codec import decode, formats
from ..schemas import Body

_SURROGATE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(?P<lone>ud[89a-f]..))", re.IGNORECASE)
_BYTES_A_CHARACTER = 6  # as \uXXXX
_LONG_INTEGER = re.compile(rb"[-:,\[\s][0-9]{19}")
_OBJECT_BYTES_A_BYTE = 32


class Lenient(Body):
    """Stock clients send more than they need to, so a null counts as left out. Some write 5 as 5.0."""

    ignored: ClassVar[set[str]] = set()
    """Fields that change nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: int(value) if type(value) is float and cls._is_whole(name, value) else value
            for name, value in data.items()
            if value is not None and name not in cls.ignored
        }

    @classmethod
    def _is_whole(cls, name: str, number: float) -> bool:
        field = cls.model_fields.get(name)
        return field is not None and field.annotation is not Any and number.is_integer() and abs(number) <= 2**53


class Open(Lenient):
    """Clients send back whatever any server or library has added to a message, so unknown fields are ignored."""

    model_config = ConfigDict(extra="ignore")

    @model_validator(mode="before")
    @classmethod
    def _keep_known_fields(cls, data: Any) -> Any:
        return {name: data[name] for name in cls.model_fields if name in data} if isinstance(data, dict) else data


class OpenAIBody(Lenient):
    ignored: ClassVar = {"user", "store", "metadata"}
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that would change the result, each with those of its values that do not."""
    has_schemas: ClassVar[bool] = False
    """The codec reads JSON's integers of over 64 bits as floats, but a schema must have them exactly."""

    model: str | None = Field(None, max_length=300)
    """A graph's name, `name:3` for a version, or its Hub id. It may be left out if one model has the route's task."""
    timeout_ms: float | None = Field(None, gt=0)
    """Counted from the request's arrival."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, idle_values in cls.unsupported.items():
            if data.get(name) not in (None, *idle_values):
                raise Invalid(f"{name} is not supported", name)
        return {name: value for name, value in data.items() if name not in cls.unsupported}


B = TypeVar("B", bound=OpenAIBody)


async def read_body(request: Request, schema: type[B]) -> B:
    context, most_bytes = request.context, _BYTES_A_CHARACTER * request.settings.max_text_chars + (1 << 20)
    if request.stated_size > most_bytes:
        raise TooLarge(f"the body has over {most_bytes:,} bytes, the limit of text routes (see --max-text-chars)")
    try:
        document = await decode(request, required=True)
    except Unreadable as error:
        if formats(request)[0] != wire.JSON or "surrogate" not in error.message:
            raise
        document = await context.offload(_decode_mended, await request.body(), request.settings.max_nesting)
    if schema.has_schemas and formats(request)[0] == wire.JSON and _LONG_INTEGER.search(raw := await request.body()):
        context.reserve(_OBJECT_BYTES_A_BYTE * len(raw))
        document = await context.offload(lambda: json.loads(_mended(raw)))
    body = validate(schema, document) if context.is_light else await context.offload(validate, schema, document)
    context.limit_time(body.timeout_ms)
    return body


def _decode_mended(body: memoryview, nesting: int) -> Any:
    return wire.decode(_mended(body), wire.JSON, nesting)


def _mended(body: memoryview) -> bytes:
    """JavaScript cuts strings between the halves of an emoji. Such a half becomes U+FFFD, and spoils no other text."""
    return _SURROGATE.sub(lambda found: rb"\ufffd" if found["lone"] else found[0], body)
