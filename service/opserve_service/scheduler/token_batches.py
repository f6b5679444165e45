"""Cuts a request's texts into batches by a budget of tokens."""

from collections.abc import Container, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from opserve.wire import Array
from opserve_engine import Engine

INPUTS = "input_ids", "attention_mask", "token_type_ids"
Tokens: TypeAlias = Array
"""One text as its model reads it: a row for each of INPUTS, and a column for each token."""

# Enough for the kernels' full speed, and few enough for callers to take turns often.
_TOKENS_A_CPU_THREAD, _TOKENS_A_GPU = 256, 16_384
_MAX_PADDED = 2  # Padding is skipped, but takes memory, so a batch holds at most this many budgets of positions.


def default_budget(engine: Engine) -> int:
    return _TOKENS_A_CPU_THREAD * engine.threads if engine.device == "cpu" else _TOKENS_A_GPU


def cut(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """The indices of each batch's texts, longest first. A text that is over the budget is a batch by itself."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch and (tokens + lengths[index] > budget or (len(batch) + 1) * lengths[batch[0]] > _MAX_PADDED * budget):
            yield batch
            batch, tokens = [], 0
        batch.append(index)
        tokens += lengths[index]
    if batch:
        yield batch


def padded(texts: Sequence[Tokens], names: Container[str]) -> dict[str, Array]:
    """The inputs of these names, for texts of which the first is the longest."""
    whole = np.zeros((len(INPUTS), len(texts), max(1, texts[0].shape[1])), np.int64)
    for row, text in enumerate(texts):
        whole[:, row, : text.shape[1]] = text
    return {name: array for name, array in zip(INPUTS, whole, strict=True) if name in names}
