"""A model's JSON files, read so that a setting that is missing, mistyped or not understood is named."""

import json
import math
import sys
from collections.abc import Collection
from typing import Any, TypeVar

from ..errors import Invalid

_T = TypeVar("_T")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", list: "a list"}


def unsupported(what: str, instead: str = "") -> Invalid:
    onnx = "The model can still run as a graph of tensors: export it to ONNX, and push the .onnx file."
    return Invalid(" ".join(filter(None, [f"{what} is not supported.", instead, onnx])))


class Settings:
    """A JSON object. A null counts as left out."""

    def __init__(self, data: Any, where: str) -> None:
        if not isinstance(data, dict):
            raise Invalid(f"{where} must be an object, but is {_shown(data)}")
        self.data: dict[str, Any] = data
        self.where = where

    def __contains__(self, key: str) -> bool:
        return self.data.get(key) is not None

    def __or__(self, other: "Settings") -> "Settings":
        return Settings(self.data | {key: other.data[key] for key in other.data if key in other}, self.where)

    def quoted(self, key: str) -> str:
        return _shown(key)

    def shown(self, key: str) -> str:
        """A key with its value."""
        return f"{self.quoted(key)}: {_shown(self.data[key])}"

    def get(self, key: str, default: _T) -> _T:
        """A setting of the same type as its default."""
        return self.required(key, type(default)) if key in self else default

    def optional(self, key: str, kind: type[_T]) -> _T | None:
        return self.required(key, kind) if key in self else None

    def required(self, key: str, kind: type[_T]) -> _T:
        if key not in self:
            raise Invalid(f"{self.where} needs the setting {self.quoted(key)}")
        value: Any = self.data[key]
        if kind is float and type(value) in (int, float) and not abs(value) <= sys.float_info.max:
            raise Invalid(f"{self.quoted(key)} in {self.where} must be a finite number, but is {_shown(value)}")
        if (kind, type(value)) == (float, int) or ((kind, type(value)) == (int, float) and value.is_integer()):
            value = kind(value)  # type: ignore[call-arg]
        if type(value) is not kind:
            raise Invalid(f"{self.quoted(key)} in {self.where} must be {_KINDS[kind]}, but is {_shown(value)}")
        return value

    def size(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        size = self.required(key, int) if default is None else self.get(key, default)
        if size < least:
            raise Invalid(f"{self.quoted(key)} in {self.where} must be {least} or more, but is {size}")
        return size

    def number(
        self,
        key: str,
        default: float | None = None,
        *,
        above: float = -math.inf,
        least: float = -math.inf,
        most: float = math.inf,
    ) -> float:
        number = self.required(key, float) if default is None else self.get(key, float(default))
        limits = {
            f"above {above}": number > above,
            f"{least} or more": number >= least,
            f"{most} or less": number <= most,
        }
        if broken := [rule for rule, holds in limits.items() if not holds]:
            raise Invalid(f"{self.quoted(key)} in {self.where} must be {broken[0]}, but is {number}")
        return number

    def items(self, key: str, kind: type[_T]) -> list[_T]:
        """A list, which may be left out, or given as its only item."""
        given = self.data[key] if key in self else []
        listed = given if isinstance(given, list) else [given]
        return [Settings({key: item}, self.where).required(key, kind) for item in listed]

    def section(self, key: str) -> "Settings":
        return Settings(self.data[key] if key in self else {}, f"{self.quoted(key)} in {self.where}")

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        chosen = self.required(key, str) if default is None else self.get(key, default)
        return self.one_of(key, chosen, choices)

    def one_of(self, key: str, chosen: str, choices: Collection[str]) -> str:
        if chosen not in choices:
            raise unsupported(
                f"{self.quoted(key)}: {_shown(chosen)} in {self.where}", f"These are: {', '.join(choices)}."
            )
        return chosen

    def expect(self, /, **defaults: Any) -> None:
        """Refuses settings that would change the result, unless they are left out, empty or as given here."""
        for key, default in defaults.items():
            if self.data.get(key) not in (None, {}, [], default):
                raise unsupported(f"{self.shown(key)} in {self.where}")


def _shown(value: Any) -> str:
    text = json.dumps(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
