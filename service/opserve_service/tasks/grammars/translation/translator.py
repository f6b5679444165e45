"""Writes the grammar of a schema's values: on one line, and with properties in the schema's order."""

import json
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple

from .cases import Case, Cases, Exclusion
from .formats import FORMATS
from .lark import Lark, Times
from .notations import BARE, JSON, Members, Notation, Quotes, scalars
from .numerals import Bound, Range
from .patterns import Pattern, any_char, raw_text, translate_pattern
from .validation import Document, Schema

MAX_SET = 63  # llguidance gives a rule 64 bits, to note the members that an array has so far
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


class Place(NamedTuple):
    """How what is neither an array nor an object is written somewhere."""

    quotes: tuple[Quotes, ...]
    words: tuple[str, ...] = ()
    end: str = ""
    """What follows a raw value, and so closes a string. It is in each terminal, since the lexer never goes back."""
    taken: str = ""
    """A terminal for the raw strings that would be read as another type."""

    def as_string(self, terminal: str) -> str:
        return f"({terminal}) & ~(({self.taken}) {json.dumps(self.end)})" if self.taken else terminal


class Member(NamedTuple):
    parts: tuple[str, ...]
    is_required: bool


class Translator:
    def __init__(
        self, document: Document, is_usable: Callable[[str], bool | None], follows: Patterns, notation: Notation = JSON
    ) -> None:
        """`is_usable` says if a terminal matches anything, or None if that is too costly to tell."""
        self._document, self._is_usable, self._follows, self._notation = document, is_usable, follows, notation
        self._cases, self._lark = Cases(document), Lark()
        self._comma, self._anywhere = self._lark.literal(notation.inner.comma), Place(notation.quotes, notation.words)
        self._rules: dict[tuple[object, ...], str] = {}
        self._pending: list[tuple[str, list[Schema], Place]] = []
        self._outline_of: dict[str, int] = {}
        self.outlines: list[Outline] = []
        self.followed = Patterns.NONE

    def grammar(self) -> str | None:
        start = self._start()
        for rule, schemas, place in self._pending:  # which grows meanwhile
            cases, values = self._cases.of_all(schemas), []
            for case in cases:
                if (listed := self._listed(case, schemas)) is None:
                    self._add_types(rule, case, place)
                else:
                    values += listed
            self._add_values(rule, values, place)
        self._finish()
        return self._lark.text(start)

    def _start(self) -> str:
        return self._value([self._document.root])

    def _finish(self) -> None:
        """For rules that can be written only once all the values' are."""

    def _value(self, schemas: list[Schema], place: Place | None = None) -> str:
        """The rule for a value of all these schemas."""
        unique = {id(schema): schema for schema in map(self._document.meant, schemas) if schema not in (True, {})}
        if (key := (place := place or self._anywhere, *unique)) not in self._rules:
            rule = self._rules[key] = self._new_value()
            self._pending.append((rule, list(unique.values()), place))
        return self._rules[key]

    def _new_value(self) -> str:
        self._outline_of[rule := self._lark.rule()] = len(self.outlines)
        self.outlines.append(Outline())
        return rule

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
            integers = _range(case).integers(MAX_SET) if case.has_type("integer") else []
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

    def _add_values(self, rule: str, values: list[Any], place: Place) -> None:
        plain = [value for value in values if not isinstance(value, dict | list)]
        strings = [text for value in plain if isinstance(value, str) for text in scalars(value, place.quotes)]
        others = (text for value in plain if not isinstance(value, str) for text in scalars(value, (), place.words))
        if strings and not (place.taken and self._is_usable(place.as_string(one_of(strings))) is False):
            self._lark.add(rule, self._lark.terminal(place.as_string(one_of(strings)), _longest(strings)))
        if texts := [text + place.end for text in others]:
            self._lark.add(rule, self._lark.terminal(one_of(texts), _longest(texts)))
        for value in values:
            if isinstance(value, dict | list):
                self._lark.add(rule, *self._spelled(value))

    def _any_of(self, texts: list[str]) -> str:
        return self._lark.terminal(one_of(texts), _longest(texts)) if texts else self._lark.rule()

    def _name(self, name: str, form: Members) -> str:
        texts = scalars(name, self._notation.name_quotes(form))
        return self._any_of(texts[:1] if form.has_bare_names else texts)

    def _spelled(self, value: Any) -> Iterator[str]:
        """In the same pieces as any other value, since the lexer never goes back to try shorter ones."""
        if not isinstance(value, dict | list):
            yield self._any_of(scalars(value, self._notation.quotes, self._notation.words))
            return
        yield self._lark.literal("{" if isinstance(value, dict) else "[")
        for index, item in enumerate(value):
            yield from [self._comma] * (index > 0)
            if isinstance(value, dict):
                yield from (self._name(item, self._notation.inner), self._lark.literal(self._notation.inner.colon))
            yield from self._spelled(value[item] if isinstance(value, dict) else item)
        yield self._lark.literal("}" if isinstance(value, dict) else "]")

    def _add_types(self, rule: str, case: Case, place: Place) -> None:
        lark, excluded = self._lark, [value for values in case.excluded("enum") for value in values]
        for name, value in [("null", None), ("boolean", True), ("boolean", False)]:
            if case.has_type(name) and not any(value is other for other in excluded):
                self._add_values(rule, [value], place)
        if case.has_type("integer") and (numerals := _range(case).terminal()):
            if numerals.startswith("%json"):
                lark.add(rule, lark.terminal(numerals), lark.literal(place.end))
            else:
                if numbers := [_dumps(value) for value in excluded if type(value) in (int, float)]:
                    numerals += rf" & ~(({one_of(numbers)}) /(\.0+)?/)"
                lark.add(rule, lark.terminal(f"({numerals}) {json.dumps(place.end)}" if place.end else numerals))
        for quotes in place.quotes if case.has_type("string") else ():
            self._add_string(rule, case, [value for value in excluded if isinstance(value, str)], quotes, place)
        if case.has_type("array"):
            self._add_array(rule, case)
        if case.has_type("object"):
            self._add_object(rule, case, self._notation.inner)

    def _add_string(self, rule: str, case: Case, excluded: list[str], quotes: Quotes, place: Place) -> None:
        least, most = case.counts("Length")
        least = max(least, int(quotes is BARE))
        if most is not None and least > most:
            return
        body, length = f"/{any_char(quotes)}{{{least},{'' if most is None else most}}}/", least
        is_free = not least and most is None
        for pattern, is_excluded in self._patterns(case, quotes):
            both = f"{body} & {'~' * is_excluded}{pattern.terminal}"
            narrower = pattern.terminal if is_free and not is_excluded else both
            if (is_usable := self._is_usable(narrower)) is False:
                return
            if is_usable:
                body, length, is_free = narrower, max(length, pattern.shortest), False
        if quotes.inside == "raw":
            body = raw_text(quotes) if is_free else f"({body}) & {raw_text(quotes)}"
        terminal = f"{json.dumps(quotes.open)} ({body}) {json.dumps(quotes.close)}"
        if texts := [text for value in excluded for text in scalars(value, (quotes,))]:
            terminal += f" & ~({one_of(texts)})"
        terminal = place.as_string(terminal)
        if is_free or not (texts or quotes.inside == "raw") or self._is_usable(terminal) is not False:
            self._lark.add(rule, self._lark.terminal(terminal, length + 2))

    def _patterns(self, case: Case, quotes: Quotes) -> Iterator[tuple[Pattern, bool]]:
        """Those to follow, and whether a string must not match each."""
        for name in case.each("format"):
            if name in FORMATS and (pattern := translate_pattern(f"^({FORMATS[name]})$", quotes)):
                yield pattern, False
        for is_excluded, sources in [(False, case.each("pattern")), (True, case.excluded("pattern"))]:
            for pattern in filter(None, (translate_pattern(source, quotes) for source in sources)):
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
                count = min(int(schema.get("minContains", 1)), MAX_SET) if "contains" in schema else 0
                first += [[*others, schema["contains"]] for _ in range(count)]
            least = max(least, len(first))
        is_set, outline = any(case.each("uniqueItems")), self._outline(rule)
        outline.is_set = is_set and outline.is_set is not False
        if most is not None and least > most:
            return
        rest = lark.rule()
        lark.add(rule, lark.literal("["), rest)
        if is_set and not first and (members := self._all_listed(others)) and len(members) <= MAX_SET:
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

    def _add_object(self, rule: str, case: Case, form: Members) -> None:
        lark, required = self._lark, {name for names in case.each("required") for name in names}
        before, colon, names = lark.literal(form.before), lark.literal(form.colon), self._names(case)
        members = []
        for name in names:
            schemas = self._property(case, name)
            schemas += [self._document.allows(schema, name) for schema in case.each("propertyNames")]
            value = self._member_value(rule, _dumps(name), schemas, form)
            members.append(Member((before, self._name(name, form), colon, value), name in required))
        other, unlisted = lark.rule(), Exclusion({"not": {"enum": names}})
        for naming, schemas in () if self._is_closed(case, form) else self._other_members(case):
            name = self._value([*naming, unlisted], Place(self._notation.name_quotes(form)))
            lark.add(other, before, name, colon, self._member_value(rule, "", schemas, form))
        self._add_members(rule, case, form, members, other)

    def _names(self, case: Case) -> list[str]:
        described = (name for named in case.each("properties") for name in named)
        required = (name for names in case.each("required") for name in names)
        return list(dict.fromkeys([*described, *(self._all_listed(_naming(case)) or ()), *required]))

    def _is_closed(self, case: Case, members: Members) -> bool:
        """Whether to leave out members that the schema allows, but does not name."""
        return False

    def _member_value(self, rule: str, key: str, schemas: list[Schema], members: Members) -> str:
        return self._part(self._outline(rule).properties, key, schemas)

    def _add_members(self, rule: str, case: Case, form: Members, members: list[Member], other: str) -> None:
        lark = self._lark
        opening, comma, close = map(lark.literal, (form.open, form.comma, form.close))
        separated, required = lark.add(lark.rule(), comma, other), sum(member.is_required for member in members)
        least, most = case.counts("Properties")
        if most is not None and least > most:
            return
        if (len(members) - required) * min(len(members), max(least, most or 0)) > _MAX_COUNTED_PROPERTIES:
            least, most = 0, None
        top = least if most is None else most
        needed = max((index + 1 for index, (_, is_required) in enumerate(members) if is_required), default=0)
        # By the count so far, the rule for the members from this one on. Each ends in the brace, so that
        # llguidance has nothing to unwind after a value.
        rests = {0: lark.rule()}
        lark.add(rule, opening, rests[0])
        if not needed and not least:
            lark.add(rule, opening, close)
        for index, (member, is_required) in enumerate(members):
            previous, rests = rests, {}
            for count, rest in previous.items():
                if not is_required:
                    lark.add(rest, rests.get(count) or rests.setdefault(count, lark.rule()))
                if count != most:
                    after, more = lark.rule(), min(count + 1, top)
                    lark.add(rest, *member, after)
                    lark.add(after, comma, rests.get(more) or rests.setdefault(more, lark.rule()))
                    if index + 1 >= needed and more >= least:
                        lark.add(after, close)
        for count, rest in rests.items():
            if count != most:
                others = Times(separated, max(least - count - 1, 0), None if most is None else most - count - 1)
                lark.add(rest, other, others, close)

    def _other_members(self, case: Case) -> Iterator[tuple[list[Schema], list[Schema]]]:
        """The schemas of names that are not listed, and of their values. Such a name matches one pattern, or none."""
        patterns = dict.fromkeys(pattern for patterns in case.each("patternProperties") for pattern in patterns)
        for matched in [*patterns, None] if self._all_listed(_naming(case)) is None else ():
            schemas = _applying(case, None, partial(operator.eq, matched))
            if False not in schemas:
                forms: list[Schema] = [{"pattern": matched}] if matched is not None else []
                forms += [Exclusion({"not": {"pattern": pattern}}) for pattern in patterns if pattern != matched]
                yield _naming(case) + forms, schemas

    def _property(self, case: Case, name: str) -> list[Schema]:
        return _applying(case, name, lambda pattern: self._document.allows({"pattern": pattern}, name))


def _naming(case: Case) -> list[Schema]:
    return [{"type": "string"}, *case.each("propertyNames")]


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


def _longest(texts: list[str]) -> int:
    return max(len(text.encode()) for text in texts)


def one_of(texts: list[str]) -> str:
    return " | ".join(map(json.dumps, dict.fromkeys(texts)))
