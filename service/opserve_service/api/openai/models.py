"""OpenAI's list of models, and the one that a body's `model` means."""

from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from opserve.errors import Invalid, NotFound, Unavailable
from opserve.text import Task

from ...http.auth import Role
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...store import listing
from ...tasks import TextModel
from ..codec import encode
from ..models import use_model
from .errors import error_form

routes = Routes[Service]("Text", error_form)

_ROUTES = {
    **dict.fromkeys(["embed", "embed_sparse", "embed_tokens"], "/v1/embeddings"),
    "rerank": "/v1/rerank",
    "classify": "/v1/classify",
    "tag": "/v1/classify",
    "generate": "/v1/completions",
    "transcribe": "/v1/audio/transcriptions",
}


class ModelCard(BaseModel):
    """The fields from `type` on are those that Anthropic's clients read."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    version: int
    task: Task
    max_tokens: int
    hub_id: str | None
    revision: str | None
    modalities: list[str] | None = Field(None, description='Of a model that takes images: "image", and any "text".')
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_input_tokens: int


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]
    has_more: Literal[False]


async def find_text_model(service: Service, request: Request, asked: str | None, *tasks: Task) -> TextModel:
    """It must have one of `tasks`, if any are given."""
    try:
        with request.context.timings.preparing():
            model = await service.text_models.find(request.context, asked, tasks)
    except NotFound as error:
        if service.settings.model and not service.ready and service.state != "draining":
            raise Unavailable("the server is still loading its models", retry_after=1) from None
        raise NotFound(error.message, "model") from None
    use_model(request, model, None)
    if not isinstance(model, TextModel):
        raise Invalid(f'graph "{model.name}" has no tokenizer; push it from a model\'s folder or from hf://', "model")
    if tasks and (task := model.text.task) not in tasks:
        if "classify" in tasks and model.text.image and model.own_tokenizer:
            raise Invalid(f'"{model.name}" has no labels of its own, so it needs candidate_labels', "candidate_labels")
        raise Invalid(f'"{model.name}" has the task {task}, not {" or ".join(tasks)}; use {_ROUTES[task]}', "model")
    return model


@routes.add("GET", "/v1/models", Role.INFER, reply=ModelList)
async def list_models(service: Service, request: Request) -> Reply:
    """The graphs whose current version is a text model."""
    cards = [await _card(service, request, entry) for entry in await service.store.text_models(request.context.wait)]
    return await encode(request, {"object": "list", "data": cards, "has_more": False})


@routes.add("GET", "/v1/models/{model:path}", Role.INFER, reply=ModelCard)
async def get_model(service: Service, request: Request) -> Reply:
    """A text model, by its name, `name:3` or its Hub id."""
    model, store = await find_text_model(service, request, request.params["model"]), service.store
    entry = await store.off_loop(listing.read_version, store.graph(model.name), model.version, store.tensors, False)
    return await encode(request, await _card(service, request, entry))


async def _card(service: Service, request: Request, entry: dict[str, Any]) -> dict[str, Any]:
    created = int(datetime.fromisoformat(entry["created"]).timestamp())
    card = {"id": entry["name"], "object": "model", "created": created, "owned_by": "opserve"}
    max_tokens = await service.text_models.max_tokens(request.context, entry)
    card |= {"version": entry["version"], **entry["text"], "max_tokens": max_tokens}
    anthropics = {"type": "model", "display_name": entry["name"], "created_at": entry["created"], "lifecycle": "active"}
    return card | anthropics | {"max_input_tokens": max_tokens}
