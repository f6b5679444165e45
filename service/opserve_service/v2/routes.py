"""The /v2 routes. A call goes through the same keys, admission, batching and workers as one on /v1."""

import zlib
from collections.abc import Iterable

from opserve import __version__, wire
from opserve.errors import OpserveError
from opserve_engine import validate

from ..api import status
from ..auth import Role
from ..calls import find_model, run_model
from ..model import Model
from ..replies import Reply, json_reply
from ..request import Request
from ..routing import Routes
from ..store import listing
from ..store.registry import MOST_MODELS
from ..store.routes import version_in_path
from . import metadata, protocol, schemas

BINARY = "application/octet-stream"

# What takes well under a millisecond, and so is done on the event loop.
_LIGHT_JSON = 64 << 10
_LIGHT_BODY = 8 << 20  # Binary tensors are only viewed, but a bool one is scanned.

_WINDOW_BITS = {"gzip": zlib.MAX_WBITS | 16, "deflate": zlib.MAX_WBITS}

routes = Routes("Open Inference Protocol")


@routes.add("GET", "/v2", Role.INFER)
async def server_metadata(request: Request) -> Reply:
    """The server's name, version and extensions."""
    extensions = ["binary_tensor_data", "model_configuration", "model_repository", "parameters"]
    return json_reply({"name": "opserve", "version": __version__, "extensions": extensions})


routes.add("GET", "/v2/health/live", Role.ANYONE)(status.live)
routes.add("GET", "/v2/health/ready", Role.ANYONE)(status.ready)


async def _model(request: Request) -> Model:
    return await find_model(request, request.params["name"], version_in_path(request))


@routes.add("GET", "/v2/models/{name}/versions/{version}/ready", Role.INFER)
@routes.add("GET", "/v2/models/{name}/ready", Role.INFER)
async def model_ready(request: Request) -> Reply:
    """200 once the version is compiled and the server is ready."""
    await status.ready(request)
    return json_reply({"name": (await _model(request)).name, "ready": True})


@routes.add("GET", "/v2/models/{name}/versions/{version}", Role.INFER)
@routes.add("GET", "/v2/models/{name}", Role.INFER)
async def model_metadata(request: Request) -> Reply:
    """A graph's versions, and the inputs and outputs of one: by default the current one."""
    store, model = request.service.store, await _model(request)
    index = await store.off_loop(store.graph(model.name).index)
    return json_reply(metadata.metadata(model, index.versions))


@routes.add("GET", "/v2/models/{name}/versions/{version}/config", Role.INFER)
@routes.add("GET", "/v2/models/{name}/config", Role.INFER)
async def model_config(request: Request) -> Reply:
    """A version, as a Triton model configuration."""
    return json_reply(metadata.config(await _model(request), request.service.settings))


@routes.add("POST", "/v2/repository/index", Role.INFER, body=schemas.IndexRequest)
async def repository_index(request: Request) -> Reply:
    """Every version of every graph. The body may be empty."""
    store, only_ready = request.service.store, validate(schemas.IndexRequest, await request.decode()).ready
    graphs = await store.off_loop(listing.list_all_versions, store.folder)
    for graph in graphs[:MOST_MODELS]:  # Current versions are compiled already, unless something keeps them from it.
        for version in graph["versions"]:
            if "error" not in version and version["version"] == graph["current"]:
                try:
                    await store.model(graph["name"], version["version"])
                except OpserveError as error:
                    version["error"] = error.message
    return json_reply(metadata.index_entries(graphs, only_ready))


@routes.add("POST", "/v2/models/{name}/versions/{version}/infer", Role.INFER, body=schemas.InferRequest, raw=[BINARY])
@routes.add("POST", "/v2/models/{name}/infer", Role.INFER, body=schemas.InferRequest, raw=[BINARY])
async def infer(request: Request) -> Reply:
    """Run a version, by default the current one. Tensors are JSON, or follow the JSON as binary data."""
    body = await request.body()
    split = protocol.json_length(request.header(protocol.HEADER_LENGTH), len(body))
    nesting = request.service.settings.max_nesting
    if split <= _LIGHT_JSON and len(body) <= _LIGHT_BODY:
        inference = protocol.read_request(body, split, nesting)
    else:
        request.reserve_decoding(split)
        inference = await request.offload(protocol.read_request, body, split, nesting)
    request.limit_time(inference.timeout_ms)
    model = await _model(request)
    outputs = list(inference.outputs) if inference.outputs else None
    results = await run_model(request, model, inference.inputs, outputs, device=inference.device)
    coding = _coding(request.header("accept-encoding"))

    def reply() -> Reply:
        text, raw = protocol.write_reply(inference, model.name, model.version, results)
        headers = [(protocol.HEADER_LENGTH.encode(), b"%d" % sum(map(len, text)))] if raw else []
        parts = [*text, *raw]
        if coding:
            parts = _compressed(parts, coding)
            headers.append((b"content-encoding", coding.encode()))
        return Reply(parts, BINARY if raw else wire.JSON, headers=headers)

    values = sum(results[name].size for name, binary in inference.forms(results).items() if coding or not binary)
    if values <= request.LIGHT_VALUES and not coding:
        return reply()
    request.reserve_json(values)
    return await request.offload(reply)


def _coding(accept_encoding: str) -> str | None:
    """The one coding that a caller names, as tritonclient does when told to compress.

    Most HTTP libraries list several unasked. They get none: compressing numbers is slower than sending them.
    """
    coding = accept_encoding.strip().lower()
    return coding if coding in _WINDOW_BITS else None


def _compressed(parts: Iterable[bytes | memoryview], coding: str) -> list[bytes | memoryview]:
    deflater = zlib.compressobj(1, wbits=_WINDOW_BITS[coding])
    return [*map(deflater.compress, parts), deflater.flush()]
