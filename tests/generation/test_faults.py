"""Hang-ups, deadlines, slow readers, releases and shutdowns. Each ends with no page held."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import HTTPResponse

import numpy as np
import openai
import pytest

import opserve
from tests.generation.helpers import (
    CONTEXT,
    ENDLESS,
    GREEDY,
    HELLO,
    PAGE_BYTES,
    PAGE_TOKENS,
    ChatServer,
    complete,
    joined,
    refusal,
    streaming,
    text_of,
    wait_until_no_page_is_held,
)
from tests.support import wait_until
from tests.support.calls import RawConnection, request_bytes, start_call
from tests.support.models import write_bert

KEY = "Authorization: Bearer admin-key"
STORY = {"prompt": "the cat", "max_tokens": 400}
# A megabyte for every thousand tokens, which soon fills a socket.
WORDY = GREEDY | {"messages": HELLO, "logprobs": True, "top_logprobs": 20, "stream": True}


@pytest.fixture(autouse=True)
def no_page_leaks(served):
    yield
    wait_until_no_page_is_held(served)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_stops_a_request_in_its_prompt_and_one_that_is_queued(served, stream):
    hang_ups = served.metric("opserve_requests_total", status=499)
    body = ENDLESS | {"prompt": [9] * 5000, "stream": stream}
    with served.fault("held step"), start_call(served, "/v1/completions", body, KEY) as in_its_prompt:
        served.wait_for_metric("sequences_running", 1)
        with start_call(served, "/v1/completions", body, KEY):
            served.wait_for_metric("requests_in_flight", 2)
        served.wait_for_metric("requests_in_flight", 1)
        in_its_prompt.close()
        wait_until_no_page_is_held(served)  # so the step that was held has been cancelled
    assert served.metric("opserve_requests_total", status=499) == hang_ups + 2


def test_a_hang_up_in_mid_stream_leaves_the_others_going(served):
    expected = text_of(served, **STORY)
    with ThreadPoolExecutor() as threads:
        with served.fault("slow step"):
            with streaming(served, **ENDLESS, n=3):
                staying = threads.submit(text_of, served, **STORY)
                served.wait_for_metric("sequences_running", 4)
            served.wait_for_metric("sequences_running", 1)
        assert staying.result() == expected


def test_a_deadline_is_a_504_or_else_an_error_event(served):
    with served.fault("held step"):
        assert refusal(served, 504, **ENDLESS, timeout_ms=30, stream=True)["code"] == "deadline"
    assert "50 ms" in refusal(served, 504, **ENDLESS, timeout_ms=50)["message"]
    options = {"model": "llama", "messages": HELLO, "extra_body": {"timeout_ms": 300, "ignore_eos": True}}
    with pytest.raises(openai.APIError, match="300 ms") as raised:
        list(served.openai.chat.completions.create(**options, stream=True))
    assert raised.value.code == "deadline"


def start_slow_reader(server, body, *fields):
    reader = RawConnection(server)
    reader.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    reader.send(request_bytes("/v1/chat/completions", body, *fields))
    return reader


def test_a_slow_reader_holds_no_page_and_misses_nothing(served):
    body = WORDY | {"max_tokens": 1200, "n": 4, "temperature": 1, "seed": 0}
    with start_slow_reader(served, body, KEY) as reader:
        served.wait_for_metric("sequences_waiting", 4)
        served.wait_for_metric("kv_cache_used_bytes", 0)
        expected = complete(served, "/v1/chat/completions", **body | {"stream": False, "top_logprobs": 0})
        with HTTPResponse(reader.socket) as reply:
            reply.begin()
            *events, last, _ = reply.read().split(b"\n\n")
    assert last == b"data: [DONE]"
    pieces = [json.loads(event.removeprefix(b"data: "))["choices"][0] for event in events]
    texts = ["".join(piece["delta"]["content"] for piece in pieces if piece["index"] == index) for index in range(4)]
    assert texts == [choice["message"]["content"] for choice in expected["choices"]]


def test_a_long_prompt_holds_up_neither_a_stream_nor_a_short_prompt(served):
    long = GREEDY | {"prompt": [11] * (CONTEXT - 1)}  # over 60 steps
    with served.fault("slow step"), start_call(served, "/v1/completions", long, KEY):
        served.wait_for_metric("sequences_running", 1)
        assert complete(served, prompt=[12] * 300, max_tokens=10)["usage"]["completion_tokens"] == 10
        assert served.metric("opserve_kv_cache_used_bytes") >= CONTEXT // PAGE_TOKENS * PAGE_BYTES


def test_embeddings_and_ops_run_between_steps(served):
    served.client.register("bert", opserve.from_pretrained(write_bert(served.folder / "bert")))
    alone = served.client.embed("bert", ["the cat"] * 40)
    with served.fault("slow step"), streaming(served, **ENDLESS) as events:
        next(events)
        np.testing.assert_array_equal(served.client.embed("bert", ["the cat"] * 40), alone)
        assert served.client.ops.neg([1.0]) == -1
        assert served.metric("opserve_sequences_running") == 1


def test_a_stream_ends_on_the_version_that_it_started_with(served):
    wait_until_no_page_is_held(served)
    idle = served.metric("opserve_kv_cache_idle_bytes")
    served.push("released")
    story = STORY | {"model": "released", "max_tokens": 800}
    old = text_of(served, **story)
    with ExitStack() as stack:
        with served.fault("slow step"):
            first = next(events := stack.enter_context(streaming(served, **story)))
            served.push("released", seed=1)
            assert served.http.delete("/v1/graphs/released/versions/1").is_success
            new = complete(served, **story | {"max_tokens": 20})
            assert served.metric("opserve_sequences_running") >= 1
        assert joined([first, *events]) == old
    assert (first["system_fingerprint"], new["system_fingerprint"]) == ("released:1", "released:2")
    assert not old.startswith(new["choices"][0]["text"])
    assert served.http.delete("/v1/graphs/released").is_success
    wait_until(lambda: served.metric("opserve_kv_cache_idle_bytes") <= idle)


def test_a_step_that_fails_is_an_error_event_and_spoils_nothing(served):
    expected = text_of(served, **STORY)
    with streaming(served, **ENDLESS) as events:
        next(events)
        with served.fault("failing step"):
            *_, last = events
    assert (last["error"]["code"], last["error"]["type"]) == ("internal", "server_error")
    assert text_of(served, **STORY) == expected


def test_a_reader_that_stalls_is_dropped(cramped):
    with start_slow_reader(cramped, WORDY | {"n": 32}):
        cramped.wait_for_metric("requests_total", 1, status=499, route="/v1/chat/completions")
        wait_until_no_page_is_held(cramped)


def test_a_process_that_ends_tells_its_streams_but_after_sigterm_lets_short_ones_finish(tmp_path):
    with ChatServer(tmp_path, "--drain-seconds", 3, "--max-sequences", 2) as server:
        server.push()
        story = STORY | {"max_tokens": 12}
        expected, [first_process] = text_of(server, **story), server.pids()
        with streaming(server, **ENDLESS, n=3) as events:
            server.wait_for_metric("sequences_waiting", 1)
            with server.fault("lost device"):
                *_, last = events
        assert last["error"]["code"] == "unavailable"

        wait_until(lambda: first_process not in server.pids() and server.is_ready())
        with server.fault("slow step"), streaming(server, **ENDLESS) as endless, streaming(server, **story) as events:
            server.process.terminate()
            assert joined(events) == expected
            *_, last = endless
        assert last["error"]["code"] == "unavailable"
        assert server.process.wait(60) == 0
