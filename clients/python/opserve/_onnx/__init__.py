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
    content = path.read_bytes()
    if content[4:8] == b"ORTM":
        raise Invalid("the file is in ONNX Runtime's own .ort format: push the .onnx file that it was made from")
    try:
        loaded = onnx.load_model_from_string(content)
    except DecodeError:
        raise Invalid("the file is not an ONNX model, or is cut off") from None
    del content
    return Importer(loaded, path).run()
