"""What tools cost an agent: the grammar of a call, and a long list of tools on each later turn."""

import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import httpx

from .checkpoints import Checkpoint
from .servers import KEY, opserve_server

COLUMNS = ["Workload", "With tools", "Without", "Cost"]

Json = dict[str, Any]

_THINGS = "issue comment branch file page event contact invoice ticket table job alert user team label note".split()  # noqa: SIM905
_VERBS: dict[str, Json] = {
    "get": {},
    "delete": {"force": {"type": "boolean", "default": False}},
    "list": {"limit": {"type": "integer", "minimum": 1, "maximum": 100}, "order": {"enum": ["asc", "desc"]}},
    "search": {"query": {"type": "string"}, "since": {"type": "string", "format": "date-time"}},
    "create": {"title": {"type": "string", "maxLength": 200}, "tags": {"type": "array", "items": {"type": "string"}}},
    "update": {"body": {"anyOf": [{"type": "string"}, {"type": "null"}], "description": "The new text, in Markdown"}},
    "move": {"to": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}},
    "share": {"emails": {"type": "array", "items": {"type": "string", "format": "email"}, "uniqueItems": True}},
}
_WRITE = {
    "name": "save_story",
    "description": "Save the whole text of a long story.",
    "parameters": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
}
_STORY = [{"role": "user", "content": "Write a long story about a lighthouse keeper, and save it."}]
_STORY_TOKENS = 96


def tools(count: int) -> list[Json]:
    """Up to 128, as MCP servers describe theirs. No two have the same schema."""
    made = []
    for thing, (verb, more) in itertools.islice(itertools.product(_THINGS, _VERBS.items()), count):
        properties = {f"{thing}_id": {"type": "string", "description": f"Which {thing} to {verb}"}} | more
        schema = {"type": "object", "properties": properties, "required": [f"{thing}_id"]}
        function = {"name": f"{verb}_{thing}", "description": f"Use this to {verb} a {thing}.", "parameters": schema}
        made.append({"type": "function", "function": function})
    return made


def costs(model: Checkpoint, threads: int, rounds: int) -> Iterator[list[str]]:
    """Without speculation, which a grammar only helps. Each figure is a median, and the two ways take turns."""
    flags = "--model", f"model={model.folder}", "--precision", "int8", "--max-draft-tokens", "0"
    with (
        opserve_server(threads, *flags) as running,
        httpx.Client(
            base_url=f"{running.url}/v1", headers={"authorization": f"Bearer {KEY}"}, timeout=None, trust_env=False
        ) as http,
    ):
        story = {"messages": _STORY, "tools": [{"type": "function", "function": _WRITE}], "tool_choice": "required"}
        # So that the string goes on for as long as the other text does.
        closing = [token for text, token in model.tokenizer.get_vocab().items() if '"' in text]
        ours, plain = _both_ways(http, itertools.repeat(story, rounds), _ms_a_token, closing)
        workload = "A token of a call's string, against one of free text, in ms"
        yield [workload, f"{ours:.2f}", f"{plain:.2f}", f"{ours / plain - 1:.1%}"]
        ours, plain = _both_ways(http, _turns(rounds), _ms_to_first_token, [])
        yield _added("A cached turn with 50 tools, against its prompt as token ids, in ms", ours, plain)
        # Here the model's attention to the tools' tokens counts too. The first turn of each way fills the cache.
        later = list(_turns(2 * rounds))[rounds - 1 :]
        figures = [
            [_ms_to_first_token(http, "/chat/completions", body) for body in (chat, {"messages": chat["messages"]})]
            for chat in later
        ]
        ours, plain = map(statistics.median, zip(*figures[1:], strict=True))
        yield _added("A new turn with 50 tools, against one with none, in ms", ours, plain)


def _added(workload: str, ours: float, plain: float) -> list[str]:
    return [workload, f"{ours:.1f}", f"{plain:.1f}", f"{ours - plain:.1f} ms"]


def _turns(count: int) -> Iterator[Json]:
    messages: list[Json] = [{"role": "user", "content": "Read the issues one by one."}]
    for number in range(count):
        call = {"id": str(number), "function": {"name": "get_issue", "arguments": json.dumps({"issue_id": number})}}
        messages = [*messages, {"role": "assistant", "tool_calls": [call]}]
        messages.append({"role": "tool", "tool_call_id": str(number), "content": "It is closed."})
        yield {"messages": messages, "tools": tools(50)}


def _both_ways(
    http: httpx.Client, chats: Iterator[Json], measure: Callable[[httpx.Client, str, Json], float], unlikely: list[int]
) -> tuple[float, float]:
    """A first call fills the prefix cache, so both ways compute the same tokens."""
    figures, bias = [], {"logit_bias": dict.fromkeys(map(str, unlikely), -20)}
    for chat in chats:
        [entry] = http.post("/tokenize", json=chat).raise_for_status().json()["data"]
        ways = ("/chat/completions", chat | bias), ("/completions", {"prompt": entry["ids"], "ignore_eos": True} | bias)
        _ms_to_first_token(http, *ways[0])
        figures.append([measure(http, *way) for way in ways])
    ours, plain = map(statistics.median, zip(*figures, strict=True))
    return ours, plain


def _timed(http: httpx.Client, route: str, body: Json, tokens: int) -> float:
    start = time.perf_counter()
    reply = http.post(route, json=body | {"max_tokens": tokens, "temperature": 0}).raise_for_status()
    seconds = time.perf_counter() - start
    if (made := reply.json()["usage"]["completion_tokens"]) != tokens:
        raise SystemExit(f"{route} was asked for {tokens} tokens, and made {made}")
    return 1000 * seconds


def _ms_to_first_token(http: httpx.Client, route: str, body: Json) -> float:
    return _timed(http, route, body, 1)


def _ms_a_token(http: httpx.Client, route: str, body: Json) -> float:
    return (_timed(http, route, body, 1 + _STORY_TOKENS) - _timed(http, route, body, 1)) / _STORY_TOKENS
