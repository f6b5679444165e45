"""Tokens to text as they come, in whole characters."""

import codecs
from collections.abc import Mapping

from ..vocabulary import Vocabulary
from .stops import FIRST_FREE_SYMBOL


class Alphabet:
    """The characters that stand for tokens while a reply is read."""

    def __init__(self, vocabulary: Vocabulary, stops: Mapping[int, str], markers: Mapping[int, str]) -> None:
        """Those of `stops` are in no text. Those of `markers` may be, so they are escaped there."""
        self.vocabulary, self.stops, self.markers = vocabulary, stops, markers
        self.escapes = {ord(symbol): chr(FIRST_FREE_SYMBOL + ord(symbol)) for symbol in markers.values()}
        self.meanings = {ord(escape): chr(symbol) for symbol, escape in self.escapes.items()}
        """For `str.translate`: what a text says once its markers have been looked for."""
        for token, symbol in markers.items():
            self.meanings[ord(symbol)] = vocabulary[token].decode() + stops.get(token, "")


class Detokenizer:
    def __init__(self, alphabet: Alphabet, starts_text: bool) -> None:
        """Tokens that go on from a prompt are not those that start a text."""
        self.alphabet, self._vocabulary = alphabet, alphabet.vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = starts_text and self._vocabulary.drops_first_space
        self.length = 0
        """The characters that the tokens so far spell."""

    def add(self, token: int) -> str:
        if marker := self.alphabet.markers.get(token):
            rest = self.end()
            self.length += len(rest) + len(self._vocabulary[token].decode())
            return rest + marker
        text = self._utf8.decode(self._vocabulary[token])
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        self.length += len(text)
        return text.translate(self.alphabet.escapes) + self.alphabet.stops.get(token, "")

    def end(self) -> str:
        """What is left of a character that no token completes."""
        return self._utf8.decode(b"", final=True)
