"""From a generator's events to OpenAI's replies, whole or streamed."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from typing import NamedTuple

from opserve import wire

from ...http.events import EventStream, event
from ...http.replies import Reply
from ...http.request import Request
from ...tasks import TextModel, Vocabulary
from ...tasks.generate import Chat, Event, Json, Text, Usage, collect, generate
from ..codec import LIGHT_TOKENS, formats
from .generation_calls import GenerationCall

_LEAST_LOGPROB = -9999.0  # OpenAI's figure for a token that cannot come, as JSON has no infinity
DONE = b"data: [DONE]\n\n"


class Form(NamedTuple):
    """How one route writes its replies."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    text: Callable[[Text], Json]
    """The fields that hold what a choice says."""
    logprobs: Callable[[Text, Vocabulary], Json]
    opening: Json | None = None
    """The fields of a choice's first chunk, which has no token."""


def finite(logprob: float | None) -> float:
    assert logprob is not None
    return max(_LEAST_LOGPROB, logprob)


async def answer(
    request: Request,
    model: TextModel,
    body: GenerationCall,
    prompts: Mapping[str, Chat | str | list[int]],
    logprobs: int | None,
    form: Form,
) -> Reply | EventStream:
    max_tokens, schema = body.max_completion_tokens or body.max_tokens, body.response_format.enforced_schema
    asked = body.as_request(request.caller, prompts, logprobs, n=body.n, max_tokens=max_tokens, schema=schema)
    events = generate(request.context, model, asked)
    head = {
        "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
        "object": form.chunk_object if body.stream else form.whole_object,
        "created": int(time.time()),
        "model": model.name,
        "system_fingerprint": f"{model.name}:{model.version}",
    }

    def choice(text: Text) -> Json:
        return {
            "index": text.choice,
            **form.text(text),
            "logprobs": None if logprobs is None else form.logprobs(text, model.tokenizer.vocabulary),
            "finish_reason": text.finish,
        }

    if not body.stream:
        return await _whole(request, head, events, choice)
    silent = (Text(index, [], [], []) for index in range(len(prompts) * body.n))
    openings = [choice(text) | form.opening for text in silent] if form.opening else []
    chunks = _chunks(head, events, choice, openings, logprobs is not None, body.stream_options.include_usage)
    return await EventStream.begin(chunks)


async def _whole(
    request: Request, head: Json, events: AsyncGenerator[list[Event], None], choice: Callable[[Text], Json]
) -> Reply:
    (texts, usage), media = await collect(events), formats(request)[1]

    def write() -> Reply:
        return Reply(wire.encode(head | {"choices": list(map(choice, texts)), "usage": _usage(usage)}, media), media)

    return write() if usage.completion_tokens <= LIGHT_TOKENS else await request.context.offload(write)


async def _chunks(
    head: Json,
    events: AsyncGenerator[list[Event], None],
    choice: Callable[[Text], Json],
    openings: list[Json],
    has_logprobs: bool,
    has_usage: bool,
) -> AsyncGenerator[bytes, None]:
    head = head | {"usage": None} if has_usage else head
    unsent = [event(head | {"choices": [opening]}) for opening in openings]
    async with aclosing(events):
        async for some in events:
            for each in some:
                if isinstance(each, Usage):
                    unsent += [event(head | {"choices": [], "usage": _usage(each)}), DONE] if has_usage else [DONE]
                elif each.pieces or each.finish or has_logprobs:
                    unsent.append(event(head | {"choices": [choice(each)]}))
            if unsent:
                yield b"".join(unsent)
                unsent.clear()


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
