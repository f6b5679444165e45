"""The blocking and the async client. Every method is written once, on their common base."""

import ssl
from collections.abc import Coroutine, Mapping
from typing import Any, Self, TypeAlias, TypeVar, Unpack

import httpx

from . import _calls, _uploads, wire
from ._arrays import TensorLike, as_tensor
from ._encoders import Encoding
from ._generation import Generating
from ._graph import Graph
from ._op_calls import OpCall
from ._remote_graph import RemoteGraph
from ._remote_ops import RemoteOps
from ._result import Result, owned
from ._speech import Transcribing
from ._transport import ApiRequest, Awaiting, Blocking, D, Endpoint, Flow, path, remote
from .wire import Array

T = TypeVar("T")
Later: TypeAlias = Coroutine[Any, Any, T]
AnyGraph: TypeAlias = Graph | Mapping[str, Any] | RemoteGraph[Any] | str


def _target(graph: AnyGraph) -> _calls.Target:
    if isinstance(graph, RemoteGraph):
        return graph._target
    return _calls.Registered(graph) if isinstance(graph, str) else graph


class _Base(Encoding[D], Generating[D], Transcribing[D]):
    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._driver.endpoint.url.copy_with(userinfo=b''))!r})"

    def _get(self, *segments: object) -> Flow[dict[str, Any]]:
        return (yield from self._driver.send(ApiRequest("GET", path(*segments)))).document

    @remote
    def info(self) -> Flow[dict[str, Any]]:
        """The server's version, devices, instruction set, threads and limits."""
        return self._get("info")

    @remote
    def catalogue(self) -> Flow[dict[str, dict[str, Any]]]:
        """The server's ops by name, each with its inputs, attrs, outputs and an example."""
        return {record["name"]: record for record in (yield from self._get("ops"))["ops"]}

    @remote
    def run_op(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        **options: Unpack[_calls.CallOptions],
    ) -> Flow[Result]:
        """Run one op by name, and get its outputs by name. A list of arrays is a list of tensors."""
        call = OpCall(op)
        for name, value in inputs.items():
            several = isinstance(value, list | tuple) and any(
                isinstance(item, wire.Ref | Mapping) or getattr(item, "ndim", 0) for item in value
            )
            call.add(name, value, "list" if several else "input")
        for name, value in (attrs or {}).items():
            call.add(name, value, "attr")
        return _calls.run_op(self._driver, call, options)

    @remote
    def run(
        self,
        graph: AnyGraph,
        inputs: _calls.Tensors,
        *,
        grad: _calls.Grad | None = None,
        **options: Unpack[_calls.RunOptions],
    ) -> Flow[Result]:
        """Run a graph, or the registered graph of that name.

        `outputs` picks any named values, and `constants` replaces named constants for this call.
        """
        return _calls.run(self._driver, _target(graph), inputs, grad, options)

    @remote
    def grad(
        self,
        graph: AnyGraph,
        inputs: _calls.Tensors,
        *,
        of: _calls.Named,
        wrt: _calls.Names,
        seed: TensorLike | None = None,
        **options: Unpack[_calls.RunOptions],
    ) -> Flow[Result]:
        """The gradients of the value `of` at the inputs and constants in `wrt`. Its own value is in `.outputs`."""
        return _calls.gradients(self._driver, _target(graph), inputs, {"of": of, "wrt": wrt, "seed": seed}, options)

    @remote
    def explain(self, graph: AnyGraph, inputs: _calls.Described, *, device: str | None = None) -> Flow[dict[str, Any]]:
        """A call's outputs, steps, FLOPs and peak memory, without running it. An input may be just a `Spec`."""
        return _calls.explain(self._driver, _target(graph), inputs, {"device": device})

    @remote
    def register(
        self,
        name: str,
        graph: Graph | Mapping[str, Any],
        *,
        batch: bool = False,
        precision: str | None = None,
        padding_mask: str | None = None,
        draft: Graph | Mapping[str, Any] | None = None,
        draft_name: str | None = None,
        activate: bool = True,
        force: bool = False,
        progress: bool | None = None,
    ) -> Flow[RemoteGraph[D]]:
        """Store a graph as the next version of `name`, uploading only the weights that the server lacks.

        The result is pinned to that version. It takes the place of a text model of another task only with `force`.
        `draft` is a smaller generator with the same tokenizer; listings call it `draft_name`, or else by its Hub id.
        `progress` turns on or off the bars that follow the upload and the server's work.
        """
        definition = _definition(graph)
        drafted = None if draft is None else {"graph": _definition(draft), "name": draft_name}
        options = {"batch": batch, "precision": precision, "padding_mask": padding_mask}
        chosen = {key: on for key, on in options.items() if on}
        registering = _uploads.register(self._driver, name, definition, drafted, chosen, activate, force, progress)
        return self.graph(name, (yield from _calls.naming_lines(graph, registering)))

    def graph(self, name: str, version: int | None = None) -> RemoteGraph[D]:
        """A registered graph. With no version, each call follows the current one. Nothing is sent yet."""
        return RemoteGraph(self._driver, name, version)

    @remote
    def graphs(self) -> Flow[list[dict[str, Any]]]:
        """Every registered graph, with its versions, inputs and outputs, and its precision, disk and memory."""
        return list((yield from self._get("graphs"))["graphs"])

    @remote
    def put_tensor(self, tensor: TensorLike) -> Flow[wire.Ref]:
        """Store a tensor until it is deleted. Its ref can stand wherever a tensor can."""
        reply = yield from self._driver.send(ApiRequest("POST", path("tensors"), as_tensor(tensor, "tensor")))
        return wire.Ref(reply.document["ref"])

    @remote
    def get_tensor(self, ref: wire.Ref | str) -> Flow[Array]:
        """Fetch a stored tensor."""
        array: Array = owned((yield from self._get("tensors", ref)), "tensor")
        return array

    @remote
    def delete_tensor(self, ref: wire.Ref | str) -> Flow[None]:
        """Delete a stored tensor that no graph uses."""
        yield from self._driver.send(ApiRequest("DELETE", path("tensors", ref)))

    @remote
    def tensors(self) -> Flow[list[dict[str, Any]]]:
        """Every stored tensor's ref, dtype, shape and size."""
        return list((yield from self._get("tensors"))["tensors"])


class Client(_Base[Blocking]):
    """A connection pool to one server. Threads may share it, and a forked process gets a pool of its own.

    `url` and `api_key` default to OPSERVE_URL and OPSERVE_API_KEY. `timeout` is the seconds that a request may take,
    its retries included. `retries` bounds those after connection faults and 503s; a 429 is retried until the timeout,
    and 0 turns all retrying off. `verify` and `transport` go to httpx.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 300.0,
        retries: int = 10,
        verify: ssl.SSLContext | bool = True,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        endpoint = Endpoint.of(url, api_key, use_proxy=transport is None)
        super().__init__(Blocking(endpoint, timeout, retries, verify, transport))
        self.ops: RemoteOps[Array, tuple[Array, ...], list[Array]] = RemoteOps(self._driver)

    def close(self) -> None:
        self._driver.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Base[Awaiting]):
    """`Client` for asyncio: the same arguments and methods, awaited."""

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float | None = 300.0,
        retries: int = 10,
        verify: ssl.SSLContext | bool = True,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        endpoint = Endpoint.of(url, api_key, use_proxy=transport is None)
        super().__init__(Awaiting(endpoint, timeout, retries, verify, transport))
        self.ops: RemoteOps[Later[Array], Later[tuple[Array, ...]], Later[list[Array]]] = RemoteOps(self._driver)

    async def aclose(self) -> None:
        await self._driver.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


def _definition(graph: Graph | Mapping[str, Any]) -> dict[str, Any]:
    return (graph if isinstance(graph, Graph) else Graph.from_json(graph)).to_dict()
