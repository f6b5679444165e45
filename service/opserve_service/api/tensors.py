"""Tensors from the wire's forms to the engine's."""

from collections.abc import Container
from typing import Any

from numpy import ndarray

from opserve import wire
from opserve.errors import Invalid, NotFound
from opserve_engine import Spec, Untyped

from ..http.auth import Role
from ..http.request import Request
from ..store import Store
from ..telemetry.record import shape_of


class TensorReader:
    """Reads a request's tensors, as far as its key and the server's limits allow.

    It never waits for the disk: a stored tensor is left as its ref until `load_refs` puts it in place.
    """

    __slots__ = ("_max_rank", "_specs", "refs", "request")

    def __init__(self, request: Request, specs: bool = False) -> None:
        self.request, self._specs, self._max_rank = request, specs, request.settings.max_rank
        self.refs: list[tuple[Any, Any, str]] = []
        """The list or dict that holds each ref, its place there, and its path in the request."""

    def by_name(self, tensors: Any, where: str, lists: Container[str] = ()) -> None:
        """Reads an object of tensors, each in its place."""
        for name, tensor in wire.tensors(tensors, where, lists=lists, specs=self._specs).items():
            tensors[name] = tensor
            if type(tensor) is not ndarray or tensor.ndim > self._max_rank:
                self._convert(tensors, name, f"{where}.{name}")

    def in_place(self, fields: dict[str, Any], name: str, where: str) -> None:
        fields[name] = wire.tensor(fields[name], where, specs=self._specs)
        self._convert(fields, name, where)

    def load_refs(self, store: Store) -> None:
        for holder, place, where in self.refs:
            self.request.context.check()
            try:
                holder[place] = self._within_rank(store.tensor(holder[place].ref), where)
            except NotFound as error:
                raise NotFound(error.message, where) from None

    def _convert(self, holder: Any, place: Any, where: str) -> None:
        match tensor := holder[place]:
            case list():
                for index in range(len(tensor)):
                    self._convert(tensor, index, f"{where}[{index}]")
            case wire.Ref():
                # A graph that echoes its input would give the stored weights away.
                self.request.require(Role.COMPUTE, "a stored tensor as an input", where)
                self.refs.append((holder, place, where))
            case wire.Bare():
                holder[place] = self._within_rank(Untyped(tensor.array), where)
            case wire.Spec():
                holder[place] = self._within_rank(Spec(tensor.dtype, tensor.shape), where)
            case _:
                self._within_rank(tensor, where)

    def _within_rank(self, tensor: Any, where: str) -> Any:
        if (rank := len(shape_of(tensor))) > self._max_rank:
            raise Invalid(f"{where}: the rank must be at most {self._max_rank}, but is {rank}", where)
        return tensor
