"""A model's chat template, which is somebody else's program and so runs in a sandbox."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from opserve.context import reserving
from opserve.errors import Invalid
from opserve.text import TextConfig
from opserve.wire import Array

from ...scheduler import Steps
from ..sandbox import Refused, Sandbox
from ..tokenizer import Tokenizer
from .controls import Controls, Rendering

# A template may write twice what it is given, and this much more in all and for each message.
_SPARE_CHARS, _SPARE_CHARS_A_MESSAGE = 1 << 18, 128
_BYTES_A_CHAR = 64  # in all the copies that go to the sandbox and come back, escaped as JSON


def template_sandbox(seconds: float = 2) -> Sandbox:
    """All the models of a process share one."""
    return Sandbox(Path(__file__).with_name("program.py"), seconds, 512 << 20)


class ChatTemplate:
    def __init__(self, config: TextConfig, tokenizer: Tokenizer, sandbox: Sandbox) -> None:
        self._source, self._tokenizer, self._sandbox = config.chat_template or "", tokenizer, sandbox
        self._own = {"tools": None, "documents": None, "add_generation_prompt": True, **config.special_tokens}
        self.turn = asyncio.Lock()
        """Held while a chat is rendered, so that a slow template holds up only the chats of its own model."""

    @cached_property
    def controls(self) -> Controls:
        return Controls(self._tokenizer, self._source)

    def prompt(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], enough: int) -> Steps[Array]:
        """The tokens of just these messages. The name of a control token in them or in the variables is text."""
        return (yield from self.controls.encode(self.render({**variables, "messages": messages}), enough))

    def plain(self, texts: Sequence[str], enough: int) -> Steps[list[list[int]]]:
        """The tokens of a caller's texts, each by itself."""
        return [ids.tolist() for ids in (yield from self.controls.plain(texts, enough))]

    def render(self, given: dict[str, Any], where: str = "messages") -> Rendering:
        try:
            chars = len(json.dumps(given, ensure_ascii=False))
            most = 2 * chars + _SPARE_CHARS + _SPARE_CHARS_A_MESSAGE * len(given["messages"])
            with reserving(_BYTES_A_CHAR * chars):
                text, masked, originals = self._sandbox.ask(
                    self._source, self._own, given, self.controls.telltales, most
                )
        except (Refused, RecursionError) as reason:
            raise Invalid(f"the model's chat template failed: {reason}", where) from None
        return Rendering(text, text if masked is None else masked, originals)
