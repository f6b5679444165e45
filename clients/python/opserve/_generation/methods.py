"""The client's methods that generate text."""

from __future__ import annotations

from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from .._transport import ApiRequest, AsyncStream, Awaiting, Blocking, D, Driven, Flow, Stream, path
from ..text import encodable
from .replies import Completion, chunk_reader, read_whole
from .tools import Tool, described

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
    tools: Sequence[Tool] | None  # functions, or descriptions in OpenAI's form
    tool_choice: str | Mapping[str, Any] | None  # "auto", "none", "required", or the name of the tool to call
    parallel_tool_calls: bool | None
    reasoning_effort: str | None  # "none" turns reasoning off
    continue_final_message: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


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
        if tools := options.get("tools"):
            body["tools"] = list(map(described, tools))
        if isinstance(choice := options.get("tool_choice"), str) and choice not in ("auto", "none", "required"):
            body["tool_choice"] = {"type": "function", "function": {"name": choice}}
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
            return self._driver.stream(reply, chunk_reader())
        return read_whole(reply.document)
