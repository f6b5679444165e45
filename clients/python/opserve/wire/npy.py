"""NumPy's .npy files, viewed in place. Only the header is parsed, so nothing is ever unpickled."""

import io

from numpy.lib import format as npy_format

from ..errors import Invalid, Unreadable
from .forms import checked_shape, from_bytes
from .numbers import BadTensor
from .pieces import Buffer
from .values import DTYPES, Array, dtype_name

_LONGEST_HEADER = 4096


def read_npy(body: Buffer) -> Array:
    """The file's array, row-major and little-endian."""
    view = memoryview(body)
    head = io.BytesIO(view[:_LONGEST_HEADER])
    try:
        major, _ = npy_format.read_magic(head)
        read_header = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        sizes, column_major, dtype = read_header(head)
    except Exception as error:  # The header is a Python literal, and its parser fails in many ways.
        raise Unreadable(f"this is not an .npy file: {str(error)[:200]}") from None
    native = DTYPES[dtype_name(dtype)]
    try:
        shape = checked_shape(list(sizes))
        array = from_bytes(view[head.tell() :], dtype, shape[::-1] if column_major else shape)
    except BadTensor as reason:
        raise Invalid(f"the .npy file: {reason}") from None
    return (array.T if column_major else array).astype(native, order="C", copy=False)
