"""An Ogg file may be a chain of whole recordings. FFmpeg stops where their form changes, so it is given each alone."""

import io
import os
from collections.abc import Iterator
from typing import BinaryIO, cast

_HEAD_BYTES, _BEGINS_A_STREAM = 27, 2
_TAG_HEAD_BYTES, _HAS_FOOTER = 10, 16


def links(file: BinaryIO) -> Iterator[BinaryIO]:
    """Any other kind of file is its only link. It has no ID3 tag before it, which FFmpeg expects of few formats."""
    size = file.seek(0, os.SEEK_END)
    start = at = _tag_size(os.pread(file.fileno(), _TAG_HEAD_BYTES, 0))
    if start and start >= size:
        raise ValueError("it is cut off")
    was_beginning = True
    while (page := os.pread(file.fileno(), _HEAD_BYTES + 255, at)).startswith(b"OggS"):
        count = page[_HEAD_BYTES - 1] if len(page) >= _HEAD_BYTES else 0
        end = at + _HEAD_BYTES + count + sum(page[_HEAD_BYTES : _HEAD_BYTES + count])
        if end > size:
            raise ValueError("it is cut off")
        is_beginning = bool(page[5] & _BEGINS_A_STREAM)
        if is_beginning and not was_beginning:
            yield cast(BinaryIO, _Part(file, start, at))
            start = at
        at, was_beginning = end, is_beginning
    yield cast(BinaryIO, _Part(file, start, size)) if start else file


def _tag_size(head: bytes) -> int:
    if len(head) < _TAG_HEAD_BYTES or not head.startswith(b"ID3"):
        return 0
    stated = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[:5:-1]))
    return stated + _TAG_HEAD_BYTES * (2 if head[5] & _HAS_FOOTER else 1)


class _Part(io.RawIOBase):
    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._size, self._at = file, start, end - start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._size - self._at)
        data = os.pread(self._file.fileno(), left if size < 0 else min(size, left), self._start + self._at)
        self._at += len(data)
        return data
