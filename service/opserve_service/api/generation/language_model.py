"""What generating needs beside a version's graph. It is made on first use, and lasts as long as the version."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from opserve.context import checkpoint, reserving
from opserve.errors import Invalid

from ...scheduler import RequestContext
from ...store import TextModel
from ...tasks.grammars import Grammar, Grammars
from .detokenizing import Vocabulary
from .schemas import ChatCall
from .templates import ChatTemplate

_CHARS_A_TOKEN = 16  # more than any text has, unless it is made of long runs of one character
_ALWAYS_COUNTED_CHARS = 1 << 18
_CHARS_A_MESSAGE = 64  # what a template may put around each
_TOKENIZING_BYTES = 200  # for each byte of a text


class LanguageModel:
    def __init__(self, model: TextModel) -> None:
        """It must not keep the model alive."""
        self._name, self._config, self._tokenizer = model.name, model.text, model.tokenizer
        self.vocabulary = Vocabulary(model.tokenizer)
        # A slow template then holds up only the chats of its own model.
        self._thread = ThreadPoolExecutor(1, "opserve-template")
        self._template = ChatTemplate(model.text.chat_template or "")
        self._grammars: Grammars | None = None
        self._plausible_chars = max(_CHARS_A_TOKEN * model.text.max_tokens, _ALWAYS_COUNTED_CHARS)
        weakref.finalize(self, self._template.close).atexit = False

    async def render(self, context: RequestContext, body: ChatCall) -> str:
        if not self._config.chat_template:
            raise Invalid(f'"{self._name}" has no chat template: send its prompt to /v1/completions', "model")
        return await context.offload(self._render, body, threads=self._thread)

    def _render(self, body: ChatCall) -> str:
        messages = [message.for_template() for message in body.messages]
        chars = sum(len(text) for message in messages for text in message.values())
        chars += sum(len(f"{name}{value}") for name, value in body.chat_template_kwargs.items())
        if chars > 4 * self._plausible_chars:
            limit = f"the model's context is {self._config.max_tokens} tokens"
            raise Invalid(f"the messages have {chars} characters, but {limit}", "messages")
        defaults = {"tools": None, "documents": None, "add_generation_prompt": True, **self._config.special_tokens}
        variables = {**defaults, **body.chat_template_kwargs, "messages": messages}
        return self._template.render(variables, chars + _CHARS_A_MESSAGE * len(messages))

    def tokenize(self, text: str, where: str, add_special_tokens: bool) -> list[int]:
        """A text that is far too long is refused as soon as a part of it is."""
        limit, chars = self._config.max_tokens, self._plausible_chars
        while True:
            checkpoint()
            part = text[:chars]
            with reserving(_TOKENIZING_BYTES * len(part.encode())):
                # Of the tokenizer's methods, only those for batches release the GIL.
                (encoding,) = self._tokenizer.encode_batch_fast([part], add_special_tokens=add_special_tokens)
            if chars >= len(text):
                return list(encoding.ids)
            if len(encoding) > 2 * limit:
                found = f"{len(encoding)} tokens in its first {chars} characters"
                raise Invalid(f"the prompt has {found}, but the model's context is {limit} tokens", where)
            chars *= 2

    async def constraint(self, context: RequestContext, schema: dict[str, Any], logits: int) -> Grammar:
        if self._grammars is None:
            arguments = self._config.tokenizer, logits, self._config.eos_token_ids
            self._grammars = await context.offload(Grammars, *arguments, threads=self._thread)
        return await context.offload(self._grammars.compile, schema)


_LOADED = weakref.WeakKeyDictionary[TextModel, LanguageModel]()


def language_model(model: TextModel) -> LanguageModel:
    if model not in _LOADED:
        _LOADED[model] = LanguageModel(model)
    return _LOADED[model]
