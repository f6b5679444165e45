"""Tokens to text as they come: whole characters only, and nothing of a stop string."""

import codecs
import re
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>").fullmatch
# Byte-level tokenizers write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = dict(enumerate(sorted(set(range(0x100)).difference(_PRINTABLE)), 0x100))


class Vocabulary(dict[int, bytes]):
    """By token, the bytes that it adds to a text. Each is worked out when it is first needed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self._special: dict[int, str] = {token: entry.content for token, entry in added.items() if entry.special}
        super().__init__(dict.fromkeys(self._special, b""))
        self._tokenizer, self._decoder = tokenizer, tokenizer.decoder or decoders.Fuse()
        self.drops_first_space: bool = self._decoder.decode(["▁a"]) == "a"
        """SentencePiece puts a space before a text's first word, which is no part of the text."""

    def __missing__(self, token: int) -> bytes:
        piece: str = self._tokenizer.id_to_token(token) or ""  # a model may have more logits than tokens
        text: str = self._decoder.decode(["a", piece])[1:]  # as it reads in the middle of a text
        if "\ufffd" not in text or "\ufffd" in piece:
            self[token] = text.encode()
        elif byte := _BYTE_TOKEN(piece):
            self[token] = bytes.fromhex(byte[1])
        else:
            self[token] = piece.translate(_BYTE_OF_LETTER).encode("latin-1")
        return self[token]

    def name(self, token: int) -> str:
        """For a list of log-probabilities. Part of a character is written as OpenAI does, such as `bytes:\\xe2`."""
        try:
            return self._special.get(token) or self[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token])


class Detokenizer:
    def __init__(self, vocabulary: Vocabulary, stops: Sequence[str], starts_text: bool) -> None:
        """Tokens that go on from a prompt are not those that start a text."""
        self._vocabulary, self._stops = vocabulary, [stop for stop in stops if stop]
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = starts_text and vocabulary.drops_first_space
        self._held = ""
        self.length = 0
        """The characters that the tokens so far spell, held or not."""
        self.has_stopped = False

    def add(self, token: int, is_last: bool) -> str:
        """The text that is now certain."""
        text = self._utf8.decode(self._vocabulary[token], is_last)
        if self._drops_space and text:
            text, self._drops_space = text.removeprefix(" "), False
        self.length += len(text)
        if not self._stops:
            return text
        text = self._held + text
        if starts := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.has_stopped = True
            return text[: min(starts)]
        certain = len(text) if is_last else min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[certain:]
        return text[:certain]


def _possible_start(text: str, stop: str) -> int:
    """The first place from which the rest of the text begins the stop string."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
