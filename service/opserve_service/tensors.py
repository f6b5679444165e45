"""Tensors from the wire's forms to the engine's."""

from __future__ import annotations

from collections.abc import Container, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from opserve import wire
from opserve.errors import Invalid, NotFound
from opserve_engine import Spec, Untyped

from .auth import Role

if TYPE_CHECKING:
    from .request import Request
    from .store import Store

_LOGGED_INPUTS = 16


def to_engine(tensor: wire.Tensor, where: str, store: Store) -> Any:
    """For a ref, this may read the disk."""
    match tensor:
        case wire.Bare():
            return Untyped(tensor.array)
        case wire.Spec():
            return Spec(tensor.dtype, tensor.shape)
        case wire.Ref():
            try:
                return store.tensor(tensor.ref)
            except NotFound as error:
                raise NotFound(error.message, where) from None
    return tensor


class WouldBlock(Exception):
    """The work needs the disk, so it must start again on a thread."""


class TensorReader:
    """Reads a request's tensors, as far as its key and the server's limits allow."""

    def __init__(self, request: Request, *, may_block: bool, specs: bool) -> None:
        self.request = request
        self._max_rank = request.service.settings.max_rank
        self._may_block = may_block
        self._specs = specs

    def one(self, value: Any, where: str) -> Any:
        return self._convert(wire.tensor(value, where, specs=self._specs), where)

    def by_name(self, values: Any, where: str, lists: Container[str] = ()) -> dict[str, Any]:
        tensors = wire.tensors(values, where, lists=lists, specs=self._specs)
        for name, tensor in tensors.items():
            if type(tensor) is not np.ndarray or tensor.ndim > self._max_rank:
                tensors[name] = self._convert(tensor, f"{where}.{name}")
        return tensors

    def _convert(self, tensor: wire.Tensor | list[wire.Tensor], where: str) -> Any:
        if isinstance(tensor, list):
            return [self._convert(item, f"{where}[{i}]") for i, item in enumerate(tensor)]
        if isinstance(tensor, wire.Ref):
            # A graph that echoes its input would give the stored weights away.
            self.request.require(Role.COMPUTE, "a stored tensor as an input", where)
            if not self._may_block:
                raise WouldBlock
        converted = to_engine(tensor, where, self.request.service.store)
        if (rank := len(shape_of(converted))) > self._max_rank:
            raise Invalid(f"{where}: the rank must be at most {self._max_rank}, but is {rank}", where)
        return converted


def shape_of(tensor: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] = getattr(tensor, "array", tensor).shape
    return shape


def shapes_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    """For the log."""
    return {
        name[:64]: list(map(shape_of, value[:_LOGGED_INPUTS])) if type(value) is list else shape_of(value)
        for name, value in islice(inputs.items(), _LOGGED_INPUTS)
    }
