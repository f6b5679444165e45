"""From a generation's tokens to its reply, whole or streamed, and to its metrics."""

import secrets
import time
from array import array
from collections.abc import AsyncGenerator
from contextlib import aclosing

from opserve import wire

from ...http.events import event
from ...http.replies import Reply
from ...http.request import Request
from ...scheduler.generation import Generation, Generator
from ...service import Service
from ...store import TextModel
from ..codec import formats
from .choices import Choice, Json
from .schemas import GenerationCall

_DONE = b"data: [DONE]\n\n"
_LIGHT_TOKENS = 64  # with all their log-probabilities, about a millisecond to write


class Replier:
    def __init__(
        self,
        service: Service,
        request: Request,
        model: TextModel,
        body: GenerationCall,
        generator: Generator,
        generation: Generation,
        choices: list[Choice],
    ) -> None:
        self._metrics, self._request, self._body = service.metrics, request, body
        self._generator, self._generation = generator, generation
        self._model = model  # its cache lasts as long as it does, whatever is released meanwhile
        self._choices = dict(zip(generation.sequences, choices, strict=True))
        form = type(choices[0])
        self._head = {
            "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
            "object": form.chunk_object if body.stream else form.whole_object,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": f"{model.name}:{model.version}",
        }

    async def whole(self) -> Reply:
        async for _ in self._changes():
            pass
        media = formats(self._request)[1]

        def encode() -> Reply:
            choices = [choice.take(as_chunk=False) for choice in self._choices.values()]
            return Reply(wire.encode(self._head | {"choices": choices, "usage": self._usage()}, media), media)

        is_light = self._request.record.output_tokens <= _LIGHT_TOKENS
        return encode() if is_light else await self._request.context.offload(encode)

    async def events(self) -> AsyncGenerator[bytes, None]:
        has_usage = self._body.stream_options.include_usage
        head = self._head | {"usage": None} if has_usage else self._head
        async with aclosing(self._changes()) as changes:
            async for choices in changes:
                if events := [event(head | {"choices": [choice.take(as_chunk=True)]}) for choice in choices]:
                    yield b"".join(events)
        yield event(head | {"choices": [], "usage": self._usage()}) + _DONE if has_usage else _DONE

    async def _changes(self) -> AsyncGenerator[list[Choice], None]:
        """Gives the tokens to their choices as they come, and yields those that have something new to say."""
        context, record = self._request.context, self._request.record
        gaps = array("d")
        try:
            async with aclosing(self._generator.run(context, self._generation)) as output:
                async for tokens in output:
                    changed = {}
                    for token in tokens:
                        choice = self._choices[token.sequence]
                        if choice.finish_reason:  # it ran on while its stop string was on the way here
                            continue
                        if choice.tokens:
                            gaps.append(token.time - choice.last_token_time)
                        elif not context.timings.first_token:
                            context.timings.first_token = token.time - context.arrived
                        choice.add(token)
                        changed[choice] = None
                        if choice.finish_reason:
                            self._generator.stop(token.sequence)
                    yield [choice for choice in changed if choice.has_news]
        finally:
            if context.timings.first_token:
                firsts = [first for first in self._generation.sequences[:: self._body.n] if self._choices[first].tokens]
                record.input_tokens = sum(first.prompt_length for first in firsts)
                record.cached_tokens = sum(first.cached_tokens for first in firsts)
                record.output_tokens = sum(choice.tokens for choice in self._choices.values())
                self._metrics.count_generation(record, gaps)

    def _usage(self) -> Json:
        record = self._request.record
        return {
            "prompt_tokens": record.input_tokens,
            "completion_tokens": record.output_tokens,
            "total_tokens": record.input_tokens + record.output_tokens,
            "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
        }
