"""The client's methods that generate text, and what they return."""

from __future__ import annotations

from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict, Unpack, overload

from ._transport import ApiRequest, AsyncStream, Awaiting, Blocking, D, Driven, Flow, Stream, path
from .text import encodable

Prompt: TypeAlias = str | Sequence[int]
Messages: TypeAlias = str | Sequence[Mapping[str, Any]]


class GenerationOptions(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    ignore_eos: bool | None
    logprobs: int | None  # report each token's log-probability, and those of this many of the likeliest
    schema: Mapping[str, Any] | None  # a JSON schema that the text must follow
    user: str | None  # only requests of one user share cached prompts
    cache_salt: str | None  # and only those with one salt
    timeout_ms: float | None


class ChatOptions(GenerationOptions, total=False):
    chat_template_kwargs: Mapping[str, Any] | None


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int  # those of the prompt that were not computed again
    completion_tokens: int


class TokenLogprob(NamedTuple):
    token: str
    logprob: float
    top: dict[str, float]


@dataclass(frozen=True)
class Completion:
    """A generated text, or a piece of a streamed one. Only the last piece has `finish_reason` and `usage`."""

    text: str
    logprobs: list[TokenLogprob]
    finish_reason: Literal["stop", "length"] | None
    usage: Usage | None

    def __str__(self) -> str:
        return self.text


class Generating(Driven[D]):
    # fmt: off
    @overload
    def complete(self: Generating[Blocking], model: str | None, prompt: Prompt, *, stream: Literal[False] = False,
                 **options: Unpack[GenerationOptions]) -> Completion: ...
    @overload
    def complete(self: Generating[Blocking], model: str | None, prompt: Prompt, *, stream: Literal[True],
                 **options: Unpack[GenerationOptions]) -> Stream[Completion]: ...
    @overload
    def complete(self: Generating[Awaiting], model: str | None, prompt: Prompt, *, stream: Literal[False] = False,
                 **options: Unpack[GenerationOptions]) -> Coroutine[Any, Any, Completion]: ...
    @overload
    def complete(self: Generating[Awaiting], model: str | None, prompt: Prompt, *, stream: Literal[True],
                 **options: Unpack[GenerationOptions]) -> Coroutine[Any, Any, AsyncStream[Completion]]: ...
    # fmt: on
    def complete(
        self, model: str | None, prompt: Prompt, *, stream: bool = False, **options: Unpack[GenerationOptions]
    ) -> Any:
        """Continue a text, or its token ids, until the model or `max_tokens` ends it.

        With `stream`, the result is an iterator over the pieces. Closing it early stops the server's work.
        """
        body = {"model": model, "prompt": prompt if isinstance(prompt, str) else list(map(int, prompt)), **options}
        return self._driver.drive(self._generate(path("completions"), body, stream))

    # fmt: off
    @overload
    def chat(self: Generating[Blocking], model: str | None, messages: Messages, *, stream: Literal[False] = False,
             **options: Unpack[ChatOptions]) -> Completion: ...
    @overload
    def chat(self: Generating[Blocking], model: str | None, messages: Messages, *, stream: Literal[True],
             **options: Unpack[ChatOptions]) -> Stream[Completion]: ...
    @overload
    def chat(self: Generating[Awaiting], model: str | None, messages: Messages, *, stream: Literal[False] = False,
             **options: Unpack[ChatOptions]) -> Coroutine[Any, Any, Completion]: ...
    @overload
    def chat(self: Generating[Awaiting], model: str | None, messages: Messages, *, stream: Literal[True],
             **options: Unpack[ChatOptions]) -> Coroutine[Any, Any, AsyncStream[Completion]]: ...
    # fmt: on
    def chat(
        self, model: str | None, messages: Messages, *, stream: bool = False, **options: Unpack[ChatOptions]
    ) -> Any:
        """Answer a user's text, or a list of messages that each have a `role` and a `content`.

        With `stream`, the result is an iterator over the pieces. Closing it early stops the server's work.
        """
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        body = {"model": model, "messages": turns, **options}
        if (top := options.get("logprobs")) is not None:
            body |= {"logprobs": True, "top_logprobs": top}
        return self._driver.drive(self._generate(path("chat", "completions"), body, stream))

    def _generate(self, route: str, body: dict[str, Any], stream: bool) -> Flow[Any]:
        if biases := body.get("logit_bias"):
            body["logit_bias"] = {str(token): bias for token, bias in biases.items()}
        if (schema := body.pop("schema", None)) is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        reply = yield from self._driver.send(ApiRequest.call(route, encodable(body), streams=stream))
        if stream:
            return self._driver.stream(reply, _chunk_reader())
        return _completion(reply.document["choices"][0], reply.document["usage"])


def _chunk_reader() -> Callable[[dict[str, Any]], Iterator[Completion]]:
    last: dict[str, Any] = {}

    def read(chunk: dict[str, Any]) -> Iterator[Completion]:
        """The last piece waits for the usage, which comes in a chunk of its own."""
        for choice in chunk["choices"]:
            if choice["finish_reason"]:
                last.update(choice)
            else:
                yield _completion(choice, None)
        if chunk["usage"]:
            yield _completion(last, chunk["usage"])

    return read


def _completion(choice: dict[str, Any], usage: dict[str, Any] | None) -> Completion:
    message = choice.get("message") or choice.get("delta")
    text = message["content"] if message else choice["text"]
    return Completion(text, _logprobs(choice["logprobs"]), choice["finish_reason"], _usage(usage) if usage else None)


def _usage(usage: dict[str, Any]) -> Usage:
    return Usage(usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"])


def _logprobs(given: dict[str, Any] | None) -> list[TokenLogprob]:
    if given is None:
        return []
    if "tokens" in given:
        return list(map(TokenLogprob, given["tokens"], given["token_logprobs"], given["top_logprobs"]))
    return [
        TokenLogprob(entry["token"], entry["logprob"], {top["token"]: top["logprob"] for top in entry["top_logprobs"]})
        for entry in given["content"]
    ]
