"""Replies under a JSON schema, from a real server. tests/tasks has the grammars' own tests."""

import json

import jsonschema
import pytest

from tests.generation.helpers import GREEDY, HELLO, complete, refusal, wait_until_no_page_is_held

CHAT = "/v1/chat/completions"


def under(schema, **options):
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    return {"messages": HELLO, "response_format": response_format, "ignore_eos": False, "max_tokens": 300} | options


@pytest.mark.parametrize("value", ["<|im_end|>", "cat </s><s>", 1234567890123456789, 2**64 - 1, 10**30 + 1])
def test_a_constant_comes_back_as_it_was_sent(served, value):
    [choice] = complete(served, CHAT, **under({"enum": [value]}))["choices"]
    assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == (value, "stop")


@pytest.mark.parametrize("ignore_eos", [False, True])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 0.5},
        {"type": "integer", "multipleOf": 2**30, "minimum": -(2**63), "maximum": 2**63 - 1},
        {"type": "array", "items": {"type": "string", "pattern": "^[ab]{2}$"}, "uniqueItems": True, "maxItems": 2},
    ],
)
def test_every_choice_is_valid(served, schema, ignore_eos):
    options = {"n": 16, "temperature": 1, "seed": 0, "ignore_eos": ignore_eos}
    for choice in complete(served, CHAT, **under(schema, **options))["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), schema)


def test_text_that_breaks_the_schema_is_an_error_and_never_a_stop(served):
    body = under({"type": "string", "pattern": "^[ab]$", "not": {"pattern": r"^(.)\1?$"}})
    error = refusal(served, 422, CHAT, **body)
    assert error["param"] == "response_format" and "#/not" in error["message"]
    # So short a stream may fail before its first event, or after it.
    streamed = served.http.post(CHAT, json=GREEDY | body | {"stream": True}).text
    assert json.loads(streamed.strip().rpartition("data: ")[2])["error"] == error
    assert '"stop"' not in streamed


def test_many_choices_of_a_long_constant_end_at_their_deadline(served):
    body = under({"const": "ab " * 20_000}, n=128, max_tokens=16_000, timeout_ms=300)
    assert refusal(served, 504, CHAT, **body)["code"] == "deadline"
    wait_until_no_page_is_held(served)
