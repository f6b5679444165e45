"""A request gives the same tokens and log-probabilities alone or among others, cold or from the cache."""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import openai
import pytest

from tests.generation.helpers import (
    CRAMPED_PAGES,
    PAGE_BYTES,
    PAGE_TOKENS,
    complete,
    refusal,
    wait_until_no_page_is_held,
)
from tests.support import wait_until


def random_request(rng, models):
    stem = random.Random(rng.randrange(3))  # so that prompts start alike
    prompt = [stem.randrange(4, 400) for _ in range(rng.randrange(1, 200))] + rng.choices(
        range(4, 400), k=rng.randrange(3)
    )
    return {
        "model": rng.choice(models),
        "prompt": prompt,
        "max_tokens": rng.randrange(1, 120),
        "n": rng.choice([1, 1, 2]),
        "temperature": rng.choice([0, 0.8]),
        "top_p": rng.choice([1, 0.9]),
        "frequency_penalty": rng.choice([0, 0.5]),
        "seed": rng.randrange(100),
        "logprobs": 2,
    }


def scored_tokens(replies, count):
    """By choice, each token with its log-probability and the likeliest others'."""
    choices = [[] for _ in range(count)]
    for choice in (choice for reply in replies for choice in reply.choices):
        given = choice.logprobs
        choices[choice.index] += zip(given.tokens, given.token_logprobs, given.top_logprobs, strict=True)
    return choices


@pytest.mark.parametrize("models", [["llama"], ["llama", "int8", "int4"]], ids="+".join)
def test_random_arrivals_hang_ups_and_evictions_change_no_bit(cramped, models):
    rng = random.Random(len(models))
    requests = [random_request(rng, models) for _ in range(12)]
    create = cramped.openai.completions.create
    alone = [scored_tokens([create(**request)], request["n"]) for request in requests]
    preemptions, hits = (cramped.metric(f"opserve_{name}_total") for name in ("preemptions", "cached_tokens"))

    def call(index, pause, manner):
        request = requests[index]
        time.sleep(pause)
        if manner == "whole":
            assert scored_tokens([create(**request)], request["n"]) == alone[index]
        elif manner == "streamed":
            assert scored_tokens(create(**request, stream=True), request["n"]) == alone[index]
        elif manner == "hangs up":
            with create(**request, stream=True) as stream:
                start = scored_tokens(islice(stream, 3), request["n"])
            assert start == [whole[: len(part)] for whole, part in zip(alone[index], start, strict=True)]
        else:
            try:
                assert scored_tokens([create(**request, timeout=0.01)], request["n"]) == alone[index]
            except openai.APITimeoutError:
                return

    manners = "whole", "whole", "streamed", "hangs up", "gives up"
    with ThreadPoolExecutor(12) as threads:
        calls = [(rng.randrange(len(requests)), rng.random() / 100, rng.choice(manners)) for _ in range(48)]
        list(threads.map(call, *zip(*calls, strict=True)))
    wait_until_no_page_is_held(cramped)
    assert cramped.metric("opserve_preemptions_total") > preemptions
    assert cramped.metric("opserve_cached_tokens_total") > hits
    assert 0 < cramped.metric("opserve_kv_cache_idle_bytes") <= CRAMPED_PAGES * PAGE_BYTES


def test_more_streams_than_the_cache_holds_all_finish_as_one_does_alone_and_cold(cramped, served):
    body = {"prompt": list(range(200, 300)), "max_tokens": 150, "logprobs": 1}
    cold = complete(served, **body)
    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    with ThreadPoolExecutor(8) as threads:
        for reply in threads.map(lambda _: complete(cramped, **body), range(8)):
            assert reply["choices"] == cold["choices"]
    varied = body | {"temperature": 1, "seed": 0, "n": 8}
    assert complete(cramped, **varied)["choices"] == complete(served, **varied)["choices"]
    wait_until_no_page_is_held(cramped)


def test_what_could_never_fit_the_cache_is_refused_before_it_starts(cramped):
    room = CRAMPED_PAGES * PAGE_TOKENS
    assert complete(cramped, prompt=[5] * 10, max_tokens=room - 10)["usage"]["total_tokens"] == room
    for prompt, max_tokens in ([5] * 10, room - 9), ([5] * room, 1):
        message = refusal(cramped, 413, prompt=prompt, max_tokens=max_tokens)["message"]
        assert f"{room + 1} tokens" in message and f"holds {room}" in message and "--kv-cache-bytes" in message
    unbounded = complete(cramped, "/v1/chat/completions", messages=[{"role": "user", "content": "hello"}])
    assert (unbounded["usage"]["total_tokens"], unbounded["choices"][0]["finish_reason"]) == (room, "length")


def test_a_model_is_listed_with_the_length_that_fits_the_cache(cramped):
    room = CRAMPED_PAGES * PAGE_TOKENS
    assert cramped.openai.models.retrieve("llama").max_tokens == room
    assert {model.id: model.max_tokens for model in cramped.openai.models.list()}["llama"] == room
    assert cramped.http.get("/v1/info").json()["limits"]["kv_cache_bytes"] == CRAMPED_PAGES * PAGE_BYTES
    wait_until(lambda: f"holds {room} of the model's 16384 tokens" in cramped.output())


def test_guessed_tokens_are_counted(served):
    """How many are taken depends on this machine's step times, so it is asked until some are."""
    before = served.metric("opserve_accepted_draft_tokens_total")

    def has_guessed():
        complete(served, prompt="the cat", max_tokens=100, logit_bias={"5": 100})
        return served.metric("opserve_accepted_draft_tokens_total") > before

    wait_until(has_guessed)
    assert served.metric("opserve_draft_tokens_total") >= served.metric("opserve_accepted_draft_tokens_total")
