"""From texts to tokens, in pieces of bounded time and memory, with exactly the tokens that each text has as a whole.

A tokenizer cannot be stopped, and takes hundreds of bytes for each byte of its text. But it spells each word by itself,
so a long text is read in overlapping pieces, which are joined at the start of a word.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import tokenizers

from opserve.context import current_context, reserving
from opserve.errors import TooLarge
from opserve.wire import Array

from ..scheduler import Steps
from .vocabulary import Vocabulary

_PIECE_CHARS = 1 << 13  # a few milliseconds
_MARGIN_CHARS = 256  # tokens this near a piece's edge may depend on what lies beyond it
_LONGEST_RUN = 1 << 20  # characters with no start of a word, which take up to a second
_LEAST_CHARS_A_TEXT = 32  # what even an empty one costs
_CHARS_A_TOKEN = 6  # more than most text has, so a first guess at how much to read is usually enough
_WORK_BYTES_A_BYTE = 800  # measured with a word for each byte

ROWS = "input_ids", "attention_mask", "token_type_ids"
Located: TypeAlias = Array
"""Tokens in three rows: their ids, and their starts and ends in the text's characters."""


@dataclass(frozen=True)
class Frame:
    """What a model reads around one text or two, such as [CLS] and [SEP]."""

    around: list[list[int]]
    """The ids before each text, and those after the last."""
    types: list[list[int] | int]
    """The token types of those runs and of the texts between them, in their order."""

    @cached_property
    def size(self) -> int:
        return sum(map(len, self.around))

    def fill(self, *texts: Array) -> Array:
        """A row for each of ROWS."""
        rows, at = np.ones((3, self.size + sum(map(len, texts))), np.int32), 0
        for place, kind in enumerate(self.types):
            ids = (texts if place % 2 else self.around)[place // 2]
            rows[0, at : at + len(ids)], rows[2, at : at + len(ids)] = ids, kind
            at += len(ids)
        return rows


class Tokenizer:
    """Threads and versions of a model share it."""

    def __init__(self, library: tokenizers.Tokenizer) -> None:
        library.no_truncation()
        library.no_padding()
        self.library = library

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.library)

    @cached_property
    def single(self) -> Frame:
        return self._frame(None)

    @cached_property
    def pair(self) -> Frame:
        return self._frame("a")

    def _frame(self, pair: str | None) -> Frame:
        """Read from what the tokenizer makes of a probe, since it has several ways to state one."""
        length, probe = len(self.library.encode("a", add_special_tokens=False)), self.library.encode("a", pair)
        starts = [at for at, special in enumerate(probe.special_tokens_mask) if not special][::length]
        edges = [0, *(edge for start in starts for edge in (start, start + length)), len(probe)]
        runs = list(map(slice, edges, edges[1:]))
        types = [probe.type_ids[run.start if place % 2 else run] for place, run in enumerate(runs)]
        return Frame([probe.ids[run] for run in runs[::2]], types)

    def encode(self, texts: Sequence[str], enough: int, from_end: bool = False) -> Steps[list[Array]]:
        """The ids of each text, with no frame. Of a long one, perhaps only the first or last `enough` or more."""
        size = _first_size(enough)
        short = [text for text in texts if len(text) <= size]
        with reserving(_work_bytes(short)):
            # Of the library's methods, only those for batches release the GIL.
            encodings = self.library.encode_batch_fast(short, add_special_tokens=False)
            whole = iter([np.array(encoding.ids, np.int32) for encoding in encodings])
            del encodings
        found = []
        for text in texts:
            found.append(next(whole) if len(text) <= size else (yield from self.locate(text, enough, from_end))[0])
        yield
        return found

    def locate(self, text: str, enough: int, from_end: bool = False) -> Steps[Located]:
        """As `encode`, for one text, and with the place of each token."""
        parts, count, size = [np.empty((3, 0), np.int32)], 0, _first_size(enough)
        start, stop = 0, len(text)  # of what is still to read
        while start < stop and count < enough:
            if from_end:
                tokens, cuts = self._piece(text, stop - size, stop + _MARGIN_CHARS)
                low, high = start if size >= stop else min(cuts, default=stop), stop
            else:
                tokens, cuts = self._piece(text, start - _MARGIN_CHARS, start + size)
                low, high = start, stop if start + size >= stop else max(cuts, default=start)
            yield
            if low >= high:
                size = _grown(size)
                continue
            parts.append(part := tokens[:, (low <= tokens[1]) & ((tokens[1] < high) | (high == len(text)))])
            current_context().reserve(2 * part.nbytes)
            count, size = count + part.shape[1], _PIECE_CHARS
            start, stop = (start, low) if from_end else (high, stop)
        return np.concatenate(parts[::-1] if from_end else parts, axis=1)

    def _piece(self, text: str, start: int, stop: int) -> tuple[Located, list[int]]:
        """The tokens of a part of a text, and the places away from its edges where it may be joined to another."""
        start = max(0, start)
        piece = text[start:stop]
        with reserving(_work_bytes([piece])):
            [encoding] = self.library.encode_batch([piece], add_special_tokens=False)
            offsets = np.array(encoding.offsets, np.int32).reshape(-1, 2).T
            tokens = np.vstack([np.array(encoding.ids, np.int32), offsets + start])
            starts, words = offsets[0].tolist(), encoding.word_ids

            def starts_word(index: int) -> bool:
                at = starts[index]
                if not max(_MARGIN_CHARS, starts[index - 1]) < at < len(piece) - _MARGIN_CHARS:
                    return False
                if piece[at] == " " and not piece[at - 1].isspace():  # SentencePiece's files may mark no words
                    return True
                is_in_number = piece[at - 1 : at + 1].isnumeric()  # whose digits may be grouped from its start
                return words[index] != words[index - 1] and not is_in_number

            inner = range(1, len(starts))
            outermost = (next(filter(starts_word, order), None) for order in (inner, reversed(inner)))
            return tokens, [start + starts[index] for index in outermost if index]


def in_groups(sizes: Sequence[int]) -> Iterator[range]:
    """The indices of texts of these sizes, in runs that are small enough to encode at once."""
    start, total = 0, 0
    for end, size in enumerate(sizes, 1):
        total += max(size, _LEAST_CHARS_A_TEXT)
        if total >= _PIECE_CHARS or end == len(sizes):
            yield range(start, end)
            start, total = end, 0


def _first_size(enough: int) -> int:
    return min(_CHARS_A_TOKEN * enough + 3 * _MARGIN_CHARS, _PIECE_CHARS)


def _grown(size: int) -> int:
    if size > _LONGEST_RUN:
        raise TooLarge(f"a text has over {_LONGEST_RUN:,} characters in a row among which no word starts, the limit")
    return min(4 * size, _LONGEST_RUN + 2 * _MARGIN_CHARS)


def _work_bytes(texts: list[str]) -> int:
    return _WORK_BYTES_A_BYTE * sum(len(text) if text.isascii() else len(text.encode()) for text in texts)
