"""How dialects read the lists of typed objects in which their clients write a conversation."""

import json
from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Annotated, Any, Protocol, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, WrapValidator

from opserve.errors import TooLarge
from opserve.wire.numbers import LongList


class HasText(Protocol):
    @property
    def text(self) -> str: ...


def text_of(parts: Iterable[HasText]) -> str:
    return "\n".join(part.text for part in parts)


def by_type(*models: type[BaseModel], default: str | None = None) -> WrapValidator:
    """Chooses a model by an object's `type`. pydantic's own unions would put the type into the place of each fault."""
    kinds = {kind: model for model in models for kind in get_args(model.model_fields["type"].annotation)}

    def choose(value: object, _: object) -> BaseModel:
        if not isinstance(value, dict):
            raise ValueError("should be an object")
        kind = value.get("type") or default
        if not isinstance(kind, str):
            raise ValueError(f"should have a type, which is one of {', '.join(kinds)}")
        if kind not in kinds:
            raise ValueError(f"has the type {kind[:60]!r}, which is not supported here; use {', '.join(kinds)}")
        return kinds[kind].model_validate(value)

    return WrapValidator(choose, json_schema_input_type=reduce(or_, models))


def or_text(item: Any, field: str, **others: str) -> BeforeValidator:
    """Lets a text stand for a list of one `item`, which has it as that field."""

    def as_list(value: object) -> object:
        return [others | {field: value}] if isinstance(value, str) else value

    return BeforeValidator(as_list, json_schema_input_type=str | list[item])


def at_most(limit: int, noun: str, where: str, *fields: str) -> BeforeValidator:
    """Counts what a list's objects hold in these fields, at any depth, before any of it is made a model."""

    def count(value: object) -> object:
        level, total = value if type(value) is list else [], 0
        while level:
            held = [part for item in level if type(item) is dict for part in map(item.get, fields)]
            lists = [part if type(part) is list else [part] for part in held if type(part) in (list, dict)]
            if (total := total + sum(map(len, lists))) > limit:
                raise TooLarge(f"there are over {limit:,} {noun} in {where}, which is the limit", where)
            level = [item for each in lists for item in each]
        return value

    return BeforeValidator(count)


def json_text(value: object) -> str:
    """As templates write JSON."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_unfolded)
    except (TypeError, ValueError):
        raise ValueError("should hold only what JSON can") from None


def _unfolded(value: object) -> list[Any]:
    """The codec reads a long list of numbers into arrays."""
    if not isinstance(value, LongList):
        raise TypeError
    return [item for run in value.runs for item in (run if isinstance(run, list) else run.tolist())]


def _includes_direct(callers: list[str]) -> list[str]:
    if "direct" not in callers:
        raise ValueError('should include "direct", since the server runs no code that could call a tool')
    return callers


Callers = Annotated[list[str], AfterValidator(_includes_direct)]
