"""The OpenAPI document, from the table of routes and the catalogue of ops, and the page that shows it."""

import inspect
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from opserve import __version__, wire

from ..http.auth import Role
from ..http.events import EVENT_STREAM
from ..http.replies import ErrorForm, Reply, json_reply
from ..http.request import Request
from ..http.routing import Route, Routes
from ..service import Service
from .anthropic import errors as anthropic_errors
from .compute import OPS
from .form import FORM
from .openai import errors as openai_errors
from .pages import page
from .schemas import Error, OpCall

Schema = dict[str, Any]

_DIALECT_ERRORS: dict[ErrorForm, type[BaseModel]] = {
    openai_errors.error_form: openai_errors.OpenAIError,
    anthropic_errors.error_form: anthropic_errors.AnthropicError,
}


def with_document(others: Sequence[Route[Service]]) -> list[Route[Service]]:
    """These routes, and the two that describe them all."""
    routes = Routes[Service]("Server")
    described = cache(lambda: document([*others, *routes]))

    @routes.add("GET", "/openapi.json", Role.INFER, raw=[wire.JSON])
    async def openapi_document(service: Service, request: Request) -> Reply:
        """This document."""
        return json_reply(await request.context.offload(described))

    @routes.add("GET", "/docs", Role.ANYONE, raw=["text/html"])
    async def openapi_page(service: Service, request: Request) -> Reply:
        """This document as a page, which asks for a key if the server needs one."""
        return page("docs")

    return [*others, *routes]


def document(table: Sequence[Route[Service]]) -> Schema:
    models: list[type[BaseModel]] = [Error, *_DIALECT_ERRORS.values()]
    models += [model for route in table for model in (route.body, route.reply) if model]
    refs, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    schemas = {model: refs[model, "validation"] for model in models}
    components = definitions["$defs"]
    # The engine and the store type their tensors loosely, as the codec has read them by then.
    for graph in ("GraphSpec", "RegisteredGraph"):
        components[graph]["properties"]["constants"]["additionalProperties"] = _ref("AnyTensor")
    components["GradSpec"]["properties"]["seed"] = _ref("AnyTensor")
    paths: dict[str, Schema] = {}
    for route in table:
        paths.setdefault(route.path.replace(":path}", "}"), {})[route.method.lower()] = _operation(route, schemas)
    for name, record in OPS.items():
        general = paths["/v1/ops/{op}"]["post"]
        paths[f"/v1/ops/{name}"] = {"post": _op_operation(record, general, components[OpCall.__name__])}
    return {
        "openapi": "3.1.0",
        "info": {"title": "opserve", "version": __version__, "description": "Models, graphs and tensor ops over HTTP."},
        "servers": [{"url": "."}],  # wherever this document was found, so behind any path prefix
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _ref(name: str) -> Schema:
    return {"$ref": f"#/components/schemas/{name}"}


def _content(schema: Schema | None, raw: Sequence[str] = (), packed: bool = True) -> Schema:
    formats = () if schema is None else (wire.JSON, wire.MSGPACK) if packed else (wire.JSON,)
    return {media: {} for media in raw} | {media: {"schema": schema} for media in formats}


def _operation(route: Route[Service], schemas: dict[Any, Schema]) -> Schema:
    packed = route.path.startswith("/v1/")
    names = re.findall(r"{(\w+)", route.path)
    reads = route.method in ("GET", "HEAD")
    success = _content(schemas.get(route.reply), route.raw if reads else (), packed)
    success |= {EVENT_STREAM: {}} if route.streams else {}
    error = schemas[_DIALECT_ERRORS.get(route.error_form, Error)]
    operation: Schema = {
        "operationId": "_".join([route.method.lower(), *re.findall(r"\w+", route.path)]),
        "summary": route.handler.__name__.replace("_", " ").capitalize(),
        "description": inspect.getdoc(route.handler) or "",
        "tags": [route.tag],
        "parameters": [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
        + [{"name": name, "in": "query", "schema": schema} for name, schema in route.query.items()],
        "responses": {
            "200": {"description": "Success.", "content": success},
            "default": {"description": "An error.", "content": _content(error, packed=False)},
        },
    }
    if FORM in route.raw:
        operation["requestBody"] = {"required": True, "content": {FORM: {"schema": schemas[route.body]}}}
        operation["responses"]["200"]["content"].pop(wire.MSGPACK)
    elif not reads and (route.body or route.raw):
        operation["requestBody"] = {"content": _content(schemas.get(route.body), route.raw, packed)}
    if route.role is not Role.ANYONE:
        operation["security"] = [{"key": []}, {}]
        operation["description"] += f"\n\nOn a server with keys, this needs the role `{route.role.value}`."
    return operation


def _object(properties: Schema, required: list[str]) -> Schema:
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _op_operation(record: Schema, general: Schema, call: Schema) -> Schema:
    """The general route, with one op's own inputs, attrs and example."""
    tensor = _ref("AnyTensor")
    inputs = {each["name"]: {"type": "array", "items": tensor} if each["list"] else tensor for each in record["inputs"]}
    inputs |= {attr["name"]: tensor for attr in record["attrs"] if attr["as_input"]}
    attrs = {
        attr["name"]: attr["schema"] | ({} if attr["required"] else {"default": attr["default"]})
        for attr in record["attrs"]
    }
    needed_inputs = [each["name"] for each in record["inputs"] if not each["optional"]]
    needed_attrs = [attr["name"] for attr in record["attrs"] if attr["required"] and not attr["as_input"]]
    fields = {"inputs": _object(inputs, needed_inputs), "attrs": _object(attrs, needed_attrs)}
    required = ["inputs"] * bool(needed_inputs) + ["attrs"] * bool(needed_attrs)
    body = _object(call["properties"] | fields, required) | {"examples": [record["example"]]}
    return general | {
        "operationId": f"op_{record['name']}",
        "summary": record["name"],
        "description": record["doc"],
        "tags": [f"Ops: {record['family']}"],
        "parameters": [],
        "requestBody": {"required": True, "content": _content(body)},
    }
