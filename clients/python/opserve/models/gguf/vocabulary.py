"""A GGUF file's tokens: their texts, their types and their roles."""

from collections import Counter
from typing import Any

from gguf import TokenType

from ...errors import Invalid
from .file import Metadata

# The keys that give a role's token, less "_token_id", by transformers' name for the role.
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "pad": "padding",
    "sep": "seperator",
    "cls": "cls",
    "mask": "mask",
}
# A file keeps one of its model's end tokens, or few. These end a reply in every model in which they are special.
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|EOT|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)
# Gemma 4's special tokens that the converter marks as ordinary, so that llama.cpp will print them.
_SHOWN = "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>'
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN
# Building a tokenizer takes time and memory in proportion to these. Real ones have a quarter of each at most.
_MOST_TOKENS, _MOST_SQUARED_LENGTHS = 1 << 20, 1 << 27


class Vocabulary:
    def __init__(self, settings: Metadata, usual_ids: dict[str, int]) -> None:
        """`settings` has the keys under "tokenizer.ggml.". `usual_ids` are those of roles that it leaves unsaid."""
        self._settings, tokens = settings, settings.listed("tokens", str)
        if not 0 < len(tokens) <= _MOST_TOKENS or sum(len(token) ** 2 for token in tokens) > _MOST_SQUARED_LENGTHS:
            raise Invalid(f"{settings.quoted('tokens')} has no tokens, or far more or longer ones than a model has")
        self._count = len(tokens)
        self.types: list[int] = self.for_each("token_type", int) or [TokenType.NORMAL] * len(tokens)
        while self.types[1:] and self.types[-1] == TokenType.UNUSED:  # they fill the logits up, and spell nothing
            self.types.pop()
        self.tokens: list[str] = tokens[: len(self.types)]
        if len(set(self.tokens)) < len(self.tokens):
            [(twice, _)] = Counter(self.tokens).most_common(1)
            raise Invalid(f"{settings.quoted('tokens')} has {twice[:80]!r} more than once")
        stated = {role: index for role, key in _ROLES.items() if (index := self._id(key)) is not None}
        self.roles = {role: index for role, index in usual_ids.items() if index < len(self.tokens)} | stated

    def for_each(self, key: str, kind: type) -> list[Any]:
        """A list with an item for each token. Empty if there is none."""
        if key not in self._settings:
            return []
        if len(items := self._settings.listed(key, kind)) != self._count:
            raise Invalid(f"{self._settings.quoted(key)} has {len(items):,} items, for {self._count:,} tokens")
        return list(items)

    def added(self) -> dict[int, bool]:
        """The tokens that are found in a text before it is split, and whether each is special."""
        typed = enumerate(self.types)
        added = ((index, kind) for index, kind in typed if kind in (*_SPECIAL, TokenType.USER_DEFINED))
        return {index: kind in _SPECIAL or self.tokens[index] in _SHOWN for index, kind in added}

    def special_tokens(self) -> dict[str, str]:
        """A chat template's variables. Some files pad with an ordinary token, which must stay ordinary."""
        named = {role: x for role, x in self.roles.items() if role in ("bos", "eos") or self.types[x] in _SPECIAL}
        return {f"{role}_token": self.tokens[index] for role, index in named.items()}

    def end_tokens(self) -> list[int]:
        known = (index for index, is_special in self.added().items() if is_special and self.tokens[index] in _ENDS)
        stated = self.roles.get("eos"), self._id("eot"), self._id("eom")
        return [index for index in dict.fromkeys([*stated, *known]) if index is not None]

    def _id(self, role: str) -> int | None:
        index = self._settings.optional(key := f"{role}_token_id", int)
        if index in (None, -1, 2**32 - 1):  # converters' ways to write that there is none
            return None
        if index not in range(len(self.tokens)):
            raise Invalid(f"{self._settings.quoted(key)} is {index}, but the file has {len(self.tokens):,} tokens")
        return index
