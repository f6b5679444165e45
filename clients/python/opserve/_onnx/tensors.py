"""ONNX's types and stored tensors, in our terms."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, TypeProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo

from .. import wire
from ..errors import Invalid

_DTYPES: dict[int, str] = {helper.np_dtype_to_tensor_dtype(dtype): name for name, dtype in wire.DTYPES.items()}
# Stored weights of these types get a byte for each number. Only DequantizeLinear takes them.
_NARROW: dict[int, type[np.generic]] = {TensorProto.INT4: np.int8, TensorProto.UINT4: np.uint8}
# Exporters write these for a size that is merely unknown, so two of them need not be equal.
_NO_NAMES = ("", "?", "-1", "None")


class Unsupported(Exception):
    """The model is valid, but needs something that we lack. The text is an item for the list in the refusal."""


def refuse_any(**features: object) -> None:
    """Refuses a node for those of its attributes and inputs that are true. Files often spell out the other values."""
    if used := [name for name, is_used in features.items() if is_used]:
        raise Unsupported(", ".join(used))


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


def without_shape(kind: TypeProto) -> TypeProto:
    return helper.make_tensor_type_proto(kind.tensor_type.elem_type, None)


def declared_shape(declared: onnx.ValueInfoProto) -> list[int | str]:
    """An input's sizes. One that varies but has no name is called after its input and axis."""
    if rank_of(declared.type) is None:
        raise Unsupported(f'an input of unknown rank ("{declared.name}")')

    def size(axis: int, dim: onnx.TensorShapeProto.Dimension) -> int | str:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return f"{declared.name}_{axis}" if dim.dim_param in _NO_NAMES else str(dim.dim_param)

    return [size(axis, dim) for axis, dim in enumerate(declared.type.tensor_type.shape.dim)]


def read_array(tensor: TensorProto | onnx.SparseTensorProto, file: Path | None) -> wire.Array:
    """`file` is the model's, beside which its external data lies."""
    if isinstance(tensor, onnx.SparseTensorProto):
        raise Unsupported("sparse tensors")
    dtype = _NARROW.get(tensor.data_type) or wire.DTYPES[dtype_name(tensor.data_type)]
    try:
        whole = _with_data(tensor, file) if tensor.data_location == TensorProto.EXTERNAL else tensor
        return numpy_helper.to_array(whole).astype(dtype, copy=False)
    except (ValueError, OSError) as error:
        raise Invalid(f'the data of "{tensor.name}" cannot be read: {error}') from None


def _with_data(tensor: TensorProto, file: Path | None) -> TensorProto:
    """The onnx package follows no links, so that a model cannot name any file of its reader's. Hugging Face's cache
    links both a model and its data into one folder, so the folder that the model's link leads to is allowed too."""
    if file is None:
        raise Invalid(f'the data of "{tensor.name}" is in a file of its own, so give the path of the model')
    place = ExternalDataInfo(tensor)
    path = Path(os.path.realpath(file.parent / place.location))
    if not (path.is_relative_to(file.parent.resolve()) or path.parent == file.resolve().parent):
        raise ValueError(f'"{place.location}" leads out of the model\'s folder. Copy it there')
    if not path.is_file():
        raise ValueError(f'there is no file "{place.location}" beside the model. Download it too')
    with path.open("rb") as data:
        data.seek(place.offset or 0)
        content = data.read(min(place.length, path.stat().st_size) if place.length is not None else -1)
    return TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content)


def read_attribute(attribute: onnx.AttributeProto, file: Path | None) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, TensorProto | onnx.SparseTensorProto):
        return read_array(value, file)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def constant_array(attribute: onnx.AttributeProto, file: Path | None) -> wire.Array:
    """What a Constant node holds, in whichever attribute."""
    if attribute.name.startswith("value_string"):
        dtype_name(TensorProto.STRING)
    dtype = np.float32 if attribute.name.startswith("value_float") else None
    return np.asarray(read_attribute(attribute, file), np.int64 if attribute.name.startswith("value_int") else dtype)
