"""OpenAI's responses, read by its own client, which checks each reply and event against its types."""

import json
import re

import openai
import pydantic
import pytest

from tests.dialects.helpers import CITY, CONTEXT, FAILS, PAGE_TOKENS, THOUGHT, call

ROUTE = "/v1/responses"
WEATHER = {"type": "function", "name": "get_weather", "description": "Is it wet?", "parameters": CITY}
CLOCK = {"type": "function", "name": "get_time", "parameters": None}
BUSY_TURN = f"{THOUGHT}one moment\n{call()}\n{call(city='Berlin')}"


def without_ids(document):
    return re.sub(r'"(id|call_id|created_at|completed_at|cached_tokens)": [^,}]+', "", json.dumps(document))


def test_a_text_is_answered_as_the_same_chat_is(served):
    sampling = {"temperature": 1.3, "top_p": 0.9, "extra_body": {"seed": 5, "top_k": 40, "ignore_eos": True}}
    reply = served.openai.responses.create(
        model="chat", instructions="be good", input="hi", max_output_tokens=20, **sampling
    )
    messages = [{"role": "system", "content": "be good"}, {"role": "user", "content": "hi"}]
    chat = served.openai.chat.completions.create(model="chat", messages=messages, max_tokens=20, **sampling)
    assert reply.output_text == chat.choices[0].message.content != ""
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (chat.usage.prompt_tokens, 20)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.instructions, reply.temperature, reply.max_output_tokens) == ("be good", 1.3, 20)


def test_reasoning_text_and_calls_are_items_in_their_order(served):
    served.says(BUSY_TURN)
    reply = served.openai.responses.create(model="chat", input="hi", tools=[WEATHER])
    thought, text, *calls = reply.output
    assert [part.text for part in thought.summary + thought.content] == ["the user asks for the rain"] * 2
    assert text.content[0].text == "one moment"
    assert [(each.name, json.loads(each.arguments)["city"]) for each in calls] == [
        ("get_weather", "Paris"),
        ("get_weather", "Berlin"),
    ]
    assert len({each.call_id for each in calls}) == 2
    assert {reply.status, *(item.status for item in reply.output)} == {"completed"}
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens


@pytest.mark.parametrize("max_output_tokens", [None, 5, 24, 75])
def test_a_stream_adds_up_to_the_whole_reply(served, max_output_tokens):
    body = {"input": "hi", "tools": [WEATHER], "max_output_tokens": max_output_tokens, "top_logprobs": 1}
    served.says(*[BUSY_TURN] * 3)
    whole, events = served.post(ROUTE, **body), served.events(ROUTE, **body)
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    assert events[-1]["type"] == f"response.{whole['status']}"
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for item in output:
        deltas = [each for each in events if each.get("item_id") == item["id"] and each["type"].endswith("delta")]
        text = "".join(each["delta"] for each in deltas if each["type"] != "response.reasoning_text.delta")
        assert text == (item["arguments"] if "arguments" in item else item["content"][0]["text"])
    with served.openai.responses.stream(model="chat", **body) as stream:
        assert [event.type for event in stream] == [event["type"] for event in events]


def test_a_call_that_is_cut_is_not_passed_off_as_whole(served):
    served.says(call(city="a long name " * 20))
    *events, last = served.events(ROUTE, input="hi", tools=[WEATHER], max_output_tokens=70)
    [item] = last["response"]["output"]
    assert (last["type"], item["status"]) == ("response.incomplete", "incomplete")
    assert item["arguments"].startswith('{"city": "a long')
    assert "response.function_call_arguments.done" not in [event["type"] for event in events]


def test_a_replayed_turn_is_the_prompt_of_the_same_chat_and_is_found_in_the_cache(served):
    served.says(BUSY_TURN, "it is wet", "it is wet")
    asked, options = [{"role": "user", "content": "is it wet?"}], {"model": "chat", "prompt_cache_key": "replayed"}
    first = served.openai.responses.create(input=asked, tools=[WEATHER], **options)
    calls = first.output[2:]
    results = [
        {"type": "function_call_output", "call_id": calls[0].call_id, "output": "rain", "added_by_a_library": 1},
        {
            "type": "function_call_output",
            "call_id": calls[1].call_id,
            "output": [{"type": "input_text", "text": "sun"}],
        },
    ]
    second = served.openai.responses.create(input=[*asked, *first.output, *results], tools=[WEATHER], **options)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens + 20 - PAGE_TOKENS
    replayed = {
        "role": "assistant",
        "content": "one moment",
        "reasoning_content": "the user asks for the rain",
        "tool_calls": [{"id": each.call_id, "function": each.to_dict()} for each in calls],
    }
    results = [
        {"role": "tool", "tool_call_id": x.call_id, "content": y} for x, y in zip(calls, ("rain", "sun"), strict=True)
    ]
    served.post("/v1/chat/completions", messages=[*asked, replayed, *results], tools=[{"function": WEATHER}])
    assert served.prompts()[1] == served.prompts()[2]


def test_reasoning_of_earlier_turns_can_be_left_out(served):
    thought = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a secret"}]}
    items = [
        {"role": "user", "content": "a"},
        thought,
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    for context in "auto", "current_turn":
        served.post(ROUTE, input=items, reasoning={"context": context}, max_output_tokens=1)
    assert ["a secret" in prompt for prompt in served.prompts()] == [True, False]


def test_reasoning_can_be_turned_off(served):
    served.says(THOUGHT)
    reply = served.post(ROUTE, input="hi", reasoning={"effort": "none"}, max_output_tokens=9, seed=1)
    assert [item["type"] for item in reply["output"]] == ["message"]


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "get_time"},
        {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "get_time"}]},
    ],
)
def test_a_tool_can_be_required(served, choice):
    options = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning": {"effort": "none"}}
    reply = served.openai.responses.create(model="chat", input="hi", tools=[WEATHER, CLOCK], **options)
    assert [(item.name, item.arguments) for item in reply.output] == [("get_time", "{}")]
    assert reply.tool_choice.type == choice["type"]


def test_a_function_in_a_namespace_is_called_and_replayed_by_both_names(served):
    tools = [WEATHER, {"type": "namespace", "name": "sky", "description": "Of the sky.", "tools": [WEATHER]}]
    served.says(call("sky__get_weather"), "wet")
    [item] = served.openai.responses.create(model="chat", input="hi", tools=tools).output
    assert (item.namespace, item.name) == ("sky", "get_weather")
    result = {"type": "function_call_output", "call_id": item.call_id, "output": "rain"}
    served.openai.responses.create(model="chat", input=[{"role": "user", "content": "hi"}, item, result], tools=tools)
    assert call("sky__get_weather") in served.prompts()[1]


def test_typed_output(served):
    class Answer(pydantic.BaseModel):
        is_wet: bool

    options = {"model": "chat", "input": "hi", "text_format": Answer, "reasoning": {"effort": "none"}}
    assert isinstance(served.openai.responses.parse(**options).output_parsed, Answer)
    with served.openai.responses.stream(**options) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Answer)


def test_a_long_integer_in_a_schema_stays_exact(served):
    text = {"format": {"type": "json_schema", "name": "n", "schema": {"const": 10**30 + 1}}}
    reply = served.post(ROUTE, input="hi", text=text, reasoning={"effort": "none"})
    assert reply["output"][0]["content"][0]["text"] == str(10**30 + 1)
    assert reply["text"]["format"]["schema"] == text["format"]["schema"]


def test_log_probabilities_are_those_of_the_same_chat(served):
    served.says("the cat sat", "the cat sat")
    [part] = served.post(ROUTE, input="hi", include=["message.output_text.logprobs"], top_logprobs=2)["output"][0][
        "content"
    ]
    chat = served.post(
        "/v1/chat/completions", messages=[{"role": "user", "content": "hi"}], logprobs=True, top_logprobs=2
    )
    assert part["logprobs"] == chat["choices"][0]["logprobs"]["content"][:-1]  # the end token is no part of the text


def test_the_cache_can_be_warmed_for_one_scope(served):
    body = {"input": "the cat sat on the mat " * 9, "max_output_tokens": 1}
    warming = served.post(ROUTE, **body, user="one", prompt_cache_options={"prewarm": True})
    assert (warming["status"], warming["output"], warming["usage"]["output_tokens"]) == ("completed", [], 0)
    cached = [
        served.post(ROUTE, **body, user=user)["usage"]["input_tokens_details"]["cached_tokens"]
        for user in ("one", "two")
    ]
    assert cached == [(warming["usage"]["input_tokens"] - 1) // PAGE_TOKENS * PAGE_TOKENS, 0]


def test_a_failure_in_a_stream_is_seen_by_either_kind_of_client(served):
    served.says(*[f"the cat{FAILS}"] * 2)
    *_, failed, error = served.events(ROUTE, input="hi")
    assert (failed["type"], failed["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert (error["type"], error["sequence_number"]) == ("error", failed["sequence_number"] + 1)
    with pytest.raises(openai.APIError, match="the server failed"):
        list(served.openai.responses.create(model="chat", input="hi", stream=True))


@pytest.mark.parametrize(
    ("body", "status", "where", "words"),
    [
        ({"previous_response_id": "resp_1"}, 422, "previous_response_id", "not supported"),
        ({"tools": [WEATHER, {"type": "web_search"}]}, 422, "tools[1]", "web_search"),
        ({"tool_choice": "sometimes"}, 422, "tool_choice", "sometimes"),
        ({"tool_choice": {"type": "file_search"}}, 422, "tool_choice", "file_search"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, 422, "input[0]", "item_reference"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            422,
            "input[0].content[0]",
            "input_image",
        ),
        ({"input": [{"type": "function_call", "call_id": "a", "name": "f"}]}, 422, "input[0].arguments", "missing"),
        ({"input": [{"role": "user", "content": [0] * 50_001}]}, 413, "input", "50,000"),
        ({"input": "a " * CONTEXT, "stream": True}, 422, "input", "exceeds the context window"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, 422, "text.format", "colour"),
        ({"temprature": 1}, 422, "temprature", "temperature"),
    ],
)
def test_a_refusal_names_its_cause(served, body, status, where, words):
    error = served.post(ROUTE, status, **{"input": "hi"} | body)["error"]
    assert error["param"] == where
    assert words in error["message"]


def test_the_openapi_document_describes_a_call_and_its_reply(served):
    served.says(BUSY_TURN)
    items = [
        {"role": "user", "content": "hi"},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
    ]
    served.check_described(ROUTE, {"input": items, "tools": [WEATHER], "tool_choice": "auto", "top_logprobs": 1})
    served.check_described(ROUTE, {}, 422)
