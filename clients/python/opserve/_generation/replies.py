"""What the server's completions and chats are read into."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from .tools import ToolCall


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # those of the prompt that were not computed again
    completion_tokens: int
    reasoning_tokens: int  # these are among the completion's


class TokenLogprob(NamedTuple):
    token: str
    logprob: float
    top: dict[str, float]


@dataclass(frozen=True)
class Completion:
    """A generated text, or a piece of a streamed one. Only the last piece has the fields from `finish_reason` on."""

    text: str
    logprobs: list[TokenLogprob]
    reasoning: str
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    usage: Usage | None
    tool_calls: Sequence[ToolCall] = ()  # without one that was cut
    message: dict[str, Any] | None = None  # a chat's whole reply, to add to its messages

    def __str__(self) -> str:
        return self.text


def read_whole(reply: dict[str, Any]) -> Completion:
    [choice] = reply["choices"]
    return _with_message(_completion(choice, reply["usage"]), choice.get("message"))


def chunk_reader() -> Callable[[dict[str, Any]], Iterator[Completion]]:
    last: dict[str, Any] = {}
    deltas: list[dict[str, Any]] = []

    def read(chunk: dict[str, Any]) -> Iterator[Completion]:
        """The last piece waits for the usage, which comes in a chunk of its own."""
        for choice in chunk["choices"]:
            deltas.extend([choice["delta"]] if "delta" in choice else [])
            if choice["finish_reason"]:
                last.update(choice)
            else:
                yield _completion(choice, None)
        if chunk["usage"]:
            yield _with_message(_completion(last, chunk["usage"]), _joined(deltas) if deltas else None)

    return read


def _joined(deltas: list[dict[str, Any]]) -> dict[str, Any]:
    calls: dict[int, dict[str, Any]] = {}
    for piece in (piece for delta in deltas for piece in delta.get("tool_calls", ())):
        if piece["index"] in calls:
            calls[piece["index"]]["function"]["arguments"] += piece["function"]["arguments"]
        else:
            calls[piece["index"]] = {name: piece[name] for name in ("id", "type", "function")}
    texts = {name: "".join(delta.get(name) or "" for delta in deltas) for name in ("content", "reasoning_content")}
    return texts | {"tool_calls": list(calls.values())}


def _with_message(completion: Completion, given: dict[str, Any] | None) -> Completion:
    if given is None:
        return completion
    calls, whole = [], []
    for call in given.get("tool_calls", ()):
        with suppress(json.JSONDecodeError):  # it was cut
            calls.append(ToolCall(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"])))
            whole.append(call)
    more = {"reasoning_content": given.get("reasoning_content"), "tool_calls": whole}
    message = {"role": "assistant", "content": given["content"] or ""}
    message |= {name: value for name, value in more.items() if value}
    return replace(completion, tool_calls=calls, message=message)


def _completion(choice: dict[str, Any], usage: dict[str, Any] | None) -> Completion:
    said = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
    text, reasoning = said.get("content") or "", said.get("reasoning_content", "")
    counts = _usage(usage) if usage else None
    return Completion(text, _logprobs(choice["logprobs"]), reasoning, choice["finish_reason"], counts)


def _usage(usage: dict[str, Any]) -> Usage:
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    reasoning = usage["completion_tokens_details"]["reasoning_tokens"]
    return Usage(usage["prompt_tokens"], cached, usage["completion_tokens"], reasoning)


def _logprobs(given: dict[str, Any] | None) -> list[TokenLogprob]:
    if given is None:
        return []
    if "tokens" in given:
        return list(map(TokenLogprob, given["tokens"], given["token_logprobs"], given["top_logprobs"]))
    return [
        TokenLogprob(entry["token"], entry["logprob"], {top["token"]: top["logprob"] for top in entry["top_logprobs"]})
        for entry in given["content"]
    ]
