"""Embedding, reranking, classifying, tagging and tokenizing. `truncate` is as the `Reader` takes it."""

from collections.abc import Callable, Sequence
from itertools import islice, pairwise
from typing import Any, TypeVar

import numpy as np

from opserve.context import checked
from opserve.errors import Invalid, TooLarge
from opserve.wire import Array

from ...scheduler import RequestContext, Steps
from ..model import TextModel
from .batches import run_rows
from .reading import Reader, Window
from .scores import entities_of, labels_of

T = TypeVar("T")

_LEAST_NORM = 1e-12
_USUAL_PROMPTS = {"query": "", "document": ""}  # which sentence-transformers gives to every model
_MOST_CHARS_TOKENIZED = 1 << 22
_LIGHT_OBJECTS = 512  # under a millisecond to make
_BYTES_AN_OBJECT = 512


async def embed(
    context: RequestContext,
    model: TextModel,
    texts: Sequence[str],
    *,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    truncate: bool | None = None,
    device: str | None = None,
) -> list[Array]:
    """A vector for each text: that of a long one is the mean of its windows', weighted by their tokens."""
    width = model.signature.outputs["embedding"]["shape"][1]
    if (kept := dimensions or width) > width:
        raise Invalid(f"dimensions must be at most the model's {width}, but is {kept}", "dimensions")
    reader = Reader(model, "input", truncate)
    windows = await _read(context, reader, reader.to_embed(texts, _prompt(model, prompt_name)))

    def joined(index: int, vectors: list[Array]) -> Array:
        vector = vectors[0][:kept].astype(np.float32, copy=False)
        if len(vectors) > 1:
            weights = [len(window.tokens) for window in windows[index]]
            vector = np.average(np.array(vectors, np.float32), axis=0, weights=weights)[:kept].astype(np.float32)
        if model.text.normalizes and (kept < width or len(vectors) > 1):
            vector = vector / max(np.sqrt(np.square(vector).sum()), _LEAST_NORM)
        return vector

    return await _run(context, model, windows, device, joined)


def _prompt(model: TextModel, asked: str | None) -> str:
    prompts, name = _USUAL_PROMPTS | model.text.prompts, model.text.default_prompt_name if asked is None else asked
    if name is not None and name not in prompts:
        raise Invalid(f'"{model.name}" has no prompt {name[:100]!r}, only {", ".join(prompts)}', "prompt_name")
    return "" if name is None else prompts[name]


async def rerank(
    context: RequestContext,
    model: TextModel,
    query: str,
    documents: Sequence[str],
    *,
    max_tokens_per_doc: int | None = None,
    truncate: bool | None = None,
    device: str | None = None,
) -> Array:
    """The logit of each document's best window."""
    reader = Reader(model, "documents", truncate)
    windows = await _read(context, reader, reader.to_rerank(query, documents, max_tokens_per_doc))
    return np.array(await _run(context, model, windows, device, lambda _, logits: np.max(logits)), np.float32)


async def classify(
    context: RequestContext,
    model: TextModel,
    texts: Sequence[str],
    text_pairs: Sequence[str | None],
    *,
    top_k: int | None = None,
    truncate: bool | None = None,
    device: str | None = None,
) -> list[list[dict[str, Any]]]:
    """The labels of each text or pair, the best first."""
    reader, config = Reader(model, "input", truncate), model.text
    windows = await _read(context, reader, reader.to_classify(texts, text_pairs))
    labels = len(texts) * len(config.labels[:top_k])
    return await _run(context, model, windows, device, lambda _, logits: labels_of(logits[0], config, top_k), labels)


async def tag(
    context: RequestContext,
    model: TextModel,
    texts: Sequence[str],
    *,
    truncate: bool | None = None,
    device: str | None = None,
) -> list[list[dict[str, Any]]]:
    """The entities of each text. Where windows overlap, a token is judged in the one whose edge is further from it."""
    reader, before = Reader(model, "input", truncate), len(model.tokenizer.single.around[0])
    windows, offsets = await _read(context, reader, reader.to_tag(texts))

    def entities(index: int, logits: list[Array]) -> list[dict[str, Any]]:
        spans = [window.tokens for window in windows[index]]
        seams = [0, *((left.stop + right.start) // 2 for left, right in pairwise(spans)), spans[-1].stop]
        parts = [
            each[before + start - span.start : before + stop - span.start]
            for each, span, (start, stop) in zip(logits, spans, pairwise(seams), strict=True)
        ]
        return entities_of(np.concatenate(parts), model.text, texts[index], offsets[index])

    return await _run(context, model, windows, device, entities, reader.tokens)


async def tokenize(
    context: RequestContext, model: TextModel, texts: Sequence[str], *, add_special_tokens: bool = True
) -> list[Array]:
    """The ids of all the tokens of each text, even past the model's limit."""
    for index, text in enumerate(texts):
        if len(text) > _MOST_CHARS_TOKENIZED:
            limit = f"at most {_MOST_CHARS_TOKENIZED:,} are tokenized as one text"
            raise TooLarge(f"input[{index}] has {len(text):,} characters, but {limit}", f"input[{index}]")
    reader = Reader(model, "input", None)
    return await _read(context, reader, reader.whole(texts, add_special_tokens))


async def _read(context: RequestContext, reader: Reader, reading: Steps[T]) -> T:
    with context.timings.preparing():
        found = await context.offload_steps(reading)
    context.timings.input_tokens = reader.tokens
    return found


async def _run(
    context: RequestContext,
    model: TextModel,
    windows: list[list[Window]],
    device: str | None,
    join: Callable[[int, list[Array]], T],
    objects: int = 0,
) -> list[T]:
    """For each text, what `join` makes of its index and its windows' outputs. In all, that has so many `objects`."""
    rows = [window.row for each in windows for window in each]
    outputs = iter(await run_rows(context, model, rows, device))

    def join_all() -> list[T]:
        return [join(index, list(islice(outputs, len(each)))) for index, each in enumerate(checked(windows))]

    if objects + len(rows) <= _LIGHT_OBJECTS:
        return join_all()
    context.reserve(_BYTES_AN_OBJECT * objects)
    return await context.offload(join_all)
