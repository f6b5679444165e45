"""What each token spells."""

import re

from tokenizers import Tokenizer, decoders

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>").fullmatch
# Byte-level tokenizers write a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = dict(enumerate(sorted(set(range(0x100)).difference(_PRINTABLE)), 0x100))


class Vocabulary(dict[int, bytes]):
    """By token, the bytes that it adds to a text. Each is worked out when it is first needed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        added = tokenizer.get_added_tokens_decoder()
        self.special: dict[int, str] = {token: entry.content for token, entry in added.items() if entry.special}
        super().__init__(dict.fromkeys(self.special, b""))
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
            return self.special.get(token) or self[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self[token])
