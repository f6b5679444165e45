"""Tools and reasoning through the chat route, OpenAI's client, the SDK and `opserve chat`."""

import asyncio
import json
from typing import Annotated, Literal, get_type_hints

import pytest
from typer.testing import CliRunner

import opserve
from opserve.cli import app
from opserve_service.api.openai.chat import ChatCall
from tests.generation.helpers import HELLO, PAGE_TOKENS, complete, refusal
from tests.support.chats import template

CHAT = "/v1/chat/completions"
CITY = {"type": "object", "properties": {"city": {"enum": ["東京 by night", 'the "city"']}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
CALLING = {"model": "agent", "messages": HELLO, "tools": TOOLS, "tool_choice": "required", "temperature": 0}
QUIET = CALLING | {"reasoning_effort": "none"}


@pytest.fixture(scope="module", autouse=True)
def agent(served):
    """Its template opens its reasoning, which it never ends by itself."""
    served.push("agent", text={"chat_template": template(opening="<think>\n")})
    yield
    served.http.delete("/v1/graphs/agent").raise_for_status()


def without_ids(message):
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return message.content, getattr(message, "reasoning_content", None), calls


@pytest.mark.parametrize(
    ("fields", "finish"),
    [
        (QUIET | {"n": 3, "temperature": 1, "seed": 1}, "tool_calls"),
        (QUIET | {"max_tokens": 52}, "length"),
        (CALLING | {"max_tokens": 20}, "length"),
        (QUIET | {"tool_choice": "auto", "max_tokens": 9}, "length"),
    ],
)
def test_a_streamed_reply_equals_the_whole_one(served, fields, finish):
    from openai.lib.streaming.chat import ChatCompletionStreamState

    whole, state, seen = served.openai.chat.completions.create(**fields), ChatCompletionStreamState(), set()
    for chunk in served.openai.chat.completions.create(**fields, stream=True, stream_options={"include_usage": True}):
        state.handle_chunk(chunk)
        for choice in chunk.choices:
            for call in choice.delta.tool_calls or ():
                is_first = (choice.index, call.index) not in seen
                assert bool(call.id) == bool(call.function.name) == is_first
                seen.add((choice.index, call.index))
    for one, other in zip(whole.choices, state.current_completion_snapshot.choices, strict=True):
        assert without_ids(one.message) == without_ids(other.message)
        assert one.finish_reason == other.finish_reason == finish
        for call in one.message.tool_calls or ():
            assert call.function.arguments.endswith("}") == (finish == "tool_calls")
    assert bool(seen) == (fields["tool_choice"] == "required" and "reasoning_effort" in fields)
    reasoned = 0 if "reasoning_effort" in fields else 20
    assert whole.usage.completion_tokens_details.reasoning_tokens == reasoned
    assert chunk.usage.completion_tokens_details == whole.usage.completion_tokens_details


def test_a_choice_names_the_tools_that_may_be_called(served):
    for name in "weather", "time":
        named = {"type": "function", "function": {"name": name}}
        for choice in named, {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}:
            [call] = complete(served, CHAT, **QUIET | {"tool_choice": choice})["choices"][0]["message"]["tool_calls"]
            assert call["function"]["name"] == name
    error = refusal(served, 422, CHAT, **QUIET | {"tool_choice": {"type": "function", "function": {"name": "x"}}})
    assert error["param"] == "tool_choice"


@pytest.mark.parametrize(
    "tool", [{"type": "function", "parameters": CITY}, {"input_schema": CITY}, {"inputSchema": CITY}], ids=str
)
def test_a_tool_that_was_written_for_another_api_keeps_its_arguments(served, tool):
    options = {"tool_choice": "weather", "reasoning_effort": "none", "max_tokens": 200.0, "temperature": 0}
    [call] = served.client.chat("agent", "hello", tools=[tool | {"name": "weather"}], **options).tool_calls
    assert call.arguments["city"] in CITY["properties"]["city"]["enum"]


def test_an_agent_may_bring_128_tools_and_long_lists_of_numbers(served):
    numbers = list(range(10**6, 10**6 + 2000))
    last = {"name": "pick", "parameters": {"properties": {"n": {"enum": numbers}}, "required": ["n"]}}
    tools = [*({"function": {"name": f"t{number}"}} for number in range(127)), {"function": last}]
    served.push("blind", text={"chat_template": "{{ tools | map(attribute='function.name') | join if tools }}"})
    fields = {"model": "blind", "tools": tools, "tool_choice": {"type": "function", "function": {"name": "pick"}}}
    [call] = complete(served, CHAT, **QUIET | fields)["choices"][0]["message"]["tool_calls"]
    served.http.delete("/v1/graphs/blind").raise_for_status()
    assert json.loads(call["function"]["arguments"])["n"] in numbers
    assert "512" in refusal(served, 422, CHAT, **QUIET | {"tools": tools * 5})["message"]


def test_the_next_turn_reuses_the_prompt_and_the_call(served):
    served.push("agent", text={"chat_template": template()})
    fields = QUIET | {"user": "next turn"}
    first = complete(served, CHAT, **fields)
    message = first["choices"][0]["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "rain"}
    second = complete(served, CHAT, **fields | {"messages": [*HELLO, message, result]})
    served.push("agent", text={"chat_template": template(opening="<think>\n")})
    assert first["usage"]["completion_tokens"] > 3 * PAGE_TOKENS
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= first["usage"]["total_tokens"] - PAGE_TOKENS - 1


def test_a_last_message_is_continued_as_a_completion_would(served):
    messages = [*HELLO, {"role": "assistant", "content": "the cat"}]
    chat = complete(served, CHAT, messages=messages, continue_final_message=True, max_tokens=8)
    prompt = "<|im_start|>user\nhello world<|im_end|>\n<|im_start|>assistant\nthe cat"
    assert (
        chat["choices"][0]["message"]["content"] == complete(served, prompt=prompt, max_tokens=8)["choices"][0]["text"]
    )


def test_every_field_of_openais_client_is_applied_ignored_or_refused_by_name(served):
    from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
    from openai.types.shared.reasoning_effort import ReasoningEffort

    theirs = get_type_hints(CompletionCreateParamsStreaming).keys()
    assert theirs <= ChatCall.model_fields.keys() | ChatCall.ignored | ChatCall.unsupported.keys()
    for name in ChatCall.unsupported:
        assert refusal(served, 422, CHAT, messages=HELLO, **{name: "other"})["param"] == name
    assert ChatCall.model_fields["reasoning_effort"].annotation == ReasoningEffort
    custom = {"type": "custom", "id": "1", "custom": {"name": "f", "input": ""}}
    for fields in {"tool_choice": custom}, {"messages": [{"role": "assistant", "tool_calls": [custom]}]}:
        assert "'custom'" in refusal(served, 422, CHAT, **QUIET | fields)["message"]


def test_verbosity_is_shown_to_the_template(served):
    served.push("terse", text={"chat_template": "{{ verbosity or 'none' }}"})
    asked = {"model": "terse", "messages": HELLO}
    bodies = asked | {"verbosity": "low"}, asked | {"chat_template_kwargs": {"verbosity": "low"}}, asked
    given, as_variable, without = (served.http.post("/v1/tokenize", json=body).json()["data"] for body in bodies)
    served.http.delete("/v1/graphs/terse").raise_for_status()
    assert given == as_variable != without
    assert complete(served, CHAT, **QUIET, verbosity="low")["choices"][0]["finish_reason"] == "tool_calls"


def test_what_clients_send_back_reaches_the_template(served):
    def tokens(**message):
        messages = [*HELLO, {"role": "assistant", **message}, *HELLO]
        return complete(served, CHAT, model="agent", messages=messages, max_tokens=1)["usage"]["prompt_tokens"]

    assert tokens(reasoning="the cat") == tokens(reasoning_content="the cat") > tokens()
    assert tokens(refusal="no") == tokens(content=[{"type": "refusal", "refusal": "no"}]) == tokens(content="no")
    as_text, as_object = ([{"function": {"name": "f", "arguments": each}}] for each in ('{"a":1}', {"a": 1}))
    assert tokens(tool_calls=as_text) == tokens(tool_calls=as_object) > tokens()


def weather(city: Annotated[Literal["paris", "rome"], "Where"], is_cold: bool | None = None, **others):
    """Tells the weather."""


def test_the_sdk_makes_tools_of_functions_and_gives_whole_calls(served):
    options = {"tools": [weather, TOOLS[1]], "tool_choice": "weather", "reasoning_effort": "none", "temperature": 0}
    reply = served.client.chat("agent", "hello", **options)
    [call] = reply.tool_calls
    assert (call.name, reply.finish_reason, reply.text) == ("weather", "tool_calls", "")
    assert call.arguments["city"] in ("paris", "rome") and call.arguments.keys() <= {"city", "is_cold"}
    history = [*HELLO, reply.message, call.result({"rain": 5})]
    following = served.client.chat("agent", history, max_tokens=20, temperature=0)
    assert (
        following.usage.reasoning_tokens == 20 and following.message["reasoning_content"] == following.reasoning != ""
    )

    async def streamed(**more):
        async with opserve.AsyncClient(served.url, api_key=served.api_key) as client:
            return [piece async for piece in await client.chat("agent", "hello", stream=True, **options | more)]

    *earlier, last = asyncio.run(streamed())
    assert [each.arguments for each in last.tool_calls] == [call.arguments]
    assert not any(piece.tool_calls or piece.message for piece in earlier)
    *_, cut = asyncio.run(streamed(max_tokens=reply.usage.completion_tokens - 3))
    assert (cut.finish_reason, cut.tool_calls, cut.message) == ("length", [], {"role": "assistant", "content": ""})


def test_a_function_is_described_by_its_annotations():
    from opserve._generation.tools import described

    def tally(rows: list[dict[str, float]], anything=1):
        pass

    def move(to: complex):
        pass

    city = {"type": "string", "enum": ["paris", "rome"], "description": "Where"}
    properties = {"city": city, "is_cold": {"anyOf": [{"type": "boolean"}, {"type": "null"}]}}
    parameters = {"type": "object", "properties": properties, "required": ["city"]}
    function = {"name": "weather", "description": "Tells the weather.", "parameters": parameters}
    assert described(weather) == described(function) == {"type": "function", "function": function}
    rows = {"type": "array", "items": {"type": "object", "additionalProperties": {"type": "number"}}}
    assert described(tally)["function"]["parameters"]["properties"] == {"rows": rows, "anything": {}}
    with pytest.raises(opserve.Invalid, match="to of move"):
        described(move)


def test_the_command_shows_reasoning_apart_and_takes_a_calls_result(served, tmp_path, monkeypatch):
    def command(*words, lines=None):
        flags = "--temperature", "0", "--url", served.url, "--api-key", served.api_key
        return CliRunner().invoke(app, ["chat", "agent", *map(str, words), *flags], input=lines)

    result = command("hello", "--max-tokens", 20)
    assert result.stdout == "\n" and result.stderr.strip()

    sent, chat = [], opserve.Client.chat

    def insisting(client, name, messages, **options):
        sent.append(messages)
        return chat(client, name, messages, tool_choice="time", **options)

    monkeypatch.setattr(opserve.Client, "chat", insisting)
    (file := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    shown = command("--tools", file, "--reasoning-effort", "none", lines="hello\nnoon\n").stdout.splitlines()
    assert [line.partition("{")[0] for line in shown] == ["time("] * 2
    _, calling, result = sent[-1]
    assert result == {"role": "tool", "tool_call_id": calling["tool_calls"][0]["id"], "content": "noon"}
    file.write_text("{}")
    assert "a list of tools" in command("hello", "--tools", file).stderr
