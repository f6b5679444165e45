"""The `gguf` package's reader, which trusts a file's counts and offsets, made safe for any file."""

import math
import struct
from pathlib import Path
from typing import Any, get_args

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFReader, GGUFValueType, ReaderField, ReaderTensor

from ... import wire
from ...errors import Invalid
from ..checkpoint import BlockFormat

_START = struct.Struct("<4sIQQ")  # the magic, the version, and the counts of tensors and of keys
_LIST = struct.Struct("<IQ")  # its items' type and count
_LENGTH = struct.Struct("<Q")
# Each is several times what the largest published models have.
_MOST_ENTRIES, _MOST_ITEMS, _MOST_METADATA_BYTES = 10_000, 1 << 22, 1 << 26
_MOST_AXES = 4
FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
BLOCK_FORMATS: dict[str, BlockFormat] = {name.upper(): name for name in get_args(BlockFormat)}
_TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType}


def read_file(path: Path) -> tuple[dict[str, Any], list[ReaderTensor]]:
    """Its metadata, and its tensors as views of the mapped file."""
    try:
        _check_start(path)
        reader = _Reader(path, "c")  # copy on write, so that a weight can be changed in place
        return {key: _value(field) for key, field in reader.fields.items()}, reader.tensors
    except Invalid:
        raise
    except OSError as error:
        raise Invalid(f"the file cannot be read: {error}") from None
    except (ValueError, KeyError) as error:
        raise _damaged(str(error)[:200]) from None


def _check_start(path: Path) -> None:
    with path.open("rb") as file:
        start = file.read(_START.size)
    if not start.startswith(b"GGUF"):
        found = "a Git LFS pointer" if start.startswith(b"version https:") else "of another kind" if start else "empty"
        raise Invalid(f"the file is not a GGUF file: it is {found}")
    if len(start) < _START.size:
        raise _cut()
    _, version, *counts = _START.unpack(start)
    if version and not version & 0xFFFF:
        raise Invalid("a big-endian GGUF file is not supported. Use the usual, little-endian one.")
    if version not in (2, 3):
        raise Invalid(f"version {version} of GGUF is not supported. These are: 2, 3.")
    if max(counts) > _MOST_ENTRIES:
        raise _damaged(f"it claims {max(counts):,} keys or tensors, and the limit is {_MOST_ENTRIES:,}")


class _Reader(GGUFReader):
    _items = 0  # in all the lists so far
    _is_in_metadata = True

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: object = None) -> wire.Array:
        self._check_end(end := int(offset) + int(count) * np.dtype(dtype).itemsize)
        view: wire.Array = np.asarray(self.data)[offset:end].view(dtype)
        return view

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[wire.Array], list[int], list[GGUFValueType]]:
        """A list is one part. The package makes arrays for each item, which takes ten seconds for a vocabulary."""
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = _LIST.unpack(self._get(orig_offs, np.uint8, _LIST.size).tobytes())
        self._items += count
        if self._items > _MOST_ITEMS:
            raise _damaged(f"its lists claim {self._items:,} items, and the limit is {_MOST_ITEMS:,}")
        start = orig_offs + _LIST.size
        if kind == GGUFValueType.STRING:
            items, end = self._texts(start, count)
        elif dtype := self.gguf_scalar_to_np.get(GGUFValueType(kind)):
            items = self._get(start, dtype, count)
            end = start + items.nbytes
        else:
            raise Invalid("a list of lists in a GGUF file's metadata is not supported")
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY]

    def _texts(self, end: int, count: int) -> tuple[wire.Array, int]:
        data, texts = self.data.data, []
        for _ in range(count):
            self._check_end(start := end + _LENGTH.size)
            self._check_end(end := start + _LENGTH.unpack_from(data, end)[0])
            texts.append(str(data[start:end], "utf-8"))
        return np.array(texts, object), end

    def _build_tensors(self, start_offs: int, fields: list[ReaderField]) -> None:
        self._is_in_metadata, end = False, 0
        for field in sorted(fields, key=lambda field: field.parts[-1].item()):
            *_, sizes, kind, offset = field.parts
            if offset.item() < end:
                raise _damaged(f"its tensor {field.name[:80]} overlaps another")
            end = offset.item() + _tensor_bytes(field.name[:80], sizes, kind.item())
            self._check_end(int(start_offs) + end)
        super()._build_tensors(int(start_offs), fields)

    def _check_end(self, end: int) -> None:
        if end > len(self.data):
            raise _cut()
        if end > _MOST_METADATA_BYTES and self._is_in_metadata:
            raise _damaged(f"its metadata is over the limit of {_MOST_METADATA_BYTES >> 20} MiB")


def _tensor_bytes(name: str, sizes: wire.Array, kind: int) -> int:
    if (stated := _TYPE_NAMES.get(kind, f"number {kind}")) not in (known := [*FLOATS, *BLOCK_FORMATS]):
        advice = f"These are: {', '.join(known)}. A Q4_K_M or Q8_0 file has only those."
        raise Invalid(f"the type {stated} of the tensor {name} is not supported. {advice}")
    block_size, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(kind)]
    if not 0 < len(sizes) <= _MOST_AXES or not sizes.all() or sizes[0] % block_size:
        raise _damaged(f"its tensor {name} has sizes that no {stated} tensor can have")
    return int(math.prod(sizes.tolist())) // block_size * block_bytes


def _value(field: ReaderField) -> Any:
    if field.types == [GGUFValueType.ARRAY]:
        return field.parts[-1].tolist()
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 0.7 as its author wrote it, and not 0.699999988
    return field.contents()


def _cut() -> Invalid:
    return Invalid("the GGUF file ends before its contents do. Its download may have been cut short.")


def _damaged(cause: str) -> Invalid:
    return Invalid(f"the GGUF file is damaged: {cause}")
