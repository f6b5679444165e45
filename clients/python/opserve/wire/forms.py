"""Every way to write a tensor, read from decoded data. Errors name the tensor by its place in the request."""

import binascii
import difflib
import math
import re
from collections.abc import Container
from typing import Any

import numpy as np
from numpy import ndarray

from ..context import checked, checkpoint, slices
from ..errors import Invalid, TooLarge
from .numbers import BadTensor, LongList, show, to_array
from .pieces import PIECE, Buffer
from .values import DTYPES, MAX_RANK, Array, Bare, Ref, Spec, Tensor

MAX_LIST = 1 << 16

_FIELDS = frozenset({"dtype", "shape", "data", "base64", "ref"})
_BINARY = bytes, memoryview
_NUMBER_DTYPES = {name: dtype for name, dtype in DTYPES.items() if name != "bool"}  # A bool's bytes need a look.
_REF = re.compile("sha256:[0-9a-f]{64}")


def tensor(value: Any, where: str, *, specs: bool = False) -> Tensor:
    """Read one tensor. With `specs`, a dtype and shape with no data is one too."""
    checkpoint()
    if type(value) is dict and (array := _sound_binary(value)) is not None:
        return array
    try:
        return _from_object(value, specs) if type(value) is dict else Bare(to_array(value))
    except BadTensor as reason:
        raise Invalid(f"{where or 'the tensor'}: {reason}", where) from None


def _tensor_list(value: Any, where: str, *, specs: bool = False) -> list[Tensor]:
    """Read an input that takes a list of tensors."""
    if type(value) not in (list, LongList):
        raise Invalid(f"{where} must be a list of tensors, but is {show(value)}", where)
    runs = value.runs if type(value) is LongList else [value]
    if sum(map(len, runs)) > MAX_LIST:
        raise TooLarge(f"{where} may hold at most {MAX_LIST} tensors", where)
    items: list[Tensor] = []
    for run in runs:
        if isinstance(run, list):
            items += [tensor(item, f"{where}[{i}]", specs=specs) for i, item in enumerate(run, len(items))]
        else:
            items += [Bare(np.asarray(item)) for item in checked(run)]
    return items


def tensors(value: Any, where: str, *, lists: Container[str] = (), specs: bool = False) -> dict[str, Any]:
    """Read an object of tensors by name. The names in `lists` hold lists of tensors."""
    if type(value) is not dict:
        raise Invalid(f"{where} must be an object of tensors by name, but is {show(value)}", where)
    if len(value) > MAX_LIST:
        raise TooLarge(f"{where} may hold at most {MAX_LIST} tensors", where)
    found: dict[str, Any] = {}
    for name, item in value.items():
        if type(name) is not str:
            raise Invalid(f"{where}: a name must be text, but one is {show(name)}", where)
        if name in lists:
            found[name] = _tensor_list(item, f"{where}.{name}", specs=specs)
        else:
            array = _sound_binary(item)
            found[name] = tensor(item, f"{where}.{name}", specs=specs) if array is None else array
    return found


def _sound_binary(fields: Any) -> Array | None:
    """msgpack's usual form, checked by NumPy in one step. None for any other, and for one with a fault."""
    try:
        data, shape = fields["data"], fields["shape"]
        if len(fields) == 3 and type(data) in _BINARY:
            array = ndarray(shape, _NUMBER_DTYPES[fields["dtype"]], data)
            if array.nbytes == len(data) > 0 and [*array.shape] == shape and len(shape) <= MAX_RANK:
                return array
    except (LookupError, TypeError, ValueError):
        pass
    return None


def _from_object(fields: dict[Any, Any], specs: bool) -> Tensor:
    if not _FIELDS.issuperset(fields):
        unknown = next(key for key in fields if key not in _FIELDS)
        raise BadTensor(f"a tensor has no field {show(unknown)}.{_suggest(unknown, sorted(_FIELDS))}")
    if "ref" in fields:
        return _ref(fields)
    name = fields.get("dtype")
    if type(name) is not str or name not in DTYPES:
        raise BadTensor(f"the dtype cannot be {show(name)}.{_suggest(name, list(DTYPES))}")
    dtype = DTYPES[name]
    shape = checked_shape(fields["shape"]) if "shape" in fields else None
    if "data" in fields:
        data = fields["data"]
        if "base64" in fields:
            raise BadTensor('give "data" or "base64", not both')
        if type(data) not in _BINARY:
            return _shaped(to_array(data, dtype), shape)
    elif "base64" in fields:
        data = _from_base64(fields["base64"])
    elif specs and shape is not None:
        return Spec(name, shape)
    else:
        raise BadTensor('a tensor needs "data" or "base64"' + (', or here just "shape"' if specs else ""))
    if shape is None:
        raise BadTensor('binary data needs a "shape"')
    return from_bytes(data, dtype, shape)


def _suggest(given: Any, known: list[str]) -> str:
    close = difflib.get_close_matches(given[:32].lower(), known, 1) if type(given) is str else []
    return f' Did you mean "{close[0]}"?' if close else f" Use one of {', '.join(known)}."


def _ref(fields: dict[str, Any]) -> Ref:
    ref = fields["ref"]
    if len(fields) > 1:
        raise BadTensor('"ref" stands alone: the stored tensor has its own dtype, shape and data')
    if type(ref) is not str or not _REF.fullmatch(ref):
        raise BadTensor(f'a ref is "sha256:" and 64 lower-case hex digits, but this is {show(ref)}')
    return Ref(ref)


def checked_shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is not list:
        raise BadTensor(f"the shape must be a list of sizes, but is {show(shape)}")
    if len(shape) > MAX_RANK:
        raise BadTensor(f"the rank must be at most {MAX_RANK}, but is {len(shape)}")
    span = 1
    for size in shape:
        if type(size) is not int or size < 0:
            raise BadTensor(f"sizes must be whole numbers from 0 up, but the shape is {show(shape)}")
        span *= size or 1  # An empty tensor has strides too, and they must fit in 63 bits.
    if span >= 1 << 60:
        raise BadTensor(f"the shape {shape} is larger than any tensor can be")
    return tuple(shape)


def from_bytes(data: Buffer, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    needed = math.prod(shape) * dtype.itemsize
    if len(data) != needed:
        raise BadTensor(f"{dtype.name} of shape {list(shape)} takes {needed} bytes, but the data has {len(data)}")
    array = np.frombuffer(data, dtype)
    if dtype.kind == "b" and array.view(np.uint8).max(initial=0) > 1:
        raise BadTensor("each byte of a bool tensor must be 0 or 1")
    return array if len(shape) == 1 else array.reshape(shape)


def _shaped(array: Array, shape: tuple[int, ...] | None) -> Array:
    if shape is None or array.shape == shape:
        return array
    if array.ndim > 1 and (array.size or math.prod(shape)):
        raise BadTensor(f"the shape is {list(shape)}, but the data is nested as {list(array.shape)}")
    if array.size != math.prod(shape):
        raise BadTensor(f"the shape {list(shape)} takes {math.prod(shape)} values, but the data has {array.size}")
    return array.reshape(shape)


def _from_base64(text: Any) -> bytearray:
    if type(text) is not str:
        raise BadTensor(f'"base64" must be text, but is {show(text)}')
    data, rest = bytearray(), b""
    try:
        for piece in slices(len(text), PIECE):  # In pieces, because the decoder holds the GIL.
            letters = rest + text[piece].encode("ascii").translate(None, b" \t\r\n")
            whole = len(letters) // 4 * 4
            data += binascii.a2b_base64(letters[:whole], strict_mode=True)
            rest = letters[whole:]
        data += binascii.a2b_base64(rest, strict_mode=True)
    except ValueError as error:
        raise BadTensor(f'"base64" is not valid base64 ({error})') from None
    return data
