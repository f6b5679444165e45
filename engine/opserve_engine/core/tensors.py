"""Dtypes, and the forms in which callers hand tensors to the engine."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeAlias, get_args

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from opserve.errors import Invalid

Array: TypeAlias = NDArray[Any]
# The order is that of `DType` in native/step.h.
DTypeName: TypeAlias = Literal[
    "float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64", "uint8", "bool"
]

MAX_RANK = 12
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in get_args(DTypeName)
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
HALVES = frozenset({"float16", "bfloat16"})
FLOATS = HALVES | {"float32", "float64"}
INTEGERS = frozenset({"int8", "int16", "int32", "int64", "uint8"})


@dataclass(frozen=True, eq=False)
class Untyped:
    """Bare numbers, which take their dtype from where they are used."""

    array: Array

    @property
    def is_bool(self) -> bool:
        return self.array.dtype.kind == "b"

    @cached_property
    def key(self) -> str:
        """Stands for the contents."""
        return f"{self.array.dtype}{self.array.shape}{hashlib.sha256(self.array.tobytes()).hexdigest()}"

    def typed(self, dtype: str, where: str) -> Array:
        """The numbers as `dtype`, unless that would change one by more than rounding."""
        with np.errstate(all="ignore"):
            result = self.array.astype(DTYPES[dtype], order="C")
        lost = np.isinf(result) & np.isfinite(self.array) if dtype in FLOATS else result != self.array
        if lost.any():
            raise Invalid(f"{where} must be {dtype}, which cannot hold {self.array[lost].flat[0]}", where)
        return result


@dataclass(frozen=True, slots=True, eq=False)
class Stored:
    """An array that never changes. `key` stands for its contents, so what is made from it is made once."""

    key: str
    array: Array


@dataclass(frozen=True, slots=True)
class Spec:
    """A tensor's dtype and shape without its data: enough to explain a call."""

    dtype: str
    shape: tuple[int, ...]


Tensor: TypeAlias = Array | Spec


def as_tensor(given: Any, where: str) -> Tensor | Untyped:
    """Whatever a caller gave, as a row-major array in the machine's byte order; bare numbers stay untyped."""
    if type(given) is np.ndarray and given.dtype in DTYPE_NAMES and given.flags.c_contiguous:
        return given
    if isinstance(given, Untyped):
        return Untyped(given.array)  # with a key of its own, as the caller may change the array between calls
    if isinstance(given, Spec):
        if given.dtype not in DTYPES:
            raise Invalid(f"{where} has the unknown dtype {given.dtype!r:.40}", where)
        return Spec(given.dtype, tuple(given.shape))
    try:
        array = np.asarray(given.array if isinstance(given, Stored) else given)
    except (TypeError, ValueError) as error:
        raise Invalid(f"{where} is not a tensor: {error}", where) from None
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    if dtype not in DTYPE_NAMES:
        raise Invalid(f"{where} must have one of the dtypes {', '.join(DTYPES)}, but has {dtype}", where)
    if type(given) in (list, tuple, int, float, bool):
        return Untyped(array)
    return np.asarray(array, dtype, order="C")


def dtype_of(tensor: Tensor) -> str:
    return tensor.dtype if isinstance(tensor, Spec) else DTYPE_NAMES[tensor.dtype]
