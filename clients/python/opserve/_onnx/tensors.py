"""ONNX's types and stored tensors, in our terms."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, TypeProto, helper, numpy_helper

from .. import wire
from ..errors import Invalid

_DTYPES: dict[int, str] = {helper.np_dtype_to_tensor_dtype(dtype): name for name, dtype in wire.DTYPES.items()}
# Exporters write these for a size that is merely unknown, so two of them need not be equal.
_NO_NAMES = ("", "?", "-1", "None")


class Unsupported(Exception):
    """The model is valid, but needs something that we lack. The text is an item for the list in the refusal."""


def dtype_name(code: int) -> str:
    if code not in _DTYPES:
        known = code in TensorProto.DataType.values()
        raise Unsupported(f"the dtype {TensorProto.DataType.Name(code).lower() if known else code}")
    return _DTYPES[code]


def dtype_of(kind: TypeProto) -> str:
    if not kind.HasField("tensor_type"):
        raise Unsupported(f"{(kind.WhichOneof('value') or 'untyped').removesuffix('_type').replace('_', ' ')} values")
    return dtype_name(kind.tensor_type.elem_type)


def rank_of(kind: TypeProto) -> int | None:
    return len(kind.tensor_type.shape.dim) if kind.tensor_type.HasField("shape") else None


def declared_shape(declared: onnx.ValueInfoProto) -> list[int | str]:
    """An input's sizes. One that varies but has no name is called after its input and axis."""
    if rank_of(declared.type) is None:
        raise Unsupported(f'an input of unknown rank ("{declared.name}")')

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return f"{declared.name}_{axis}" if dim.dim_param in _NO_NAMES else str(dim.dim_param)

    return [size(axis, dim) for axis, dim in enumerate(declared.type.tensor_type.shape.dim)]


def read_array(tensor: TensorProto | onnx.SparseTensorProto, folder: Path | None) -> wire.Array:
    """`folder` is where the model's file lies, and so its external data."""
    if isinstance(tensor, onnx.SparseTensorProto):
        raise Unsupported("sparse tensors")
    dtype_name(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL:
        if folder is None:
            raise Invalid(f'the data of "{tensor.name}" is in a file of its own, so give the path of the model')
        # Reading fills the message with the data, and the model should not hold a second copy of every weight.
        tensor = TensorProto.FromString(tensor.SerializeToString())
    try:
        return numpy_helper.to_array(tensor, str(folder))
    except (ValueError, onnx.checker.ValidationError) as error:
        raise Invalid(f'the data of "{tensor.name}" cannot be read: {error}') from None


def read_attribute(attribute: onnx.AttributeProto, folder: Path | None) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto | onnx.SparseTensorProto):
        return read_array(value, folder)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def constant_array(attribute: onnx.AttributeProto, folder: Path | None) -> wire.Array:
    """What a Constant node holds, in whichever attribute."""
    if attribute.name.startswith("value_string"):
        dtype_name(TensorProto.STRING)
    dtype = np.float32 if attribute.name.startswith("value_float") else None
    return np.asarray(read_attribute(attribute, folder), np.int64 if attribute.name.startswith("value_int") else dtype)
