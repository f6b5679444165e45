"""The routes that run an encoder on texts, or only tokenize them."""

import base64
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from opserve import wire
from opserve.context import checkpoint
from opserve.errors import Invalid
from opserve.wire import Array

from ...http.auth import Role
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...scheduler import Binder, token_batches
from ...scheduler.token_batches import Tokens
from ...service import Service
from ...store import TextModel
from ..codec import JSON_BYTES_A_VALUE, LIGHT_VALUES, formats
from ..models import graph_binder
from ..openai_style import error_form, find_text_model, read_body
from . import inputs, schemas
from .scores import best_first, entities_of, labels_of, scores_of
from .tokenizing import Tokenizing

T = TypeVar("T")

routes = Routes[Service]("Text", error_form)

_VALUES_AN_ENTRY = 32  # An object of a reply takes about the time and memory of this many numbers.
_LEAST_NORM = 1e-12
_USUAL_PROMPTS = {"query": "", "document": ""}  # which sentence-transformers gives to every model


@routes.add("POST", "/v1/embeddings", Role.INFER, body=schemas.EmbedBody, reply=schemas.Embeddings)
async def embed(service: Service, request: Request) -> Reply:
    """A vector for each text, in the input's order. This is OpenAI's route."""
    body = await read_body(request, schemas.EmbedBody)
    texts = await _read(request, inputs.texts, body.input)
    model = await find_text_model(service, request, body.model, "embed")
    config, width = model.text, model.signature.outputs["embedding"]["shape"][1]
    if (kept := body.dimensions or width) > width:
        raise Invalid(f"dimensions must be at most the model's {width}, but is {kept}", "dimensions")
    tokenizing = Tokenizing(request, model, "input", body.truncate)
    rows = await tokenizing.singles(texts, _prompt(model, body.prompt_name), config.pools_prompt)
    vectors = await _run(service, request, model, rows, body.device)

    def entry(index: int) -> dict[str, Any]:
        vector = vectors[index][:kept].astype("<f4", copy=False)
        if kept < width and config.normalizes:
            vector = vector / max(np.sqrt(np.square(vector).sum()), _LEAST_NORM)
        spelled = (
            base64.b64encode(vector.data).decode() if body.encoding_format == "base64" else _listed(request, vector)
        )
        return {"object": "embedding", "index": index, "embedding": spelled}

    return await _reply(request, model, range(len(rows)), entry, kept * len(rows), object="list")


def _prompt(model: TextModel, asked: str | None) -> str:
    prompts, name = _USUAL_PROMPTS | model.text.prompts, model.text.default_prompt_name if asked is None else asked
    if name is not None and name not in prompts:
        raise Invalid(f'"{model.name}" has no prompt {name[:100]!r}, only {", ".join(prompts)}', "prompt_name")
    return "" if name is None else prompts[name]


@routes.add("POST", "/v2/rerank", Role.INFER, body=schemas.RerankBody, reply=schemas.Ranking)
@routes.add("POST", "/v1/rerank", Role.INFER, body=schemas.RerankBody, reply=schemas.Ranking)
async def rerank(service: Service, request: Request) -> Reply:
    """The documents in the order of their relevance to the query. This is Cohere's route."""
    body = await read_body(request, schemas.RerankBody)
    documents = await _read(request, inputs.documents, body.documents, body.query)
    model = await find_text_model(service, request, body.model, "rerank")
    tokenizing = Tokenizing(request, model, "documents", body.truncate)
    rows = await tokenizing.with_query(body.query, documents, body.max_tokens_per_doc)
    logits = np.array(await _run(service, request, model, rows, body.device), np.float32).reshape(-1)
    scores, order = scores_of(logits, "raw" if body.raw_scores else "sigmoid").tolist(), best_first(logits, body.top_n)

    def entry(index: int) -> dict[str, Any]:
        document = {"document": {"text": documents[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": scores[index], **document}

    echoed = sum(len(documents[index]) for index in order) // JSON_BYTES_A_VALUE if body.return_documents else 0
    return await _reply(request, model, order, entry, echoed, "results", id=request.record.id)


@routes.add("POST", "/v1/classify", Role.INFER, body=schemas.ClassifyBody, reply=schemas.Classification)
async def classify(service: Service, request: Request) -> Reply:
    """The labels of each text or pair of texts or, from a `tag` model, the entities in each text."""
    body = await read_body(request, schemas.ClassifyBody)
    texts, seconds = await _read(request, inputs.texts_and_pairs, body.input)
    model = await find_text_model(service, request, body.model, "classify", "tag")
    config, tokenizing = model.text, Tokenizing(request, model, "input", body.truncate)
    if config.task == "classify":
        rows = await tokenizing.pairs(texts, seconds)
        objects = len(rows) * len(config.labels[: body.top_k])
    elif any(second is not None for second in seconds):
        raise Invalid(f'"{model.name}" tags the words of one text, so it takes no text_pair', "input")
    else:
        rows, offsets = await tokenizing.with_offsets(texts)
        objects = request.record.input_tokens
    logits = await _run(service, request, model, rows, body.device)

    def entry(index: int) -> dict[str, Any]:
        if config.task == "classify":
            return {"index": index, "labels": labels_of(logits[index], config, body.top_k)}
        return {"index": index, "entities": entities_of(logits[index], config, texts[index], offsets[index])}

    return await _reply(request, model, range(len(rows)), entry, _VALUES_AN_ENTRY * objects)


@routes.add("POST", "/v1/tokenize", Role.INFER, body=schemas.TokenizeBody, reply=schemas.Tokenization)
async def tokenize(service: Service, request: Request) -> Reply:
    """The ids of all the tokens of each text, even past the model's limit."""
    body = await read_body(request, schemas.TokenizeBody)
    texts = await _read(request, inputs.texts, body.input)
    model = await find_text_model(service, request, body.model)
    rows = await Tokenizing(request, model, "input").whole(texts, body.add_special_tokens)

    def entry(index: int) -> dict[str, Any]:
        return {"index": index, "ids": _listed(request, rows[index][0])}

    return await _reply(request, model, range(len(rows)), entry, request.record.input_tokens)


def _listed(request: Request, values: Array) -> Any:
    """As a plain list. JSON then gives each float32 in its shortest form."""
    return wire.Flat(values) if formats(request)[1] == wire.JSON else values.tolist()


async def _read(request: Request, read: Callable[..., T], *given: Any) -> T:
    context, arguments = request.context, (*given, request.settings)
    return read(*arguments) if context.is_light else await context.offload(read, *arguments)


async def _run(
    service: Service, request: Request, model: TextModel, rows: Sequence[Tokens], device: str | None
) -> list[Array]:
    """The model's output for each text."""
    scheduler, output = service.scheduler, "embedding" if model.text.task == "embed" else "logits"
    worker, lengths = scheduler.worker_for(device), [row.shape[1] for row in rows]
    budget = request.settings.max_batch_tokens or token_batches.default_budget(worker.engine)
    batches = list(token_batches.cut(lengths, budget))

    def calls() -> Iterator[tuple[Binder, float]]:
        for batch in batches:
            feeds = token_batches.padded([rows[index] for index in batch], model.signature.inputs)
            yield graph_binder(model, feeds), max(1, sum(lengths[index] for index in batch)) / budget

    results = await scheduler.run_in_turns(request.context, worker, calls())
    by_index: dict[int, Array] = {}
    for batch, result in zip(batches, results, strict=True):
        by_index.update(zip(batch, result[output], strict=True))
    return [by_index[index] for index in range(len(rows))]


async def _reply(
    request: Request,
    model: TextModel,
    order: Sequence[int],
    entry: Callable[[int], dict[str, Any]],
    values: int,
    field: str = "data",
    **more: str,
) -> Reply:
    """A list with an entry for each text in `order`. Together, they hold about so many `values`."""
    media, tokens = formats(request)[1], request.record.input_tokens

    def write() -> Reply:
        entries = []
        for index in order:
            checkpoint()
            entries.append(entry(index))
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        document = {**more, "model": model.name, "version": model.version, field: entries, "usage": usage}
        return Reply(wire.encode(document, media), media)

    if (size := values + _VALUES_AN_ENTRY * len(order)) <= LIGHT_VALUES:
        return write()
    request.context.reserve(JSON_BYTES_A_VALUE * size)
    return await request.context.offload(write)
