"""One tensor as a safetensors file, named by its ref and padded so that its data is aligned."""

import json
import math
import re

from opserve import wire
from opserve.errors import Invalid
from opserve.mapped import reading

from .faults import Damaged
from .files import ALIGNMENT
from .folder import TENSORS

REF = re.compile("sha256:[0-9a-f]{64}")
LONGEST_HEADER = 4096

_CODES = {name: code for code, name in wire.SAFETENSORS_DTYPES.items()}


def digest_of(ref: str) -> str:
    """The only way from a ref to a file name."""
    if not REF.fullmatch(ref):
        raise Invalid(f'a ref is "sha256:" and 64 lower-case hex digits, but this is {ref[:80]!r}')
    return ref.removeprefix("sha256:")


def file_of(ref: str) -> str:
    return f"{TENSORS}/{digest_of(ref)}.safetensors"


def header(array: wire.Array) -> bytes:
    entry = {"dtype": _CODES[wire.dtype_name(array.dtype)], "shape": array.shape, "data_offsets": [0, array.nbytes]}
    text = json.dumps({"tensor": entry}, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    return len(text).to_bytes(8, "little") + text


def read_header(ref: str, start: bytes, file_size: int) -> tuple[wire.Spec, int]:
    """The dtype and shape, and where the data begins, from the first bytes of a file."""
    offset = 8 + int.from_bytes(start[:8], "little")
    try:
        entry = json.loads(start[8:offset])["tensor"]
        dtype = wire.SAFETENSORS_DTYPES[entry["dtype"]]
        spec = wire.tensor({"dtype": dtype, "shape": entry["shape"]}, "", specs=True)
        begin, end = entry["data_offsets"]
    except (ValueError, TypeError, KeyError, RecursionError, Invalid):
        raise Damaged(file_of(ref), "its header cannot be read") from None
    assert isinstance(spec, wire.Spec)
    size = math.prod(spec.shape) * wire.DTYPES[spec.dtype].itemsize
    if (begin, end) != (0, size):
        raise Damaged(file_of(ref), "its header contradicts itself")
    if file_size != offset + size:
        raise Damaged(file_of(ref), f"it has {file_size:,} bytes and should have {offset + size:,}")
    return spec, offset


def view(ref: str, data: wire.Array) -> wire.Array:
    """The tensor inside a file's bytes."""
    spec, offset = read_header(ref, data[:LONGEST_HEADER].tobytes(), data.size)
    return data[offset:].view(wire.DTYPES[spec.dtype]).reshape(spec.shape)


def checked_view(ref: str, data: wire.Array) -> wire.Array:
    array = view(ref, data)
    with reading(array):
        if wire.ref_of(array) != ref:
            raise Damaged(file_of(ref), "its contents do not match its name")
    return array
