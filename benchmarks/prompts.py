"""What language models are given to read."""

import itertools
import tomllib
from pathlib import Path
from pydoc_data.topics import topics

from tokenizers import Tokenizer

_CHATS = tomllib.loads(Path(__file__).with_name("chats.toml").read_text())
FRESH: list[str] = _CHATS["fresh"]
COPYING = [f"{chat['ask']}\n\n{chat['text']}" for chat in _CHATS["copying"]]
PROSE_AND_CODE: list[str] = [chat["text"] for chat in _CHATS["copying"]]


class Passages:
    """Passages of Python's help. Each starts with a number of its own, so that no prefix cache has it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = tokenizer.encode(" ".join(" ".join(topics.values()).split())[:200_000]).ids
        self._numbers = itertools.count()

    def __call__(self, tokens: int) -> str:
        number = next(self._numbers)
        start, label = number * 997 % (len(self._ids) - tokens), f"{number:04}"[::-1] + "."
        return label + self._tokenizer.decode(self._ids[start : start + tokens - len(label)])
