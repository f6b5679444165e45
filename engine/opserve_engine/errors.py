"""What the engine raises, and the wording that its messages share."""

import difflib
from bisect import bisect
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

Model = TypeVar("Model", bound=BaseModel)

_MOST_COMPARED, _NEIGHBOURS = 256, 8


class EngineError(Exception):
    """A call that cannot be answered. `where` is the path of the offending part of the request."""

    def __init__(self, message: str, where: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.where = where


class Invalid(EngineError, ValueError):
    """The request breaks a rule of an op or of graphs."""


class UnknownOp(Invalid):
    """No op has the name that was called."""


class TooLarge(EngineError):
    """The request is past one of the engine's limits."""


class Cancelled(EngineError):
    """The run was cancelled, or its time ran out."""


def quoted(name: object) -> str:
    """A caller's text, cut short enough for a message."""
    text = str(name)
    return f'"{text}"' if len(text) <= 200 else f'"{text[:200]}..."'


def described(given: object) -> str:
    """A caller's value in JSON's words, as a message ends with it: "..., but is a list"."""
    match given:
        case None:
            return "null"
        case bool():
            return str(given).lower()
        case dict():
            return "an object"
        case list() | tuple():
            return "a list" if given else "an empty list"
        case bytes() | bytearray() | memoryview():
            return "binary data"
    return f"{given!r:.80}"


def similar(name: object, known: Iterable[str]) -> list[str]:
    """A few known names that are close to `name`, the closest first."""
    text, words = str(name)[:100], [word for word in known if len(word) <= 200]
    if len(words) > _MOST_COMPARED:  # Comparing is slow, and a misspelt name still starts or ends as it should.
        backwards = _neighbours(text[::-1], [word[::-1] for word in words])
        words = [*{*_neighbours(text, words), *(word[::-1] for word in backwards)}]
    return difflib.get_close_matches(text, words, n=5, cutoff=0.5)


def _neighbours(text: str, words: list[str]) -> list[str]:
    words = sorted(words)
    place = bisect(words, text)
    return words[max(0, place - _NEIGHBOURS) : place + _NEIGHBOURS]


def nearest(name: object, known: Iterable[str]) -> str:
    """A sentence that suggests the known name closest to `name`, if any is close."""
    matches = similar(name, known)
    return f" Did you mean {quoted(matches[0])}?" if matches else ""


def path(*parts: str | int | None) -> str:
    """`path("nodes", 3, "op")` is `nodes[3].op`."""
    steps = (f"[{part}]" if isinstance(part, int) else f".{part[:200]}" for part in parts if part not in (None, ""))
    return "".join(steps).removeprefix(".")


def validate(model: type[Model], data: Any, where: str = "", noun: str = "field", fields: Iterable[str] = ()) -> Model:
    """`data` as a `model`, or an `Invalid` that names its first fault. `fields` are those of the models inside it."""
    try:
        return model.model_validate(data)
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
