"""Speculation changes nothing but the count of steps."""

import random

import numpy as np
import pytest

import opserve
from opserve_service.scheduler.generation import speculation
from opserve_service.scheduler.generation.guesses import Guesser
from opserve_service.scheduler.generation.step_times import StepTimes
from opserve_service.tasks.generate import GenerationRequest, collect, generate
from tests.generation.helpers import PAGE_BYTES
from tests.support import wait_until
from tests.support.models import write_llama
from tests.tasks.harness import Harness

CONTEXT = 160
SCHEMA = {
    "type": "object",
    "properties": {"the name of the cat": {"maxLength": 5, "type": "string"}, "is it a good one": {"type": "boolean"}},
    "required": ["the name of the cat", "is it a good one"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    """The model; one that mostly agrees with it; and one that knows nothing of it, and has a shorter context.
    The last is the model with a sliding window."""
    folder = write_llama(tmp_path_factory.mktemp("model"), max_tokens=CONTEXT)
    model, similar = opserve.from_pretrained(folder), opserve.from_pretrained(folder)
    head = similar.constants["lm_head.weight"]
    similar.constants["lm_head.weight"] = head + np.random.default_rng(0).normal(0, 0.03, head.shape).astype(head.dtype)
    other = opserve.from_pretrained(write_llama(tmp_path_factory.mktemp("other"), seed=1, layers=1, max_tokens=100))
    sliding = {"model_type": "mistral", "sliding_window": 20, "max_tokens": CONTEXT}
    windowed = opserve.from_pretrained(write_llama(tmp_path_factory.mktemp("windowed"), **sliding))
    return {"model": model, "windowed": windowed, "similar": similar, "other": other, None: None}


@pytest.fixture(autouse=True)
def steady_times(monkeypatch):
    """As for a large model and a small draft, whatever this machine is doing: 16 tokens cost little more than one."""

    class Steady(StepTimes):
        made = 0

        def __init__(self, bytes_read):
            Steady.made += 1
            reading, self._a_token = (1, 0.05) if Steady.made % 2 else (0.1, 0.002)
            self._reading = lambda tokens: reading

        def note(self, tokens, seconds):
            pass

    monkeypatch.setattr(speculation, "StepTimes", Steady)


def load(harness, graphs, draft, name="model"):
    return harness.load(graphs[name], draft and harness.load(graphs[draft]))


async def whole(context, model, prompt, **fields):
    texts, usage = await collect(generate(context, model, GenerationRequest({"prompt": prompt}, **fields)))
    return texts, usage._replace(cached_tokens=0)


def random_request(draw):
    stem = random.Random(draw.randrange(3)).choices(range(4, 12), k=draw.randrange(1, 120))  # alike, and repetitive
    sampling = {
        "temperature": draw.choice([0, 0, 0.7, 1.2]),
        "top_p": draw.choice([1, 0.9]),
        "frequency_penalty": draw.choice([0, 0, 0.3]),
        "logit_bias": draw.choice([{}, dict.fromkeys(range(4, 7), 9)]),
        "no_repeat_ngram_size": draw.choice([0, 0, 6]),
        "logprobs": 2,
    }
    return {
        "prompt": stem,
        "sampling": sampling,
        "seed": draw.randrange(99),
        "n": draw.choice([1, 1, 3]),
        "max_tokens": draw.choice([None, 2, draw.randrange(1, 60)]),
        "ignore_eos": draw.random() < 0.7,
        **draw.choice([{}, {}, {"stop": ["!#!", " the"]}, {"stop_token_ids": [6]}, {"schema": SCHEMA}]),
    }


@pytest.mark.parametrize(
    ("name", "draft"), [*(("model", x) for x in (None, "similar", "other")), ("windowed", "windowed")]
)
@pytest.mark.parametrize("pages", [14, 1000])
def test_replies_have_the_same_bits_with_and_without_it(graphs, name, draft, pages):
    draw = random.Random(f"{draft} {pages}")
    requests = [random_request(draw) for _ in range(24)]
    with Harness(max_draft_tokens=0) as plain:
        model = load(plain, graphs, None, name)
        expected = [plain.run(whole, model, **request) for request in requests]
        assert plain.scheduler.generators[0].draft_tokens == 0
    with Harness(kv_cache_bytes=pages * PAGE_BYTES) as harness:
        model, [generator] = load(harness, graphs, draft, name), harness.scheduler.generators
        for size in 1, 4:
            for first in range(0, len(requests), size):
                together = [harness.start(whole, model, **request) for request in requests[first : first + size]]
                assert [reply.result(60) for reply in together] == expected[first : first + size]
        assert 50 < generator.accepted_draft_tokens < generator.draft_tokens
        assert (generator.batcher.preemptions > 0) == (pages == 14)
        wait_until(lambda: not generator.batcher.allocator.held_bytes)


@pytest.mark.parametrize(
    ("draft", "fields", "least", "most"),
    [
        (None, {"sampling": {"temperature": 0, "logit_bias": {5: 99}}}, 10, 17),
        (None, {"schema": SCHEMA}, 1.5, 17),
        ("similar", {"sampling": {"temperature": 0.7}}, 2, 17),
        ("other", {"sampling": {"temperature": 0, "no_repeat_ngram_size": 2}}, 1, 1.1),
    ],
    ids=["repeats", "forced", "a good draft", "a useless draft"],
)
def test_good_guesses_save_steps_and_bad_ones_stop(graphs, draft, fields, least, most):
    with Harness() as harness:
        model, [generator] = load(harness, graphs, draft), harness.scheduler.generators
        _, usage = harness.run(whole, model, "the cat", max_tokens=80, seed=0, ignore_eos=True, **fields)
        steps = usage.completion_tokens - generator.accepted_draft_tokens
        assert least <= usage.completion_tokens / steps <= most
        assert generator.draft_tokens - generator.accepted_draft_tokens < usage.completion_tokens


def test_full_steps_take_no_guesses(graphs):
    with Harness() as harness:
        fields = {"n": 64, "max_tokens": 20, "sampling": {"temperature": 0, "logit_bias": {5: 99}}}
        harness.run(whole, load(harness, graphs, "similar"), "the cat", **fields)
        assert harness.scheduler.generators[0].draft_tokens == 0


@pytest.mark.parametrize(
    ("tokens", "forced", "expected"),
    [
        ([1, 2, 3], [], []),
        ([1, 2, 3, 4, 1, 2], [], [3, 4, 1, 2, 3]),
        ([7, 8, 1, 2, 5, 9, 1, 2, 6, 7, 8, 1, 2], [], [5, 9, 1, 2, 6]),  # the longer match, though it is the earlier
        ([1, 2, 3, 4, 9], [1, 2], [1, 2, 3, 4, 9]),
    ],
)
def test_a_guess_is_what_followed_the_longest_match(tokens, forced, expected):
    guesser = Guesser(tokens)
    guesser.start(forced, 5)
    assert [guess.token for guess in guesser.guesses] == expected


def test_step_times_are_learnt_from_steps():
    times = StepTimes(lambda tokens: 10**9)
    for _ in range(40):
        times.note(1, 0.1), times.note(256, 5.12)
    assert [times(1), times(16)] == pytest.approx([0.1, 0.32], rel=0.02)
