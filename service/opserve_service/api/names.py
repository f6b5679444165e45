"""The names that are the server's own, and so may be logged. Any other in a request may be its caller's text."""

import dataclasses
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress

from pydantic import BaseModel

from opserve.errors import OpserveError
from opserve.text import TextConfig

from ..http.request import Request
from ..http.routing import Route
from ..scheduler import HungUp
from ..service import Service
from .compute import OPS
from .openai_style import OpenAIBody


def field_names(routes: Iterable[Route[Service]]) -> frozenset[str]:
    """Of every body and its parts, of the query parameters, and of the ops' inputs and attrs."""
    names = {field["name"] for op in OPS.values() for field in (*op["inputs"], *op["attrs"])}
    names.update(name for route in routes for name in route.query)
    names.update(field.name for field in dataclasses.fields(TextConfig))
    for model in _descendants(BaseModel):
        if model.__module__.startswith("opserve"):
            names.update(field.alias or name for name, field in model.model_fields.items())
            names.update(model.unsupported if issubclass(model, OpenAIBody) else ())
    return frozenset(names)


def _descendants(model: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for child in model.__subclasses__():
        yield child
        yield from _descendants(child)


async def input_names(service: Service, request: Request) -> Container[str]:
    """Those that the registered graph declares, if the request has called one."""
    record = request.record
    if record.graph:
        with suppress(OpserveError, HungUp):
            return (await service.store.model(record.graph, int(record.version), request.context.wait)).signature.inputs
    return ()
