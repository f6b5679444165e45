"""JSON bodies. Large ones are cut at commas and parsed or written a piece at a time, so other threads keep running."""

import codecs
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from ..context import checkpoint, slices
from ..errors import Invalid, Unreadable
from .pieces import MARK, PIECE, STEP_COST, Buffer, PieceReader, check_nesting, too_deep
from .values import DTYPES, Array, Flat, dtype_name, plain

_SPACE = re.compile(rb"[ \t\r\n]*")
_SCALAR = re.compile(rb"[-+.\w]{1,400}")
# Where a string can be cut: before an escape that is not a surrogate pair's second half, before the first byte of a
# longer character, or after six bytes that begin no escape.
_BOUNDARY = re.compile(rb"(?=\\[^u]|\\u(?![dD][c-fC-F])..|[\xc0-\xff])|(?<=[^\\\x80-\xff]{6})")
_IS_MARK = bytes(byte in b'[]{},"' for byte in range(256))
_DEPTH_STEP = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


def _parse(text: Buffer) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:
        value = json.loads(bytes(text))  # Slower, but reads the bare tokens NaN and Infinity.
        orjson.dumps(value)  # Refuses what only `json` lets through: half a surrogate pair, or a giant integer.
        return value


def read(body: Buffer, nesting: int) -> Any:
    if not len(body):
        raise Unreadable("the body is empty")
    try:
        if len(body) <= PIECE:
            return check_nesting(_parse(body), nesting)
        return _Reader(_in_utf8(body), nesting).document()
    except RecursionError:
        raise too_deep(nesting) from None
    except (ValueError, TypeError) as error:
        raise Unreadable(f"the body is not valid JSON: {error}") from None


def _in_utf8(body: Buffer) -> Buffer:
    """`json` reads a small body in UTF-16 or UTF-32 too, as Windows PowerShell writes it, so a large one may be."""
    view = memoryview(body)
    encoding = json.detect_encoding(bytes(view[:4]))
    if encoding.startswith("utf-8"):
        return body
    recoded = bytearray()
    for text in codecs.iterdecode((bytes(view[part]) for part in slices(len(view), PIECE)), encoding):
        recoded += text.encode()
    return recoded


def _mask_escapes(text: bytes) -> bytes:
    """The text with each escaped backslash or quote made another escape, so that any that is left has its meaning."""
    return text.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_") if b"\\" in text else text


def _whole_items(text: bytes) -> int:
    """The length of the whole items at the start of some of a list's or an object's text."""
    if not any(mark in text for mark in b'[]{}"'):
        return max(text.rfind(b","), 0)
    text = _mask_escapes(text)
    places = np.flatnonzero(np.frombuffer(text.translate(_IS_MARK), np.bool_))
    marks = np.frombuffer(text, np.uint8)[places]
    outside = ~np.logical_xor.accumulate(marks == ord('"'))
    depth = np.cumsum(_DEPTH_STEP[marks] * outside)
    if (ends := places[depth < 0]).size:
        return int(ends[0])
    commas = places[(marks == ord(",")) & outside & (depth == 0)]
    return int(commas[-1]) if commas.size else 0


class _Reader(PieceReader):
    def document(self) -> Any:
        self.at = 3 if bytes(self.body[:3]) == codecs.BOM_UTF8 else 0
        document = self._value(0)
        if self._peek():
            raise ValueError(f"more follows its end at byte {self.at}")
        return document

    def _peek(self) -> bytes:
        """Skip white space, and give the next byte."""
        while (space := _SPACE.match(self.body, self.at, self.at + PIECE)) and space.end() > self.at:
            checkpoint()
            self.at = space.end()
        return bytes(self.body[self.at : self.at + 1])

    def _expect(self, choices: bytes) -> bytes:
        found = self._peek()
        if not found:
            raise ValueError("it is cut off")
        if found not in choices:
            raise ValueError(f"expected {' or '.join(choices.decode())} at byte {self.at}")
        self.at += 1
        return found

    def _take(self, size: int, brackets: bytes) -> Any:
        checkpoint()
        try:
            value = _parse(brackets[:1] + self.body[self.at : self.at + size] + brackets[1:])
        except json.JSONDecodeError as error:
            raise ValueError(f"{error.msg} near byte {self.at + error.pos}") from None
        self.at += size
        return value

    def _value(self, depth: int) -> Any:
        if depth > self.nesting:
            raise too_deep(self.nesting)
        self.count(STEP_COST)
        self._peek()
        if scalar := _SCALAR.match(self.body, self.at):
            return self._take(scalar.end() - self.at, b"")
        opening = self._expect(b'"[{')
        if opening == b'"':
            return self._string()
        if opening == b"[":
            return self.gather(self._runs(b"[]", depth + 1), self.at, depth + 1)
        found = {}
        for run, parsed in self._runs(b"{}", depth + 1):
            found.update(self.keep(run, depth + 1) if parsed else run)
        return found

    def _runs(self, brackets: bytes, depth: int) -> Iterator[tuple[Any, bool]]:
        if self._peek() == brackets[1:]:
            self.at += 1
            return
        while True:
            self._peek()
            if size := _whole_items(bytes(self.body[self.at : self.at + PIECE])):
                yield self._take(size, brackets), True
            elif brackets == b"[]":
                yield [self._value(depth)], False
            else:
                self._expect(b'"')
                key = self._string()
                self._expect(b":")
                yield {key: self._value(depth)}, False
            if self._expect(b"," + brackets[1:]) != b",":
                return

    def _string(self) -> str:
        parts = []
        while True:
            text = bytes(self.body[self.at : self.at + PIECE])
            masked = _mask_escapes(text)
            if (end := masked.find(b'"')) >= 0:
                parts.append(self._take(end, b'""'))
                self.at += 1
                return "".join(parts)
            cut = _BOUNDARY.search(masked, PIECE - 16)
            if not cut:
                raise ValueError(f"the string at byte {self.at} is cut off or damaged")
            parts.append(self._take(cut.end(), b'""'))


def write(document: Any) -> list[bytes | memoryview]:
    arrays: list[Array] = []

    def default(value: Any) -> Any:
        if isinstance(value, Flat):
            arrays.append(value.array)
            return [MARK]
        if not isinstance(value, np.ndarray):
            return _spell_non_finite(plain(value))
        arrays.append(value)
        return {"dtype": dtype_name(value.dtype), "shape": value.shape, "data": [MARK]}

    try:
        text = orjson.dumps(document, default, orjson.OPT_PASSTHROUGH_DATACLASS)
        if b"null" in text:  # orjson writes a non-finite number as null too.
            arrays.clear()
            text = orjson.dumps(_spell_non_finite(document), default, orjson.OPT_PASSTHROUGH_DATACLASS)
    except orjson.JSONEncodeError as error:
        raise Invalid(str(error.__cause__ or error)) from None
    head, *tails = text.split(f'"{MARK}"'.encode())
    chunks: list[bytes | memoryview] = [head]
    for array, tail in zip(arrays, tails, strict=True):
        chunks += *_numbers(array), tail
    return [b"".join(chunks)] if sum(map(len, chunks)) <= PIECE else chunks


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    return [_spell_non_finite(item) for item in value] if isinstance(value, list | tuple) else value


def _numbers(array: Array) -> Iterator[bytes]:
    """An array's values with commas between them, each in the shortest form that reads back the same."""
    name = dtype_name(array.dtype)
    dtype = DTYPES["float32" if name in ("float16", "bfloat16") else name]
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for part in slices(array.size, PIECE // 4):
        piece = flat[part].astype(dtype)
        text = orjson.dumps(piece, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
        if b"n" in text:
            odd = piece[~np.isfinite(piece)]
            words = np.where(np.isnan(odd), b'"NaN"', np.where(odd > 0, b'"Infinity"', b'"-Infinity"'))
            text = text.replace(b"null", b"%b") % tuple(words.tolist())
        yield b"," + text if part.start else text
