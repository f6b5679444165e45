"""A graph that is registered on a server."""

from typing import Any, Unpack

import numpy as np

from . import _calls, _uploads, wire
from ._arrays import TensorLike, as_tensors
from ._graph.json_form import nearest
from ._result import Result
from ._transport import ApiRequest, D, Driven, Flow, path, remote
from .errors import Forbidden, Invalid


class RemoteGraph(Driven[D]):
    """One version of a registered graph or, where `version` is None, whichever is current at each call."""

    def __init__(self, driver: D, name: str, version: int | None) -> None:
        super().__init__(driver)
        self.name = name
        self.version = version

    def __repr__(self) -> str:
        return f"RemoteGraph({self.name!r}, version={self.version})"

    @property
    def _target(self) -> _calls.Registered:
        return _calls.Registered(self.name, self.version)

    @property
    def _path(self) -> str:
        return path("graphs", self.name, *(() if self.version is None else ("versions", self.version)))

    @remote
    def run(
        self, inputs: _calls.Tensors, *, grad: _calls.Grad | None = None, **options: Unpack[_calls.RunOptions]
    ) -> Flow[Result]:
        """Run the graph, as `Client.run` does."""
        return _calls.run(self._driver, self._target, inputs, grad, options)

    @remote
    def grad(
        self,
        inputs: _calls.Tensors,
        *,
        of: _calls.Named,
        wrt: _calls.Names,
        seed: TensorLike | None = None,
        **options: Unpack[_calls.RunOptions],
    ) -> Flow[Result]:
        """The gradients of `of`, as `Client.grad` gives them."""
        return _calls.gradients(self._driver, self._target, inputs, {"of": of, "wrt": wrt, "seed": seed}, options)

    @remote
    def explain(self, inputs: _calls.Described, *, device: str | None = None) -> Flow[dict[str, Any]]:
        """The plan of a call, as `Client.explain` gives it."""
        return _calls.explain(self._driver, self._target, inputs, {"device": device})

    @remote
    def info(self) -> Flow[dict[str, Any]]:
        """The version's number, inputs, outputs, options and definition."""
        return (yield from self._driver.send(ApiRequest("GET", self._path))).document

    @remote
    def versions(self) -> Flow[list[dict[str, Any]]]:
        """Every version under this name."""
        reply = yield from self._driver.send(ApiRequest("GET", path("graphs", self.name, "versions")))
        return list(reply.document["versions"])

    @remote
    def update(
        self, *, constants: _calls.Tensors, activate: bool = True, force: bool = False, progress: bool | None = None
    ) -> Flow["RemoteGraph[D]"]:
        """Register a new version with these constants replaced, and all else kept. The result is pinned to it.

        Each must have the old one's shape. Python's numbers, and float64, take its dtype if that is a float.
        """
        version = (yield from self._driver.send(ApiRequest("GET", self._path))).document
        if "graph" not in version:
            raise Forbidden("updating a graph needs a key with the role admin")
        graph = version["graph"]
        stored = (yield from self._driver.send(ApiRequest("GET", path("tensors")))).document["tensors"]
        specs, kept = {entry["ref"]: entry for entry in stored}, graph["constants"]
        for name, new in as_tensors(constants, "constants").items():
            where = f"constants.{name}"
            if name not in kept:
                raise Invalid(f'graph "{self.name}" has no constant "{name}". {nearest(name, kept)}'.strip(), where)
            old = kept[name]
            spec: Any = specs[old["ref"]] if isinstance(old, dict) else {"dtype": None, "shape": np.shape(old)}
            kept[name] = _conformed(new, spec["dtype"], tuple(spec["shape"]), where)
        draft, options = version.get("draft"), version["options"]
        number = yield from _uploads.register(self._driver, self.name, graph, draft, options, activate, force, progress)
        return RemoteGraph(self._driver, self.name, number)

    @remote
    def activate(self, version: int | None = None, *, force: bool = False) -> Flow[None]:
        """Make a version current, by default this one: a release, or a rollback. A change of task needs `force`."""
        chosen = self.version if version is None else version
        if chosen is None:
            raise Invalid(f"say which version of {self.name!r} to activate", "version")
        body = {"version": chosen} | _uploads.forcing(force)
        yield from self._driver.send(ApiRequest("PUT", path("graphs", self.name, "current"), body))

    @remote
    def delete(self) -> Flow[None]:
        """Delete this version or, where `version` is None, every version."""
        yield from self._driver.send(ApiRequest("DELETE", self._path))


def _conformed(new: Any, dtype: str | None, shape: tuple[int, ...], where: str) -> Any:
    """`dtype` is None for a bare constant, which has none."""
    if isinstance(new, wire.Ref):
        return new
    array = new.array if isinstance(new, wire.Bare) else new
    if array.shape != shape:
        raise Invalid(f"{where} must have the shape {list(shape)}, but has {list(array.shape)}", where)
    adapts = isinstance(new, wire.Bare) or array.dtype == np.float64
    return array.astype(wire.DTYPES[dtype], copy=False) if adapts and dtype and "float" in dtype else new
