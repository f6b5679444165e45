"""Control tokens, which only a template may write: the special ones, and the markers of tools and reasoning.

A template is also rendered with stand-ins for the brackets in the caller's text, so whatever names that rendering
holds are the template's own. If the prompt's control tokens are not just those, it is tokenized again, by a
tokenizer that knows them only under secret names.
"""

import re
import secrets
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import tokenizers

from opserve.wire import Array

from ...scheduler import Steps
from ..tokenizer import Tokenizer

_BRACKETED = re.compile(r"<.+>|\[.+\]").fullmatch
# Tokenizers often flag no such marker as special. Others of their added tokens, such as <table>, are ordinary text.
_MARKER = re.compile(r"[|\uff5c]|tool|function|think|thought|reason|channel|turn", re.IGNORECASE).search


class Rendering(NamedTuple):
    text: str
    masked: str
    """With stand-ins in the caller's text."""
    originals: dict[str, str]
    """What each of them stands for."""

    def changed(self, change: Callable[[str], str]) -> "Rendering":
        return Rendering(change(self.text), change(self.masked), self.originals)


class Controls:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer, self._added = tokenizer, tokenizer.library.get_added_tokens_decoder()
        self.ids = {token.content: number for number, token in self._added.items() if _is_control(token, template)}
        self._numbers = np.array(list(self.ids.values()), np.int32)
        self._names = re.compile("|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)")
        self._secret = secrets.token_hex(16)
        brackets = {end for name in self.ids for end in (name[0], name[-1]) if not (end.isalnum() or end.isspace())}
        self.telltales = sorted(brackets) + [name for name in self.ids if brackets.isdisjoint(name)]
        """Every name holds one of these."""

    def encode(self, rendering: Rendering, enough: int) -> Steps[Array]:
        [ids] = yield from self._tokenizer.encode([rendering.text], enough)
        found, written = ids[np.isin(ids, self._numbers)].tolist(), self._names.findall(rendering.masked)
        if found == list(map(self.ids.get, written)):
            return ids
        text = self._names.sub(lambda name: self._secret_name(self.ids[name[0]]), rendering.masked)
        return (yield from self._encode_guarded(text.translate(str.maketrans(rendering.originals)), enough))

    def plain(self, texts: Sequence[str], enough: int) -> Steps[list[Array]]:
        """With no control token."""
        encoded = yield from self._tokenizer.encode(texts, enough)
        for index, ids in enumerate(encoded):
            if np.isin(ids, self._numbers).any():
                encoded[index] = yield from self._encode_guarded(texts[index], enough)
        return encoded

    def _encode_guarded(self, text: str, enough: int) -> Steps[Array]:
        guarded, true_ids = self._guarded
        [ids] = yield from guarded.encode([text], enough)
        # A vocabulary may have a name as a piece too, as SentencePiece's has </s>.
        pieces = {number: self._added[number].content for number in np.intersect1d(ids, self._numbers).tolist()}
        spellings = {number: self._spelled(name) for number, name in pieces.items() if name in text} | true_ids
        return np.array([token for number in ids.tolist() for token in spellings.get(number, [number])], np.int32)

    def _secret_name(self, number: int) -> str:
        return f"{self._secret}{number}_"

    def _spelled(self, name: str) -> list[int]:
        return [token.id for letter in name for token in self._tokenizer.library.model.tokenize(letter)]

    @cached_property
    def _guarded(self) -> tuple[Tokenizer, dict[int, list[int]]]:
        """With the true id of each of its added tokens. It shares the vocabulary's memory."""
        library = self._tokenizer.library
        guarded, numbers = tokenizers.Tokenizer(library.model), {}
        for part in ("normalizer", "pre_tokenizer"):
            if (step := getattr(library, part)) is not None:
                setattr(guarded, part, step)
        renamed = []
        for number, token in self._added.items():
            if token.content in self.ids:
                name = self._secret_name(number)
                token = tokenizers.AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            renamed.append(token)
            numbers[token.content] = number
        guarded.add_tokens(renamed)
        added = guarded.get_added_tokens_decoder()
        return Tokenizer(guarded), {own: [numbers[token.content]] for own, token in added.items()}


def _is_control(token: tokenizers.AddedToken, template: str) -> bool:
    name = token.content
    return bool(token.special or (_BRACKETED(name) and (_MARKER(name) or name in template)))
