"""The /v2 routes. A call goes through the same keys, admission, batching and workers as one on /v1."""

from opserve import __version__, wire
from opserve.errors import Deadline, OpserveError
from opserve_engine import validate

from ...http.auth import Role
from ...http.replies import Reply, json_reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...store import Model, listing
from ...store.registry import MOST_MODELS
from .. import status
from ..codec import DECODING_FACTOR, JSON_BYTES_A_VALUE, LIGHT_VALUES, decode
from ..models import find_model, graph_binder, use_model, version_in_path
from . import metadata, protocol, schemas

BINARY = "application/octet-stream"

# What takes well under a millisecond, and so is done on the event loop.
_LIGHT_JSON = 64 << 10
_LIGHT_BODY = 8 << 20  # Binary tensors are only viewed, but a bool one is scanned.

routes = Routes[Service]("Open Inference Protocol")


@routes.add("GET", "/v2", Role.INFER)
async def server_metadata(service: Service, request: Request) -> Reply:
    """The server's name, version and extensions."""
    extensions = ["binary_tensor_data", "model_configuration", "parameters"]
    return json_reply({"name": "opserve", "version": __version__, "extensions": extensions})


routes.add("GET", "/v2/health/live", Role.ANYONE)(status.live)
routes.add("GET", "/v2/health/ready", Role.ANYONE)(status.ready)


async def _model(service: Service, request: Request) -> Model:
    return await find_model(service, request, request.params["name"], version_in_path(request))


@routes.add("GET", "/v2/models/{name}/versions/{version}/ready", Role.INFER)
@routes.add("GET", "/v2/models/{name}/ready", Role.INFER)
async def model_ready(service: Service, request: Request) -> Reply:
    """200 once the version is compiled and the server is ready."""
    await status.ready(service, request)
    return json_reply({"name": (await _model(service, request)).name, "ready": True})


@routes.add("GET", "/v2/models/{name}/versions/{version}", Role.INFER)
@routes.add("GET", "/v2/models/{name}", Role.INFER)
async def model_metadata(service: Service, request: Request) -> Reply:
    """A graph's versions, and the inputs and outputs of one: by default the current one."""
    store, model = service.store, await _model(service, request)
    index = await store.off_loop(store.graph(model.name).index)
    return json_reply(metadata.metadata(model, index.versions))


@routes.add("GET", "/v2/models/{name}/versions/{version}/config", Role.INFER)
@routes.add("GET", "/v2/models/{name}/config", Role.INFER)
async def model_config(service: Service, request: Request) -> Reply:
    """A version, as a Triton model configuration."""
    return json_reply(metadata.config(await _model(service, request), service.settings))


@routes.add("POST", "/v2/repository/index", Role.INFER, body=schemas.IndexRequest)
async def repository_index(service: Service, request: Request) -> Reply:
    """Every version of every graph. The body may be empty."""
    store, only_ready = service.store, validate(schemas.IndexRequest, await decode(request)).ready
    graphs = await store.off_loop(listing.list_all_versions, store.folder)
    for graph in graphs[:MOST_MODELS]:  # Current versions are compiled already, unless something keeps them from it.
        for version in graph["versions"]:
            if "error" not in version and version["version"] == graph["current"]:
                try:
                    await store.model(graph["name"], version["version"], request.context.wait)
                except Deadline:
                    raise
                except OpserveError as error:
                    version["error"] = error.message
    return json_reply(metadata.index_entries(graphs, only_ready))


@routes.add("POST", "/v2/models/{name}/versions/{version}/infer", Role.INFER, body=schemas.InferRequest, raw=[BINARY])
@routes.add("POST", "/v2/models/{name}/infer", Role.INFER, body=schemas.InferRequest, raw=[BINARY])
async def infer(service: Service, request: Request) -> Reply:
    """Run a version, by default the current one. Tensors are JSON, or follow the JSON as binary data."""
    body, context = await request.body(), request.context
    split = protocol.json_length(request.header(protocol.HEADER_LENGTH), len(body))
    nesting = service.settings.max_nesting
    context.is_light = split <= _LIGHT_JSON and len(body) <= _LIGHT_BODY
    if context.is_light:
        inference = protocol.read_request(body, split, nesting)
    else:
        context.reserve(DECODING_FACTOR * split)
        inference = await context.offload(protocol.read_request, body, split, nesting)
    context.limit_time(inference.timeout_ms)
    request.record.inputs = inference.inputs
    model = await _model(service, request)
    outputs = list(inference.outputs) if inference.outputs else None
    use_model(request, model, outputs)
    bind = graph_binder(model, inference.inputs, outputs=outputs)
    results = (await service.scheduler.run(context, bind, inference.device)).outputs

    def reply() -> Reply:
        """Never compressed, whatever the caller accepts: compressing numbers is slower than sending them."""
        text, raw = protocol.write_reply(inference, model.name, model.version, results)
        headers = [(protocol.HEADER_LENGTH.encode(), b"%d" % sum(map(len, text)))] if raw else []
        return Reply([*text, *raw], BINARY if raw else wire.JSON, headers=headers)

    values = sum(results[name].size for name, binary in inference.forms(results).items() if not binary)
    if values <= LIGHT_VALUES:
        return reply()
    context.reserve(JSON_BYTES_A_VALUE * values)
    return await context.offload(reply)
