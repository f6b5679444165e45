"""Sparse vectors, as arrays with the fields `indices` and `values`. The indices rise, and no value is zero."""

from collections.abc import Sequence

import numpy as np

from opserve.text import Joins
from opserve.wire import Array

_ENTRY = np.dtype([("indices", "<i4"), ("values", "<f4")])


def of_dense(vector: Array) -> Array:
    indices = np.flatnonzero(vector != 0)
    return _made(indices, vector[indices])


def of_tokens(row: Array, weights: Array) -> Array:
    """Each token of a row once, with its weight."""
    indices, places = np.unique(row[0], return_index=True)
    return _made(indices, weights[places])


def joined(vectors: Sequence[Array], how: Joins, shares: Sequence[int]) -> Array:
    """`shares` weigh a mean."""
    if len(vectors) == 1:
        return vectors[0]
    entries = np.concatenate(vectors)
    indices, places = np.unique(entries["indices"], return_inverse=True)
    values = entries["values"].astype(np.float64)
    if how == "mean":
        values *= np.repeat(shares, list(map(len, vectors))) / sum(shares)
    results = np.full(len(indices), -np.inf if how == "max" else 0.0)
    (np.maximum if how == "max" else np.add).at(results, places, values)
    return _made(indices, results)


def largest(vector: Array, count: int) -> Array:
    if len(vector) <= count:
        return vector
    return vector[np.sort(np.argsort(-abs(vector["values"]), kind="stable")[:count])]


def _made(indices: Array, values: Array) -> Array:
    vector = np.empty(len(indices), _ENTRY)
    vector["indices"], vector["values"] = indices, values
    return vector.compress(vector["values"] != 0)
