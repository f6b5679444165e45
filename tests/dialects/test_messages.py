"""Anthropic's messages, read by its own client, which checks each reply and event against its types."""

import json

import anthropic
import jsonschema
import pydantic
import pytest

from tests.dialects.helpers import CITY, CONTEXT, FAILS, PAGE_TOKENS, THOUGHT, call

ROUTE = "/v1/messages"
WEATHER = {"name": "get_weather", "description": "Is it wet?", "input_schema": CITY}
HI = [{"role": "user", "content": "hi"}]
BUSY_TURN = f"{THOUGHT}one moment\n{call()}\n{call(city='Berlin')}"
NO_THINKING = {"type": "disabled"}


def create(served, messages=HI, max_tokens=500, **fields):
    return served.anthropic.messages.create(model="chat", messages=messages, max_tokens=max_tokens, **fields)


def streamed(served, messages=HI, max_tokens=500, **fields):
    with served.anthropic.messages.stream(model="chat", messages=messages, max_tokens=max_tokens, **fields) as stream:
        return stream.get_final_message()


def gist(message):
    blocks = [block.model_dump(exclude={"id", "parsed_output"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message), message.usage.output_tokens


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_a_text_is_answered_as_the_same_chat_is(served):
    sampling = {"temperature": 1.3, "top_p": 0.9, "seed": 5, "top_k": 40, "ignore_eos": True}
    reply = create(served, system="be good", max_tokens=20, extra_body=sampling)
    chat = served.post(
        "/v1/chat/completions", messages=[{"role": "system", "content": "be good"}, *HI], max_tokens=20, **sampling
    )
    text = [{"type": "text", "text": chat["choices"][0]["message"]["content"]}]
    assert gist(reply) == (text, "max_tokens", None, chat["usage"]["prompt_tokens"], 20)


def test_thinking_text_and_calls_are_blocks_in_their_order(served):
    served.says(BUSY_TURN)
    reply = create(served, tools=[WEATHER], thinking={"type": "adaptive"})
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text, reply.stop_reason) == ("the user asks for the rain", "one moment", "tool_use")
    assert [(each.name, each.input["city"]) for each in calls] == [("get_weather", "Paris"), ("get_weather", "Berlin")]
    assert 0 < reply.usage.output_tokens_details.thinking_tokens < reply.usage.output_tokens


@pytest.mark.parametrize("max_tokens", [500, 5, 24, 68, 75])
def test_a_stream_adds_up_to_the_whole_reply(served, max_tokens):
    served.says(BUSY_TURN, BUSY_TURN)
    whole = create(served, tools=[WEATHER], max_tokens=max_tokens)
    assert gist(streamed(served, tools=[WEATHER], max_tokens=max_tokens)) == gist(whole)
    assert whole.stop_reason == ("tool_use" if max_tokens == 500 else "max_tokens")


def test_a_streams_first_event_counts_the_prompt(served):
    first, *_, delta, last = served.events(ROUTE, messages=HI, max_tokens=3, ignore_eos=True)
    assert first["message"]["usage"] | {"output_tokens": 3} == delta["usage"] | {
        "output_tokens_details": {"thinking_tokens": 0}
    }
    assert last == {"type": "message_stop"}


@pytest.mark.parametrize("seed", range(4))
def test_the_client_can_parse_any_call_at_each_of_its_deltas(served, seed):
    fields = {"a": {"type": "number"}, "b": {"type": "string", "maxLength": 5}, "c": {"enum": [None, True, -(10**25)]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    options = {"tools": [WEATHER, {"name": "f", "input_schema": schema}], "tool_choice": {"type": "tool", "name": "f"}}
    options |= {"thinking": NO_THINKING, "extra_body": {"seed": seed}}
    reply = streamed(served, **options)
    [block] = reply.content
    jsonschema.validate(block.input, schema)
    assert gist(reply) == gist(create(served, **options))


def test_one_call_of_any_tool_can_be_required_and_calls_forbidden(served):
    served.says(f"{call()}\n{call()}", call())
    any_tool = {"type": "any", "disable_parallel_tool_use": True}
    assert [block.type for block in create(served, tools=[WEATHER], tool_choice=any_tool).content] == ["tool_use"]
    reply = create(served, tools=[WEATHER], tool_choice={"type": "none"}, max_tokens=60, thinking=NO_THINKING)
    assert [block.type for block in reply.content] == ["text"]


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_replayed_turn_is_the_prompt_of_the_same_chat_and_is_found_in_the_cache(served, display):
    """The requests are shaped as Claude Code's, whose first line differs each time."""

    def ask(messages, checksum):
        billing = f"x-anthropic-billing-header: cc_version=2.1; cch={checksum};"
        system = [
            {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in (billing, "be good")
        ]
        return served.anthropic.beta.messages.create(
            model="chat",
            system=system,
            messages=messages,
            tools=[WEATHER],
            max_tokens=8000,
            metadata={"user_id": display},
            thinking={"type": "enabled", "budget_tokens": 7999, "display": display},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        )

    served.says(BUSY_TURN, "it is wet", "it is wet")
    first = ask(HI, "1fdf3")
    assert first.content[0].thinking == ("the user asks for the rain" if display == "summarized" else "")
    assert first.usage.cache_read_input_tokens == 0
    one, other = first.content[2:]
    results = [
        {"type": "tool_result", "tool_use_id": one.id, "content": [{"type": "text", "text": "rain"}]},
        {"type": "tool_result", "tool_use_id": other.id, "content": "no such city", "is_error": True},
        {"type": "text", "text": "go on", "added_by_a_library": 1},
    ]
    second = ask([*HI, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}], "6d579")
    assert second.usage.cache_read_input_tokens >= prompt_tokens(first) + 20 - PAGE_TOKENS
    calls = [{"id": x.id, "function": {"name": x.name, "arguments": json.dumps(x.input)}} for x in (one, other)]
    messages = [
        {"role": "system", "content": "be good"},
        *HI,
        {
            "role": "assistant",
            "content": "one moment",
            "reasoning_content": "the user asks for the rain",
            "tool_calls": calls,
        },
        {"role": "tool", "tool_call_id": one.id, "content": "rain"},
        {"role": "tool", "tool_call_id": other.id, "content": "Error: no such city"},
        {"role": "user", "content": "go on"},
    ]
    served.post("/v1/chat/completions", messages=messages, tools=[{"function": WEATHER | {"parameters": CITY}}])
    assert served.prompts()[1] == served.prompts()[2]


def test_the_clients_tool_runner_goes_on_without_a_thread(served):
    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        """Is it wet?"""
        return f"rain in {city}"

    served.says(call(), "it is wet")
    runner = served.anthropic.beta.messages.tool_runner(model="chat", messages=HI, max_tokens=99, tools=[get_weather])
    assert runner.until_done().content[0].text == "it is wet"
    assert "rain in Paris" in served.prompts()[1]


def test_thinking_ends_at_its_budget(served):
    served.says(f"<think>\n{'the cat ' * 50}")
    reply = create(served, thinking={"type": "enabled", "budget_tokens": 10}, max_tokens=30, extra_body={"seed": 1})
    assert [block.type for block in reply.content] == ["thinking", "text"]
    assert reply.usage.output_tokens_details.thinking_tokens <= 12  # with its markers


def test_the_reply_goes_on_with_an_assistants_last_message(served):
    served.says(" sat")
    assert create(served, [*HI, {"role": "assistant", "content": "the cat"}]).content[0].text == " sat"
    assert served.prompts()[0].endswith("assistant\nthe cat")


def test_a_system_message_can_last_for_one_turn(served):
    passing = {"role": "system", "content": "be quick", "clear_at": "next_user_message"}
    for later in [], [{"role": "assistant", "content": "a"}, *HI]:
        served.post(ROUTE, messages=[*HI, passing, *later], max_tokens=1)
    assert ["be quick" in prompt for prompt in served.prompts()] == [True, False]


def test_documents_and_examples_reach_the_model(served):
    document = {
        "type": "document",
        "title": "Rain",
        "source": {"type": "text", "media_type": "text/plain", "data": "It is wet."},
    }
    tool = WEATHER | {"input_examples": [{"city": "Oslo"}]}
    create(served, [{"role": "user", "content": [document, {"type": "text", "text": "Is it?"}]}], 1, tools=[tool])
    [prompt] = served.prompts()
    assert "Oslo" in prompt
    assert "Rain\nIt is wet.\nIs it?" in prompt


def test_each_reason_to_stop(served):
    served.says("the cat sat", "the cat sat")
    assert gist(create(served))[1:3] == ("end_turn", None)
    text = [{"type": "text", "text": "the cat"}]
    assert gist(streamed(served, stop_sequences=["dog", " sat"]))[:3] == (text, "stop_sequence", " sat")
    nearly_full = [{"role": "user", "content": " a" * (CONTEXT - 30)}]
    assert create(served, nearly_full, extra_body={"ignore_eos": True}).stop_reason == "model_context_window_exceeded"
    warming = create(served, max_tokens=0)
    assert (warming.content, warming.stop_reason, warming.usage.output_tokens) == ([], "max_tokens", 0)


def test_typed_output(served):
    class Answer(pydantic.BaseModel):
        is_wet: bool

    served.says(THOUGHT + '{"is_wet": true}')
    reply = served.anthropic.messages.parse(model="chat", messages=HI, max_tokens=99, output_format=Answer)
    assert (reply.content[0].type, reply.parsed_output) == ("thinking", Answer(is_wet=True))


def test_tokens_are_counted_as_a_message_has_them_even_past_the_context(served):
    count, fields = served.anthropic.messages.count_tokens, {"system": "be good", "tools": [WEATHER]}
    assert count(model="chat", messages=HI, **fields).input_tokens == prompt_tokens(
        create(served, max_tokens=1, **fields)
    )
    assert count(model="chat", messages=[{"role": "user", "content": " a" * 2 * CONTEXT}]).input_tokens > 2 * CONTEXT


def test_the_models_are_listed(served):
    [model] = [model for model in served.anthropic.models.list() if model.id == "chat"]
    assert model.max_input_tokens == CONTEXT
    assert served.anthropic.models.retrieve("chat") == model


def test_errors_have_anthropics_form(served):
    def error_of(kind, client, **fields):
        with pytest.raises(kind) as raised:
            client.messages.create(**{"model": "chat", "messages": HI, "max_tokens": 9} | fields)
        assert raised.value.body["type"] == "error"
        return raised.value.body["error"]["type"]

    client = served.anthropic
    assert error_of(anthropic.AuthenticationError, client.with_options(api_key="wrong")) == "authentication_error"
    assert error_of(anthropic.NotFoundError, client, model="claude") == "not_found_error"
    assert error_of(anthropic.APIStatusError, client, extra_body={"timeout_ms": 1e-6}) == "timeout_error"
    served.says(f"the cat{FAILS}")
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        streamed(served)


def of_user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("body", "status", "where", "words"),
    [
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, 422, "tools[0]", "web_search_20250305"),
        ({"tools": [WEATHER | {"allowed_callers": ["code"]}]}, 422, "tools[0].allowed_callers", "direct"),
        ({"tools": [WEATHER] * 513}, 422, "tools", "512"),
        ({"thinking": {"type": "between_tools"}}, 422, "thinking.type", "between_tools"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, 422, "context_management", "not supported"),
        (of_user({"type": "image", "source": {}}), 422, "messages[0].content[0]", "image"),
        (of_user({"type": "document", "source": {"type": "url"}}), 422, "messages[0].content[0].source", "url"),
        (of_user({"type": "thinking"}), 422, "messages[0]", "its role is user"),
        (of_user({"type": "tool_result", "content": [0] * 50_001}), 413, "messages", "50,000"),
        (of_user({"type": "text", "text": " a" * CONTEXT}), 422, "messages", "prompt is too long"),
    ],
)
def test_a_refusal_names_its_cause(served, body, status, where, words):
    error = served.post(ROUTE, status, **{"messages": HI} | body)["error"]
    assert (error["type"], error["param"]) == ("invalid_request_error" if status == 422 else "request_too_large", where)
    assert words in error["message"]


def test_the_openapi_document_describes_a_call_and_its_reply(served):
    served.says(BUSY_TURN)
    for route in ROUTE, f"{ROUTE}/count_tokens":
        served.check_described(route, {"system": "a", "tools": [WEATHER], **of_user({"type": "text", "text": "hi"})})
        served.check_described(route, {}, 422)
