"""Runs a request's rows of tokens, in batches of similar lengths, or its images."""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial

import numpy as np

from opserve.text import PIXELS, output_of
from opserve.wire import Array
from opserve_engine import Call, Engine, Result

from ...scheduler import Binder, RequestContext
from ..images import Image
from ..model import TextModel
from ..tokenizer import ROWS

_COARSE = "int8", "int4"  # Their rounding moves a result about as much as decoding a JPEG at a part of its size.
_MAX_PADDED = 2  # Padding is skipped, but takes memory, so a batch holds at most this many times its tokens.


async def run_rows(
    context: RequestContext,
    model: TextModel,
    rows: Sequence[Array],
    device: str | None,
    output: str | None = None,
    keep: Callable[[Array], Array] | None = None,
) -> list[Array]:
    """For each, this output or else the task's. Only what `keep` makes of it outlives its batch."""

    def feeds(batch: list[int]) -> dict[str, Array]:
        return _padded([rows[index] for index in batch], model.signature.inputs)

    lengths = [row.shape[1] for row in rows]
    return await _run(context, model, lengths, feeds, device, output or output_of(model.text.task), keep)


async def run_images(
    context: RequestContext, model: TextModel, images: Sequence[Image], device: str | None
) -> list[Array]:
    """The task's output for each. All are decoded first, so that a bad one wastes little."""
    config = model.text.image
    assert config
    with context.timings.preparing():
        pixels = await model.image_decoder.decode(context, images, config, model.options.precision not in _COARSE)
    context.timings.input_tokens += config.patches * len(images)

    def feeds(batch: list[int]) -> dict[str, Array]:
        mask = model.options.padding_mask  # the text's, which every call must have
        return {PIXELS: pixels[batch]} | ({mask: np.ones((len(batch), 1), np.int64)} if mask else {})

    return await _run(context, model, [config.patches] * len(images), feeds, device, model.text.image_output, None)


async def _run(
    context: RequestContext,
    model: TextModel,
    lengths: list[int],
    feeds: Callable[[list[int]], dict[str, Array]],
    device: str | None,
    name: str,
    keep: Callable[[Array], Array] | None,
) -> list[Array]:
    """`feeds` makes the inputs for a batch, from the indices of its rows."""
    outputs = [name] if len(model.signature.outputs) > 1 else None
    worker = (scheduler := model.scheduler).worker_for(device)
    batches = list(cut(lengths, worker.batch_size.tokens, model.signature.ignores_padding))

    def calls() -> Iterator[tuple[Binder, int]]:
        for batch in batches:
            yield partial(_bind, model, feeds(batch), outputs), sum(lengths[index] for index in batch)

    def by_row(result: Result) -> list[Array]:
        return list(map(keep, result[name]) if keep else result[name])

    by_index: dict[int, Array] = {}
    for batch, kept in zip(batches, await scheduler.run_in_turns(context, worker, calls(), by_row), strict=True):
        by_index.update(zip(batch, kept, strict=True))
    return [by_index[index] for index in range(len(lengths))]


def _bind(model: TextModel, feeds: dict[str, Array], outputs: list[str] | None, engine: Engine, quick: bool) -> Call:
    return engine.bind(model.compiled[engine.device], feeds, outputs=outputs, quick=quick)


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
