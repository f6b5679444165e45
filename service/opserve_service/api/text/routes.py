"""The routes that run an encoder on texts or images, or only tokenize them."""

import base64
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from opserve import wire
from opserve.context import checked, checkpoint
from opserve.errors import Invalid, Unreadable
from opserve.text import Task
from opserve.wire import Array

from ...http.auth import Role
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...tasks import TextModel, encode
from ...tasks.encode.scores import best_first, scores_of
from ...tasks.generate import chat_tokens
from ...tasks.images import FORM
from ..codec import JSON_BYTES_A_VALUE, LIGHT_VALUES, formats
from ..openai.bodies import read_body
from ..openai.chat_calls import ChatFields
from ..openai.errors import error_form
from ..openai.models import find_text_model
from . import inputs, schemas

T = TypeVar("T")
B = TypeVar("B", bound=schemas.EncoderBody)

routes = Routes[Service]("Text", error_form)

_VALUES_AN_ENTRY = 32  # An object of a reply takes about the time and memory of this many numbers.


@routes.add("POST", "/v1/embeddings", Role.INFER, body=schemas.EmbedBody, reply=schemas.Embeddings)
async def embed(service: Service, request: Request) -> Reply:
    """A vector for each text or image, or one for each of a text's tokens, in order. This is OpenAI's route."""
    body = await _read_with_images(request, schemas.EmbedBody)
    items = await _read(request, inputs.texts_and_images, body.input)
    model = await find_text_model(service, request, body.model, "embed", "embed_sparse", "embed_tokens")
    options = body.model_dump(include={"prompt_name", "dimensions", "truncate", "device"})
    vectors = await encode.embed(request.context, model, items, **options)

    def entry(index: int) -> dict[str, Any]:
        spelled = _embedding(request, vectors[index], body.encoding_format == "base64")
        return {"object": "embedding", "index": index, "embedding": spelled}

    values = sum(vector.nbytes for vector in vectors) // 4
    return await _reply(request, model, range(len(items)), entry, values, object="list")


def _embedding(request: Request, vector: Array, is_packed: bool) -> Any:
    """OpenAI's clients ask for base64 unbidden, and read any string as one flat vector. So in JSON only that is one."""
    if vector.ndim == 1 and not vector.dtype.names:
        vector = vector.astype("<f4", copy=False)
        return base64.b64encode(vector.data).decode() if is_packed else _listed(request, vector)
    as_tensors = is_packed and formats(request)[1] == wire.MSGPACK
    if vector.dtype.names:
        parts = {name: np.ascontiguousarray(vector[name]) for name in vector.dtype.names}
        return parts if as_tensors else {name: _listed(request, part) for name, part in parts.items()}
    return vector if as_tensors else [_listed(request, row) for row in checked(vector)]


@routes.add("POST", "/v2/rerank", Role.INFER, body=schemas.RerankBody, reply=schemas.Ranking)
@routes.add("POST", "/v1/rerank", Role.INFER, body=schemas.RerankBody, reply=schemas.Ranking)
async def rerank(service: Service, request: Request) -> Reply:
    """The documents in the order of their relevance to the query. This is Cohere's route."""
    body = await read_body(request, schemas.RerankBody)
    documents = await _read(request, inputs.documents, body.documents, body.query + (body.instruction or ""))
    model = await find_text_model(service, request, body.model, "rerank", "embed_tokens")
    options = body.model_dump(include={"instruction", "max_tokens_per_doc", "truncate", "device"})
    logits = await encode.rerank(request.context, model, body.query, documents, **options)
    are_raw = body.raw_scores or model.text.task == "embed_tokens"
    scores, order = scores_of(logits, "raw" if are_raw else "sigmoid").tolist(), best_first(logits, body.top_n)

    def entry(index: int) -> dict[str, Any]:
        document = {"document": {"text": documents[index]}} if body.return_documents else {}
        return {"index": index, "relevance_score": scores[index], **document}

    echoed = sum(len(documents[index]) for index in order) // JSON_BYTES_A_VALUE if body.return_documents else 0
    return await _reply(request, model, order, entry, echoed, "results", id=request.record.id)


@routes.add("POST", "/v1/classify", Role.INFER, body=schemas.ClassifyBody, reply=schemas.Classification)
async def classify(service: Service, request: Request) -> Reply:
    """The labels of each text, pair of texts or image or, from a `tag` model, the entities in each text."""
    body = await _read_with_images(request, schemas.ClassifyBody)
    items, seconds = await _read(request, inputs.with_pairs, body.input)
    model, field = await _find_classifier(service, request, body), "labels"
    context, options = request.context, body.model_dump(include={"truncate", "device"})
    if model.text.task == "classify":
        found = await encode.classify(context, model, items, seconds, top_k=body.top_k, **options)
    elif any(second is not None for second in seconds):
        does = "tags the words of" if model.text.task == "tag" else "matches labels with"
        raise Invalid(f'"{model.name}" {does} one text, so it takes no text_pair', "input")
    elif model.text.task == "tag":
        field, found = "entities", await encode.tag(context, model, items, **options)
    else:
        labels = await _read(request, inputs.labels_and_sentences, body.candidate_labels, body.hypothesis_template)
        found = await encode.match_labels(context, model, items, *labels, top_k=body.top_k, **options)
    values = _VALUES_AN_ENTRY * sum(map(len, found))
    return await _reply(request, model, range(len(items)), lambda index: {"index": index, field: found[index]}, values)


async def _find_classifier(service: Service, request: Request, body: schemas.ClassifyBody) -> TextModel:
    """One with labels of its own or, if the body gives some, one that embeds both images and texts."""
    if body.candidate_labels is None:
        if "hypothesis_template" in body.model_fields_set:
            raise Invalid("hypothesis_template needs candidate_labels", "hypothesis_template")
        return await find_text_model(service, request, body.model, "classify", "tag")
    tasks: list[Task] = [] if body.model else ["embed"]
    model = await find_text_model(service, request, body.model, *tasks)
    if not (model.text.image and model.own_tokenizer):
        rule = "candidate_labels need a model that embeds both images and texts, such as CLIP or SigLIP"
        raise Invalid(f'{rule}, which "{model.name}" does not', "candidate_labels")
    return model


@routes.add("POST", "/v1/tokenize", Role.INFER, body=schemas.TokenizeBody, reply=schemas.Tokenization)
async def tokenize(service: Service, request: Request) -> Reply:
    """The ids of all the tokens of each text, or of a chat's prompt, even past the model's limit."""
    body = await read_body(request, schemas.TokenizeBody)
    given = body.model_fields_set
    if stray := sorted(given & ({"input", "add_special_tokens"} if body.messages else ChatFields.model_fields.keys())):
        raise Invalid(f"{stray[0]} {'does not go with' if body.messages else 'needs'} messages", stray[0])
    if body.messages:
        model = await find_text_model(service, request, body.model, "generate")
        ids = await chat_tokens(request.context, model, body.as_chat(body.messages), "messages")
        request.context.timings.input_tokens = len(ids)
        return await _reply(request, model, [0], lambda index: {"index": index, "ids": ids}, len(ids))
    texts = await _read(request, inputs.texts, body.input)
    model = await find_text_model(service, request, body.model)
    rows = await encode.tokenize(request.context, model, texts, add_special_tokens=body.add_special_tokens)

    def entry(index: int) -> dict[str, Any]:
        return {"index": index, "ids": _listed(request, rows[index])}

    return await _reply(request, model, range(len(rows)), entry, request.context.timings.input_tokens)


def _listed(request: Request, values: Array) -> Any:
    """As a plain list. JSON then gives each float32 in its shortest form."""
    return wire.Flat(values) if formats(request)[1] == wire.JSON else values.tolist()


async def _read_with_images(request: Request, schema: type[B]) -> B:
    try:
        return await read_body(request, schema)
    except Unreadable as error:
        is_upload = request.header("content-type").startswith(("image/", "multipart/")) or "codec" in error.message
        advice = f'. A file is not uploaded by itself: send {{"input": {FORM}}}'
        raise Unreadable(error.message + advice * is_upload, error.where) from None


async def _read(request: Request, read: Callable[..., T], *given: Any) -> T:
    context, arguments = request.context, (*given, request.settings)
    return read(*arguments) if context.is_light else await context.offload(read, *arguments)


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
    media, tokens = formats(request)[1], request.context.timings.input_tokens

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
