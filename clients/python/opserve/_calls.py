"""The calls that run or explain something, for any graph: a built one, or one registered on the server."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NotRequired, TypeAlias, TypedDict, TypeVar

import numpy as np

from . import wire
from ._arrays import TensorLike, as_tensor, as_tensors
from ._graph import Graph, Value
from ._op_calls import OpCall, Options
from ._result import Result
from ._transport import ApiRequest, Driver, Flow, path
from .errors import Invalid

T = TypeVar("T")
Tensors: TypeAlias = Mapping[str, TensorLike]
Described: TypeAlias = Mapping[str, TensorLike | wire.Spec]
Named: TypeAlias = str | Value
Names: TypeAlias = Named | Sequence[Named]

_LARGEST_SHAPE_INPUT = 1 << 16  # Integers can decide shapes, so explaining sends up to this many.


class Grad(TypedDict):
    of: Named
    wrt: Names
    seed: NotRequired[TensorLike | None]


class CallOptions(Options, total=False):
    profile: bool


class RunOptions(CallOptions, total=False):
    outputs: Names | None
    constants: Tensors | None


@dataclass(frozen=True)
class Registered:
    name: str
    version: int | None = None


Target: TypeAlias = Graph | Mapping[str, Any] | Registered


def _name(named: Named, graph: Target, where: str) -> str:
    if not isinstance(named, Value):
        return named
    if isinstance(graph, Graph) and named.graph is not graph:  # where its name may be another value's
        raise Invalid(f"{where}: {named!r} belongs to another graph", where)
    return named.name


def _names(names: Names, graph: Target, where: str) -> list[str]:
    return [_name(named, graph, where) for named in ([names] if isinstance(names, Named) else names)]


def naming_lines(graph: Target, flow: Flow[T]) -> Flow[T]:
    with graph._naming_lines() if isinstance(graph, Graph) else nullcontext():
        return (yield from flow)


def _definition(graph: Graph | Mapping[str, Any]) -> Mapping[str, Any]:
    """A call has no use for a tokenizer, which may be megabytes long."""
    fields = graph.to_dict() if isinstance(graph, Graph) else graph
    return {key: value for key, value in fields.items() if key != "text"}


def _post(driver: Driver, route: str, body: Mapping[str, Any], keyed_by: str = "outputs") -> Flow[Result]:
    reply = yield from driver.send(ApiRequest.call(route, body))
    return Result(reply.document, reply.request_id, keyed_by)


def run_op(driver: Driver, call: OpCall, options: Mapping[str, Any]) -> Flow[Result]:
    inputs: dict[str, Any] = {}
    for name, given in call.inputs.items():
        if name not in call.lists:
            inputs[name] = as_tensor(given, f"inputs.{name}")
        elif hasattr(given, "__len__"):
            inputs[name] = [as_tensor(item, f"inputs.{name}[{i}]") for i, item in enumerate(given)]
        else:
            raise Invalid(f"{call.op}: {name} must be a list of tensors", f"inputs.{name}")
    return _post(driver, path("ops", call.op), {"inputs": inputs, "attrs": call.attrs or None, **options})


def run(
    driver: Driver, graph: Target, inputs: Tensors, grad: Grad | None, options: RunOptions, keyed_by: str = "outputs"
) -> Flow[Result]:
    body: dict[str, Any] = {"inputs": as_tensors(inputs, "inputs"), **options}
    if (outputs := options.get("outputs")) is not None:
        body["outputs"] = _names(outputs, graph, "outputs")
    if (constants := options.get("constants")) is not None:
        body["constants"] = as_tensors(constants, "constants")
    if grad is not None:
        body["grad"] = dict(grad)
        for key, named in (("of", _name), ("wrt", _names)):
            if key in grad:
                body["grad"][key] = named(body["grad"][key], graph, f"grad.{key}")
        if (seed := body["grad"].pop("seed", None)) is not None:
            body["grad"]["seed"] = as_tensor(seed, "grad.seed")
    if isinstance(graph, Registered):
        return _post(driver, path("graphs", graph.name, "run"), body | {"version": graph.version}, keyed_by)
    return naming_lines(graph, _post(driver, path("run"), body | {"graph": _definition(graph)}, keyed_by))


def gradients(driver: Driver, graph: Target, inputs: Tensors, grad: Grad, options: RunOptions) -> Flow[Result]:
    if options.get("outputs") is None:
        options = options | {"outputs": [grad["of"]]}
    return run(driver, graph, inputs, grad, options, "grads")


def explain(driver: Driver, graph: Target, inputs: Described, options: Mapping[str, Any]) -> Flow[dict[str, Any]]:
    described = as_tensors(inputs, "inputs", specs=True)
    for name, tensor in described.items():
        if isinstance(tensor, np.ndarray) and (tensor.dtype.kind not in "iu" or tensor.size > _LARGEST_SHAPE_INPUT):
            described[name] = wire.Spec(wire.dtype_name(tensor.dtype), tensor.shape)
    body: dict[str, Any] = {"inputs": described, **options}
    body |= (
        {"graph": graph.name, "version": graph.version}
        if isinstance(graph, Registered)
        else {"graph": _definition(graph)}
    )
    return (yield from naming_lines(graph, driver.send(ApiRequest.call(path("explain"), body)))).document
