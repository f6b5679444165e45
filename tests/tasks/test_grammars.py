"""What a grammar lets a model write is valid, and what is valid can be written. The judge is another validator."""

import datetime
import decimal
import enum
import ipaddress
import json
import re
import uuid
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve.errors import Invalid
from tests.support.grammars import Writer

STRING, INTEGER, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


@pytest.fixture(scope="module")
def writer():
    return Writer()


def assert_only_valid(writer, schema, count=8):
    judge = jsonschema.validators.validator_for(schema)(schema)
    for text in writer.walks(schema, count):
        judge.validate(json.loads(text))
        writer.compile(schema).check(text)


def closed(properties, **keywords):
    return {"type": "object", "properties": properties, "additionalProperties": False, **keywords}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


def pattern(source, **keywords):
    return {"type": "string", "pattern": source, **keywords}


ABC = dict.fromkeys("abc", INTEGER)
KIND = closed({"kind": {"enum": ["a", "b"]}, "size": INTEGER}, required=["kind", "size"])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"enum": [1234567890123456789, 10**30 + 1]}, [1234567890123456789, 10**30 + 1], [1234567890123456768]),
        (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [-(2**63), 2**63 - 1, 0], [2**63, -(2**63) - 1]),
        (INTEGER | {"exclusiveMinimum": 2**64, "maximum": 2**64 + 100}, [2**64 + 1], [2**64]),
        (NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 0.5}, [0.25, 0.49999, 3e-7], [0, 0.0, 0.5, -0.1]),
        (NUMBER | {"minimum": 0}, [0, 6.02e23, 1e-9, 12.5], [-1]),
        (NUMBER | {"exclusiveMinimum": 1e-40, "maximum": 1e-30}, [5e-35], [1e-40, 0]),
        (
            NUMBER | {"minimum": 1, "exclusiveMinimum": True, "$schema": "http://json-schema.org/draft-04/schema#"},
            [1.5],
            [1],
        ),
        (INTEGER | {"multipleOf": 2**30}, [0, 2**30, -(2**35)], [2**29]),
        (INTEGER | {"multipleOf": 7, "minimum": 10}, [14, 7 * 12345678], [7, 15]),
        (INTEGER | {"multipleOf": 25000}, [0, 75000, 123456725000], [5000]),
        (NUMBER | {"multipleOf": 0.25, "maximum": 3}, [2.75, -100.5, 3], [3.25, 0.3]),
        (NUMBER | {"multipleOf": 1.5, "minimum": 1}, [1.5, 3], [2]),
        (INTEGER | {"multipleOf": 1.5}, [3, -9], [1]),
        ({"const": {"a": [1, None], "b": "é\n"}}, [{"a": [1, None], "b": "é\n"}], [{}]),
        ({"anyOf": [{"const": {"a": 1}}, closed({"a": STRING})]}, [{"a": 1}, {"a": "x"}], [{"a": 2}]),
        ({"enum": ["a", "bb", 3], "type": "string", "minLength": 2}, ["bb"], ["a", 3]),
        (STRING | {"minLength": 2, "maxLength": 3}, ['"\\', "\0é😀"], ["a", "abcd"]),
        (STRING | {"format": "no-such-format", "maxLength": 2**53}, ["a"], [1]),
        (pattern(r"\bcat\b", maxLength=6), ["cat", "a cat."], ["cats", "scat"]),
        (pattern(r"^(\S+\s*){1,200}$"), ["two words"], ["", " a"]),
        (pattern(r"^(?=.*[a-z])(?=.*\d)(?!.*!).{4,8}$"), ["ab12"], ["abcd", "1234", "ab1!"]),
        (pattern(r"^$|^[^\"a-z]\\\u0041{2}/$"), ["", "1\\AA/"], ['"\\AA/']),
        (pattern(r"(?i)^yes$"), ["yes", "YeS"], ["no"]),
        (pattern(r"(?<=a)b", maxLength=3), ["abc"], ["cb"]),
        (pattern("^a{2,}$", **{"not": {"pattern": "^a{3}$"}}), ["aa", "aaaa"], ["aaa"]),
        (closed({"a": pattern("^a{5}$", maxLength=2), "b": {"not": {}}, "c": True}), [{}, {"c": 1}], [{"a": "a"}]),
        (closed(ABC, required=["b"]), [{"b": 1}, {"a": 1, "b": 2, "c": 3}], [{}, {"a": 1}, {"b": 1, "d": 1}]),
        (closed(ABC, minProperties=2, maxProperties=2), [{"a": 1, "c": 2}], [{"a": 1}, dict.fromkeys("abc", 1)]),
        (closed(ABC, dependentRequired={"a": ["c"]}), [{"b": 1}, {"a": 1, "c": 1}], [{"a": 1}]),
        (closed(ABC, oneOf=[{"required": ["a"]}, {"required": ["b"]}]), [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
        (closed({"a": STRING}, patternProperties={"^x": INTEGER}), [{"a": "", "x1": 1}], [{"y": 1}, {"x": ""}]),
        ({"type": "object", "properties": {"a": INTEGER}}, [{"a": 1, "b": [{}]}, {"ab": ""}], [{"a": ""}]),
        ({"type": "object", "propertyNames": {"enum": ["a", "b"]}, "required": ["b"]}, [{"a": 1, "b": 2}], [{"c": 1}]),
        ({"type": "object", "propertyNames": {"pattern": "^[a-z]$"}, "minProperties": 1}, [{"a": 1}], [{}, {"ab": 1}]),
        ({"type": "object", "allOf": [{"properties": ABC}], "unevaluatedProperties": False}, [{"a": 1}], [{"d": 1}]),
        (
            KIND | {"if": {"properties": {"kind": {"const": "a"}}}, "then": {"properties": {"size": {"minimum": 5}}}},
            [{"kind": "a", "size": 5}, {"kind": "b", "size": 1}],
            [{"kind": "a", "size": 1}],
        ),
        ({"not": {"type": ["object", "array", "string", "number"]}}, [None, True], [1, ""]),
        (STRING | {"not": {"enum": ["", "a"]}, "maxLength": 1}, ["b"], ["", "a"]),
        (array(False, prefixItems=[STRING, INTEGER], minItems=1), [[""], ["", 1]], [[], [1], ["", 1, 1]]),
        (array(INTEGER, minItems=2, maxItems=3), [[1, 1], [1, 2, 3]], [[1], [1, 2, 3, 4]]),
        (array(INTEGER, contains={"const": 7}), [[7, 1]], [[], [1]]),
        (array({"enum": ["a", "ab", 1]}, uniqueItems=True, minItems=2), [["ab", "a", 1]], [["a", "a"], ["a"]]),
        (array(STRING, uniqueItems=True), [["a", "ab", "", 'a",']], [["a", "b", "a"], ["", ""]]),
        (array(INTEGER, uniqueItems=True), [[1, 12, 123]], [[1, 2, 1], [12, 12, 3]]),
        (array(closed({"a": STRING}), uniqueItems=True), [[{"a": "x"}, {"a": "xy"}]], [[{"a": "x"}, {"a": "x"}]]),
        (
            closed({"set": array(array(INTEGER), uniqueItems=True), "list": array(INTEGER)}),
            [{"set": [[1, 1], [1]], "list": [1, 1]}],
            [{"set": [[1], [1]]}],
        ),
        (closed({"next": {"$ref": "#"}}), [{"next": {"next": {}}}], [{"next": 1}]),
        ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": {"enum": [1, 2], "minimum": 2}}}, [2], [1]),
        ({"$ref": "#it", "$defs": {"a": {"$anchor": "it", "type": "null"}}}, [None], [1]),
        ({"$id": "urn:a", "$ref": "urn:b", "$defs": {"b": {"$id": "urn:b", "const": 1}}}, [1], [2]),
        ({"const": "a", "x-guidance": {"whitespace_pattern": ".*"}, "description": "%json {"}, ["a"], ["b"]),
    ],
)
def test_a_grammar_has_the_valid_values_and_no_others(writer, schema, valid, invalid):
    assert [value for value in valid + invalid if writer.can_write(schema, value)] == valid
    assert_only_valid(writer, schema)


BOUNDS = st.one_of(
    st.integers(-1100, 1100),
    st.integers(-2000, 2000).map(lambda count: count / 1000),
    st.integers(-(2**70), 2**70),
    st.floats(-(2.0**50), 2.0**50, width=32),
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(BOUNDS, min_size=2, max_size=2).map(sorted), st.data())
def test_a_range_of_numbers_is_kept_to_its_very_ends(writer, bounds, data):
    names = [("minimum", "exclusiveMinimum", "x"), ("maximum", "exclusiveMaximum", "y")]
    schema = {data.draw(st.sampled_from(each)): bound for each, bound in zip(names, bounds, strict=True)}
    schema["type"] = data.draw(st.sampled_from(["integer", "number"]))
    if schema["type"] == "integer":
        schema["multipleOf"] = data.draw(st.sampled_from([1, 1, 3, 5, 60, 1000]))
    judge = jsonschema.Draft202012Validator(json.loads(json.dumps(schema), parse_float=Fraction))
    step = schema.get("multipleOf", 1)
    near = [int(bound) // step * step + steps * step for bound in bounds for steps in (-1, 0, 1)]
    near += [round(bound + offset, 4) for bound in bounds if abs(bound) < 1e4 for offset in (-1e-4, 0.0, 1e-4)]
    near = [value for value in near if abs(value) < 2**40 or (step in (1, 5) and schema["type"] == "integer")]
    near = [int(value) if value == int(value) else value for value in near]
    valid = [value for value in near if judge.is_valid(value if type(value) is int else Fraction(repr(value)))]
    try:
        writer.compile(schema)
    except Invalid as error:
        assert "no JSON value" in error.message and not valid
        return
    assert [value for value in near if writer.can_write(schema, value)] == valid
    assert_only_valid(writer, schema, 4)


class Colour(enum.Enum):
    RED, GREEN = "red", "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(gt=0, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    puppies: Annotated[list["Dog"], pydantic.Field(max_length=1)] = []


@pytest.mark.parametrize(
    "kind",
    [
        *(Path, bytes, pydantic.SecretStr, uuid.UUID, pydantic.UUID4, pydantic.UUID1, pydantic.PositiveFloat),
        *(datetime.date, datetime.time, datetime.datetime, ipaddress.IPv4Address, ipaddress.IPv6Address),
        *(set[int], set[Colour], frozenset[str], tuple[int, str], dict[Colour, bool], dict[str, int | None]),
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
        Annotated[float, pydantic.Field(multiple_of=0.5, ge=-2, lt=100)],
    ],
    ids=str,
)
def test_pydantic_reads_what_is_written_to_its_schemas(writer, kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in writer.walks(adapter.json_schema()):
        adapter.validate_json(text)
        writer.compile(adapter.json_schema()).check(text)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", {}),
        (
            r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,3}|(?=[\d.]{1,6}0*$)\d{0,3}\.\d{0,2}0*$)",
            {"max_digits": 5, "decimal_places": 2},
        ),
    ],
)
def test_the_patterns_of_pydantics_decimals_give_decimals(writer, source, options):
    adapter = pydantic.TypeAdapter(Annotated[decimal.Decimal, pydantic.Field(**options)])
    assert writer.can_write(pattern(source), "-123.45")
    for text in writer.walks(pattern(source), 40):
        assert re.search(source, json.loads(text))
        adapter.validate_json(text)


@pytest.mark.parametrize(
    ("name", "examples"),
    [
        ("date", ["2024-02-29", "2000-02-29", "1999-12-31"]),
        ("time", ["23:59:59.5+01:00"]),
        ("date-time", ["2025-01-31T08:00:00Z"]),
        ("duration", ["P3DT4H", "PT30M", "P2W"]),
        ("email", ["first.last+tag@mail.my-firm.co.uk"]),
        ("hostname", ["localhost", "a-b.example.org"]),
        ("ipv6", ["::1", "2001:db8::8:1", "1:2:3:4:5:6:7:8"]),
        ("uri", ["https://me@example.org:8080/a/b%20c?d=e&f#g", "mailto:a@example.org", "file:///a/b"]),
    ],
)
def test_formats(writer, name, examples):
    schema = {"type": "string", "format": name}
    assert [example for example in examples if not writer.can_write(schema, example)] == []
    for text in writer.walks(schema, 30):
        writer.compile(schema).check(text)
    with pytest.raises(Invalid, match="format"):
        writer.compile(schema).check('"? ?"')


SAFE = INTEGER | {"minimum": -9007199254740991, "maximum": 9007199254740991}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "propertyNames": STRING, "additionalProperties": SAFE},
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": SAFE, "required": ["a", "b"]},
        pattern(r"^a\.b.*", format="starts_with"),
        STRING | {"maxLength": 8, "format": "ends_with", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*z$"}]},
        pattern("^$|^(?:[0-9a-zA-Z+/]{4})*(?:[0-9a-zA-Z+/]{2}==)?$", format="base64", contentEncoding="base64"),
        pattern(r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?(\d+M)?)?)$", format="duration"),
        NUMBER | {"minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
        SAFE | {"multipleOf": 7},
        DRAFT_7 | array([STRING, SAFE], additionalItems=False, minItems=2),
        DRAFT_7 | {"allOf": [{"$ref": "#/definitions/a"}], "definitions": {"a": array({"$ref": "#"}, maxItems=1)}},
    ],
)
def test_schemas_of_the_forms_that_zod_writes(writer, schema):
    assert_only_valid(writer, schema)


@pytest.mark.parametrize(
    "item",
    [
        pattern("^[a-z]{2}$"),
        INTEGER | {"minimum": 100, "maximum": 999},
        {"enum": [f"{first}{second} street" for first in "abcdefgh" for second in "abcdefghi"]},
        closed({"id": INTEGER | {"minimum": 100, "maximum": 999}}, required=["id"]),
    ],
)
def test_a_model_that_would_repeat_itself_is_led_past_the_repeat(writer, item):
    def first(_, allowed):
        return int(allowed.argmax())

    text = writer.write(array(item, uniqueItems=True, minItems=5, maxItems=5), first, 200)
    assert len(set(map(str, json.loads(text)))) == 5


def test_an_object_of_a_thousand_optional_properties(writer):
    schema = closed({f"field {index}": INTEGER for index in range(1000)})
    assert writer.can_write(schema, {"field 0": 1, "field 500": 2, "field 999": 3})
    assert_only_valid(writer, schema, 3)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "rule"),
    [
        (pattern(r"^(.)\1$"), "aa", "ab", "#/pattern"),
        ({"oneOf": [INTEGER, {"multipleOf": 2}]}, 3, 4, "#/oneOf"),
        (closed({"a": INTEGER | {"not": {"multipleOf": 2}}}), {"a": 1}, {"a": 2}, "#/a breaks #/properties/a/not"),
        (array(INTEGER, **{"not": {"uniqueItems": True}}), [1, 1], [1, 2], "#/not"),
        (STRING | {"not": {"pattern": r"^(.)\1$"}}, "ab", "aa", "#/not"),
        (INTEGER | {"if": {"multipleOf": 3}, "then": {"minimum": 5}, "else": {"maximum": 9}}, 1, 3, "#/then/minimum"),
    ],
)
def test_what_no_grammar_enforces_is_left_to_the_check(writer, schema, valid, invalid, rule):
    assert writer.can_write(schema, valid) and writer.can_write(schema, invalid)
    writer.compile(schema).check(json.dumps(valid))
    with pytest.raises(Invalid, match=rule) as caught:
        writer.compile(schema).check(json.dumps(invalid))
    assert caught.value.where == "response_format"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "text.*#/type"),
        (pattern("("), "regex"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        ({"$ref": "#"}, "no JSON value"),
        (INTEGER | {"minimum": 2, "maximum": 1}, "no JSON value"),
        (closed({"self": {"$ref": "#"}}, required=["self"]), "no JSON value"),
        (array({"type": "boolean"}, uniqueItems=True, minItems=3), "no JSON value"),
        ({"const": float("nan")}, "not JSON"),
        ({"const": "\ud800"}, "not JSON"),
        ({"const": b"bytes"}, "must be JSON"),
    ],
)
def test_a_bad_schema_is_refused_with_its_cause(writer, schema, cause):
    with pytest.raises(Invalid, match=cause) as caught:
        writer.compile(schema)
    assert caught.value.where == "response_format"
