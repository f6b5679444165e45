"""The names that are the server's own, and so may be logged. Any other in a request may be its caller's text."""

import dataclasses
from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from opserve.text import ImageConfig, TextConfig

from ..http.routing import Route
from ..service import Service
from .compute import OPS
from .openai.bodies import OpenAIBody


def field_names(routes: Iterable[Route[Service]]) -> frozenset[str]:
    """Of every body and its parts, of the query parameters, and of the ops' inputs and attrs."""
    names = {field["name"] for op in OPS.values() for field in (*op["inputs"], *op["attrs"])}
    names.update(name for route in routes for name in route.query)
    names.update(field.name for config in (TextConfig, ImageConfig) for field in dataclasses.fields(config))
    for model in _descendants(BaseModel):
        if model.__module__.startswith("opserve"):
            names.update(field.alias or name for name, field in model.model_fields.items())
            names.update(model.unsupported if issubclass(model, OpenAIBody) else ())
    return frozenset(names)


def _descendants(model: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for child in model.__subclasses__():
        yield child
        yield from _descendants(child)
