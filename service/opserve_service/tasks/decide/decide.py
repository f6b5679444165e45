"""The task itself. Each fork is a prompt whose last logits are read, and the prefix cache holds what forks share."""

from collections.abc import Hashable, Sequence
from contextlib import aclosing

import numpy as np

from ...scheduler import RequestContext, generation
from ..generate import Chat, Usage, scope_digest
from ..model import TextModel
from .forks import Reader
from .prompts import read_prompts
from .questions import Question

_AT_ONCE = 64  # prompts, which is enough to fill the generator's steps
_BYTES_A_TOKEN = 32  # of a sequence, with the names of its pages


async def decide(
    context: RequestContext,
    model: TextModel,
    chat: Chat,
    questions: Sequence[Question],
    caller: Hashable = None,
    cache_scope: Sequence[object] = (),
) -> tuple[list[list[float]], Usage]:
    """For each question, how likely the model is to give each of its answers if it may give no other."""
    decoding = model.decoding  # whose caches last as long as it does, whatever is released meanwhile
    assert decoding
    generator, paged = decoding.least_busy()
    logits, timings, scope = paged.decoder.vocabulary, context.timings, scope_digest(cache_scope)
    with timings.preparing():
        shared, asked = await read_prompts(context, model, chat, questions, logits)
    longest = len(shared) + max(each.length for each in asked)
    context.reserve(
        _BYTES_A_TOKEN * min(longest, model.max_tokens) * min(_AT_ONCE, sum(len(each.forks) for each in asked))
    )
    cached: list[int] = []

    async def read(prompts: Sequence[tuple[list[int], list[int]]]) -> list[list[float]]:
        """After the input and each prompt, the log-probabilities of the tokens that come with it."""
        readers = [Reader(logits, wanted) for _, wanted in prompts]
        sequences = [
            generation.Sequence(shared + tokens, 1, reader, frozenset(), None)
            for (tokens, _), reader in zip(prompts, readers, strict=True)
        ]
        compute, queue = timings.compute, timings.queue
        async with aclosing(
            generator.run(context, generation.Generation(paged, caller, scope, sequences, False))
        ) as run:
            async for _ in run:
                pass
        timings.compute, timings.queue = compute + timings.compute, queue + timings.queue
        cached.append(sequences[0].cached_tokens)
        return [reader.logprobs for reader in readers]

    # Whatever prompts share is computed before they start, or each would take pages for it and compute it too.
    if len(asked) > 1:
        await read([([], [])])
    probabilities = [np.ones(each.answers) for each in asked]
    for start in range(0, len(asked), _AT_ONCE):
        indices = range(len(asked))[start : start + _AT_ONCE]
        firsts = [(index, asked[index].forks[0]) for index in indices]
        others = [(index, fork) for index in indices for fork in asked[index].forks[1:]]
        for wave in (firsts, *(others[at : at + _AT_ONCE] for at in range(0, len(others), _AT_ONCE))):
            found = await read(
                [(asked[index].tokens + fork.path[: fork.depth], [*fork.branches]) for index, fork in wave]
            )
            for (index, fork), logprobs in zip(wave, found, strict=True):
                fork.share_out(logprobs, probabilities[index])
    timings.input_tokens, timings.cached_tokens = len(shared) + sum(each.length for each in asked), cached[0]
    return [each.tolist() for each in probabilities], Usage(timings.input_tokens, timings.cached_tokens, 0, 0)
