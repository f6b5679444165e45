"""A model's tokens, as llguidance is to see them: each is the bytes that it adds to a reply."""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from opserve.context import checked

from ..vocabulary import Vocabulary

# Put before a text, it takes the space that a tokenizer may add there, and merges with nothing.
_LEAD = "\x02"


class Spellings:
    """What `TokenizerWrapper` reads. llguidance's own reader takes every added token like `<b>` for a special one,
    and the name of a special token in forced text for that token."""

    bos_token_id = None

    def __init__(self, tokenizer_json: str, logits: int, end_ids: list[int]) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer_json)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        vocabulary = Vocabulary(self._tokenizer)
        # No text can have a token of no bytes.
        self.tokens = [b"" if token in end_ids else vocabulary[token] for token in checked(range(logits))]
        self.ids = {spelling: token for token, spelling in enumerate(self.tokens) if spelling}
        self.longest = max(map(len, self.ids))
        self.end_ids = [token for token in end_ids if token < logits]
        self.eos_token_id = self.end_ids[0] if self.end_ids else None

    def __call__(self, text: str) -> list[int]:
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
    def __init__(self, tokenizer_json: str, logits: int, end_ids: list[int]) -> None:
        spellings = Spellings(tokenizer_json, logits, end_ids)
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
