"""Runs a request's rows of tokens, in batches of similar lengths."""

from collections.abc import Container, Iterator, Sequence
from functools import partial

import numpy as np

from opserve.wire import Array
from opserve_engine import Call, Engine

from ...scheduler import Binder, RequestContext
from ..model import TextModel
from ..tokenizer import ROWS

_MAX_PADDED = 2  # Padding is skipped, but takes memory, so a batch holds at most this many times its tokens.


async def run_rows(context: RequestContext, model: TextModel, rows: Sequence[Array], device: str | None) -> list[Array]:
    """The model's output for each."""
    scheduler, output = model.scheduler, "embedding" if model.text.task == "embed" else "logits"
    worker, lengths = scheduler.worker_for(device), [row.shape[1] for row in rows]
    batches = list(cut(lengths, worker.batch_size.tokens, model.signature.ignores_padding))

    def calls() -> Iterator[tuple[Binder, int]]:
        for batch in batches:
            feeds = _padded([rows[index] for index in batch], model.signature.inputs)
            yield partial(_bind, model, feeds), sum(lengths[index] for index in batch)

    by_index: dict[int, Array] = {}
    for batch, result in zip(batches, await scheduler.run_in_turns(context, worker, calls()), strict=True):
        by_index.update(zip(batch, result[output], strict=True))
    return [by_index[index] for index in range(len(rows))]


def _bind(model: TextModel, feeds: dict[str, Array], engine: Engine, quick: bool) -> Call:
    return engine.bind(model.compiled[engine.device], feeds, quick=quick)


def cut(lengths: Sequence[int], most: int, may_pad: bool) -> Iterator[list[int]]:
    """The indices of each batch's rows, longest first. A row of over `most` tokens is a batch by itself."""
    batch: list[int] = []
    tokens = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        longest = lengths[batch[0]] if batch else 0
        is_full = tokens + lengths[index] > most or (len(batch) + 1) * longest > _MAX_PADDED * most
        if batch and (is_full or not (may_pad or lengths[index] == longest)):
            yield batch
            batch, tokens = [], 0
        batch.append(index)
        tokens += lengths[index]
    if batch:
        yield batch


def _padded(rows: Sequence[Array], names: Container[str]) -> dict[str, Array]:
    """The inputs of these names, for rows of which the first is the longest."""
    whole = np.zeros((len(ROWS), len(rows), max(1, rows[0].shape[1])), np.int64)
    for index, row in enumerate(rows):
        whole[:, index, : row.shape[1]] = row
    return {name: array for name, array in zip(ROWS, whole, strict=True) if name in names}
