"""What the text routes share with each other and with OpenAI's: the form of errors, lenient bodies, and `model`."""

import re
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, Field, model_validator

from opserve import wire
from opserve.errors import Invalid, NotFound, OpserveError, TooLarge, Unavailable, Unreadable
from opserve.text import Task
from opserve_engine import validate

from ..http.request import Request
from ..service import Service
from ..settings import GRAPH_NAME
from ..store import TextModel, listing
from .codec import decode, formats
from .models import find_model, use_model
from .schemas import Body

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ROUTES = {
    "embed": "/v1/embeddings",
    "rerank": "/v1/rerank",
    "classify": "/v1/classify",
    "tag": "/v1/classify",
    "generate": "/v1/completions",
}
_MODEL = re.compile(r"(?:hf://)?(?P<name>.*?)(?::(?P<version>[0-9]{1,18}))?", re.DOTALL)
_SURROGATE = re.compile(rb"\\(?:\\|ud[89ab]..\\ud[c-f]..|(?P<lone>ud[89a-f]..))", re.IGNORECASE)
_BYTES_A_CHARACTER = 6  # as \uXXXX


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None = Field(description="The field at fault, such as `input[3]`.")
    code: str = Field(description="The same stable word as on the other routes.")


class OpenAIError(BaseModel):
    error: ErrorDetail


def error_form(error: OpserveError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.where, "code": error.code}}


class Lenient(Body):
    """Stock clients send more than they need to, so a null counts as left out."""

    ignored: ClassVar[set[str]] = set()
    """Fields that change nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {name: value for name, value in data.items() if value is not None and name not in cls.ignored}


class OpenAIBody(Lenient):
    ignored: ClassVar = {"user", "store", "metadata"}
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}
    """Fields that would change the result, each with those of its values that do not."""

    model: str | None = Field(None, max_length=300)
    """A graph's name, `name:3` for a version, or its Hub id. It may be left out if one model has the route's task."""
    timeout_ms: float | None = Field(None, gt=0)
    """Counted from the request's arrival."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, idle_values in cls.unsupported.items():
            if data.get(name) not in (None, *idle_values):
                raise Invalid(f"{name} is not supported", name)
        return {name: value for name, value in data.items() if name not in cls.unsupported}


B = TypeVar("B", bound=OpenAIBody)


async def read_body(request: Request, schema: type[B]) -> B:
    context, most_bytes = request.context, _BYTES_A_CHARACTER * request.settings.max_text_chars + (1 << 20)
    if int(request.header("content-length")[-20:] or 0) > most_bytes:
        raise TooLarge(f"the body has over {most_bytes:,} bytes, the limit of text routes (see --max-text-chars)")
    try:
        document = await decode(request, required=True)
    except Unreadable as error:
        if formats(request)[0] != wire.JSON or "surrogate" not in error.message:
            raise
        document = await context.offload(_decode_mended, await request.body(), request.settings.max_nesting)
    body = validate(schema, document) if context.is_light else await context.offload(validate, schema, document)
    context.limit_time(body.timeout_ms)
    return body


def _decode_mended(body: memoryview, nesting: int) -> Any:
    """JavaScript cuts strings between the halves of an emoji. Such a half becomes U+FFFD, and spoils no other text."""
    return wire.decode(
        _SURROGATE.sub(lambda found: rb"\ufffd" if found["lone"] else found[0], body), wire.JSON, nesting
    )


async def find_text_model(service: Service, request: Request, asked: str | None, *tasks: Task) -> TextModel:
    """The model that a body's `model` means. It must have one of `tasks`, if any are given."""
    name, version = _split_version(asked or "")
    try:
        if not GRAPH_NAME.fullmatch(name):
            name = await _search(service, request, name, tasks)
        try:
            model = await find_model(service, request, name, version)
        except NotFound as error:
            if error.where == "version" or (by_hub_id := await _search(service, request, name, tasks)) == name:
                raise
            model = await find_model(service, request, by_hub_id, version)
    except NotFound as error:
        if service.settings.model and not service.ready and service.state != "draining":
            raise Unavailable("the server is still loading its models", retry_after=1) from None
        raise NotFound(error.message, "model") from None
    use_model(request, model, None)
    if not isinstance(model, TextModel):
        raise Invalid(f'graph "{model.name}" has no tokenizer; push it from a model\'s folder or from hf://', "model")
    if tasks and (task := model.text.task) not in tasks:
        raise Invalid(f'"{model.name}" has the task {task}, not {" or ".join(tasks)}; use {_ROUTES[task]}', "model")
    return model


def _split_version(asked: str) -> tuple[str, int | None]:
    parts = _MODEL.fullmatch(asked)
    assert parts
    return parts["name"], int(parts["version"]) if parts["version"] else None


async def _search(service: Service, request: Request, wanted: str, tasks: tuple[Task, ...]) -> str:
    """The name of the model that has this name or Hub id or, if none is wanted, of the only one for these tasks."""
    models = await request.context.wait(service.store.look_up(listing.list_text_models, service.store.folder))
    able = [model for model in models if not tasks or model["text"]["task"] in tasks]

    def named(among: list[dict[str, Any]]) -> list[str]:
        by_hub_id = [model["name"] for model in among if (model["text"]["hub_id"] or "").lower() == wanted.lower()]
        return [model["name"] for model in among if model["name"] == wanted] or by_hub_id

    names = named(able) or named(models) if wanted else [model["name"] for model in able]
    if len(names) == 1:
        return names[0]
    kind = f"for the task {' or '.join(tasks)}" if tasks else "for text"
    if names:
        which = f"come from {wanted}" if wanted else f"are {kind}"
        raise Invalid(f"several models {which}, so `model` must name one: {', '.join(names[:20])}", "model")
    served = ", ".join(model["name"] for model in able[:20]) or "none; add one with `opserve push NAME hf://org/name`"
    missing = f"there is no model {wanted[:140]!r}" if wanted else "no model was named"
    raise NotFound(f"{missing}. The server's models {kind}: {served}", "model")
