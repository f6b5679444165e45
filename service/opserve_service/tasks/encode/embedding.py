"""Embeds as one dense vector, one sparse vector or a vector for each token, and reranks by the last kind."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opserve.context import checkpoint
from opserve.errors import Invalid
from opserve.text import Joins
from opserve.wire import Array

from ...scheduler import RequestContext
from ..images import Image
from ..model import TextModel
from . import sparse
from .batches import run_images
from .reading import Reader, Window
from .running import read, run_windows, sort_inputs

_LEAST_NORM = 1e-12
_USUAL_PROMPTS = {"query": "", "document": ""}  # which sentence-transformers gives to every model
_QUERY_TOKENS_A_STEP, _DOCUMENT_TOKENS_A_STEP = 64, 1024  # a few milliseconds


async def embed(
    context: RequestContext,
    model: TextModel,
    inputs: Sequence[str | Image],
    *,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    truncate: bool | None = None,
    device: str | None = None,
) -> list[Array]:
    """For each a vector, a `sparse` one, or a matrix with a row for each token."""
    config, width = model.text, model.signature.outputs["embedding"]["shape"][-1]
    if (kept := dimensions or width) > width:
        raise Invalid(f"dimensions must be at most the model's {width}, but is {kept}", "dimensions")
    name = config.default_prompt_name if prompt_name is None else prompt_name
    places, texts, images = sort_inputs(model, inputs)
    found: list[Array] = []
    if texts:
        reader = Reader(model, "input", truncate, places=places)
        found = await embed_texts(context, model, reader, texts, name, kept, device)
    if not images:
        return found
    of_texts, of_images = iter(found), iter(await run_images(context, model, images, device))
    return [
        next(of_texts) if isinstance(x, str) else _mean(config.normalizes, kept, [], [next(of_images)]) for x in inputs
    ]


async def embed_texts(
    context: RequestContext,
    model: TextModel,
    reader: Reader,
    texts: Sequence[str],
    prompt_name: str | None,
    kept: int,
    device: str | None,
) -> list[Array]:
    """Each vector keeps so many values."""
    config, is_query = model.text, prompt_name == "query"
    windows = await read(context, reader, reader.to_embed(texts, _prompt(model, prompt_name), is_query))
    run = partial(run_windows, context, model, windows, device)
    if config.task == "embed":
        return await run(partial(_mean, config.normalizes, kept))
    if config.task == "embed_tokens":
        return await run(partial(_token_vectors, model, is_query, kept), reader.tokens)
    most = min(kept, config.max_values or kept)
    if is_query and "query_weights" in model.signature.outputs:
        return await run(partial(_weighed_tokens, most), reader.tokens // 16, output="query_weights")
    return await run(partial(_sparse, config.joins, most), reader.tokens // 4, keep=sparse.of_dense)


async def match_tokens(
    context: RequestContext,
    model: TextModel,
    query: str,
    documents: Sequence[str],
    max_tokens_per_doc: int | None,
    truncate: bool | None,
    device: str | None,
) -> Array:
    """Each document's MaxSim: the sum, over the query's vectors, of the best product with one of the document's."""
    asking = Reader(model, "query", truncate)
    [asked] = await read(context, asking, asking.to_embed([query], _prompt(model, "query"), is_query=True))
    reader = Reader(model, "documents", truncate, asking.tokens)
    reading = reader.to_embed(documents, _prompt(model, "document"), False, max_tokens_per_doc)
    windows, width = await read(context, reader, reading), model.signature.outputs["embedding"]["shape"][-1]
    terms = np.empty((0, width), np.float32)

    def score(own: list[Window], outputs: list[Array]) -> float:
        nonlocal terms
        if own is asked:
            terms = _token_vectors(model, True, width, own, outputs)
            return 0
        total = _max_sim(terms, _token_vectors(model, False, width, own, outputs))
        return total / max(len(terms), 1) if model.text.averages_matches else total

    scores = await run_windows(context, model, [asked, *windows], device, score, is_slow=True)
    return np.array(scores[1:], np.float32)


def _prompt(model: TextModel, name: str | None) -> str:
    prompts = _USUAL_PROMPTS | model.text.prompts
    if name is not None and name not in prompts:
        raise Invalid(f'"{model.name}" has no prompt {name[:100]!r}, only {", ".join(prompts)}', "prompt_name")
    return "" if name is None else prompts[name]


def _shares(windows: list[Window]) -> list[int]:
    return [len(window.tokens) for window in windows]


def _mean(normalizes: bool, kept: int, windows: list[Window], vectors: list[Array]) -> Array:
    vector = vectors[0][:kept].astype(np.float32, copy=False)
    if len(vectors) > 1:
        vector = np.average(np.array(vectors, np.float32), axis=0, weights=_shares(windows))[:kept].astype(np.float32)
    return normalized(vector) if normalizes and (kept < len(vectors[0]) or len(vectors) > 1) else vector


def _sparse(how: Joins, most: int, windows: list[Window], vectors: list[Array]) -> Array:
    return sparse.largest(sparse.joined(vectors, how, _shares(windows)), most)


def _weighed_tokens(most: int, windows: list[Window], weights: list[Array]) -> Array:
    return _sparse(
        "max", most, windows, [sparse.of_tokens(x.row, own) for x, own in zip(windows, weights, strict=True)]
    )


def _token_vectors(model: TextModel, is_query: bool, kept: int, windows: list[Window], outputs: list[Array]) -> Array:
    """Those of each window in turn."""
    skipped = model.text.skipped_ids.get("query" if is_query else "document", [])
    ids = (window.row[0] for window in windows)
    vectors = np.concatenate([x[: len(own)][~np.isin(own, skipped)] for own, x in zip(ids, outputs, strict=True)])
    vectors = vectors.astype(np.float32, copy=False)
    return normalized(vectors[:, :kept]) if kept < vectors.shape[1] else vectors


def normalized(x: Array) -> Array:
    return np.asarray(x / np.maximum(np.sqrt(np.square(x).sum(-1, keepdims=True)), _LEAST_NORM))


def _max_sim(query: Array, document: Array) -> float:
    """Without BLAS, whose threads would compete with the engine's."""
    total = 0.0
    for start in range(0, len(query) if len(document) else 0, _QUERY_TOKENS_A_STEP):
        terms = query[start : start + _QUERY_TOKENS_A_STEP]
        best = np.full(len(terms), -np.inf)
        for first in range(0, len(document), _DOCUMENT_TOKENS_A_STEP):
            checkpoint()
            products = np.einsum("td,qd->tq", document[first : first + _DOCUMENT_TOKENS_A_STEP], terms)
            best = np.maximum(best, products.max(0))
        total += best.sum()
    return total
