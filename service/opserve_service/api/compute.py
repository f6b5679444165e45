"""The routes that run or explain an op or a graph."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from opserve.errors import Invalid, NotFound
from opserve_engine import Call, Engine, Result, catalogue, nearest, validate

from ..http.auth import Role
from ..http.replies import Reply
from ..http.request import Request
from ..http.routing import Routes
from ..scheduler import Binder
from ..service import Service
from ..store import Model
from ..store.compiling import without_text
from .codec import decode, encode
from .models import find_model, graph_binder, use_model
from .schemas import (
    CallReply,
    ExplainCall,
    Explanation,
    GraphCall,
    GraphOptions,
    ModelCall,
    OpCall,
    OpList,
    OpRecord,
)
from .tensors import TensorReader

B = TypeVar("B", bound=OpCall | GraphOptions)

routes = Routes[Service]("Compute")
OPS = catalogue()


def _op_record(request: Request) -> dict[str, Any]:
    name = request.params["op"]
    if name not in OPS:
        raise NotFound(f'there is no op "{name[:100]}".{nearest(name[:100], OPS)}')
    request.record.op = name
    return OPS[name]


@cache
def _list_inputs(op: str) -> frozenset[str]:
    return frozenset(given["name"] for given in OPS[op]["inputs"] if given["list"])


@routes.add("GET", "/v1/ops", Role.COMPUTE, reply=OpList)
async def list_ops(service: Service, request: Request) -> Reply:
    """Every op's inputs, attrs with their defaults, outputs, and an example call."""
    return await encode(request, {"ops": list(OPS.values())})


@routes.add("GET", "/v1/ops/{op}", Role.COMPUTE, reply=OpRecord)
async def describe_op(service: Service, request: Request) -> Reply:
    """One op's inputs, attrs with their defaults, outputs, and an example call."""
    return await encode(request, _op_record(request))


@routes.add("POST", "/v1/ops/{op}", Role.COMPUTE, body=OpCall, reply=CallReply)
async def run_op(service: Service, request: Request) -> Reply:
    """Run one op."""
    op = _op_record(request)["name"]
    body = await _read(service, request, OpCall, _read_op_tensors)

    def bind(engine: Engine, quick: bool) -> Call:
        return engine.bind_op(op, body.inputs, body.attrs, quick=quick)

    result = await service.scheduler.run(request.context, bind, body.device, body.profile)
    return await encode(request, _document(result))


@routes.add("POST", "/v1/run", Role.COMPUTE, body=GraphCall, reply=CallReply)
async def run_graph(service: Service, request: Request) -> Reply:
    """Run a graph that is sent with the call, with gradients if `grad` asks for them."""
    body = await _read(service, request, GraphCall, _read_graph_tensors)
    if isinstance(body.graph, str):
        raise Invalid("graph must be an object; to run a registered one, post to /v1/graphs/{name}/run", "graph")
    bind = _binder(body.graph, body)
    result = await service.scheduler.run(request.context, bind, body.device, body.profile)
    return await encode(request, _document(result))


@routes.add("POST", "/v1/graphs/{name}/run", Role.INFER, body=ModelCall, reply=CallReply)
async def run_registered_graph(service: Service, request: Request) -> Reply:
    """Run the current version of a registered graph, or the one given."""
    body = await _read(service, request, ModelCall, _read_graph_tensors)
    model = await find_model(service, request, request.params["name"], body.version)
    use_model(request, model, body.outputs)
    profile = body.profile and request.allows(Role.COMPUTE)  # it would show the graph's ops and nodes
    result = await service.scheduler.run(request.context, _binder(model, body), body.device, profile)
    return await encode(request, _document(result, model.version))


@routes.add("POST", "/v1/explain", Role.COMPUTE, body=ExplainCall, reply=Explanation)
async def explain(service: Service, request: Request) -> Reply:
    """The output shapes, steps, FLOPs and memory of a call. Nothing runs: an input may be just a dtype and shape."""
    body = await _read(service, request, ExplainCall, _read_graph_tensors, specs=True)
    graph, more = body.graph, {}
    if isinstance(graph, str):
        graph = await find_model(service, request, graph, body.version)
        use_model(request, graph, body.outputs)
        more["version"] = graph.version
    elif body.version is not None:
        raise Invalid("version goes with the name of a registered graph", "version")
    scheduler = service.scheduler
    call = await scheduler.plan(request.context, scheduler.worker_for(body.device), _binder(graph, body))
    return await encode(request, await request.context.offload(call.explain) | more)


async def _read(
    service: Service,
    request: Request,
    schema: type[B],
    read_tensors: Callable[[B, TensorReader], None],
    specs: bool = False,
) -> B:
    """The checked body, with its tensors in the engine's forms."""
    document, context, reader = await decode(request, required=True), request.context, TensorReader(request, specs)
    if context.is_light:
        body = _check(document, schema, read_tensors, reader)
    else:
        body = await context.offload(_check, document, schema, read_tensors, reader)
    if reader.refs:
        await context.offload(reader.load_refs, service.store, threads=service.store.threads)
    request.record.inputs = body.inputs
    return body


def _check(document: Any, schema: type[B], read_tensors: Callable[[B, TensorReader], None], reader: TensorReader) -> B:
    body = validate(schema, document)
    reader.request.context.limit_time(body.timeout_ms)
    read_tensors(body, reader)
    return body


def _read_op_tensors(body: OpCall, reader: TensorReader) -> None:
    reader.by_name(body.inputs, "inputs", _list_inputs(reader.request.record.op))


def _read_graph_tensors(body: GraphOptions, reader: TensorReader) -> None:
    reader.by_name(body.inputs, "inputs")
    if body.constants is not None:
        reader.request.require(Role.COMPUTE, "replacing constants", "constants")
        reader.by_name(body.constants, "constants")
    if body.grad is not None:
        reader.request.require(Role.COMPUTE, "a gradient", "grad")
        if isinstance(body.grad, dict) and body.grad.get("seed") is not None:
            reader.in_place(body.grad, "seed", "grad.seed")
    if isinstance(body, GraphCall | ExplainCall) and not isinstance(body.graph, str):
        if not isinstance(body.graph, dict):
            raise Invalid("graph must be an object with inputs, nodes and outputs", "graph")
        body.graph = without_text(body.graph)
        if "constants" in body.graph:
            reader.by_name(body.graph["constants"], "graph.constants")


def _binder(graph: Model | dict[str, Any], body: GraphOptions) -> Binder:
    return graph_binder(graph, body.inputs, outputs=body.outputs, constants=body.constants, grad=body.grad)


def _document(result: Result, version: int | None = None) -> dict[str, Any]:
    document: dict[str, Any] = {"outputs": result.outputs}
    if version is not None:
        document["version"] = version
    if result.grads is not None:
        document["grads"] = result.grads
    if result.profile is not None:
        document["profile"] = result.profile
    return document
