"""The prompts of all the questions. The input is rendered and tokenized apart from them, however many they are."""

from collections.abc import Sequence
from typing import NamedTuple

from opserve.context import current_context
from opserve.errors import Invalid, TooLarge

from ...scheduler import RequestContext, Steps
from ..generate import Chat, read_prompt
from ..model import TextModel
from ..tokenizer import in_groups
from .forks import Fork, forks, shared_length
from .questions import Question, asking

_STAND_IN = "xyzzy"  # for a question, to see what the template writes around one
_BYTES_A_TOKEN, _BYTES_AN_ANSWER = 48, 512


class Asked(NamedTuple):
    """One question."""

    tokens: list[int]
    """Those after the input's, up to where the answer starts."""
    forks: list[Fork]
    answers: int
    length: int
    """Its tokens, with each of its answers' that the model reads, once."""


async def read_prompts(
    context: RequestContext, model: TextModel, chat: Chat, questions: Sequence[Question], logits: int
) -> tuple[list[int], list[Asked]]:
    """The tokens that all the prompts start with, and the rest."""
    prompt = await read_prompt(context, model, asking(chat, _STAND_IN), "input", logits)
    [stand_in] = await context.offload_steps(_after_a_colon(model, [_STAND_IN]))
    # Only the template's own text follows it, so its last place is the right one whatever the input says.
    start = next((at for at in reversed(range(len(prompt))) if prompt[at : at + len(stand_in)] == stand_in), None)
    if start is None:
        raise Invalid(f'the chat template of "{model.name}" leaves out what the user says', "model")
    after = prompt[start + len(stand_in) :]
    return prompt[:start], await context.offload_steps(_asked(model, questions, start, after, logits))


def _asked(
    model: TextModel, questions: Sequence[Question], start: int, after: list[int], logits: int
) -> Steps[list[Asked]]:
    asked, total, most = [], start, model.settings.max_request_tokens
    for index, question in enumerate(questions):
        where = f"questions[{index}]"
        tokens = (yield from _after_a_colon(model, [question.text]))[0] + after
        room = model.max_tokens - start - len(tokens)
        answers = (yield from _after_a_colon(model, question.answers)) if room >= 0 else [[]]
        if max(map(len, answers)) > room:
            window = f"the context window of {model.max_tokens} tokens"
            raise Invalid(f"the input with {where} and its answer exceeds {window}", where)
        if max(map(max, [tokens, *filter(None, answers)])) >= logits:
            raise Invalid(f"{where} holds a token that the model's tokenizer has, but not the model", where)
        count = len(tokens) + sum(map(len, answers))
        if (total := total + count) > most:
            raise TooLarge(f"the questions have over {most:,} tokens, the limit (--max-request-tokens)", "questions")
        current_context().reserve(_BYTES_A_TOKEN * count + _BYTES_AN_ANSWER * len(answers))
        tree = list(forks(answers, where))
        asked.append(Asked(tokens, tree, len(answers), len(tokens) + _distinct_tokens(tree)))
    return asked


def _after_a_colon(model: TextModel, texts: list[str]) -> Steps[list[list[int]]]:
    """The tokens of each after a space, in the middle of a text. A tokenizer may mark the start of one."""
    assert model.template
    found: list[list[int]] = []
    texts = ["a:", *(f"a: {text}" for text in texts)]
    for group in in_groups(list(map(len, texts))):
        found += yield from model.template.plain(texts[group.start : group.stop], 2 * model.max_tokens)
    return [tokens[len(found[0]) :] for tokens in found[1:]]


def _distinct_tokens(tree: list[Fork]) -> int:
    stems = sorted(fork.path[: fork.depth] for fork in tree)
    return sum(len(stem) - shared_length([before, stem]) for before, stem in zip([[], *stems], stems, strict=False))
