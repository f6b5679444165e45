"""Whatever a caller holds numbers in, as something that the codec can write."""

import sys
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from . import wire
from .errors import Invalid
from .wire.numbers import LongList

TensorLike: TypeAlias = ArrayLike | wire.Ref | Mapping[str, Any]


def as_tensor(value: Any, where: str, *, specs: bool = False) -> wire.Tensor:
    """Arrays keep their dtype and memory. Python's own numbers, and lists of them, are bare: their use types them."""
    if type(value) is np.ndarray:
        wire.dtype_name(value.dtype, where)
        return value
    if isinstance(value, wire.Bare | wire.Ref) or (specs and isinstance(value, wire.Spec)):
        return value
    if isinstance(value, Mapping):
        return wire.tensor({key: _listed(item) for key, item in value.items()}, where, specs=specs)
    if not isinstance(value, np.ndarray) and _is_bare(value):
        return wire.tensor(_listed(value), where)
    try:
        array = _to_numpy(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Invalid(f"{where} cannot be read as an array: {error}", where) from None
    wire.dtype_name(array.dtype, where)
    return array


def as_tensors(values: Mapping[str, Any], where: str, *, specs: bool = False) -> dict[str, wire.Tensor]:
    if not isinstance(values, Mapping):
        raise Invalid(f"{where} must map names to tensors, but is of type {type(values).__name__}", where)
    return {name: as_tensor(value, f"{where}.{name}", specs=specs) for name, value in values.items()}


def _is_bare(value: Any) -> bool:
    while isinstance(value, list | tuple | range):
        if not value:
            return True
        value = value[0]
    return value is None or isinstance(value, int | float | str | LongList)


def _listed(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if not isinstance(value, list | tuple | range):
        return value
    return [item if type(item) in (int, float) else _listed(item) for item in value]


def _to_numpy(value: Any) -> wire.Array:
    torch = sys.modules.get("torch")  # Whoever holds a torch tensor has imported it.
    if torch and isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:  # NumPy has no such type for torch to convert to.
            return _to_numpy(value.detach().view(torch.int16)).view(wire.DTYPES["bfloat16"])
        return np.asarray(value.numpy(force=True))
    return np.asarray([_to_numpy(item) for item in value] if isinstance(value, list | tuple) else value)
