"""A multipart form with one file, which goes to a temporary file as it arrives."""

import asyncio
import errno
import logging
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import IO, NamedTuple

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from opserve.errors import Invalid, TooLarge, Unavailable, Unreadable

from ..http.request import Request

FORM, FILE = "multipart/form-data", "file"

_BATCH_BYTES = 1 << 20
_MAX_PARTS, _MAX_FIELD_BYTES = 1024, 1 << 18
_LONGEST_PATH = 1024

logging.getLogger("python_multipart").addHandler(logging.NullHandler())  # its warnings quote the body


class Form(NamedTuple):
    fields: list[tuple[str, str]]
    file: IO[bytes]
    """It has no name, so nothing is left of it even if the process is killed."""


@asynccontextmanager
async def read_form(request: Request, max_bytes: int) -> AsyncIterator[Form]:
    media, options = parse_options_header(request.header("content-type"))
    if media.lower() != FORM.encode() or not options.get(b"boundary"):
        raise Unreadable(f"this route takes {FORM} with a boundary, as `curl -F file=@note.mp3` sends")
    if request.header("content-encoding").lower() not in ("", "identity"):
        raise Unreadable("a form cannot have a Content-Encoding")
    _check_size(request.stated_size, max_bytes)
    request.context.reservation.admit(2 * _BATCH_BYTES)
    parts = _Parts()
    try:
        yield await _receive(request, options[b"boundary"], parts, max_bytes)
    finally:
        await asyncio.shield(asyncio.to_thread(parts.close))  # freeing gigabytes takes a while


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLarge(f"the upload has over {max_bytes:,} bytes, the server's limit", FILE)


async def _receive(request: Request, boundary: bytes, parts: "_Parts", max_bytes: int) -> Form:
    """The request's own threads are not used, since waiting for those discards the rest of the body."""
    batch, size = bytearray(), 0
    try:
        parser = parts.parser(boundary)
        async for chunk in request.stream():
            size += len(chunk)
            _check_size(size, max_bytes)
            batch += chunk
            if len(batch) >= _BATCH_BYTES:
                await asyncio.to_thread(parser.write, bytes(batch))
                batch.clear()
        await asyncio.to_thread(parser.write, bytes(batch))
    except FormParserError:
        raise Unreadable(f"the body is not valid {FORM}") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise Unavailable("the server's folder for temporary files has no room for the upload") from None
    if not parts.has_ended:
        raise Unreadable("the form is cut off before its last boundary")
    if parts.file is None:
        raise Invalid(f'the field "{FILE}" is missing', FILE)
    return Form([(name, value.decode(errors="replace")) for name, value in parts.fields], parts.file)


class _Parts:
    """Takes what the parser finds."""

    def __init__(self) -> None:
        self.fields: list[tuple[str, bytearray]] = []
        self.file: IO[bytes] | None = None
        self.has_ended = False
        self._header, self._value, self._field_bytes = b"", b"", 0
        self._disposition: dict[bytes, bytes] = {}
        self._upload: IO[bytes] | None = None
        """The file, while its part is being read."""

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._add_to_header,
                "on_header_value": self._add_to_value,
                "on_header_end": self._end_header,
                "on_headers_finished": self._begin_part,
                "on_part_data": self._add_to_part,
                "on_part_end": self._end_part,
                "on_end": self._end,
            },
        )

    def close(self) -> None:
        if self.file:
            with suppress(OSError):  # what did not fit the disk is still in its buffer
                self.file.close()

    def _add_to_header(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _add_to_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _end_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            self._disposition = parse_options_header(self._value)[1]
        self._header = self._value = b""

    def _begin_part(self) -> None:
        name = self._disposition.get(b"name", b"").decode(errors="replace")
        if not name:
            raise Unreadable("a part of the form has no name")
        if len(self.fields) >= _MAX_PARTS:
            raise TooLarge(f"the form has over {_MAX_PARTS:,} fields")
        if name != FILE:
            self._count(len(name))
            self.fields.append((name, bytearray()))
        elif self.file:
            raise Invalid("the form has several files, but a request takes one", FILE)
        else:
            self.file = self._upload = tempfile.TemporaryFile()  # noqa: SIM115

    def _add_to_part(self, data: bytes, start: int, end: int) -> None:
        if self._upload:
            self._upload.write(memoryview(data)[start:end])
        else:
            self._count(end - start)
            self.fields[-1][1].extend(data[start:end])

    def _count(self, size: int) -> None:
        self._field_bytes += size
        if self._field_bytes > _MAX_FIELD_BYTES:
            raise TooLarge(f'the form has over {_MAX_FIELD_BYTES:,} bytes outside the field "{FILE}"')

    def _end_part(self) -> None:
        if self._upload:
            if b"filename" not in self._disposition and self._upload.tell() <= _LONGEST_PATH:
                raise Invalid(f"{FILE} is a text, and not a file's contents; for curl, put @ before the path", FILE)
            self._upload.flush()
        self._upload, self._disposition = None, {}

    def _end(self) -> None:
        self.has_ended = True
