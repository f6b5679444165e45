"""Every field and type in the installed clients is applied, ignored or refused by name, and the docs say which."""

import importlib
import re
from collections import Counter
from typing import Annotated, Literal, Required, get_args, get_origin, get_type_hints

import pytest
from typing_extensions import is_typeddict

from opserve.errors import Invalid
from opserve_engine import validate
from opserve_service.api import ROUTES
from tests.support.manual import ROOT

HI = [{"role": "user", "content": "hi"}]
BODIES = {
    "/v1/responses": {"input": "hi", "max_output_tokens": 1},
    "/v1/decisions": {"input": "hi", "questions": [{"type": "predicate", "instructions": "a"}]},
    "/v1/messages": {"messages": HI, "max_tokens": 1},
    "/v1/messages/count_tokens": {"messages": HI},
}
TYPES = [
    ("/v1/responses", "openai.types.responses.response_create_params.ResponseCreateParamsStreaming"),
    ("/v1/decisions", "openai.types.decision_create_params.DecisionCreateParams"),
    ("/v1/messages", "anthropic.types.message_create_params.MessageCreateParamsStreaming"),
    ("/v1/messages", "anthropic.types.beta.message_create_params.MessageCreateParamsStreaming"),
    ("/v1/messages/count_tokens", "anthropic.types.message_count_tokens_params.MessageCountTokensParams"),
    ("/v1/messages/count_tokens", "anthropic.types.beta.message_count_tokens_params.MessageCountTokensParams"),
]
DEPTH = 3  # of objects, which reaches the blocks of a message
# These say what is not supported, or what alone is. A field that is "missing" or of the wrong kind would be misread.
REFUSAL = re.compile("not supported|there is no field|should (be '|be False|include|have a type|have no|have at least)")


def body_of(route):
    return next(each.body for each in ROUTES if each.path == route)


def fields_of(path):
    module, name = path.rsplit(".", 1)
    return get_type_hints(getattr(importlib.import_module(module), name), include_extras=True)


def samples(kind, depth):
    """Values of a type: one for each member of a union, and for each field of an object one that has it."""
    origin, members = get_origin(kind), get_args(kind)
    if origin in (Required, Annotated):
        yield from samples(members[0], depth)
    elif origin is Literal:
        yield from members[:8]
    elif origin is dict:
        yield {}
    elif isinstance(origin, type) and len(members) == 1:
        yield from ([value] for value in samples(members[0], depth))
    elif origin:
        yield from (value for member in members for value in samples(member, depth))
    elif is_typeddict(kind):
        fields = get_type_hints(kind, include_extras=True)
        least = {name: next(samples(hint, 0), None) for name, hint in fields.items() if get_origin(hint) is Required}
        yield least
        for name, hint in fields.items() if depth else ():
            yield from (least | {name: value} for value in samples(hint, depth - 1) if value != least.get(name))
    elif kind in (str, int, float, bool):
        yield {str: "a", int: 1, float: 0.5, bool: True}[kind]


@pytest.mark.parametrize(("route", "path"), TYPES)
def test_every_field_is_known_and_documented(route, path):
    body = body_of(route)
    fields, page = set(fields_of(path)), (ROOT / "docs/reference/dialects.md").read_text()
    assert fields - {*body.model_fields, *body.ignored, *body.unsupported} == set()
    assert fields - set(re.findall(r"`(\w+)", page)) == set()


@pytest.mark.parametrize(("route", "path"), TYPES[:4])
def test_every_value_that_a_client_may_send_is_read_or_refused_by_name(route, path):
    """In this process, since there are thousands."""
    schema, outcomes = body_of(route), Counter()
    for name, hint in fields_of(path).items():
        for value in samples(hint, DEPTH):
            try:
                validate(schema, BODIES[route] | {name: value})
            except Invalid as error:
                assert error.where.startswith(name), value
                assert REFUSAL.search(error.message), value
                outcomes["refused"] += 1
            else:
                assert name not in schema.unsupported or value in schema.unsupported[name]
                outcomes["read"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 5


@pytest.mark.parametrize(("route", "path"), TYPES[:4])
def test_an_ignored_field_changes_nothing(served, route, path):
    schema = body_of(route)
    ignored = {name: next(samples(hint, 0)) for name, hint in fields_of(path).items() if name in schema.ignored}
    body = BODIES[route] | ({} if route == "/v1/decisions" else {"seed": 1, "ignore_eos": True})
    replies = [served.post(route, **body, **extra) for extra in ({}, ignored)]
    assert ignored
    assert len({re.sub(r"'(id|\w+_at|usage)': ({.*}|[^,]*)", "", str(reply)) for reply in replies}) == 1
