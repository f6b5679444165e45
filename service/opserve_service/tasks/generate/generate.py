"""The task itself: read the prompts, run their sequences, and tell their tokens as text."""

import asyncio
from array import array
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ...scheduler import RequestContext
from ...scheduler.generation import Generation, Generator, Sequence
from ..grammars import Grammar
from ..model import TextModel
from .choices import Choice
from .detokenizer import Detokenizer
from .events import Event, Usage
from .prompts import read_prompt
from .request import Chat, GenerationRequest
from .sequences import sequences_for
from .stops import StopStrings

_SECONDS_TO_REPLY = 10  # for a text that the server's own time limit has ended


async def generate(
    context: RequestContext, model: TextModel, request: GenerationRequest
) -> AsyncGenerator[list[Event], None]:
    """The events, as many at a time as have come. A bad request raises before the first. Closing it stops the work."""
    decoding = model.decoding  # whose caches last as long as it does, whatever is released meanwhile
    assert decoding
    generator, paged = decoding.least_busy()
    logits = paged.decoder.vocabulary

    def prepare(prompts: list[list[int]]) -> tuple[Grammar | None, dict[Sequence, Choice]]:
        grammar = None if request.schema is None else decoding.grammars(logits).compile(request.schema)
        vocabulary, choices = model.tokenizer.vocabulary, dict[Sequence, Choice]()
        stops = StopStrings([*request.stop, *(() if grammar else model.text.stop)], vocabulary.special)
        for given, prompt in zip(request.prompts.values(), prompts, strict=True):
            for sequence in sequences_for(model, request, prompt, logits, grammar):
                detokenizer = Detokenizer(vocabulary, stops, starts_text=isinstance(given, Chat))
                choices[sequence] = Choice(len(choices), detokenizer, keeps_text=grammar is not None)
        return grammar, choices

    with context.timings.preparing():
        prompts = [await read_prompt(context, model, given, where, logits) for where, given in request.prompts.items()]
        grammar, choices = await context.offload(prepare, prompts)
    is_watched = request.is_streamed or bool(request.stop or model.text.stop)
    generation = Generation(paged, request.caller, request.scope_digest, list(choices), is_watched)

    timings = context.timings
    try:
        is_open_ended = request.max_tokens is None and not context.has_own_deadline
        async with aclosing(_events(context, generator, generation, choices, grammar, is_open_ended)) as events:
            async for some in events:
                yield some
    finally:
        firsts = [first for first in generation.sequences[:: request.n] if choices[first].tokens]
        timings.input_tokens = sum(first.prompt_length for first in firsts)
        timings.cached_tokens = sum(first.cached_tokens for first in firsts)
        timings.output_tokens = sum(choice.tokens for choice in choices.values())
    yield [Usage(timings.input_tokens, timings.cached_tokens, timings.output_tokens, 0)]


async def _events(
    context: RequestContext,
    generator: Generator,
    generation: Generation,
    choices: dict[Sequence, Choice],
    grammar: Grammar | None,
    is_open_ended: bool,
) -> AsyncGenerator[list[Event], None]:
    """A request that has set no limit of its own ends at the server's, and keeps its text."""
    timings, too_late, timer = context.timings, context.past_deadline(), None
    timings.token_gaps = gaps = array("d")
    if is_open_ended:
        timer = asyncio.get_running_loop().call_later(context.seconds_left, generator.end, generation)
        context.timeout += _SECONDS_TO_REPLY
    try:
        async with aclosing(generator.run(context, generation)) as output:
            async for tokens in output:
                events: list[Event] = []
                for token in tokens:
                    if (choice := choices[token.sequence]).finish:  # it has met a stop string since
                        continue
                    if choice.tokens:
                        gaps.append(token.time - choice.last_token_time)
                    timings.first_token = timings.first_token or token.time - context.arrived
                    events.append(choice.add(token))
                    if choice.finish:
                        generator.stop(token.sequence)
                    if choice.finish == "stop" and grammar:
                        await context.offload(grammar.check, "".join(choice.pieces or ()))
                if events:
                    yield events
    finally:
        if timer:
            timer.cancel()
    if not timings.first_token:
        raise too_late
    if cut := [choice.cut() for choice in choices.values() if not choice.finish]:
        yield [*cut]
