"""Writes the grammar of a schema's values: on one line, and with properties in the schema's order."""

import json
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any

from .cases import Case, Cases, Exclusion
from .formats import FORMATS
from .lark import Lark, Times
from .numerals import Bound, Range
from .patterns import CHAR, Pattern, translate_pattern
from .validation import Document, Schema

_MAX_SET = 63  # llguidance gives a rule 64 bits, to note the members that an array has so far
_MAX_COUNTED_PROPERTIES = 4096


class Patterns(IntEnum):
    """Which patterns a grammar follows."""

    NONE, PLAIN, INTRICATE = range(3)


@dataclass
class Outline:
    """Leads from a value to the outlines of its parts, and so to the arrays that must not repeat an item."""

    is_set: bool | None = None
    """Whether the value is one of those if it is an array. None if it cannot be an array."""
    items: dict[str, list[int]] = field(default_factory=dict)
    properties: dict[str, list[int]] = field(default_factory=dict)
    """By index and by quoted name. All others are under the empty string."""


class Translator:
    def __init__(self, document: Document, is_usable: Callable[[str], bool | None], follows: Patterns) -> None:
        """`is_usable` says if a terminal matches anything, or None if that is too costly to tell."""
        self._document, self._is_usable, self._follows = document, is_usable, follows
        self._cases, self._lark = Cases(document), Lark()
        self._comma, self._colon = self._lark.literal(", "), self._lark.literal(": ")
        self._rules: dict[tuple[int, ...], str] = {}
        self._pending: list[tuple[str, list[Schema]]] = []
        self._outline_of: dict[str, int] = {}
        self.outlines: list[Outline] = []
        self.followed = Patterns.NONE
        self._start = self._value([document.root])

    def grammar(self) -> str | None:
        for rule, schemas in self._pending:  # which grows meanwhile
            cases, values = self._cases.of_all(schemas), []
            for case in cases:
                if (listed := self._listed(case, schemas)) is None:
                    self._add_types(rule, case)
                else:
                    values += listed
            self._add_values(rule, values)
        return self._lark.text(self._start)

    def _value(self, schemas: list[Schema]) -> str:
        """The rule for a value of all these schemas."""
        unique = {id(schema): schema for schema in map(self._document.meant, schemas) if schema not in (True, {})}
        if (key := tuple(unique)) not in self._rules:
            rule = self._rules[key] = self._lark.rule()
            self._pending.append((rule, list(unique.values())))
            self._outline_of[rule] = len(self.outlines)
            self.outlines.append(Outline())
        return self._rules[key]

    def _outline(self, rule: str) -> Outline:
        return self.outlines[self._outline_of[rule]]

    def _part(self, parts: dict[str, list[int]], step: str, schemas: list[Schema]) -> str:
        part = self._value(schemas)
        parts.setdefault(step, []).append(self._outline_of[part])
        return part

    def _listed(self, case: Case, schemas: list[Schema]) -> list[Any] | None:
        """A case's values, if it has few enough to list. The validator then has the last word on each."""
        lists = [[value] for value in case.each("const")] + case.each("enum")
        if not lists and not any(map(case.has_type, ("object", "array", "string", "number"))):
            integers = _range(case).integers(_MAX_SET) if case.has_type("integer") else []
            if integers is not None:
                lists = [integers + [True, False] * case.has_type("boolean") + [None] * case.has_type("null")]
        if not lists:
            return None
        return [value for value in lists[0] if all(self._document.allows(schema, value) for schema in schemas)]

    def _all_listed(self, schemas: list[Schema]) -> list[Any] | None:
        values: dict[str, Any] = {}
        for case in self._cases.of_all(schemas):
            if (listed := self._listed(case, schemas)) is None:
                return None
            values |= {_dumps(value): value for value in listed}
        return list(values.values())

    def _add_values(self, rule: str, values: list[Any]) -> None:
        if texts := [_dumps(value) for value in values if not isinstance(value, dict | list)]:
            self._lark.add(rule, self._lark.terminal(_one_of(texts), max(len(text.encode()) for text in texts)))
        for value in values:
            if isinstance(value, dict | list):
                self._lark.add(rule, *self._spelled(value))

    def _spelled(self, value: Any) -> Iterator[str]:
        """In the same pieces as any other value, since the lexer never goes back to try shorter ones."""
        if not isinstance(value, dict | list):
            yield self._lark.literal(_dumps(value))
            return
        yield self._lark.literal("{" if isinstance(value, dict) else "[")
        for index, item in enumerate(value):
            yield from [self._comma] * (index > 0)
            yield from self._spelled(item)
            if isinstance(value, dict):
                yield self._colon
                yield from self._spelled(value[item])
        yield self._lark.literal("}" if isinstance(value, dict) else "]")

    def _add_types(self, rule: str, case: Case) -> None:
        excluded = [value for values in case.excluded("enum") for value in values]
        for name, value in [("null", None), ("boolean", True), ("boolean", False)]:
            if case.has_type(name) and not any(value is other for other in excluded):
                self._lark.add(rule, self._lark.literal(_dumps(value)))
        if case.has_type("integer") and (numerals := _range(case).terminal()):
            numbers = [_dumps(value) for value in excluded if type(value) in (int, float)]
            if numbers and not numerals.startswith("%json"):
                numerals += rf" & ~(({_one_of(numbers)}) /(\.0+)?/)"
            self._lark.add(rule, self._lark.terminal(numerals))
        if case.has_type("string"):
            self._add_string(rule, case, [value for value in excluded if isinstance(value, str)])
        if case.has_type("array"):
            self._add_array(rule, case)
        if case.has_type("object"):
            self._add_object(rule, case)

    def _add_string(self, rule: str, case: Case, excluded: list[str]) -> None:
        least, most = case.counts("Length")
        if most is not None and least > most:
            return
        body, length = f"/{CHAR}{{{least},{'' if most is None else most}}}/", least
        is_free = not least and most is None
        for pattern, is_excluded in self._patterns(case):
            both = f"{body} & {'~' * is_excluded}{pattern.terminal}"
            narrower = pattern.terminal if is_free and not is_excluded else both
            if (is_usable := self._is_usable(narrower)) is False:
                return
            if is_usable:
                body, length, is_free = narrower, max(length, pattern.shortest), False
        terminal = rf'"\"" ({body}) "\""'
        if excluded:
            terminal += f" & ~({_one_of(list(map(_dumps, excluded)))})"
            if not is_free and self._is_usable(terminal) is False:
                return
        self._lark.add(rule, self._lark.terminal(terminal, length + 2))

    def _patterns(self, case: Case) -> Iterator[tuple[Pattern, bool]]:
        """Those to follow, and whether a string must not match each."""
        for name in case.each("format"):
            if name in FORMATS and (pattern := translate_pattern(f"^({FORMATS[name]})$")):
                yield pattern, False
        for is_excluded, sources in [(False, case.each("pattern")), (True, case.excluded("pattern"))]:
            for pattern in filter(None, map(translate_pattern, sources)):
                kind = Patterns.INTRICATE if pattern.is_intricate else Patterns.PLAIN
                if kind <= self._follows and (pattern.is_exact or not is_excluded):
                    self.followed = max(self.followed, kind)
                    yield pattern, is_excluded

    def _add_array(self, rule: str, case: Case) -> None:
        lark, close = self._lark, self._lark.literal("]")
        least, most = case.counts("Items")
        first, others = _items(case)
        if not first:  # what an array must contain comes first
            for schema in case:
                count = min(int(schema.get("minContains", 1)), _MAX_SET) if "contains" in schema else 0
                first += [[*others, schema["contains"]] for _ in range(count)]
            least = max(least, len(first))
        is_set, outline = any(case.each("uniqueItems")), self._outline(rule)
        outline.is_set = is_set and outline.is_set is not False
        if most is not None and least > most:
            return
        rest = lark.rule()
        lark.add(rule, lark.literal("["), rest)
        if is_set and not first and (members := self._all_listed(others)) and len(members) <= _MAX_SET:
            self._add_set(rest, members, least, len(members) if most is None else most)
            return
        # What follows so many items. The last of these rules is for any number more.
        for index, schemas in enumerate([*first, others]):
            if index >= least:
                lark.add(rest, close)
            if index == most:
                return
            item = self._part(outline.items, str(index) if index < len(first) else "", schemas)
            separated = lark.add(lark.rule(), self._comma, item)
            if index < len(first):
                lark.add(rest, separated if index else item, rest := lark.rule())
            else:
                more = Times(separated, max(least - index - 1, 0), None if most is None else most - index - 1)
                lark.add(rest, separated if index else item, more, close)

    def _add_set(self, rule: str, members: list[Any], least: int, most: int) -> None:
        lark, close = self._lark, self._lark.literal("]")
        most = min(most, len(members))
        if not least:
            lark.add(rule, close)
        if least > most or not most:
            return
        member, rest = lark.rule(has_parameter=True), lark.rule(has_parameter=True)
        lark.add(rule, member.replace("_", "0"))
        for bit, value in enumerate(members):
            lark.add(member, *self._spelled(value), rest.replace("_", f"set_bit({bit})"), condition=f"bit_clear({bit})")
        lark.add(rest, self._comma, member, condition=f"bit_count_lt(_, {most})")
        lark.add(rest, close, condition=f"bit_count_ge(_, {least})")

    def _add_object(self, rule: str, case: Case) -> None:
        lark, close = self._lark, self._lark.literal("}")
        required = dict.fromkeys(name for names in case.each("required") for name in names)
        naming: list[Schema] = [{"type": "string"}, *case.each("propertyNames")]
        listed = self._all_listed(naming)
        names = dict.fromkeys([*(name for named in case.each("properties") for name in named), *(listed or ())])
        members = []
        for name in names | required:
            schemas = self._property(case, name)
            schemas += [self._document.allows(schema, name) for schema in naming[1:]]
            value = self._part(self._outline(rule).properties, _dumps(name), schemas)
            members.append(((lark.literal(_dumps(name)), self._colon, value), name in required))
        other = lark.rule()
        if listed is None:
            self._add_others(rule, other, case, [*naming, Exclusion({"not": {"enum": list(names | required)}})])
        separated = lark.add(lark.rule(), self._comma, other)

        least, most = case.counts("Properties")
        if most is not None and least > most:
            return
        if (len(members) - len(required)) * min(len(members), max(least, most or 0)) > _MAX_COUNTED_PROPERTIES:
            least, most = 0, None
        top = least if most is None else most
        needed = max((index + 1 for index, (_, is_required) in enumerate(members) if is_required), default=0)
        # By the count so far, the rule for the members from this one on. Each ends in the brace, so that
        # llguidance has nothing to unwind after a value.
        rests = {0: lark.rule()}
        lark.add(rule, lark.literal("{"), rests[0])
        if not needed and not least:
            lark.add(rule, lark.literal("{"), close)
        for index, (member, is_required) in enumerate(members):
            previous, rests = rests, {}
            for count, rest in previous.items():
                if not is_required:
                    lark.add(rest, rests.get(count) or rests.setdefault(count, lark.rule()))
                if count != most:
                    after, more = lark.rule(), min(count + 1, top)
                    lark.add(rest, *member, after)
                    lark.add(after, self._comma, rests.get(more) or rests.setdefault(more, lark.rule()))
                    if index + 1 >= needed and more >= least:
                        lark.add(after, close)
        for count, rest in rests.items():
            if count != most:
                others = Times(separated, max(least - count - 1, 0), None if most is None else most - count - 1)
                lark.add(rest, other, others, close)

    def _add_others(self, rule: str, other: str, case: Case, naming: list[Schema]) -> None:
        """Members that the schema does not name. Such a name matches one of its patterns, or none."""
        patterns = dict.fromkeys(pattern for patterns in case.each("patternProperties") for pattern in patterns)
        for matched in [*patterns, None]:
            schemas = _applying(case, None, partial(operator.eq, matched))
            if False not in schemas:
                forms: list[Schema] = [{"pattern": matched}] if matched is not None else []
                forms += [Exclusion({"not": {"pattern": pattern}}) for pattern in patterns if pattern != matched]
                value = self._part(self._outline(rule).properties, "", schemas)
                self._lark.add(other, self._value(naming + forms), self._colon, value)

    def _property(self, case: Case, name: str) -> list[Schema]:
        return _applying(case, name, lambda pattern: self._document.allows({"pattern": pattern}, name))


def _applying(case: Case, name: str | None, matches: Callable[[str], bool]) -> list[Schema]:
    """The schemas for a property's value."""
    schemas = []
    for schema in case:
        own = [schema["properties"][name]] if name in schema.get("properties", ()) else []
        own += [part for pattern, part in schema.get("patternProperties", {}).items() if matches(pattern)]
        schemas += own or Case([schema]).each("additionalProperties")
    return schemas or case.each("unevaluatedProperties")


def _items(case: Case) -> tuple[list[list[Schema]], list[Schema]]:
    """The schemas for each of an array's first items, and for the others."""
    forms = []
    for schema in case:
        is_old = isinstance(schema.get("items"), list)  # as before draft 2020-12
        first, others = ("items", "additionalItems") if is_old else ("prefixItems", "items")
        forms.append((schema.get(first, []), Case([schema]).each(others)))
    length = max((len(first) for first, _ in forms), default=0)
    items = [[part for first, others in forms for part in first[at : at + 1] or others] for at in range(length + 1)]
    return items[:-1], items[-1] or case.each("unevaluatedItems")


def _range(case: Case) -> Range:
    sides: list[list[Bound]] = [[], []]
    for bounds, keyword in zip(sides, ("minimum", "maximum"), strict=True):
        for schema in case:
            exclusive = schema.get(f"exclusive{keyword.title()}", False)  # a flag in draft 4
            bounds += [Bound(schema[keyword], exclusive is True)] if keyword in schema else []
            bounds += [] if isinstance(exclusive, bool) else [Bound(exclusive, True)]
    return Range(sides[0], sides[1], case.each("multipleOf") + [1] * (not case.has_type("number")))


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _one_of(texts: list[str]) -> str:
    return " | ".join(map(json.dumps, dict.fromkeys(texts)))
