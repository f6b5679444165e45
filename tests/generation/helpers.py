"""What the tests of generation share."""

import json
from contextlib import contextmanager
from functools import cached_property

import opserve
from tests.support import Server, faulty, wait_until
from tests.support.calls import wait_until_idle
from tests.support.models import write_llama

CONTEXT = 16384
PAGE_TOKENS = 16
PAGE_BYTES = PAGE_TOKENS * 2 * 2 * 32 * 4  # keys and values, of two layers with 32 features each
CRAMPED_PAGES = 24
HELLO = [{"role": "user", "content": "hello world"}]
GREEDY = {"model": "llama", "temperature": 0, "ignore_eos": True}
ENDLESS = GREEDY | {"prompt": "the cat", "max_tokens": CONTEXT}  # many seconds, which no test waits for


class ChatServer(Server):
    """Serves a tiny Llama as "llama", and has the faults of tests.support.faulty."""

    def __init__(self, folder, *flags):
        self.folder, self._fault = folder, folder / "fault"
        super().__init__(*flags, data_dir=folder / "store", command=faulty.COMMAND, env={"FAULT": str(self._fault)})
        self.client = opserve.Client(self.url, api_key=self.api_key)

    @cached_property
    def openai(self):
        from openai import OpenAI  # the deployment tests run without it

        return OpenAI(base_url=f"{self.url}/v1", api_key=self.api_key or "none", max_retries=0)

    def push(self, name="llama", **options):
        return push_llama(self.client, self.folder, name, **options)

    def fault(self, name):
        return faulty.fault(self._fault, name)

    def wait_for_metric(self, name, value, **labels):
        wait_until(lambda: self.metric(f"opserve_{name}", **labels) == value)

    def __exit__(self, *_):
        self.client.close()
        super().__exit__()


def push_llama(client, folder, name="llama", *, seed=0, precision=None, text=None, **options):
    """`text` replaces fields of the graph's own."""
    graph = opserve.from_pretrained(
        write_llama(folder / f"{name}-{seed}", seed=seed, **{"max_tokens": CONTEXT} | options)
    )
    graph.text = opserve.TextConfig.from_json(graph.text.to_json() | (text or {}))
    return client.register(name, graph, precision=precision)


def complete(server, route="/v1/completions", **body):
    reply = server.http.post(route, json=GREEDY | body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def text_of(server, **body):
    return complete(server, **body)["choices"][0]["text"]


def refusal(server, status, route="/v1/completions", **body):
    reply = server.http.post(route, json=GREEDY | body)
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


@contextmanager
def streaming(server, route="/v1/completions", **body):
    """The events as they come, with "[DONE]" as itself. Leaving the block hangs up."""
    with server.http.stream("POST", route, json=GREEDY | body | {"stream": True}) as reply:
        yield _events(reply)


def _events(reply):
    assert reply.status_code == 200, reply.read()
    assert reply.headers["content-type"].startswith("text/event-stream")
    lines = (line.removeprefix("data: ") for line in _lines(reply) if line)
    return (line if line == "[DONE]" else json.loads(line) for line in lines)


def _lines(reply):
    """httpx's own would also split at the separators of Unicode."""
    rest = ""
    for text in reply.iter_text():
        *lines, rest = (rest + text).split("\n")
        yield from lines


def joined(events):
    *chunks, last = events
    assert last == "[DONE]"
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


def check_streams(server):
    """Under any host, a stream adds up to the whole reply, comes as it is made, and stops at a hang-up or deadline."""
    story = {"prompt": "the cat", "max_tokens": 50}
    with streaming(server, **story) as events:
        assert joined(events) == text_of(server, **story)
    with streaming(server, **ENDLESS, n=32) as events:
        assert next(events)["choices"][0]["finish_reason"] is None
        assert server.metric("opserve_kv_cache_used_bytes") > 0
    wait_until(lambda: server.metric("opserve_requests_total", route="/v1/completions", status=499) == 1)

    def begun_in_time():
        reply = server.http.post("/v1/completions", json=ENDLESS | {"timeout_ms": 700, "stream": True})
        return reply.status_code != 504 and _events(reply)

    *_, last = wait_until(begun_in_time)
    assert last["error"]["code"] == "deadline"
    wait_until_no_page_is_held(server)


def wait_until_no_page_is_held(server):
    gauges = "kv_cache_used_bytes", "sequences_running", "sequences_waiting"
    wait_until(lambda: not any(server.metric(f"opserve_{gauge}") for gauge in gauges))
    wait_until_idle(server)
