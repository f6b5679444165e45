"""Reranks, classifies, tags and tokenizes texts, and classifies images. `truncate` is as the `Reader` takes it."""

from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np

from opserve.errors import Invalid, TooLarge
from opserve.wire import Array

from ...scheduler import RequestContext
from ..images import Image
from ..model import TextModel
from .batches import run_images
from .embedding import embed, embed_texts, match_tokens, normalized
from .reading import Reader, Window
from .running import for_each, read, run_windows, sort_inputs
from .scores import entities_of, labels_of

_MOST_CHARS_TOKENIZED = 1 << 22
_BYTES_A_DIRECTION_VALUE = 16  # in float64, twice
_LIGHT_COSINES = 128


async def rerank(
    context: RequestContext,
    model: TextModel,
    query: str,
    documents: Sequence[str],
    *,
    instruction: str | None = None,
    max_tokens_per_doc: int | None = None,
    truncate: bool | None = None,
    device: str | None = None,
) -> Array:
    """The logit of each document's best window or, from a model with a vector for each token, its MaxSim."""
    config = model.text
    if instruction is not None and not model.template and (config.task != "rerank" or not config.prompts):
        raise Invalid(f'"{model.name}" takes no instruction', "instruction")
    if config.task == "embed_tokens":
        return await match_tokens(context, model, query, documents, max_tokens_per_doc, truncate, device)
    if not model.template:
        default = config.prompts.get(config.default_prompt_name or "", "")
        query = (default if instruction is None else instruction) + query
    reader = Reader(model, "documents", truncate)
    windows = await read(context, reader, reader.to_rerank(query, documents, instruction, max_tokens_per_doc))
    return np.array(await run_windows(context, model, windows, device, lambda _, logits: np.max(logits)), np.float32)


async def classify(
    context: RequestContext,
    model: TextModel,
    inputs: Sequence[str | Image],
    text_pairs: Sequence[str | None],
    *,
    top_k: int | None = None,
    truncate: bool | None = None,
    device: str | None = None,
) -> list[list[dict[str, Any]]]:
    """The labels of each text, pair or image, the best first."""
    config, (_, texts, images) = model.text, sort_inputs(model, inputs)
    labelled = partial(labels_of, labels=config.labels, kind=config.scores, top_k=top_k)
    count = len(inputs) * len(config.labels[:top_k])
    if config.image:
        return await for_each(context, await run_images(context, model, images, device), labelled, count + len(images))
    reader = Reader(model, "input", truncate)
    windows = await read(context, reader, reader.to_classify(texts, text_pairs))
    return await run_windows(context, model, windows, device, lambda _, logits: labelled(logits[0]), count)


async def match_labels(
    context: RequestContext,
    model: TextModel,
    inputs: Sequence[str | Image],
    labels: Sequence[str],
    sentences: Sequence[str],
    *,
    top_k: int | None = None,
    truncate: bool | None = None,
    device: str | None = None,
) -> list[list[dict[str, Any]]]:
    """For each input, the caller's labels, by how near its vector lies to that of each one's sentence."""
    config, vectors = model.text, await embed(context, model, inputs, truncate=truncate, device=device)
    reader = Reader(model, "candidate_labels", truncate, context.timings.input_tokens)
    width = model.signature.outputs["embedding"]["shape"][-1]
    meanings = await embed_texts(context, model, reader, sentences, config.default_prompt_name, width, device)
    directions = cache(lambda: normalized(np.array(meanings, np.float64)))

    def labelled(vector: Array) -> list[dict[str, Any]]:
        cosines = np.einsum("ld,d->l", directions(), normalized(vector.astype(np.float64)))
        return labels_of(config.logit_scale * cosines + config.logit_bias, labels, config.scores, top_k)

    context.reserve(_BYTES_A_DIRECTION_VALUE * width * len(labels))
    count = len(inputs) * len(labels[:top_k])
    return await for_each(context, vectors, labelled, count, len(inputs) * len(labels) > _LIGHT_COSINES)


async def tag(
    context: RequestContext,
    model: TextModel,
    inputs: Sequence[str | Image],
    *,
    truncate: bool | None = None,
    device: str | None = None,
) -> list[list[dict[str, Any]]]:
    """The entities of each text. Where windows overlap, a token is judged in the one whose edge is further from it."""
    _, texts, _ = sort_inputs(model, inputs)
    reader, before = Reader(model, "input", truncate), len(model.tokenizer.single.around[0])
    windows, offsets = await read(context, reader, reader.to_tag(texts))
    places = zip(texts, offsets, strict=True)

    def entities(own: list[Window], logits: list[Array]) -> list[dict[str, Any]]:
        spans = [window.tokens for window in own]
        seams = [0, *((left.stop + right.start) // 2 for left, right in pairwise(spans)), spans[-1].stop]
        parts = [
            each[before + start - span.start : before + stop - span.start]
            for each, span, (start, stop) in zip(logits, spans, pairwise(seams), strict=True)
        ]
        return entities_of(np.concatenate(parts), model.text, *next(places))

    return await run_windows(context, model, windows, device, entities, reader.tokens)


async def tokenize(
    context: RequestContext, model: TextModel, texts: Sequence[str], *, add_special_tokens: bool = True
) -> list[Array]:
    """The ids of all the tokens of each text, even past the model's limit."""
    for index, text in enumerate(texts):
        if len(text) > _MOST_CHARS_TOKENIZED:
            limit = f"at most {_MOST_CHARS_TOKENIZED:,} are tokenized as one text"
            raise TooLarge(f"input[{index}] has {len(text):,} characters, but {limit}", f"input[{index}]")
    reader = Reader(model, "input", None)
    return await read(context, reader, reader.whole(texts, add_special_tokens))
