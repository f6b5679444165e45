"""Messages and decisions on a server whose KV cache holds far less than the model's context."""

from tests.generation.helpers import CRAMPED_PAGES, HELLO, PAGE_TOKENS, complete, wait_until_no_page_is_held

HELD = CRAMPED_PAGES * PAGE_TOKENS


def test_a_message_whose_limit_exceeds_the_cache_ends_where_that_is_full(cramped):
    reply = complete(cramped, "/v1/messages", messages=HELLO, max_tokens=32_000)
    counts = ("input_tokens", "cache_read_input_tokens", "output_tokens")
    assert (reply["stop_reason"], sum(map(reply["usage"].get, counts))) == ("model_context_window_exceeded", HELD)


def test_a_prompt_that_exceeds_the_cache_is_too_long_in_anthropics_words(cramped):
    body = {"model": "llama", "messages": [{"role": "user", "content": " cat" * HELD}]}
    reply = cramped.http.post("/v1/messages", json=body)
    assert (reply.status_code, reply.json()["error"]["message"][:19]) == (413, "prompt is too long:")


def test_questions_that_do_not_fit_the_cache_together_get_the_same_answers(cramped, served):
    choices = [{"value": value} for value in ("a cat", "a dog", "the sun")]
    questions = [{"type": "choice", "instructions": f"{number}?", "choices": choices} for number in range(20)]
    body = {"model": "llama", "input": " cat" * (HELD - 160), "questions": questions}
    answers = [server.http.post("/v1/decisions", json=body).json()["answers"] for server in (cramped, served)]
    assert answers[0] == answers[1]
    wait_until_no_page_is_held(cramped)
