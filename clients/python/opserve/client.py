"""The blocking and the async client. Every method is written once, on their common base."""

import os
import ssl
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, Self, TypeAlias, TypeVar, Unpack
from urllib.request import getproxies, proxy_bypass

import httpx

from . import calls, uploads, wire
from .arrays import TensorLike, as_tensor
from .direct import DirectTransport
from .drivers import Awaiting, Blocking, D, Driven, remote
from .errors import Invalid
from .exchange import Request, Steps, path
from .graph import Graph
from .op_calls import OpCall
from .remote_graph import RemoteGraph
from .remote_ops import RemoteOps
from .result import Result, owned
from .wire import Array

T = TypeVar("T")
Later: TypeAlias = Coroutine[Any, Any, T]
AnyGraph: TypeAlias = Graph | Mapping[str, Any] | RemoteGraph[Any] | str

DEFAULT_URL = "http://127.0.0.1:8000"


def _target(graph: AnyGraph) -> calls.Target:
    if isinstance(graph, RemoteGraph):
        return graph._target
    return calls.Registered(graph) if isinstance(graph, str) else graph


def _http_settings(url: str | None, api_key: str | None) -> dict[str, Any]:
    url = url or os.environ.get("OPSERVE_URL") or DEFAULT_URL
    try:
        base = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise Invalid(f"{url!r} is not a URL: {error}") from None
    if base.scheme not in ("http", "https") or not base.host or not 0 <= (base.port or 0) < 1 << 16:
        raise Invalid(f"the server's URL must be like {DEFAULT_URL}, but is {url!r}")
    headers = {"accept": wire.MSGPACK, "accept-encoding": "identity", "user-agent": "opserve"}
    if key := (os.environ.get("OPSERVE_API_KEY", "") if api_key is None else api_key).strip():
        if not (key.isascii() and key.isprintable()):
            raise Invalid("the API key must be printable ASCII")
        headers["authorization"] = f"Bearer {key}"
    return {"base_url": base, "headers": headers, "limits": httpx.Limits(max_connections=None, keepalive_expiry=30)}


def _is_direct(url: httpx.URL) -> bool:
    """TLS, proxies and passwords in the URL are left to httpx's own transport."""
    proxied = getproxies().keys() & {"http", "all"} and not proxy_bypass(url.netloc.decode())
    return url.scheme == "http" and not url.userinfo and not proxied


class _Base(Driven[D]):
    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._driver.url.copy_with(userinfo=b''))!r})"

    def _get(self, *segments: object) -> Steps[dict[str, Any]]:
        return (yield from self._driver.send(Request("GET", path(*segments)))).document

    @remote
    def info(self) -> Steps[dict[str, Any]]:
        """The server's version, devices, instruction set, threads and limits."""
        return self._get("info")

    @remote
    def catalogue(self) -> Steps[dict[str, dict[str, Any]]]:
        """The server's ops by name, each with its inputs, attrs, outputs and an example."""
        return {record["name"]: record for record in (yield from self._get("ops"))["ops"]}

    @remote
    def run_op(
        self,
        op: str,
        inputs: Mapping[str, Any],
        attrs: Mapping[str, Any] | None = None,
        **options: Unpack[calls.CallOptions],
    ) -> Steps[Result]:
        """Run one op by name, and get its outputs by name. A list of arrays is a list of tensors."""
        call = OpCall(op)
        for name, value in inputs.items():
            several = isinstance(value, list | tuple) and any(
                isinstance(item, wire.Ref | Mapping) or getattr(item, "ndim", 0) for item in value
            )
            call.add(name, value, "list" if several else "input")
        for name, value in (attrs or {}).items():
            call.add(name, value, "attr")
        return calls.run_op(self._driver, call, options)

    @remote
    def run(
        self,
        graph: AnyGraph,
        inputs: calls.Tensors,
        *,
        grad: calls.Grad | None = None,
        **options: Unpack[calls.RunOptions],
    ) -> Steps[Result]:
        """Run a graph, or the registered graph of that name.

        `outputs` picks any named values, and `constants` replaces named constants for this call.
        """
        return calls.run(self._driver, _target(graph), inputs, grad, options)

    @remote
    def grad(
        self,
        graph: AnyGraph,
        inputs: calls.Tensors,
        *,
        of: str,
        wrt: Sequence[str],
        seed: TensorLike | None = None,
        **options: Unpack[calls.RunOptions],
    ) -> Steps[Result]:
        """The gradients of the value `of` at the inputs and constants in `wrt`. Its own value is in `.outputs`."""
        return calls.gradients(self._driver, _target(graph), inputs, {"of": of, "wrt": wrt, "seed": seed}, options)

    @remote
    def explain(self, graph: AnyGraph, inputs: calls.Described, *, device: str | None = None) -> Steps[dict[str, Any]]:
        """A call's outputs, steps, FLOPs and peak memory, without running it. An input may be just a `Spec`."""
        return calls.explain(self._driver, _target(graph), inputs, {"device": device})

    @remote
    def register(
        self,
        name: str,
        graph: Graph | Mapping[str, Any],
        *,
        batch: bool = False,
        precision: str | None = None,
        padding_mask: str | None = None,
        activate: bool = True,
        progress: bool | None = None,
    ) -> Steps[RemoteGraph[D]]:
        """Store a graph as the next version of `name`, uploading only the weights that the server lacks.

        The result is pinned to that version. `progress` forces the upload bar on or off.
        """
        route = path("graphs", name)
        definition = (graph if isinstance(graph, Graph) else Graph.from_json(graph)).to_dict()
        definition["constants"] = yield from uploads.stored(self._driver, definition["constants"], progress)
        options = {"batch": batch, "precision": precision, "padding_mask": padding_mask}
        body = {"graph": definition, "options": {key: on for key, on in options.items() if on}, "activate": activate}
        reply = yield from self._driver.send(Request("PUT", route, body))
        return self.graph(name, reply.document["version"])

    def graph(self, name: str, version: int | None = None) -> RemoteGraph[D]:
        """A registered graph. With no version, each call follows the current one. Nothing is sent yet."""
        return RemoteGraph(self._driver, name, version)

    @remote
    def graphs(self) -> Steps[list[dict[str, Any]]]:
        """Every registered graph, with its versions, inputs and outputs."""
        return list((yield from self._get("graphs"))["graphs"])

    @remote
    def put_tensor(self, tensor: TensorLike) -> Steps[wire.Ref]:
        """Store a tensor until it is deleted. Its ref can stand wherever a tensor can."""
        reply = yield from self._driver.send(Request("POST", path("tensors"), as_tensor(tensor, "tensor")))
        return wire.Ref(reply.document["ref"])

    @remote
    def get_tensor(self, ref: wire.Ref | str) -> Steps[Array]:
        """Fetch a stored tensor."""
        array: Array = owned((yield from self._get("tensors", ref)), "tensor")
        return array

    @remote
    def delete_tensor(self, ref: wire.Ref | str) -> Steps[None]:
        """Delete a stored tensor that no graph uses."""
        yield from self._driver.send(Request("DELETE", path("tensors", ref)))

    @remote
    def tensors(self) -> Steps[list[dict[str, Any]]]:
        """Every stored tensor's ref, dtype, shape and size."""
        return list((yield from self._get("tensors"))["tensors"])


class Client(_Base[Blocking]):
    """A connection pool to one server. Threads may share it.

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
        settings = _http_settings(url, api_key)
        base = settings["base_url"]
        http = (
            DirectTransport(base, settings["headers"])
            if transport is None and _is_direct(base)
            else httpx.Client(**settings, verify=verify, transport=transport)
        )
        super().__init__(Blocking(base, timeout, retries, http))
        self.ops: RemoteOps[Array, tuple[Array, ...], list[Array]] = RemoteOps(self._driver)

    def close(self) -> None:
        self._driver.http.close()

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
        http = httpx.AsyncClient(**_http_settings(url, api_key), verify=verify, transport=transport)
        super().__init__(Awaiting(http, timeout, retries))
        self.ops: RemoteOps[Later[Array], Later[tuple[Array, ...]], Later[list[Array]]] = RemoteOps(self._driver)

    async def aclose(self) -> None:
        await self._driver.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
