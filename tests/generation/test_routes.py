"""The routes, through OpenAI's and LangChain's own clients where they can say it."""

import json

import jsonschema
import numpy as np
import openai
import pydantic
import pytest
from tokenizers import Tokenizer

from tests.generation.helpers import CONTEXT, HELLO, complete, joined, refusal, streaming, text_of
from tests.support import wait_until

CHAT = "/v1/chat/completions"
PAST_THE_END = {"ignore_eos": True}
PET = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "kind": {"enum": ["cat", "東京"]},
        "tame": {"type": "boolean"},
    },
    "required": ["name", "kind", "tame"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def tokenizer(served):
    return Tokenizer.from_file(str(served.folder / "llama-0/tokenizer.json"))


def plain_logprobs(served, tokens):
    """From the model as an ordinary graph, which has no cache."""
    ids = np.int64([tokens])
    logits = served.client.run("llama", {"input_ids": ids, "attention_mask": np.ones_like(ids)})["logits"][0, -1]
    return logits - np.logaddexp.reduce(logits.astype(np.float64))


def test_greedy_text_and_log_probabilities_are_those_of_the_plain_graph(served, tokenizer):
    prompt = tokenizer.encode("the cat sat on the mat").ids
    tokens, best = prompt.copy(), []
    for _ in range(20):
        logprobs = plain_logprobs(served, tokens)
        tokens.append(int(logprobs.argmax()))
        best.append(np.sort(logprobs)[:-4:-1])
    options = {"max_tokens": 20, "temperature": 0, "logprobs": 3, "extra_body": PAST_THE_END}
    reply = served.openai.completions.create(model="llama", prompt="the cat sat on the mat", **options)
    [choice] = reply.choices
    assert (choice.text, choice.finish_reason) == (tokenizer.decode(tokens[len(prompt) :]), "length")
    np.testing.assert_allclose(choice.logprobs.token_logprobs, np.array(best)[:, 0], atol=1e-4)
    np.testing.assert_allclose([list(top.values()) for top in choice.logprobs.top_logprobs], best, atol=1e-4)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 20)
    assert served.openai.completions.create(model="llama", prompt=prompt, **options).choices == reply.choices


def test_a_chat_is_its_templates_prompt_with_no_second_bos(served, tokenizer):
    parts = [{"type": "text", "text": "hello"}, {"type": "text", "text": "world"}]
    sent_back = {"role": "assistant", "content": "yes", "refusal": None, "annotations": [], "tool_calls": None}
    messages = [{"role": "developer", "content": "be good"}, sent_back, {"role": "user", "content": parts}]
    turns = "system\nbe good", "assistant\nyes", "user\nhello\nworld"
    text = "<s>" + "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
    prompt = tokenizer.encode(text, add_special_tokens=False).ids
    reply = complete(served, CHAT, messages=messages, max_completion_tokens=12, max_tokens=3)
    assert reply["choices"][0]["message"] == {
        "role": "assistant",
        "content": text_of(served, prompt=prompt, max_tokens=12),
    }
    assert reply["usage"]["prompt_tokens"] == len(prompt)


def test_a_streamed_chat_adds_up_to_the_whole_one(served):
    options = {"model": "llama", "messages": HELLO, "seed": 3, "n": 2, "max_tokens": 40, "extra_body": PAST_THE_END}
    options |= {"logprobs": True, "top_logprobs": 2}
    whole = served.openai.chat.completions.create(**options)
    *chunks, last = served.openai.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert (last.choices, last.usage.completion_tokens, last.usage.prompt_tokens) == ([], 80, whole.usage.prompt_tokens)
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        opening, *pieces = (chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index)
        assert (opening.delta.role, opening.delta.content, opening.logprobs.content) == ("assistant", "", [])
        assert {piece.delta.role for piece in pieces} == {None}
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + ["length"]
        assert "".join(piece.delta.content for piece in pieces) == choice.message.content
        assert [piece.logprobs.content for piece in pieces] == [[entry] for entry in choice.logprobs.content]
        spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
        assert spelled.decode(errors="replace") == choice.message.content


def test_openais_helper_gathers_a_stream_into_the_whole_reply(served):
    options = {"model": "llama", "messages": HELLO, "seed": 3, "n": 2, "logprobs": True}
    options |= schema({"enum": ["yes", "no"]})
    with served.openai.chat.completions.stream(**options) as stream:
        gathered = stream.get_final_completion()
    for ours, whole in zip(gathered.choices, served.openai.chat.completions.create(**options).choices, strict=True):
        assert (ours.message.content, ours.logprobs.content) == (whole.message.content, whole.logprobs.content)


def test_several_prompts_each_get_what_they_would_alone(served):
    options = {"temperature": 1, "seed": 5, "n": 2, "max_tokens": 16}
    together = complete(served, prompt=["the cat", "a dog sat"], **options)
    alone = [complete(served, prompt=prompt, **options) for prompt in ("the cat", "a dog sat")]
    assert [choice["index"] for choice in together["choices"]] == [0, 1, 2, 3]
    assert [one["text"] for one in together["choices"]] == [one["text"] for reply in alone for one in reply["choices"]]
    assert together["usage"]["total_tokens"] == sum(reply["usage"]["total_tokens"] for reply in alone)


def test_the_end_token_ends_a_choice_unless_it_is_ignored(served):
    for ignore_eos, ending in (False, ("stop", 1)), (True, ("length", 16)):
        reply = complete(served, prompt="the", logit_bias={"3": 100}, ignore_eos=ignore_eos, max_tokens=16)
        assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ending
        assert reply["choices"][0]["text"] == ""


def test_each_sampling_field_takes_effect(served):
    def sampled(**fields):
        return text_of(served, prompt="the cat", max_tokens=60, **fields)

    greedy = sampled()
    for narrowed in {"top_k": 1}, {"top_p": 0}, {"min_p": 1}:
        assert sampled(temperature=1.5, **narrowed) == greedy
    assert len({greedy, sampled(temperature=1), sampled(temperature=1), sampled(temperature=1, top_k=-1, seed=-1)}) == 4
    for penalty in "presence_penalty", "frequency_penalty", "repetition_penalty":
        assert sampled(**{penalty: 2}) != greedy


def test_the_models_own_settings_are_the_defaults_and_its_context_is_the_limit(served):
    served.push("short", max_tokens=48, generation={"do_sample": True, "top_k": 1})
    first, second = (complete(served, CHAT, model="short", messages=HELLO, temperature=None) for _ in range(2))
    assert first["choices"] == second["choices"]
    assert (first["usage"]["total_tokens"], first["choices"][0]["finish_reason"]) == (48, "length")
    assert complete(served, model="short", prompt=[5] * 47, max_tokens=999)["usage"]["completion_tokens"] == 1
    message = refusal(served, 422, model="short", prompt="the" + " cat" * 96)["message"]
    assert "100 tokens" in message and "48 tokens" in message


def test_a_stop_string_never_leaks(served):
    options = {"prompt": "the cat", "temperature": 1, "seed": 1, "max_tokens": 60}
    full = text_of(served, **options)
    for start in range(0, 60, 7):
        stop = full[start : start + 5]
        reply = complete(served, stop=["never said", stop], **options)
        assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == (full[: full.index(stop)], "stop")
        with streaming(served, stop=stop, **options) as events:
            assert joined(events) == full[: full.index(stop)]
        tokens = reply["usage"]["completion_tokens"]
        assert stop in text_of(served, **options | {"max_tokens": tokens})
        assert tokens == 1 or stop not in text_of(served, **options | {"max_tokens": tokens - 1})[:-1]


def test_a_json_schema_is_enforced(served):
    response_format = {"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}}
    reply = complete(served, CHAT, messages=HELLO, response_format=response_format, temperature=1, seed=0, n=12)
    assert len({choice["message"]["content"] for choice in reply["choices"]}) > 6
    for choice in reply["choices"]:
        assert choice["finish_reason"] == "stop"
        jsonschema.validate(json.loads(choice["message"]["content"]), PET)


def test_json_object_gives_an_object(served, tokenizer):
    closing = {str(tokenizer.token_to_id(letter)): bias for letter, bias in {'"': 7, "}": 6}.items()}
    options = {"response_format": {"type": "json_object"}, "logit_bias": closing, "temperature": 1, "seed": 0, "n": 8}
    for choice in complete(served, CHAT, messages=HELLO, max_tokens=2000, **options)["choices"]:
        assert isinstance(json.loads(choice["message"]["content"]), dict)


def test_langchain_chats_streams_and_parses(served):
    from langchain_openai import ChatOpenAI, OpenAI

    class Pet(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=8)
        tame: bool

    options = {"base_url": f"{served.url}/v1", "api_key": "first-key", "model": "llama", "temperature": 0}
    chat = ChatOpenAI(**options, max_tokens=80, stream_usage=True)
    expected = complete(served, CHAT, messages=HELLO, max_tokens=80, ignore_eos=False)
    content = expected["choices"][0]["message"]["content"]
    assert chat.invoke("hello world").content == content
    first, *rest = chat.stream("hello world")
    streamed = sum(rest, first)
    assert (streamed.content, streamed.usage_metadata["total_tokens"]) == (content, expected["usage"]["total_tokens"])
    assert isinstance(chat.with_structured_output(Pet).invoke("hello"), Pet)
    texts = [text_of(served, prompt=prompt, max_tokens=8, ignore_eos=False) for prompt in ("a cat", "a dog")]
    assert OpenAI(**options, max_tokens=8).batch(["a cat", "a dog"]) == texts


def test_fields_that_change_nothing_are_accepted(served):
    idle = {"user": "u", "store": False, "metadata": {"a": "b"}, "tools": [], "tool_choice": "none", "stop": [""]}
    idle |= {"seed": None, "response_format": {"type": "text"}, "service_tier": "auto", "stream_options": {}}
    idle |= {"prompt_cache_options": {"mode": "explicit"}}
    idle |= user([{"type": "text", "text": "hello world", "prompt_cache_breakpoint": {"mode": "explicit"}}])
    plain = complete(served, CHAT, messages=HELLO, max_tokens=5)
    assert complete(served, CHAT, max_tokens=5, **idle)["choices"] == plain["choices"]


@pytest.mark.parametrize(
    "extra",
    [{"reasoning_content": "hm"}, {"reasoning": {"a": 1}}, {"id": "1"}, dict.fromkeys("abcdef", 1), {"content": None}],
)
def test_a_reply_may_be_sent_back_as_any_client_has_kept_it(served, extra):
    def answer(sent_back, **fields):
        return complete(served, CHAT, messages=[sent_back, *HELLO], max_completion_tokens=4, **fields)["choices"]

    plain = {"role": "assistant", "content": ""}
    assert answer({**extra, **plain, **extra}, reasoning_effort="none", max_tokens=-1) == answer(plain)


@pytest.mark.parametrize("fields", [{}, {"max_tokens": -1}])
def test_a_completion_with_no_limit_runs_to_the_end_of_the_context(served, fields):
    served.push("brief", max_tokens=48)
    assert complete(served, model="brief", prompt="the", **fields)["usage"]["total_tokens"] == 48


@pytest.mark.parametrize("fields", [{"stop": ["<|im_start|>"]}, {"stop_token_ids": [2]}])
def test_a_special_token_can_be_a_stop(served, fields):
    reply = complete(served, prompt="the", logit_bias={"2": 100}, max_tokens=9, **fields)
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


def test_langchain_knows_a_prompt_past_the_context(served):
    from langchain_core.exceptions import ContextOverflowError
    from langchain_openai import ChatOpenAI

    with pytest.raises(ContextOverflowError):
        ChatOpenAI(base_url=f"{served.url}/v1", api_key="first-key", model="llama").invoke(" cat" * CONTEXT)


def test_a_chat_of_too_many_parts_is_refused_before_they_are_read(served):
    error = refusal(served, 413, CHAT, **user([{"type": "text", "text": ""}] * 50_000 + [7]))
    assert "over 50,000 parts" in error["message"]


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt", "metadata"])
def test_end_users_share_no_cached_prompt(served, field):
    def cached(name):
        scope = {field: {"user_id": name} if field == "metadata" else name} if name else {}
        reply = complete(served, prompt=field + " cat" * 70, max_tokens=1, **scope)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 0

    assert list(map(cached, ["alice", "bob", None, "alice"])) == [False, False, False, True]


def schema(definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": definition}}}


def test_the_longest_chain_of_references_does_not_overflow_the_stack(served):
    links = {str(index): {"properties": {"a": {"$ref": f"#/$defs/{index + 1}"}}} for index in range(1023)}
    chain = {"$ref": "#/$defs/0", "$defs": links | {"1023": {}}}
    assert complete(served, CHAT, messages=HELLO, max_tokens=1, **schema(chain))["usage"]["completion_tokens"] == 1


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0]", "custom"),
        (user([{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages[0].content[0]", "image_url"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "f"}}]}, "messages[0]", "function_call"),
        ({"messages": [{"role": "function", "content": "1"}]}, "messages[0].role", "function"),
        ({"messages": []}, "messages", "at least 1"),
        ({"temprature": 1}, "temprature", "temperature"),
        ({"temperature": -1}, "temperature", "-1"),
        ({"stop_token_ids": [99999]}, "stop_token_ids", "token id"),
        ({"reasoning_effort": "some"}, "reasoning_effort", "some"),
        (user(None), "messages[0].content", "missing"),
        ({"max_tokens": 0}, "max_tokens", "0"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "99999"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema"),
        (schema({"type": "array", "uniqueItems": "yes"}), "response_format", "uniqueItems"),
        (schema({"$ref": "#/nowhere"}), "response_format", "nowhere"),
        (schema({"const": "x" * 300_000}), "response_format", "limit"),
        (schema({"enum": list(range(5000))}), "response_format", "limit"),
        (user(" cat" * 2 * CONTEXT), "messages", str(CONTEXT)),
        (user("cat " * 1_000_000), "messages", "4000000 characters"),
        ({"prompt": "cat " * 1_000_000}, "prompt", "at least"),
        ({"prompt": []}, "prompt", "at least 1"),
        ({"prompt": [300] * 100_000}, "prompt", "has 100000 tokens"),
        ({"prompt": [[300] * 9, [300] * 100_000]}, "prompt[1]", "has 100000 tokens"),
        ({"prompt": [[300] * 400] * 100 + [[-1] * 400]}, "prompt[100]", "-1"),
        ({"prompt": [5, -1]}, "prompt", "-1"),
        ({"prompt": [[5], [1.5]]}, "prompt[1]", "1.5"),
        ({"prompt": [[5], []]}, "prompt[1]", "no tokens"),
        ({"prompt": "a", "echo": True}, "echo", "echo"),
        ({"prompt": ["a", "b"], "n": 100}, "n", "200 choices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_its_fault_before_any_stream_begins(served, fields, param, named):
    route, body = ("/v1/completions", fields) if "prompt" in fields else (CHAT, {"messages": HELLO} | fields)
    error = refusal(served, 422, route, stream=True, **body)
    assert (error["param"], error["code"]) == (param, "invalid")
    assert named in error["message"]


def test_openais_client_raises_its_own_errors(served):
    with pytest.raises(openai.NotFoundError, match="llama"):
        served.openai.chat.completions.create(model="gpt", messages=HELLO)
    with pytest.raises(openai.AuthenticationError):
        served.openai.with_options(api_key="wrong").chat.completions.create(model="llama", messages=HELLO)


def test_half_a_surrogate_pair_is_a_replacement_character(served):
    body = b'{"model": "llama", "temperature": 0, "ignore_eos": true, "max_tokens": 9, "prompt": "a \\ud83d"}'
    assert served.http.post("/v1/completions", content=body).json()["choices"][0]["text"] == text_of(
        served, prompt="a \ufffd", max_tokens=9
    )


def test_a_prompt_is_cached_for_its_own_key_alone(served):
    def cached(key, prompt):
        client = served.openai.with_options(api_key=key)
        reply = client.completions.create(model="llama", prompt=prompt, max_tokens=1, n=2)
        return reply.usage.prompt_tokens_details.cached_tokens

    prompt = list(range(100, 170))
    assert [cached(key, prompt) for key in ("first-key", "second-key", "first-key")] == [0, 0, 64]
    assert cached("first-key", [*prompt[:40], 7, *prompt[41:]]) == 32
    assert cached("first-key", prompt[16:]) == 0  # the same pages, at other positions


def test_metrics_and_the_log_count_tokens_and_hold_no_text(served):
    served.push("counted")
    for _ in range(2):
        with streaming(served, model="counted", prompt="a private matter" + " cat" * 6, max_tokens=10) as events:
            joined(events)
    served.wait_for_metric("requests_total", 2, graph="counted", status=200, route="/v1/completions")
    counts = {"input_tokens_total": 2 * 19, "cached_tokens_total": 16, "output_tokens_total": 20}
    counts |= {"first_token_seconds_count": 2, "inter_token_seconds_count": 18}
    assert {name: served.metric(f"opserve_{name}", graph="counted") for name in counts} == counts
    assert served.metric("opserve_kv_cache_idle_bytes") > 0
    line = wait_until(
        lambda: [line for line in served.logs() if line.get("graph") == "counted" and line.get("cached_tokens")]
    )
    assert 0 < line[0]["first_token_ms"] < line[0]["total_ms"]
    assert "private" not in served.output() + served.http.get("/metrics").text


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "a", "logprobs": 1}),
        (CHAT, {"messages": HELLO, "logprobs": True, "top_logprobs": 1}),
    ],
)
def test_the_openapi_document_describes_a_call_and_its_reply(served, route, body):
    document, body = served.http.get("/openapi.json").json(), body | {"max_tokens": 3, "stop": "zzz"}
    operation = document["paths"][route]["post"]
    for value, part in (
        (body, operation["requestBody"]),
        (complete(served, route, **body), operation["responses"]["200"]),
    ):
        jsonschema.validate(
            value, part["content"]["application/json"]["schema"] | {"components": document["components"]}
        )
    assert "text/event-stream" in operation["responses"]["200"]["content"]
