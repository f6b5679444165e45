"""The routes that run or explain an op or a graph."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, TypeVar

from opserve import wire
from opserve.errors import Invalid, NotFound, Unreadable
from opserve_engine import Call, Engine, Result, catalogue, nearest, validate

from .. import calls
from ..auth import Role
from ..model import Model
from ..replies import Reply
from ..request import Request
from ..routing import Routes
from ..tensors import TensorReader, WouldBlock
from .schemas import (
    CallOptions,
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

B = TypeVar("B", bound=CallOptions)
C = TypeVar("C", OpCall, ModelCall)

routes = Routes("Compute")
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
async def list_ops(request: Request) -> Reply:
    """Every op's inputs, attrs with their defaults, outputs, and an example call."""
    return await request.reply({"ops": list(OPS.values())})


@routes.add("GET", "/v1/ops/{op}", Role.COMPUTE, reply=OpRecord)
async def describe_op(request: Request) -> Reply:
    """One op's inputs, attrs with their defaults, outputs, and an example call."""
    return await request.reply(_op_record(request))


@routes.add("POST", "/v1/ops/{op}", Role.COMPUTE, body=OpCall, reply=CallReply)
async def run_op(request: Request) -> Reply:
    """Run one op."""
    op = _op_record(request)["name"]
    body, inputs = await _read_call(request, OpCall, _read_op_tensors)

    def bind(engine: Engine, cached_only: bool) -> Call | None:
        return engine.bind_op(op, inputs, body.attrs, cached_only=cached_only)

    worker = request.service.worker_for(body.device)
    return await _reply(request, await calls.run(request, worker, bind, inputs, profile=body.profile))


@routes.add("POST", "/v1/run", Role.COMPUTE, body=GraphCall, reply=CallReply)
async def run_graph(request: Request) -> Reply:
    """Run a graph that is sent with the call, with gradients if `grad` asks for them."""
    body = await _read(request, GraphCall, _read_graph_tensors)
    if isinstance(body.graph, str):
        raise Invalid("graph must be an object; to run a registered one, post to /v1/graphs/{name}/run", "graph")
    return await _reply(request, await _run(request, body.graph, body, body.inputs))


@routes.add("POST", "/v1/graphs/{name}/run", Role.INFER, body=ModelCall, reply=CallReply)
async def run_registered_graph(request: Request) -> Reply:
    """Run the current version of a registered graph, or the one given."""
    body, inputs = await _read_call(request, ModelCall, _read_graph_tensors)
    model = await calls.find_model(request, request.params["name"], body.version)
    if body.constants or body.grad is not None or body.profile:
        calls.use_model(request, model, body.outputs)
        outcome = await _run(request, model, body, inputs)
    else:
        outcome = Result(await calls.run_model(request, model, inputs, body.outputs, device=body.device))
    return await _reply(request, outcome, version=model.version)


@routes.add("POST", "/v1/explain", Role.COMPUTE, body=ExplainCall, reply=Explanation)
async def explain(request: Request) -> Reply:
    """The output shapes, steps, FLOPs and memory of a call. Nothing runs: an input may be just a dtype and shape."""
    body = await _read(request, ExplainCall, _read_graph_tensors, specs=True)
    graph, more = body.graph, {}
    if isinstance(graph, str):
        graph = await calls.find_model(request, graph, body.version)
        calls.use_model(request, graph, body.outputs)
        more["version"] = graph.version
    elif body.version is not None:
        raise Invalid("version goes with the name of a registered graph", "version")
    call = await calls.plan(request, request.service.worker_for(body.device), _binder(graph, body, body.inputs))
    return await request.reply(await request.offload(call.explain) | more)


async def _read_call(
    request: Request, schema: type[C], read_tensors: Callable[[C, TensorReader], None]
) -> tuple[C, dict[str, Any]]:
    """As `_read`, with the inputs apart. The rest may be shared with other calls, and must not change."""
    raw, repeats = await request.body(), request.service.repeats
    key = request.record.op, request.media, len(raw)
    if found := repeats.find(key, raw):
        (_, body, request.record.shapes), inputs = found
        request.limit_time(body.timeout_ms)
        return body, inputs
    body = await _read(request, schema, read_tensors)
    inputs, body.inputs = body.inputs, None
    # Constants and gradients need a role, and may name stored tensors.
    if request.media == wire.MSGPACK and not body.model_fields_set & {"constants", "grad"}:
        repeats.learn(key, raw, body, inputs)
    return body, inputs


async def _read(
    request: Request, schema: type[B], read_tensors: Callable[[B, TensorReader], None], specs: bool = False
) -> B:
    """The checked body, with its tensors in the engine's forms."""
    if not await request.body():
        raise Unreadable("the body is empty")
    document = await request.decode()

    def read(may_block: bool) -> B:
        body = validate(schema, document)
        request.limit_time(body.timeout_ms)
        read_tensors(body, TensorReader(request, may_block=may_block, specs=specs))
        return body

    if request.light:
        with suppress(WouldBlock):
            return read(may_block=False)
    return await request.offload(read, True)


def _read_op_tensors(body: OpCall, reader: TensorReader) -> None:
    body.inputs = reader.by_name(body.inputs, "inputs", _list_inputs(reader.request.record.op))


def _read_graph_tensors(body: GraphOptions, reader: TensorReader) -> None:
    body.inputs = reader.by_name(body.inputs, "inputs")
    if body.constants is not None:
        reader.request.require(Role.COMPUTE, "replacing constants", "constants")
        body.constants = reader.by_name(body.constants, "constants")
    if body.grad is not None:
        reader.request.require(Role.COMPUTE, "a gradient", "grad")
        if isinstance(body.grad, dict) and body.grad.get("seed") is not None:
            body.grad = body.grad | {"seed": reader.one(body.grad["seed"], "grad.seed")}
    if isinstance(body, GraphCall | ExplainCall) and not isinstance(body.graph, str):
        if not isinstance(body.graph, dict):
            raise Invalid("graph must be an object with inputs, nodes and outputs", "graph")
        if "constants" in body.graph:
            body.graph = body.graph | {"constants": reader.by_name(body.graph["constants"], "graph.constants")}


def _binder(graph: Any, body: GraphOptions, inputs: dict[str, Any]) -> calls.Binder:
    return calls.graph_binder(graph, inputs, outputs=body.outputs, constants=body.constants, grad=body.grad)


async def _run(request: Request, graph: Model | dict[str, Any], body: GraphOptions, inputs: dict[str, Any]) -> Result:
    worker = request.service.worker_for(body.device)
    return await calls.run(request, worker, _binder(graph, body, inputs), inputs, profile=body.profile)


async def _reply(request: Request, outcome: Result, **more: Any) -> Reply:
    document = {"outputs": outcome.outputs, **more}
    if outcome.grads is not None:
        document["grads"] = outcome.grads
    if outcome.profile is not None:
        document["profile"] = outcome.profile
    return await request.reply(document)
