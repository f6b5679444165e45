"""From a generation's tokens to its reply, whole or streamed, and to its metrics."""

import secrets
import time
from array import array
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager

from opserve import wire

from ...http.events import event
from ...http.replies import Reply
from ...http.request import Request
from ...scheduler.generation import Generation, Generator, Token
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
        self._gaps = array("d")  # the seconds between tokens
        form = type(choices[0])
        self._head = {
            "id": f"{form.id_prefix}-{secrets.token_hex(12)}",
            "object": form.chunk_object if body.stream else form.whole_object,
            "created": int(time.time()),
            "model": model.name,
            "system_fingerprint": f"{model.name}:{model.version}",
        }

    async def whole(self) -> Reply:
        async with self._output() as output:
            async for tokens in output:
                for token in tokens:
                    self._add(token)
        media = formats(self._request)[1]

        def encode() -> Reply:
            choices = [choice.take(as_chunk=False) for choice in self._choices.values()]
            return Reply(wire.encode(self._head | {"choices": choices, "usage": self._usage()}, media), media)

        is_light = self._request.record.output_tokens <= _LIGHT_TOKENS
        return encode() if is_light else await self._request.context.offload(encode)

    async def events(self) -> AsyncGenerator[bytes, None]:
        has_usage = self._body.stream_options.include_usage
        head = self._head | {"usage": None} if has_usage else self._head
        unsent = [part for choice in self._choices.values() for part in choice.opening()]
        async with self._output() as output:
            async for tokens in output:
                # An event for each token, even if several have come, so that events too are the same under any load.
                news = (choice for choice in map(self._add, tokens) if choice and choice.has_news)
                unsent += (choice.take(as_chunk=True) for choice in news)
                if unsent:
                    yield b"".join(event(head | {"choices": [part]}) for part in unsent)
                    unsent.clear()
        yield event(head | {"choices": [], "usage": self._usage()}) + _DONE if has_usage else _DONE

    @asynccontextmanager
    async def _output(self) -> AsyncIterator[AsyncIterator[list[Token]]]:
        """The tokens as they come. However the block ends, the work stops and is counted."""
        try:
            async with aclosing(self._generator.run(self._request.context, self._generation)) as output:
                yield output
        finally:
            self._count()

    def _add(self, token: Token) -> Choice | None:
        """Gives a token to its choice, unless that has met a stop string since the token was made."""
        choice, context = self._choices[token.sequence], self._request.context
        if choice.finish_reason:
            return None
        if choice.tokens:
            self._gaps.append(token.time - choice.last_token_time)
        elif not context.timings.first_token:
            context.timings.first_token = token.time - context.arrived
        choice.add(token)
        if choice.finish_reason:
            self._generator.stop(token.sequence)
        return choice

    def _count(self) -> None:
        """A prompt counts once, by its first choice."""
        record = self._request.record
        if record.timings.first_token:
            firsts = [first for first in self._generation.sequences[:: self._body.n] if self._choices[first].tokens]
            record.input_tokens = sum(first.prompt_length for first in firsts)
            record.cached_tokens = sum(first.cached_tokens for first in firsts)
            record.output_tokens = sum(choice.tokens for choice in self._choices.values())
            self._metrics.count_generation(record, self._gaps)

    def _usage(self) -> Json:
        record = self._request.record
        return {
            "prompt_tokens": record.input_tokens,
            "completion_tokens": record.output_tokens,
            "total_tokens": record.input_tokens + record.output_tokens,
            "prompt_tokens_details": {"cached_tokens": record.cached_tokens},
        }
