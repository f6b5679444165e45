"""Generating with no server: its events, its limits, and how callers share it."""

import time

import pytest

from opserve.errors import Deadline, TooLarge
from opserve_engine.generation import DecoderStep
from opserve_service.tasks.generate import Chat, GenerationRequest, Message, Text, Usage, collect, generate
from tests.generation.helpers import CONTEXT, PAGE_BYTES, PAGE_TOKENS
from tests.support import wait_until
from tests.support.models import write_llama
from tests.tasks.harness import Harness

HELLO = [Message("user", "Hello")]
GREEDY = {"sampling": {"temperature": 0, "logprobs": 1}, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("llama"), max_tokens=CONTEXT)


@pytest.fixture
def slow_steps(monkeypatch):
    run = DecoderStep.run
    monkeypatch.setattr(DecoderStep, "run", lambda step, cancel: time.sleep(0.005) or run(step, cancel))


async def whole(context, model, prompt="the cat", timeout_ms=None, **fields):
    context.limit_time(timeout_ms)
    return await collect(generate(context, model, GenerationRequest({"prompt": prompt}, **GREEDY | fields)))


def test_a_whole_reply_is_its_events_collected(folder):
    async def streamed(context, model):
        request = GenerationRequest({"messages": Chat(HELLO)}, max_tokens=20, is_streamed=True, **GREEDY)
        return [event async for some in generate(context, model, request) for event in some]

    with Harness() as harness:
        model = harness.load(folder)
        *texts, usage = harness.run(streamed, model)
        [text], _ = harness.run(whole, model, Chat(HELLO), max_tokens=20)
    assert [type(event) for event in (*texts, usage)] == [Text] * 20 + [Usage]
    assert [event.finish for event in texts] == [None] * 19 + ["length"]
    assert [event.samples for event in texts] == [[sample] for sample in text.samples]
    tokens = [sample.token for sample in text.samples]
    assert "".join(event.text for event in texts) == text.text == model.tokenizer.library.decode(tokens)


def test_the_models_own_stop_strings_and_limit_apply(folder):
    with Harness() as harness:
        [plain], _ = harness.run(whole, harness.load(folder), max_tokens=30)
        stop = plain.text[10:14]
        [stopped], _ = harness.run(whole, harness.load(folder, stop=[stop]), max_tokens=30)
        assert (stopped.text, stopped.finish) == (plain.text.partition(stop)[0], "stop")
        brief = harness.load(folder, max_new_tokens=5)
        assert [harness.run(whole, brief, max_tokens=asked)[1].completion_tokens for asked in (None, 9)] == [5, 9]


def test_a_limit_that_need_not_fit_ends_where_the_cache_does(folder):
    with Harness(kv_cache_bytes=2 * PAGE_BYTES) as harness:
        model = harness.load(folder)
        [text], usage = harness.run(whole, model, [5] * 20, max_tokens=999, max_tokens_must_fit=False)
        assert (text.finish, usage.completion_tokens) == ("length", model.max_tokens - 20)
        with pytest.raises(TooLarge):
            harness.run(whole, model, [5] * 20, max_tokens=999)


def test_a_request_with_no_limit_of_its_own_keeps_its_text_at_the_servers(folder, slow_steps):
    with Harness(max_seconds=0.5) as harness:
        model = harness.load(folder)

        def begun_in_time():
            reply = harness.start(whole, model, n=2)
            return reply.exception() is None and reply.result()

        texts, usage = wait_until(begun_in_time)
        assert [text.finish for text in texts] == ["length"] * 2
        assert 0 < usage.completion_tokens == sum(len(text.samples) for text in texts) < CONTEXT
        for limit in {"max_tokens": CONTEXT}, {"timeout_ms": 100}:
            with pytest.raises(Deadline):
                harness.run(whole, model, **limit)


@pytest.mark.parametrize("other", ["caller", "model", "request"])
@pytest.mark.parametrize(
    "scarce", [{"max_sequences": 8}, {"kv_cache_bytes": 130 * PAGE_BYTES}], ids=["places", "pages"]
)
def test_a_small_request_goes_ahead_of_those_that_fill_the_generator(folder, slow_steps, scarce, other):
    with Harness(**scarce) as harness:
        model, batcher = harness.load(folder), harness.scheduler.generators[0].batcher
        [expected], _ = harness.run(whole, model, [7] * 90, max_tokens=3)
        endless = {"n": 128, "max_tokens": 128 * PAGE_TOKENS, "caller": "first"}
        hogs = [harness.start(whole, model, **endless) for _ in range(2)]
        wait_until(lambda: len(batcher.running) + len(batcher.waiting) == 256 and batcher.running)
        fields = {"caller": "second" if other == "caller" else "first", "max_tokens": 3}
        [text], _ = harness.run(whole, harness.load(folder) if other == "model" else model, [7] * 90, **fields)
        assert text == expected and len(batcher.running) + len(batcher.waiting) > 250
        assert all(hog.cancel() for hog in hogs)
        wait_until(lambda: not batcher.allocator.held_bytes)


def test_a_short_prompt_passes_one_that_waits_for_pages(folder, slow_steps):
    with Harness(kv_cache_bytes=1000 * PAGE_BYTES) as harness:
        model, batcher = harness.load(folder), harness.scheduler.generators[0].batcher
        first = harness.start(whole, model, [5] * 200)
        wait_until(lambda: batcher.running)
        second = harness.start(whole, model, [6] * 999 * PAGE_TOKENS)
        wait_until(lambda: batcher.waiting)
        assert harness.run(whole, model, max_tokens=2)[1].completion_tokens == 2
        assert second.cancel() and first.cancel()
        wait_until(lambda: not batcher.allocator.held_bytes)


def test_a_step_that_would_take_too_much_memory_is_split(folder):
    fields = {"prompt": list(range(4, 300)), "n": 96, "max_tokens": 3, "seed": 0, "sampling": {"logprobs": 0}}
    replies = []
    for settings in {}, {"max_memory_bytes": 3_250_000}:
        with Harness(**settings) as harness:
            replies.append(harness.run(whole, harness.load(folder), **fields))
    assert replies[0] == replies[1]


def test_waiting_between_steps_counts_as_queueing(folder, slow_steps):
    with Harness() as harness:
        other, model = harness.start(whole, harness.load(folder)), harness.load(folder)
        wait_until(lambda: other.timings.first_token)
        reply = harness.start(whole, model, max_tokens=40)
        reply.result()
        assert other.cancel()
    assert reply.timings.queue > 0.005 * 5 and reply.timings.compute > 0.005 * 40
