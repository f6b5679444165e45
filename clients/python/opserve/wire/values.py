"""What a tensor can be once it is read, and the table of dtypes."""

import hashlib
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..errors import Invalid

Array: TypeAlias = NDArray[Any]

MAX_RANK = 12
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    for name in ("float32", "float64", "float16", "bfloat16", "int8", "int16", "int32", "int64", "uint8", "bool")
}
SAFETENSORS_DTYPES = dict(
    zip(("F32", "F64", "F16", "BF16", "I8", "I16", "I32", "I64", "U8", "BOOL"), DTYPES, strict=True)
)
_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True, slots=True, eq=False)
class Bare:
    """Numbers with no dtype, held as bool, int64 or float64. Their use decides the dtype."""

    array: Array


@dataclass(frozen=True, slots=True, eq=False)
class Flat:
    """An array to be written in JSON as just the flat list of its values."""

    array: Array


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor in the server's store, named `sha256:...`."""

    ref: str

    def __str__(self) -> str:
        return self.ref


@dataclass(frozen=True, slots=True)
class Spec:
    """A dtype and shape with no data, which is enough to explain a call."""

    dtype: str
    shape: tuple[int, ...]


Tensor: TypeAlias = Array | Bare | Ref | Spec


def dtype_name(dtype: np.dtype[Any], where: str | None = None) -> str:
    """The wire's name for a dtype of either byte order."""
    name = _NAMES.get(dtype) or (_NAMES.get(dtype.newbyteorder()) if not dtype.isnative else None)
    if name is None:
        raise Invalid(f"{where or 'a tensor'}: the dtype must be one of {', '.join(DTYPES)}, but is {dtype}", where)
    return name


def raw_bytes(array: Array) -> memoryview:
    """An array's little-endian, row-major bytes: its own memory where that is already so."""
    if not (array.flags.c_contiguous and array.dtype.isnative):
        array = array.astype(DTYPES[dtype_name(array.dtype)], order="C")
    return array.reshape(-1).view(np.uint8).data


def ref_of(array: Array) -> str:
    """The name that a store gives this tensor."""
    digest = hashlib.sha256(f"{dtype_name(array.dtype)}:{','.join(map(str, array.shape))}:".encode())
    digest.update(raw_bytes(array))
    return f"sha256:{digest.hexdigest()}"


def plain(value: Any) -> Any:
    """What both formats write for a value that is neither plain data nor an array."""
    match value:
        case Ref():
            return {"ref": value.ref}
        case Spec():
            return {"dtype": value.dtype, "shape": value.shape}
        case Bare():
            return value.array.tolist()
        case np.generic():
            return value.item()
        case int():
            raise Invalid("an integer does not fit in 64 bits")
    raise Invalid(f"a value of type {type(value).__name__} cannot be sent")
