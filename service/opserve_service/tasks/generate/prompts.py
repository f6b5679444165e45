"""From a chat, a text or token ids to a prompt that the model can take."""

import sys
from typing import NamedTuple

import numpy as np

from opserve.errors import Invalid
from opserve.wire import Array

from ...scheduler import RequestContext, Steps
from ..chats import Chats, Phase
from ..chats.chat import Chat
from ..model import TextModel

_CHARS_A_TOKEN = 64  # far more than any text has, unless it is made of long runs of one character
_ALWAYS_RENDERED_CHARS = 1 << 20
_TOKENS_COUNTED_PAST_THE_END = 1 << 16  # so that a refusal can usually say how long the prompt is


class PastTheWindow(Invalid):
    """The caller should shorten the conversation. LangChain knows that by the words "exceeds the context window"."""


class Prompt(NamedTuple):
    tokens: list[int]
    start: Phase
    """Where its reply begins, as in reasoning that the template has opened."""


async def read_prompt(
    context: RequestContext, model: TextModel, given: Chat | str | list[int], where: str, logits: int
) -> list[int]:
    return (await prompt_for(context, model, given, where, logits)).tokens


async def prompt_for(
    context: RequestContext, model: TextModel, given: Chat | str | list[int], where: str, logits: int
) -> Prompt:
    start, window = Phase.CONTENT, model.text.max_tokens
    enough = window + _TOKENS_COUNTED_PAST_THE_END
    if isinstance(given, list):
        tokens, is_counted = given, True
    else:
        if isinstance(given, str):
            ids = await context.offload_steps(_framed(model, given, enough))
        else:
            ids, start = await _rendered(context, model, given, where, enough)
        tokens, is_counted = ids[:enough].tolist(), len(ids) < enough
    if not tokens:
        raise Invalid(f"{where} has no tokens, and the model needs one to start from", where)
    if len(tokens) >= window:
        raise _overflow(f"the prompt has {'' if is_counted else 'at least '}{len(tokens)} tokens", window, where)
    for token in tokens:
        if type(token) is not int or not 0 <= token < logits:
            raise Invalid(f"{where} holds {token!r:.40}, but a token id is a whole number below {logits}", where)
    return Prompt(tokens, start)


async def chat_tokens(context: RequestContext, model: TextModel, chat: Chat, where: str) -> list[int]:
    """A chat's whole prompt, even if the model has no room for it."""
    tokens: list[int] = (await _rendered(context, model, chat, where, sys.maxsize))[0].tolist()
    return tokens


def _framed(model: TextModel, text: str, enough: int) -> Steps[Array]:
    [ids] = yield from model.tokenizer.encode([text], enough)
    return np.asarray(model.tokenizer.single.fill(ids)[0])


async def chats_of(context: RequestContext, model: TextModel) -> Chats:
    """The first call probes the template."""
    if model.template is None or model.decoding is None:
        raise Invalid(f'"{model.name}" has no chat template: send its prompt to /v1/completions', "model")
    if model.decoding.chats is None:
        async with context.holding(model.template.turn):
            model.decoding.chats = model.decoding.chats or await context.offload(Chats, model.template, model.text)
    return model.decoding.chats


async def _rendered(
    context: RequestContext, model: TextModel, chat: Chat, where: str, enough: int
) -> tuple[Array, Phase]:
    chats, window = await chats_of(context, model), model.text.max_tokens

    def render() -> Steps[tuple[Array, Phase]]:
        if (chars := chat.characters()) > max(_CHARS_A_TOKEN * window, _ALWAYS_RENDERED_CHARS):
            raise _overflow(f"the messages have {chars} characters", window, where)
        return (yield from chats.prompt(chat, where, enough))

    assert model.template
    async with context.holding(model.template.turn):
        return await context.offload_steps(render())


def _overflow(found: str, window: int, where: str) -> PastTheWindow:
    return PastTheWindow(f"{found}, which with a reply exceeds the context window of {window} tokens", where)
