"""From texts to a model's inputs. Each text is tokenized bare, then cut to fit, then put into the model's template.

The tokenizer's own truncation would read all of a long text, and would keep every pair of the pieces that it cuts off.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from tokenizers import Encoding, Tokenizer

from opserve.context import checkpoint, reserving
from opserve.errors import Invalid, TooLarge
from opserve.text import NOT_POOLED

from ...http.request import Request
from ...scheduler.token_batches import Tokens
from ...store import TextModel

_MOST_CHARS = 1 << 22  # read of one text: a few seconds, which nothing can interrupt
_MOST_CHARS_A_TOKEN = 1024  # on average, so that megabytes of white space or of one word are not read to their end
_GROUP_CHARS = 1 << 15  # a few milliseconds, after which other requests get the thread
_LEAST_CHARS_A_TEXT = 32  # what even an empty one costs
_CHARS_A_TOKEN = 6  # more than most text has, so the first guess at how much to read is usually enough
# Where a text is cut changes the tokens of its last word, which WordPiece spells in at most 100.
_SPARE_TOKENS = 100
_WORK_BYTES_A_CHAR, _HELD_BYTES_A_TOKEN = 200, 64


@dataclass(frozen=True)
class _Template:
    """A tokenizer's special tokens around one text or two."""

    specials: list[list[int]]
    """Those before each text, and those after the last."""
    special_types: list[list[int]]
    text_types: list[int]

    @property
    def size(self) -> int:
        return sum(map(len, self.specials))

    def fill(self, *texts: list[int]) -> Tokens:
        ids, types = self.specials[0].copy(), self.special_types[0].copy()
        for place, text in enumerate(texts):
            ids += text + self.specials[place + 1]
            types += [self.text_types[place]] * len(text) + self.special_types[place + 1]
        return np.array([ids, [1] * len(ids), types], np.int32)


_TEMPLATES = WeakKeyDictionary[Tokenizer, dict[int, _Template]]()


def _template(tokenizer: Tokenizer, count: int) -> _Template:
    known = _TEMPLATES.setdefault(tokenizer, {})
    return known.get(count) or known.setdefault(count, _probed(tokenizer, count))


def _probed(tokenizer: Tokenizer, count: int) -> _Template:
    """Read from what the tokenizer makes of a probe, since it has several ways to state one."""
    length = len(tokenizer.encode("a", add_special_tokens=False))
    probe = tokenizer.encode("a", "a" if count == 2 else None)
    starts = [at for at, special in enumerate(probe.special_tokens_mask) if not special][::length]
    gaps = list(map(slice, [0, *(start + length for start in starts)], [*starts, None]))
    ids, types = probe.ids, probe.type_ids
    return _Template([ids[gap] for gap in gaps], [types[gap] for gap in gaps], [types[start] for start in starts])


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


class Tokenizing:
    """One request's. Its work runs on threads, a group of texts at a time, and counts against the request's limits."""

    def __init__(self, request: Request, model: TextModel, field: str, truncate: bool = True) -> None:
        self._request, self._field, self._truncate = request, field, truncate
        self._tokenizer, self._limit = model.tokenizer, model.text.max_tokens
        self._keeps_end = model.text.truncation_side == "left"
        self._most_chars = min(_MOST_CHARS_A_TOKEN * self._limit, _MOST_CHARS)
        self._first_guess = min(_CHARS_A_TOKEN * (self._limit + _SPARE_TOKENS), self._most_chars)

    async def singles(self, texts: Sequence[str], prompt: str = "", pools_prompt: bool = True) -> list[Tokens]:
        def tokenize(group: range) -> list[Tokens]:
            encodings = self._enough_of([prompt + texts[index] for index in group])
            rows = [self._single(index, encoding.ids) for index, encoding in zip(group, encodings, strict=True)]
            if prompt and not pools_prompt:
                length = self._prompt_length(prompt)
                for row in rows:
                    row[1, :length] = NOT_POOLED
            return rows

        return await self._in_groups(list(map(len, texts)), tokenize)

    async def pairs(self, firsts: Sequence[str], seconds: Sequence[str | None]) -> list[Tokens]:
        """A text whose second is None stands alone."""

        def tokenize(group: range) -> list[Tokens]:
            whole = any(seconds[index] for index in group)
            left = self._enough_of([firsts[index] for index in group], whole)
            right = self._enough_of([seconds[index] or "" for index in group], whole)
            return [
                self._single(index, first.ids) if seconds[index] is None else self._pair(index, first.ids, second.ids)
                for index, first, second in zip(group, left, right, strict=True)
            ]

        return await self._in_groups([len(a) + len(b or "") for a, b in zip(firsts, seconds, strict=True)], tokenize)

    async def with_query(self, query: str, documents: Sequence[str], most_each: int | None) -> list[Tokens]:
        [encoding] = await self._request.context.offload(self._enough_of, [query], True)
        asked = encoding.ids

        def tokenize(group: range) -> list[Tokens]:
            encodings = self._enough_of([documents[index] for index in group], whole=len(asked) > self._limit)
            return [
                self._pair(index, asked, self._kept(encoding.ids, most_each or len(encoding)))
                for index, encoding in zip(group, encodings, strict=True)
            ]

        return await self._in_groups([len(document) + len(asked) for document in documents], tokenize)

    async def with_offsets(self, texts: Sequence[str]) -> tuple[list[Tokens], list[Tokens]]:
        """Also each token's start and end in its text, in two rows. Those of a special token are -1."""
        offsets: list[Tokens] = []

        def tokenize(group: range) -> list[Tokens]:
            template, rows = _template(self._tokenizer, 1), []
            before, after = ([(-1, -1)] * len(specials) for specials in template.specials)
            for index in group:
                text = texts[index]
                encoding, read = self._read_enough(text, self._tokenizer.encode_batch)
                rows.append(self._single(index, encoding.ids))
                spans = self._kept(encoding.offsets, self._limit - template.size)
                placed = np.array(before + spans + after, np.int32).reshape(-1, 2).T
                placed[placed >= 0] += len(text) - read if self._keeps_end else 0
                offsets.append(placed)
            return rows

        return await self._in_groups(list(map(len, texts)), tokenize), offsets

    async def whole(self, texts: Sequence[str], add_special_tokens: bool) -> list[Tokens]:
        """The ids of all their tokens, whatever the model's limit."""
        for index, text in enumerate(texts):
            if len(text) > _MOST_CHARS:
                where = f"{self._field}[{index}]"
                limit = f"at most {_MOST_CHARS:,} are tokenized as one text"
                raise TooLarge(f"{where} has {len(text):,} characters, but {limit}", where)

        def tokenize(group: range) -> list[Tokens]:
            encodings = _encode(self._tokenizer.encode_batch_fast, [texts[i] for i in group], add_special_tokens)
            return [np.array([encoding.ids], np.int32) for encoding in encodings]

        return await self._in_groups(list(map(len, texts)), tokenize)

    async def _in_groups(self, sizes: Sequence[int], tokenize: Callable[[range], list[Tokens]]) -> list[Tokens]:
        request, rows, total = self._request, [], 0
        for group in _groups(sizes):
            rows += (new := await request.context.offload(tokenize, group))
            total += (count := sum(row.shape[1] for row in new))
            if total > (limit := request.settings.max_request_tokens):
                raise TooLarge(f"the texts have over {limit:,} tokens, the limit (--max-request-tokens)", self._field)
            request.context.reserve(_HELD_BYTES_A_TOKEN * count)
        request.record.input_tokens = total
        return rows

    # The rest runs on a thread.

    def _enough_of(self, texts: list[str], whole: bool = False) -> list[Encoding]:
        """Each text's tokens, or more of them than the model reads.

        Two long texts of a pair must be read `whole`, since the longer one keeps an odd token.
        """
        encode, guess = self._tokenizer.encode_batch_fast, self._most_chars if whole else self._first_guess
        encodings = _encode(encode, [self._kept(text, guess) for text in texts])
        return [
            encoding if self._suffices(text, guess, encoding) else self._read_enough(text, encode, 4 * guess)[0]
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def _read_enough(self, text: str, encode: Callable[..., Any], size: int = 0) -> tuple[Encoding, int]:
        """Also how many characters that took."""
        size = min(size or self._first_guess, self._most_chars, len(text))
        [encoding] = _encode(encode, [self._kept(text, size)])
        return (encoding, size) if self._suffices(text, size, encoding) else self._read_enough(text, encode, 4 * size)

    def _suffices(self, text: str, size: int, encoding: Encoding) -> bool:
        return size >= min(len(text), self._most_chars) or len(encoding) >= self._limit + _SPARE_TOKENS

    def _kept(self, items: Any, count: int) -> Any:
        return items[max(0, len(items) - count) :] if self._keeps_end else items[:count]

    def _single(self, index: int, ids: list[int]) -> Tokens:
        template = _template(self._tokenizer, 1)
        self._check_fit(index, len(ids) + template.size)
        return template.fill(self._kept(ids, self._limit - template.size))

    def _pair(self, index: int, first: list[int], second: list[int]) -> Tokens:
        template = _template(self._tokenizer, 2)
        self._check_fit(index, len(first) + len(second) + template.size, " with its pair")
        counts = _longest_first(len(first), len(second), self._limit - template.size)
        return template.fill(*map(self._kept, (first, second), counts))

    def _check_fit(self, index: int, count: int, company: str = "") -> None:
        if count > self._limit and not self._truncate:
            where = f"{self._field}[{index}]"
            raise Invalid(f"{where}{company} is over the model's limit of {self._limit} tokens; see `truncate`", where)

    def _prompt_length(self, prompt: str) -> int:
        """As sentence-transformers counts it: with the special tokens, but for one at the end."""
        ids = self._tokenizer.encode(prompt).ids
        last = self._tokenizer.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)


def _encode(encode: Callable[..., Any], texts: list[str], add_special_tokens: bool = False) -> list[Encoding]:
    """`encode` must be one of the tokenizer's batch methods, since only those let go of the GIL."""
    checkpoint()
    with reserving(_WORK_BYTES_A_CHAR * sum(map(len, texts)), 0):
        return list(encode(texts, add_special_tokens=add_special_tokens))


def _groups(sizes: Sequence[int]) -> Iterator[range]:
    start, total = 0, 0
    for end, size in enumerate(sizes, 1):
        total += max(size, _LEAST_CHARS_A_TEXT)
        if total >= _GROUP_CHARS or end == len(sizes):
            yield range(start, end)
            start, total = end, 0
