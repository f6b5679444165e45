"""The words in which a model is asked, and in which it may answer."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..generate import Chat, Message


class Option(NamedTuple):
    value: str | bool
    description: str = ""


@dataclass(frozen=True)
class Question:
    instructions: str
    options: Sequence[Option] = ()
    """With none, its answers are yes and no."""

    @property
    def text(self) -> str:
        if not self.options:
            return f"{self.instructions}\nAnswer Yes or No.".strip()
        lines = (
            f"- {_spelled(value)}: {meaning}" if meaning else f"- {_spelled(value)}" for value, meaning in self.options
        )
        return "\n".join([self.instructions, "Answer with one of these options:", *lines]).strip()

    @property
    def answers(self) -> list[str]:
        """Small models choose far better among the values themselves than among letters that stand for them.

        The closing quote is left out, since it merges with whatever follows into one of many tokens.
        """
        return [_spelled(option.value).removesuffix('"') for option in self.options] or ["Yes", "No"]


def _spelled(value: str | bool) -> str:
    return json.dumps(value, ensure_ascii=False)


def asking(chat: Chat, question: str) -> Chat:
    """The chat up to where the answer starts. Both `question` and the answer follow a colon and a space."""
    *earlier, last = chat.messages
    if last.role == "user":  # many templates refuse two of a user's messages in a row
        asked = [replace(last, content=f"{last.content}\n\nQuestion: {question}")]
    else:
        asked = [last, Message("user", f"Question: {question}")]
    messages = [*earlier, *asked, Message("assistant", "Answer:")]
    return replace(chat, messages=messages, continues=True, reasoning_effort="none")
