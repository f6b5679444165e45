"""When each word is said, from where certain heads of the decoder attend while they predict it."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opserve.wire import Array

from .tokens import TICKS
from .transcript import TimedWord
from .windows import SECOND, Window

_TICK = SECOND // TICKS  # the encoder has a position for each
_MEDIAN_OF = 7


def align(words: list[TimedWord], window: Window, scores: Array) -> None:
    """`scores` is [heads, tokens, positions], with the row that predicts each of the words' tokens, and one more."""
    starts = window.start + _TICK * _first_columns(_affinities(scores[..., : max(1, window.length // _TICK)]))
    row = 0
    for word in words:
        word.start, word.end = window.longest_sound(int(starts[row]), int(starts[row + word.spoken]))
        row += len(word.tokens)


def _affinities(scores: Array) -> Array:
    """[tokens, positions]: how much more each token attends to a position than the others do."""
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    weights /= weights.sum(axis=2, keepdims=True)
    weights = (weights - weights.mean(axis=1, keepdims=True)) / (weights.std(axis=1, keepdims=True) + 1e-12)
    padded = np.pad(weights, [(0, 0), (0, 0), (_MEDIAN_OF // 2,) * 2], "edge")
    medians = (np.sort(sliding_window_view(head, _MEDIAN_OF, axis=1))[..., _MEDIAN_OF // 2] for head in padded)
    total: Array = sum(medians, np.zeros(scores.shape[1:]))
    return total


def _first_columns(gains: Array) -> Array:
    """Where each row begins, on the path from corner to corner that gains the most: dynamic time warping."""
    through = np.cumsum(gains, axis=1)
    best, entries = through[0], []  # the best total of a path that ends at each column of a row
    for row in range(1, len(gains)):
        entries.append(best - through[row] + gains[row])
        best = np.maximum.accumulate(entries[-1]) + through[row]
    columns = [gains.shape[1] - 1]
    for entry in reversed(entries):
        columns.append(int(entry[: columns[-1] + 1].argmax()))
    return np.array([0, *columns[:0:-1]])
