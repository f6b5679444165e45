"""OpenAI's list of models."""

from datetime import datetime
from typing import Any

from ...http.auth import Role
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...store import listing
from ..codec import encode
from ..openai_style import error_form, find_text_model
from .schemas import ModelCard, ModelList

routes = Routes[Service]("Text", error_form)


@routes.add("GET", "/v1/models", Role.INFER, reply=ModelList)
async def list_models(service: Service, request: Request) -> Reply:
    """The graphs whose current version is a text model."""
    models = await service.store.off_loop(listing.list_text_models, service.store.folder)
    return await encode(request, {"object": "list", "data": list(map(_card, models))})


@routes.add("GET", "/v1/models/{model:path}", Role.INFER, reply=ModelCard)
async def get_model(service: Service, request: Request) -> Reply:
    """A text model, by its name, `name:3` or its Hub id."""
    model, store = await find_text_model(service, request, request.params["model"]), service.store
    version = await store.off_loop(listing.read_version, store.graph(model.name), model.version, store.tensors, False)
    return await encode(request, _card(version))


def _card(version: dict[str, Any]) -> dict[str, Any]:
    created = int(datetime.fromisoformat(version["created"]).timestamp())
    card = {"id": version["name"], "object": "model", "created": created, "owned_by": "opserve"}
    return card | {"version": version["version"], **version["text"]}
