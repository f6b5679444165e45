"""Writes the grammar of a tool call from after its name: the arguments, in a model's notation, and what ends it."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from .cases import Case
from .notations import WORDS, Members, Notation, Quotes
from .translator import MAX_SET, Member, Patterns, Place, Translator, one_of
from .validation import Document, Schema

_TYPES = "string", "null", "boolean", "integer", "number", "array", "object"
_CONTAINER: Schema = {"type": ["array", "object"]}
_SCALAR: Schema = {"type": list(_TYPES[:-2])}
_OPEN = "additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"
_INTEGER = "-?(0|[1-9][0-9]*)"
NUMERALS = {"integer": _INTEGER, "number": rf"{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?"}
"""With `WORDS` and the brackets, what a raw value is taken for if its parameter can have such a type."""


class CallTranslator(Translator):
    """A model names arguments in any order, and is kept from inventing one that the schema merely does not forbid."""

    def __init__(
        self,
        document: Document,
        is_usable: Callable[[str], bool | None],
        follows: Patterns,
        notation: Notation,
        around: list[str],
    ) -> None:
        """`around` is the terminals before the arguments and after them."""
        super().__init__(document, is_usable, follows, notation)
        self._around = around
        self._unordered: list[tuple[str, Members, list[Member], str]] = []
        # Equal items of a set are known by their text.
        self._has_sets = '"uniqueItems"' in json.dumps(document.root)
        self.types: dict[str, list[str]] = {}
        """Where strings are raw, those of each parameter by its quoted name. All others are under the empty string."""

    def _start(self) -> str:
        lark, outer, arguments = self._lark, self._notation.outer, self._new_value()
        cases = list(self._objects())
        if outer.after:
            self._find_types(cases)
        for case in cases:
            self._add_object(arguments, case, outer)
        before, after = (lark.terminal(terminal) if terminal else "" for terminal in self._around)
        return lark.add(lark.rule(), before, arguments, after)

    def _objects(self) -> Iterator[Case]:
        for case in self._cases.of_all([self._document.root]):
            if (listed := self._listed(case, [self._document.root])) is None:
                yield from [case] * case.has_type("object")
            for value in listed or ():
                if isinstance(value, dict):
                    yield Case([{"properties": {name: {"const": value[name]} for name in value}, "required": [*value]}])

    def _find_types(self, cases: list[Case]) -> None:
        """Over all the cases, since the parser cannot tell which one a call follows."""
        found = defaultdict[str, set[str]](set)
        for case in cases:
            for name in self._names(case):
                found[json.dumps(name, ensure_ascii=False)] |= self._types_of(self._property(case, name))
        others = {
            kind
            for case in cases
            if not self._is_closed(case, self._notation.outer)
            for _, schemas in self._other_members(case)
            for kind in self._types_of(schemas)
        }
        self.types = {key: sorted(kinds | others if cases[1:] else kinds) for key, kinds in found.items()}
        self.types[""] = sorted(others)

    def _types_of(self, schemas: list[Schema]) -> set[str]:
        kinds: set[str] = set()
        for case in self._cases.of_all(schemas):
            listed = self._listed(case, schemas)
            kinds.update(filter(case.has_type, _TYPES) if listed is None else map(_type_of, listed))
        return kinds

    def _is_closed(self, case: Case, members: Members) -> bool:
        described = case.each("properties")
        return bool(described if members is self._notation.outer else any(described)) and not any(map(case.each, _OPEN))

    def _member_value(self, rule: str, key: str, schemas: list[Schema], members: Members) -> str:
        if not members.after:
            return super()._member_value(rule, key, schemas, members)
        lark, kinds = self._lark, self.types.get(key, self.types[""])
        taken = [f"/{NUMERALS[kind]}/" for kind in kinds if kind in NUMERALS]
        taken += [one_of([word]) for word, value in WORDS.items() if _type_of(value) in kinds]
        taken += [rf"/\{mark}(?s:.*)/" for kind, mark in (("array", "["), ("object", "{")) if kind in kinds]
        raw = Place((Quotes("", members.after, "raw"),), tuple(WORDS), members.after, " | ".join(taken))
        value = lark.add(lark.rule(), self._value([*schemas, _SCALAR], raw))
        container = super()._member_value(rule, key, [*schemas, _CONTAINER], members)
        return lark.add(value, container, lark.literal(members.after))

    def _add_members(self, rule: str, case: Case, form: Members, members: list[Member], other: str) -> None:
        is_counted = case.counts("Properties") != (0, None)
        if is_counted or not 1 < len(members) <= MAX_SET or (self._has_sets and form is not self._notation.outer):
            super()._add_members(rule, case, form, members, other)
            return
        # Until it is known which members can be written, this only stands for whether the object can.
        needed = (part for member in members if member.is_required for part in member.parts)
        self._lark.add(rule, whole := self._lark.add(self._lark.rule(), self._lark.literal("{"), *needed))
        self._unordered.append((whole, form, members, other))

    def _finish(self) -> None:
        usable = self._lark.usable()
        for rule, form, members, other in self._unordered:
            if rule in usable:
                members = [member for member in members if usable.issuperset(filter(None, member.parts))]
                self._in_any_order(rule, form, members, other if other in usable else None)

    def _in_any_order(self, rule: str, form: Members, members: list[Member], other: str | None) -> None:
        """A rule's parameter has a bit for each member so far, and the first bits are for the required ones."""
        lark, required = self._lark, sum(member.is_required for member in members)
        opening, close = lark.literal(form.open), lark.literal(form.close)
        lark.clear(rule)
        if not required:
            lark.add(rule, opening, close)
        member, rest = lark.rule(has_parameter=True), lark.rule(has_parameter=True)
        lark.add(rule, opening, member.replace("_", "0"))
        for bit, each in enumerate(sorted(members, key=lambda member: not member.is_required)):
            lark.add(member, *each.parts, rest.replace("_", f"set_bit({bit})"), condition=f"bit_clear({bit})")
        if other:
            lark.add(member, other, rest)
        lark.add(rest, lark.literal(form.comma), member, condition=f"bit_count_lt(_, {len(members) + bool(other)})")
        lark.add(rest, close, condition=f"is_ones([0:{required}])" if required else "")


def _type_of(value: Any) -> str:
    types = str, type(None), bool, int, float, list, dict
    return _TYPES[types.index(type(value))]
