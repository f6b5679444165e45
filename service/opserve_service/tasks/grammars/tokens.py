"""A model's tokens, as llguidance is to see them: each is the bytes that it adds to a reply."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TypeAlias

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray
from tokenizers import Tokenizer

from opserve.context import checked

from ..vocabulary import Vocabulary

# Put before a text, it takes the space that a tokenizer may add there, and merges with nothing.
_LEAD = "\x02"


Mask: TypeAlias = NDArray[np.int32]
"""A bit for each token."""


class Spellings:
    """What `TokenizerWrapper` reads. llguidance's own reader takes every added token like `<b>` for a special one,
    and the name of a special token in forced text for that token."""

    bos_token_id = None

    def __init__(self, tokenizer_json: str, logits: int, end_ids: list[int], symbols: Mapping[int, str]) -> None:
        """A marker token spells its symbol, which no other token then does."""
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        vocabulary = Vocabulary(self._tokenizer)
        # No text can have a token of no bytes.
        self.tokens = [b"" if token in end_ids else vocabulary[token] for token in checked(range(logits))]
        self._symbols = re.compile(f"([{''.join(symbols.values())}])" if symbols else "(?!)")
        if symbols:
            has_symbol = re.compile(self._symbols.pattern.encode()).search
            self.tokens = [b"" if has_symbol(spelling) else spelling for spelling in self.tokens]
        for token, symbol in symbols.items():
            if token < logits:
                self.tokens[token] = symbol.encode()
        self.ids = {spelling: token for token, spelling in enumerate(self.tokens) if spelling}
        self.longest = max(map(len, self.ids))
        self.end_ids = [token for token in end_ids if token < logits and token not in symbols]
        self.eos_token_id = self.end_ids[0] if self.end_ids else None

    def __call__(self, text: str) -> list[int]:
        return [token for part in self._symbols.split(text) if part for token in self._spell(part)]

    def _spell(self, text: str) -> list[int]:
        """Tokens that spell just this text: the tokenizer's own if they do, and else the longest."""
        ids: list[int] = self._tokenizer.encode(_LEAD + text, add_special_tokens=False).ids
        wanted = text.encode()
        spellings = [self.tokens[token] if token < len(self.tokens) else b"" for token in ids]
        count = bisect_left(list(accumulate(map(len, reversed(spellings)), initial=0)), len(wanted))
        start = len(ids) - count
        if start >= 0 and all(spellings[start:]) and b"".join(spellings[start:]) == wanted:
            return ids[start:]
        return list(self._longest_first(wanted))

    def _longest_first(self, text: bytes) -> Iterator[int]:
        while start := next((text[:end] for end in range(self.longest, 0, -1) if text[:end] in self.ids), b""):
            yield self.ids[start]
            text = text[len(start) :]


class Tokens:
    def __init__(self, tokenizer_json: str, logits: int, end_ids: list[int], symbols: Mapping[int, str]) -> None:
        spellings = Spellings(tokenizer_json, logits, end_ids, symbols)
        self.spell, self.end_ids = spellings, spellings.end_ids
        self._holding: dict[bytes, list[int]] = {}
        self.spellings, self._ids, self._longest = spellings.tokens, spellings.ids, spellings.longest
        self.tokenizer = LLTokenizer(TokenizerWrapper(spellings), eos_token=spellings.end_ids or None)
        self._sorted = sorted(range(logits), key=self.spellings.__getitem__)

    def starts_of(self, text: bytes) -> list[int]:
        """The tokens that spell a start of a text, but not all of it."""
        starts = (text[:end] for end in range(1, min(len(text), self._longest + 1)))
        return [self._ids[start] for start in starts if start in self._ids]

    def starting_with(self, start: bytes) -> list[int]:
        spelling = self.spellings.__getitem__
        first, end = (bisect_left(self._sorted, text, key=spelling) for text in (start, start + b"\xff"))
        return self._sorted[first:end]

    def holding(self, marker: bytes) -> list[int]:
        """The tokens that spell all of one of the model's few markers, and perhaps more."""
        if marker not in self._holding:
            self._holding[marker] = [token for token, spelling in enumerate(self.spellings) if marker in spelling]
        return self._holding[marker]

    def only(self, tokens: list[int]) -> Mask:
        return ~clear(np.full((len(self.spellings) + 31) // 32, -1, np.int32), tokens)

    def without(self, tokens: list[int]) -> Mask:
        mask = ~self.only(tokens)
        return clear(mask, list(range(len(self.spellings), 32 * len(mask))))


def has(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 5] >> (token & 31) & 1)


def clear(mask: Mask, tokens: list[int]) -> Mask:
    ids = np.array(tokens, np.int32)
    np.bitwise_and.at(mask, ids >> 5, ~(1 << (ids & 31)))
    return mask
