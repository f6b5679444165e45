"""The task itself. Each fork is a prompt whose last logits are read, and the prefix cache holds what forks share."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import aclosing

import numpy as np

from ...scheduler import RequestContext, generation
from ..generate import Chat, Usage, scope_digest
from ..model import TextModel
from .forks import Fork, Reader
from .prompts import Asked, read_prompts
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
    longest = min(len(shared) + max(each.length for each in asked), model.max_tokens)
    context.reserve(_BYTES_A_TOKEN * longest * min(_AT_ONCE, sum(len(each.forks) for each in asked)))

    async def read(prompts: list[list[int]], readers: list[Reader]) -> None:
        """Each prompt follows the input."""
        pairs = zip(prompts, readers, strict=True)
        sequences = [generation.Sequence(shared + tokens, 1, reader, frozenset(), None) for tokens, reader in pairs]
        wave = generation.Generation(paged, caller, scope, sequences, is_watched=False)
        compute, queue = timings.compute, timings.queue
        async with aclosing(generator.run(context, wave)) as output:
            async for first, *_ in output:
                if not timings.first_token:
                    timings.first_token = first.time - context.arrived
                    timings.cached_tokens = first.sequence.cached_tokens
        timings.compute, timings.queue = compute + timings.compute, queue + timings.queue

    if len(asked) > 1:
        await read([[]], [Reader(logits, [])])
    probabilities = [np.ones(each.answers) for each in asked]
    for wave in _waves(asked):
        readers = [Reader(logits, list(fork.branches)) for _, fork in wave]
        await read([asked[index].tokens + fork.path[: fork.depth] for index, fork in wave], readers)
        for (index, fork), reader in zip(wave, readers, strict=True):
            fork.share_out(reader.logprobs, probabilities[index])
    timings.input_tokens = len(shared) + sum(each.length for each in asked)
    return [each.tolist() for each in probabilities], Usage(timings.input_tokens, timings.cached_tokens, 0, 0)


def _waves(asked: list[Asked]) -> Iterator[list[tuple[int, Fork]]]:
    """The forks, each with its question's index, in the groups that are computed together.

    Prompts that start together would each take pages for what they share, and compute it. So the input goes before all
    of these, and a question's first fork before its others.
    """
    for start in range(0, len(asked), _AT_ONCE):
        indices = range(len(asked))[start : start + _AT_ONCE]
        yield [(index, asked[index].forks[0]) for index in indices]
        others = [(index, fork) for index in indices for fork in asked[index].forks[1:]]
        yield from (others[at : at + _AT_ONCE] for at in range(0, len(others), _AT_ONCE))
