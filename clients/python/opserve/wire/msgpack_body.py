"""msgpack bodies. The library copies every bin, so large bodies are walked here and their bins viewed in place."""

import codecs
import itertools
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgpack
import numpy as np

from ..context import checked, slices
from ..errors import TooLarge, Unreadable
from .pieces import MARK, PIECE, STEP_COST, Buffer, PieceReader, check_nesting, too_deep
from .values import Array, dtype_name, plain, raw_bytes

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_PACKED_MARK = msgpack.packb(MARK)

# By first byte: what follows, and the layout of its value or length.
_HEADS = {
    first + i: (kind, struct.Struct(">" + layout))
    for first, kind, layouts in [
        (0xC4, "bin", "BHI"),
        (0xCA, "number", "fdBHIQbhiq"),
        (0xD9, "str", "BHI"),
        (0xDC, "list", "HI"),
        (0xDE, "map", "HI"),
    ]
    for i, layout in enumerate(layouts)
}


def _refuse_extension(*_: Any) -> None:
    raise ValueError("extension types are not read")


def _unpack(data: Buffer, longest: int) -> Any:
    return msgpack.unpackb(data, max_array_len=longest, max_ext_len=0, ext_hook=_refuse_extension)


def read(body: Buffer, nesting: int) -> Any:
    if len(body) <= PIECE:
        try:
            # The library allocates a list as soon as it reads a length, so only short ones are taken on trust.
            return check_nesting(_unpack(body, 256), nesting)
        except ValueError:
            pass  # The reader below takes longer lists, and says what is wrong.
    return _whole(_Reader(body, nesting))


def read_light(body: Buffer, nesting: int) -> Any:
    try:
        return _whole(_LightReader(body, nesting))
    except TooLarge:
        return None


def _whole(reader: "_Reader") -> Any:
    body, nesting = reader.body, reader.nesting
    try:
        document = reader.value(0)
    except (IndexError, struct.error):
        raise Unreadable("the msgpack body is cut off" if len(body) else "the body is empty") from None
    except msgpack.StackError:
        raise too_deep(nesting) from None
    except ValueError as error:
        raise Unreadable(
            f"the body is not valid msgpack near byte {reader.at}: {str(error) or 'an unknown type'}"
        ) from None
    if reader.at < len(body):
        raise Unreadable(f"the body is not valid msgpack: {len(body) - reader.at} bytes follow its end")
    return document


class _Reader(PieceReader):
    def value(self, depth: int) -> Any:
        if depth > self.nesting:
            raise too_deep(self.nesting)
        first = self.body[self.at]
        self.at += 1
        if first < 0x80:
            return first
        if first < 0x90:
            return self._map(first - 0x80, depth + 1)
        if first < 0xA0:
            return self._list(first - 0x90, depth + 1)
        if first < 0xC0:
            return str(self._take(first - 0xA0), "utf-8")
        if first >= 0xE0:
            return first - 0x100
        if first in _CONSTANTS:
            return _CONSTANTS[first]
        if first not in _HEADS:
            raise ValueError("extension types are not read")
        kind, layout = _HEADS[first]
        (number,) = layout.unpack_from(self.body, self.at)
        self.at += layout.size
        if kind == "number":
            return number
        if kind == "bin":
            return self._take(number)
        if kind == "str":
            return self._text(self._take(number))
        return self._list(number, depth + 1) if kind == "list" else self._map(number, depth + 1)

    def _take(self, size: int) -> memoryview:
        start = self.at
        self.at += size
        if self.at > len(self.body):
            raise IndexError
        return self.body[start : self.at]

    def _text(self, data: memoryview) -> str:
        if len(data) <= PIECE:
            return str(data, "utf-8")
        return "".join(codecs.iterdecode((bytes(data[part]) for part in slices(len(data), PIECE)), "utf-8"))

    def _map(self, count: int, depth: int) -> dict[Any, Any]:
        found: dict[Any, Any] = {}
        while count:
            run, taken = self._piece(count, 2) if count > 15 else (None, 0)
            if taken:
                found.update(self.keep(run, depth))
            else:
                self.count(STEP_COST * (taken := 1 if count > 15 else count))
                for _ in range(taken):
                    if type(key := self.value(depth)) is not str:
                        raise ValueError("a key must be text")
                    found[key] = self.value(depth)
            count -= taken
        return found

    def _list(self, count: int, depth: int) -> Any:
        if count < 16 and (count == 0 or self.body[self.at] < 0x80 or 0xCC <= self.body[self.at] <= 0xCF):
            self.count(STEP_COST * count)
            return [self.value(depth) for _ in range(count)]  # A shape, most likely: quicker than a piece.
        return self.gather(self._runs(count, depth), self.at, depth)

    def _runs(self, count: int, depth: int) -> Iterator[tuple[list[Any], bool]]:
        while count:
            run, taken = self._piece(count, 1)
            yield (run, True) if taken else ([self.value(depth)], False)
            count -= taken or 1

    def _piece(self, count: int, width: int) -> tuple[Any, int]:
        """As many of a list's items (width 1) or a map's pairs (width 2) as lie whole in the next piece."""
        self.count(STEP_COST)
        window = self.body[self.at : self.at + PIECE]
        size, taken = 0, min(count, PIECE // 9)
        if width == 1 and not 0x80 <= window[0] < 0xC0:  # Numbers, it seems. That many always fit, so skip them as one.
            size = next(_ends(_head(taken, 1) + window), 5) - 5
        if not size:
            ends = list(itertools.islice(_ends(window), width - 1, count * width, width))
            size, taken = ends[-1] if ends else 0, len(ends)
        return _unpack(_head(taken, width) + self._take(size), PIECE), taken


def _head(count: int, width: int) -> bytes:
    return struct.pack(">BI", 0xDD if width == 1 else 0xDF, count)


def _ends(data: Buffer) -> Iterator[int]:
    """Where each whole value ends. Nothing is built, so a false length costs no memory."""
    scout = msgpack.Unpacker(max_buffer_size=2 * PIECE)
    scout.feed(data)
    with suppress(msgpack.OutOfData):
        while True:
            scout.skip()
            yield scout.tell()


class _LightReader(_Reader):
    """Steps over every value, and gives up after some hundreds."""

    limit = 512 * STEP_COST

    def _text(self, data: memoryview) -> str:
        self.count(len(data) // 4)
        return super()._text(data)

    def _list(self, count: int, depth: int) -> Any:
        self.count(STEP_COST * count)
        return [self.value(depth) for _ in range(count)]

    def _piece(self, count: int, width: int) -> tuple[Any, int]:
        return None, 0


def write(document: Any) -> list[bytes | memoryview]:
    large: list[Array] = []

    def default(value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return plain(value)
        if value.nbytes < PIECE // 4:
            data = value.tobytes() if value.dtype.isnative else raw_bytes(value)  # Copying is quicker than viewing.
            return {"dtype": dtype_name(value.dtype), "shape": value.shape, "data": data}
        large.append(value)
        return MARK

    # The default buffer is large enough for malloc to take it from the system and give it back on every call.
    packed = msgpack.Packer(default=default, buf_size=1 << 13).pack(document)
    if not large:
        return [packed]
    *texts, tail = packed.split(_PACKED_MARK)
    chunks: list[bytes | memoryview] = []
    offset = 0
    for text, array in checked(zip(texts, large, strict=True)):
        head = text + _aligned_head(array, offset + len(text))
        chunks += head, raw_bytes(array)
        offset += len(head) + array.nbytes
    return [*chunks, tail] if tail else chunks


def _spellings(key: bytes) -> list[bytes]:
    size = len(key)
    heads = bytes([0xA0 + size]), bytes([0xD9, size]), bytes([0xDA, 0, size]), bytes([0xDB, 0, 0, 0, size])
    return [head + key for head in heads]


# A string's length can be written in 1, 2, 3 or 5 bytes, so a tensor's three keys can take any length modulo 8.
_KEYS = {sum(map(len, keys)) % 8: keys for keys in itertools.product(*map(_spellings, (b"dtype", b"shape", b"data")))}


def _aligned_head(array: Array, offset: int) -> bytes:
    """A tensor up to its data, spelled so that the data starts at a multiple of 8 and a view of it is aligned."""
    if array.nbytes >= 1 << 32:
        raise TooLarge(f"a tensor in msgpack must be under 4 GiB, but one has {array.nbytes} bytes")
    dtype, shape = map(msgpack.Packer(buf_size=128).pack, (dtype_name(array.dtype), array.shape))
    keys = _KEYS[-(offset + 1 + len(dtype) + len(shape) + 5) % 8]
    return b"".join((b"\x83", keys[0], dtype, keys[1], shape, keys[2], struct.pack(">BI", 0xC6, array.nbytes)))
