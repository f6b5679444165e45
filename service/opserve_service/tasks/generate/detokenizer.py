"""Tokens to text as they come: whole characters only, and nothing of a stop string."""

import codecs

from ..vocabulary import Vocabulary
from .stops import StopStrings


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, stops: StopStrings, starts_text: bool) -> None:
        """Tokens that go on from a prompt are not those that start a text."""
        self._vocabulary, self._stops = vocabulary, stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = starts_text and vocabulary.drops_first_space
        self._state, self._held = 0, ""
        self.length = 0
        """The characters that the tokens so far spell, held or not."""
        self.has_stopped = False

    def add(self, token: int) -> str:
        """The text that is now certain."""
        text = self._utf8.decode(self._vocabulary[token])
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        self.length += len(text)
        return self._watch(text + self._stops.symbols.get(token, "")) if self._stops else text

    def end(self) -> str:
        """What is left once no token follows."""
        if self.has_stopped:
            return ""
        text = self._watch(self._utf8.decode(b"", final=True))
        return text if self.has_stopped else text + self._stops.without_symbols(self._held)

    def _watch(self, new: str) -> str:
        text = self._held + new
        self._state, undecided, self.has_stopped = self._stops.read(self._state, new)
        certain = len(text) - undecided
        self._held = text[certain:]
        return self._stops.without_symbols(text[:certain])
