"""A server whose models have sliding windows, in a cache of 384 tokens for a model without any."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.generation.helpers import CONTEXT, complete, wait_until_no_page_is_held

MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 17}
# The cache has 48 pages of one layer, and a window with a chunk of 256 tokens takes 18.
MODELS = {
    "sliding": (MISTRAL, CONTEXT),
    "mixed": (MISTRAL | {"layer_types": ["full_attention", "sliding_attention"]}, (48 - 18) * 16),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, cramped, served):
    for server in (cramped, served):
        server.push(request.param, **MODELS[request.param][0])
    yield request.param
    for server in (cramped, served):
        server.client.graph(request.param).delete()


def prompt(count, seed=0):
    return random.Random(seed).choices(range(4, 400), k=count)


def cached_tokens(server, model, tokens):
    return complete(server, model=model, prompt=tokens, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_the_context_grows_by_what_windows_free(cramped, model):
    assert cramped.http.get(f"/v1/models/{model}").json()["max_tokens"] == MODELS[model][1]


def test_long_prompts_in_a_full_cache_keep_their_bits(cramped, served, model):
    longest = min(1500, MODELS[model][1] - 40)
    bodies = [
        {"model": model, "prompt": prompt(length, seed), "max_tokens": 40, "n": n, "logprobs": 2}
        for length, seed, n in [(longest, 0, 2), (longest - 50, 0, 1), (300, 1, 1), (20, 2, 3), (longest, 3, 1)]
    ]
    alone = [complete(served, **body)["choices"] for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(lambda body: complete(cramped, **body)["choices"], bodies)) == alone
    wait_until_no_page_is_held(cramped)


def test_a_next_turn_and_an_edit_use_the_prefix_cache(served, model):
    tokens = prompt(1000, 5)
    assert cached_tokens(served, model, tokens) == 0
    assert cached_tokens(served, model, tokens + prompt(50, 6)) == 992
    assert cached_tokens(served, model, tokens[:500] + prompt(500, 7)) == 496
