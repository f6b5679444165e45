"""The task itself: read the prompts, run their sequences, and tell their tokens as text."""

import asyncio
from array import array
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ...scheduler import RequestContext, Steps
from ...scheduler.generation import Generation, Generator, Sequence
from ..chats.chat import Chat
from ..model import TextModel
from .choices import Choice
from .events import Event, Usage
from .prompts import Prompt, chats_of, prompt_for
from .replies import Replies
from .request import GenerationRequest, scope_digest
from .sequences import sequences_for

_SECONDS_TO_REPLY = 10  # for a text that the server's own time limit has ended


async def generate(
    context: RequestContext, model: TextModel, request: GenerationRequest
) -> AsyncGenerator[list[Event], None]:
    """The events, as many at a time as have come. A bad request raises before the first. Closing it stops the work."""
    decoding = model.decoding  # whose caches last as long as it does, whatever is released meanwhile
    assert decoding
    generator, paged = decoding.least_busy()
    logits = paged.decoder.vocabulary

    def prepare(prompts: list[Prompt]) -> Steps[dict[Sequence, tuple[Choice, Replies]]]:
        choices: dict[Sequence, tuple[Choice, Replies]] = {}
        alike = Replies(model, request, chats, logits)
        for given, prompt in zip(request.prompts.values(), prompts, strict=True):
            replies = (yield from alike.to_chat(given, prompt.start)) if isinstance(given, Chat) else alike
            for sequence in sequences_for(model, request, prompt.tokens, logits, replies.constraint):
                choices[sequence] = replies.choice(len(choices)), replies
        return choices

    def count() -> None:
        firsts = [first for first in generation.sequences[:: request.n] if choices[first][0].tokens]
        timings.input_tokens = sum(first.prompt_length for first in firsts)
        timings.cached_tokens = sum(first.cached_tokens for first in firsts)
        timings.output_tokens = sum(choice.tokens for choice, _ in choices.values())

    timings = context.timings
    with timings.preparing():
        prompts = [await prompt_for(context, model, given, where, logits) for where, given in request.prompts.items()]
        needs_markers = request.schema is not None or any(isinstance(each, Chat) for each in request.prompts.values())
        chats = await chats_of(context, model) if model.template and needs_markers else None
        choices = await context.offload_steps(prepare(prompts))
    is_watched = request.is_streamed or bool(request.stop or model.text.stop)
    generation = Generation(paged, request.caller, scope_digest(request.cache_scope), list(choices), is_watched)

    try:
        is_open_ended = request.max_tokens is None and not context.has_own_deadline
        async with aclosing(_events(context, generator, generation, choices, is_open_ended)) as events:
            async for some in events:
                if not timings.input_tokens:  # a dialect may open its stream with the prompt's counts
                    count()
                yield some
    finally:
        count()
    reasoning_tokens = sum(choice.reasoning_tokens for choice, _ in choices.values())
    yield [Usage(timings.input_tokens, timings.cached_tokens, timings.output_tokens, reasoning_tokens)]


async def _events(
    context: RequestContext,
    generator: Generator,
    generation: Generation,
    choices: dict[Sequence, tuple[Choice, Replies]],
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
                    choice, replies = choices[token.sequence]
                    if choice.finish:  # it has met a stop string since
                        continue
                    if choice.tokens:
                        gaps.append(token.time - choice.last_token_time)
                    timings.first_token = timings.first_token or token.time - context.arrived
                    checked = len(choice.calls)
                    events.append(choice.add(token))
                    if choice.finish:
                        generator.stop(token.sequence)
                    for call in choice.calls[checked:]:  # before its last brace is told
                        await context.offload(replies.check_call, call)
                    if choice.finish == "stop" and choice.content is not None:
                        await context.offload(replies.check_content, choice.content)
                if events:
                    yield events
    finally:
        if timer:
            timer.cancel()
    if not timings.first_token:
        raise too_late
    if cut := [choice.cut() for choice, _ in choices.values() if not choice.finish]:
        yield [*cut]
