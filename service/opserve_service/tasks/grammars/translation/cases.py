"""Multiplies out `$ref`, `allOf`, `anyOf`, `oneOf`, `not` and `if`, into cases that have only plain keywords.

What cannot be multiplied out is dropped, so that the cases allow at least what the schema does.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from .validation import Document, Negation, Schema

TYPES = ("object", "array", "string", "number", "boolean", "null")

_MAX_CASES = 64
_MAX_COUNT = 1 << 20  # more than any reply has
_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {opposite: keyword for keyword, opposite in _OPPOSITES.items()}
_COUNTED = {"Length": "string", "Items": "array", "Properties": "object"}
_NOT_NEGATED = frozenset(
    """$dynamicRef $recursiveRef additionalItems additionalProperties contains dependencies dependentRequired
    dependentSchemas format if items multipleOf oneOf patternProperties prefixItems propertyNames unevaluatedItems
    unevaluatedProperties uniqueItems""".split()  # noqa: SIM905
)


class Case(tuple[dict[str, Any], ...]):
    """Schemas that all hold."""

    def each(self, keyword: str) -> list[Any]:
        return [schema[keyword] for schema in self if keyword in schema]

    def excluded(self, keyword: str) -> list[Any]:
        return Case(schema["not"] for schema in self if isinstance(schema, Exclusion)).each(keyword)

    def counts(self, what: str) -> tuple[int, int | None]:
        """The least and the most of `Length`, `Items` or `Properties`."""
        most = [int(most) for most in self.each(f"max{what}") if most <= _MAX_COUNT]
        return min(int(max(self.each(f"min{what}"), default=0)), _MAX_COUNT), min(most, default=None)

    def has_type(self, name: str) -> bool:
        names = {name, "number"} if name == "integer" else {name}
        return all(names.intersection([kinds] if isinstance(kinds, str) else kinds) for kinds in self.each("type"))


class Exclusion(dict[str, Any]):
    """`{"not": {"enum": ...}}` or `{"not": {"pattern": ...}}`, which are plain enough."""


class Cases:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[int, tuple[Schema, list[Case]]] = {}  # it keeps each schema, and so its id
        self._negations: dict[int, Negation] = {}

    def of_all(self, schemas: Iterable[Schema]) -> list[Case]:
        return _product(map(self._of, schemas))

    def _of(self, schema: Schema) -> list[Case]:
        if isinstance(schema, bool):
            return [Case()] if schema else []
        if isinstance(schema, Exclusion):
            return [Case([schema])]
        if id(schema) not in self._known:
            self._known[id(schema)] = schema, []  # a schema that is defined as itself has no values
            self._known[id(schema)] = schema, _product(self._factors(schema))
        return self._known[id(schema)][1]

    def _of_any(self, schemas: Iterable[Schema]) -> list[Case]:
        return [case for schema in schemas for case in self._of(schema)]

    def _not(self, schema: Schema) -> Schema:
        if isinstance(schema, bool):
            return not schema
        return self._negations.setdefault(id(schema), Negation({"not": schema}))

    def _factors(self, schema: dict[str, Any]) -> Iterator[list[Case]]:
        if isinstance(schema, Negation):
            is_known = _NOT_NEGATED.isdisjoint(schema["not"])
            yield self._of_any(self._failures(schema["not"])) if is_known else [Case()]
            return
        if schema.keys() != {"$ref"}:
            yield [Case([schema])]
        if isinstance(schema.get("$ref"), str):
            yield self._of(self._document.target(schema))
        yield from map(self._of, schema.get("allOf", ()))
        if "anyOf" in schema:
            yield self._of_any(schema["anyOf"])
        if "oneOf" in schema:
            yield self._of_one(schema["oneOf"])
        if "not" in schema:
            yield self._of(self._not(schema["not"]))
        if "if" in schema:
            holds, fails = (schema["if"], schema.get("then", True)), (self._not(schema["if"]), schema.get("else", True))
            yield self.of_all(holds) + self.of_all(fails)
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for name, needs in schema.get(keyword, {}).items():
                present = {"required": [name]}, {"required": needs} if isinstance(needs, list) else needs
                yield self._of({"properties": {name: False}}) + self.of_all(present)

    def _of_one(self, branches: list[Schema]) -> list[Case]:
        """Only simple branches are ruled out of the others. Large ones mostly differ anyway, as by a tag."""
        simple = [branch for branch in branches if len(branches) <= 8 and len(self._of(self._not(branch))) <= 2]
        others = ([self._not(other) for other in simple if other is not branch] for branch in branches)
        return [case for branch, rest in zip(branches, others, strict=True) for case in self.of_all([branch, *rest])]

    def _failures(self, schema: dict[str, Any]) -> Iterator[Schema]:
        """The ways in which a value can break a schema."""
        for keyword, value in schema.items():
            if keyword == "type":
                yield {"type": [name for name in TYPES if name not in ([value] if isinstance(value, str) else value)]}
            elif keyword in ("const", "enum"):
                yield Exclusion({"not": {"enum": [value] if keyword == "const" else value}})
            elif keyword == "pattern":
                yield {"type": "string", "allOf": [Exclusion({"not": {"pattern": value}})]}
            elif keyword in _OPPOSITES:
                yield isinstance(value, bool) or {"type": "number", _OPPOSITES[keyword]: value}
            elif keyword[:3] in ("min", "max") and (what := keyword[3:]) in _COUNTED:
                bound = {f"max{what}": value - 1} if keyword[:3] == "min" else {f"min{what}": value + 1}
                yield {"type": _COUNTED[what], **bound}
            elif keyword == "required":
                yield from ({"type": "object", "properties": {name: False}} for name in value)
            elif keyword == "properties":
                for name, part in value.items():
                    yield {"type": "object", "properties": {name: self._not(part)}, "required": [name]}
            elif keyword == "$ref":
                yield self._not(self._document.target(schema))
            elif keyword == "allOf":
                yield from map(self._not, value)
            elif keyword == "anyOf":
                yield {"allOf": list(map(self._not, value))}
            elif keyword == "not":
                yield value


def _product(factors: Iterable[list[Case]]) -> list[Case]:
    cases = [Case()]
    for factor in factors:
        if len(cases) * len(factor) <= max(_MAX_CASES, len(cases), len(factor)):
            joined = (Case({id(schema): schema for schema in a + b}.values()) for a in cases for b in factor)
            cases = [case for case in joined if any(map(case.has_type, (*TYPES, "integer")))]
    return cases
