"""The files that the commands read and write: graphs, and tensors by name."""

import re
import secrets
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

import opserve

from .. import wire
from .._graph import Graph
from ..errors import Invalid, NotFound, OpserveError

_DAMAGE = zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, safetensors.SafetensorError

Arrays = Mapping[str, wire.Array]


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except (OpserveError, *_DAMAGE) as error:
        raise Invalid(f"{path}: {str(error).replace('the body', 'the file', 1)}") from None


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file whole or not at all, so that a failure leaves the old one."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout, or a pipe.
        with path.open("wb") as file:
            yield file
        return
    if not path.parent.is_dir():
        raise Invalid(f"{path}: there is no folder {path.parent}")
    path = path.resolve()
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_graph(source: str, task: Any = None) -> Graph:
    """`source` is text, since a Path would turn hf:// into hf:/."""
    from ..models.sources import is_gguf  # slow to import

    path = Path(source)
    if "://" in source or path.is_dir() or is_gguf(path):
        return opserve.from_pretrained(source, task=task)
    if task:
        raise Invalid(f"--task goes with a model's folder, a GGUF file or hf://org/name, but {source} is none of them")
    if not path.exists() and re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not path.parent.exists():
        raise NotFound(f"{source}: No such file or directory. A model on the Hugging Face Hub is written hf://{source}")
    with path.open("rb") as file, _blaming(path):
        return Graph.from_json(file.read()) if path.suffix.lower() == ".json" else opserve.from_onnx(path)


def _read_json(path: Path) -> dict[str, Any]:
    document = wire.decode(path.read_bytes(), wire.JSON)
    inner = document.get("inputs") if isinstance(document, dict) and len(document) == 1 else None
    is_request = isinstance(inner, dict) and not inner.keys() & {"dtype", "ref"}  # A body that was written for curl.
    return wire.tensors(inner if is_request else document, "inputs")


def _read_npz(path: Path) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        return {name.removesuffix(".npy"): wire.read_npy(archive.read(name)) for name in archive.namelist()}


def _read_safetensors(path: Path) -> dict[str, Any]:
    tensors = {
        name: {
            **entry,
            "dtype": wire.SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"]),
            "data": memoryview(entry["data"]),
        }
        for name, entry in safetensors.deserialize(path.read_bytes())  # type: ignore[no-untyped-call]
    }
    return wire.tensors(tensors, "inputs")


def _write_json(file: BinaryIO, arrays: Arrays) -> None:
    file.writelines([*wire.encode(dict(arrays), wire.JSON), b"\n"])


def _write_npz(file: BinaryIO, arrays: Arrays) -> None:
    with zipfile.ZipFile(file, "w") as archive:  # np.savez cannot take every name as a keyword.
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(np.float32) if array.dtype == wire.DTYPES["bfloat16"] else array)


def _write_safetensors(file: BinaryIO, arrays: Arrays) -> None:
    file.write(safetensors.numpy.save(dict(arrays)))


_FORMATS = {
    ".npz": (_read_npz, _write_npz),
    ".safetensors": (_read_safetensors, _write_safetensors),
    ".json": (_read_json, _write_json),
}


def _format(path: Path) -> tuple[Callable[[Path], dict[str, Any]], Callable[[BinaryIO, Arrays], None]]:
    if path.suffix.lower() not in _FORMATS:
        raise Invalid(f"{path}: the name of a file of tensors must end in one of {', '.join(_FORMATS)}")
    return _FORMATS[path.suffix.lower()]


def read_tensors(path: Path) -> dict[str, Any]:
    read, _ = _format(path)
    with _blaming(path):
        return read(path)


@contextmanager
def tensor_writer(path: Path) -> Iterator[Callable[[Arrays], None]]:
    """Opened before the work, so that a bad path fails first."""
    _, write = _format(path)
    with replacing(path) as file:
        yield lambda arrays: write(file, arrays)
