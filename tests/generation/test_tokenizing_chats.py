"""/v1/tokenize gives a chat's prompt."""

from tests.generation.helpers import CONTEXT, HELLO, complete, text_of

CHAT = {"model": "llama", "messages": HELLO, "tools": [{"type": "function", "function": {"name": "weather"}}]}


def test_the_tokens_are_those_that_a_chat_reads(served):
    counted = served.http.post("/v1/tokenize", json=CHAT).json()
    [ids] = [entry["ids"] for entry in counted["data"]]
    reply = complete(served, "/v1/chat/completions", **CHAT, max_tokens=8)
    assert len(ids) == counted["usage"]["prompt_tokens"] == reply["usage"]["prompt_tokens"] > 100
    assert reply["choices"][0]["message"]["content"] == text_of(served, prompt=ids, max_tokens=8)


def test_a_chat_past_the_models_limit_is_counted_too(served):
    body = {"model": "llama", "messages": [{"role": "user", "content": " cat" * CONTEXT}]}
    assert served.http.post("/v1/tokenize", json=body).json()["usage"]["prompt_tokens"] > CONTEXT


def test_a_text_and_a_chat_do_not_mix(served):
    bodies = CHAT | {"input": "a"}, CHAT | {"input": "a", "messages": None}, {"model": "llama"}
    errors = [served.http.post("/v1/tokenize", json=body).json()["error"] for body in bodies]
    assert [error["param"] for error in errors] == ["input", "tools", "input"]
