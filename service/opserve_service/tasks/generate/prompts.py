"""From a chat, a text or token ids to a prompt that the model can take."""

import sys

import numpy as np

from opserve.errors import Invalid
from opserve.wire import Array

from ...scheduler import RequestContext, Steps
from ..model import TextModel
from .request import Chat

_CHARS_A_TOKEN = 64  # far more than any text has, unless it is made of long runs of one character
_ALWAYS_RENDERED_CHARS = 1 << 20
_TOKENS_COUNTED_PAST_THE_END = 1 << 16  # so that a refusal can usually say how long the prompt is


async def read_prompt(
    context: RequestContext, model: TextModel, given: Chat | str | list[int], where: str, logits: int
) -> list[int]:
    window = model.text.max_tokens
    enough = window + _TOKENS_COUNTED_PAST_THE_END
    if isinstance(given, list):
        tokens, is_counted = given, True
    else:
        if isinstance(given, str):
            ids = await context.offload_steps(_framed(model, given, enough))
        else:
            ids = await _rendered(context, model, given, where, enough)
        tokens, is_counted = ids[:enough].tolist(), len(ids) < enough
    if not tokens:
        raise Invalid(f"{where} has no tokens, and the model needs one to start from", where)
    if len(tokens) >= window:
        raise _overflow(f"the prompt has {'' if is_counted else 'at least '}{len(tokens)} tokens", window, where)
    for token in tokens:
        if type(token) is not int or not 0 <= token < logits:
            raise Invalid(f"{where} holds {token!r:.40}, but a token id is a whole number below {logits}", where)
    return tokens


async def chat_tokens(context: RequestContext, model: TextModel, chat: Chat, where: str) -> list[int]:
    """A chat's whole prompt, even if the model has no room for it."""
    tokens: list[int] = (await _rendered(context, model, chat, where, sys.maxsize)).tolist()
    return tokens


def _framed(model: TextModel, text: str, enough: int) -> Steps[Array]:
    [ids] = yield from model.tokenizer.encode([text], enough)
    return np.asarray(model.tokenizer.single.fill(ids)[0])


async def _rendered(context: RequestContext, model: TextModel, chat: Chat, where: str, enough: int) -> Array:
    if model.template is None:
        raise Invalid(f'"{model.name}" has no chat template: send its prompt to /v1/completions', "model")
    window = model.text.max_tokens
    messages = [
        {"role": message.role, "content": message.content} | ({"name": message.name} if message.name else {})
        for message in chat.messages
    ]
    chars = sum(len(str(value)) for fields in (*messages, chat.variables) for value in fields.values())
    if chars > max(_CHARS_A_TOKEN * window, _ALWAYS_RENDERED_CHARS):
        raise _overflow(f"the messages have {chars} characters", window, where)
    async with context.holding(model.template.turn):
        return await context.offload_steps(model.template.prompt(messages, chat.variables, enough))


def _overflow(found: str, window: int, where: str) -> Invalid:
    """LangChain knows this error by the words "exceeds the context window"."""
    return Invalid(f"{found}, which with a reply exceeds the context window of {window} tokens", where)
