"""Reads ONNX models into graphs, so that a server only ever sees graphs as data."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from .._graph import Graph
from ..errors import Invalid
from .importer import Importer

__all__ = ["from_onnx"]


def from_onnx(model: str | os.PathLike[str] | onnx.ModelProto) -> Graph:
    """An ONNX model, or the one in a file, as a graph with the same names. Its weights become named constants.

    Raises `Invalid` for a damaged model, and for one that needs ops or dtypes that opserve lacks, listing them all.
    """
    if isinstance(model, onnx.ModelProto):
        return Importer(model, None).run()
    path = Path(model)
    try:
        loaded = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise Invalid("the file is not an ONNX model, or is cut off") from None
    return Importer(loaded, path.parent).run()
