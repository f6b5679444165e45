"""Speech to text: the client's method, its upload and its reply."""

from __future__ import annotations

import io
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple, TypeAlias, TypedDict, Unpack, overload

from ._transport import ApiRequest, AsyncStream, Awaiting, Blocking, D, Driven, Flow, Stream, path
from .errors import Invalid

Audio: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_READ_BYTES = 1 << 18


class SpeechOptions(TypedDict, total=False):
    language: str | None
    translate: bool  # into English
    prompt: str | None
    temperature: float | None
    timestamps: Literal["segment", "word"] | None
    subtitles: Literal["srt", "vtt"] | None  # the text is then a file of that format
    timeout_ms: float | None


class TimedText(NamedTuple):
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Transcript:
    """What a recording says, or a piece of that. Of a stream's pieces, only the last has the language."""

    text: str
    segments: list[TimedText]
    words: list[TimedText]
    language: str | None = None  # the code of that which was spoken

    def __str__(self) -> str:
        return self.text


class Transcribing(Driven[D]):
    # fmt: off
    @overload
    def transcribe(self: Transcribing[Blocking], model: str | None, file: Audio, *, stream: Literal[False] = False,
                   **options: Unpack[SpeechOptions]) -> Transcript: ...
    @overload
    def transcribe(self: Transcribing[Blocking], model: str | None, file: Audio, *, stream: Literal[True],
                   **options: Unpack[SpeechOptions]) -> Stream[Transcript]: ...
    @overload
    def transcribe(self: Transcribing[Awaiting], model: str | None, file: Audio, *, stream: Literal[False] = False,
                   **options: Unpack[SpeechOptions]) -> Coroutine[Any, Any, Transcript]: ...
    @overload
    def transcribe(self: Transcribing[Awaiting], model: str | None, file: Audio, *, stream: Literal[True],
                   **options: Unpack[SpeechOptions]) -> Coroutine[Any, Any, AsyncStream[Transcript]]: ...
    # fmt: on
    def transcribe(
        self, model: str | None, file: Audio, *, stream: bool = False, **options: Unpack[SpeechOptions]
    ) -> Any:
        """Write down the speech in an audio or video file: its path, its bytes, or an open file, from its start.

        A recording may take hours, so only `timeout_ms` and the server limit the time, and not the client's `timeout`.
        With `stream`, the result is an iterator over the pieces. Closing it early stops the server's work.
        """
        return self._driver.drive(self._transcribe(model, file, stream, options))

    def _transcribe(self, model: str | None, audio: Audio, stream: bool, options: SpeechOptions) -> Flow[Any]:
        route = path("audio", "translations" if options.get("translate") else "transcriptions")
        fields, received = _fields(model, stream, options), bytearray()

        def receive(_: int) -> Callable[[bytes], None]:
            received.clear()
            return received.extend

        with ExitStack() as opened:
            form = _Form(fields, (yield from _seekable(audio, opened)))
            upload = form.media_type, form.size, form
            request = ApiRequest("POST", route, None, options.get("timeout_ms"), True, upload, streams=stream)
            if not stream:  # subtitles are no document
                request.download = receive
            reply = yield from self._driver.send(request)
        if stream:
            return self._driver.stream(reply, _read_event)
        return _transcript({"text": received.decode()} if options.get("subtitles") else json.loads(received))


def _fields(model: str | None, stream: bool, options: SpeechOptions) -> dict[str, Any]:
    """The server names any option that it does not know."""
    fields: dict[str, Any] = {**options, "model": model, "stream": stream, "translate": None}
    timestamps, subtitles = fields.pop("timestamps", None), fields.pop("subtitles", None)
    if timestamps not in (None, "segment", "word") or subtitles not in (None, *(() if timestamps else ("srt", "vtt"))):
        raise Invalid('give timestamps as "segment" or "word", or else subtitles as "srt" or "vtt"')
    fields["response_format"] = subtitles or ("verbose_json" if timestamps else "json")
    fields["timestamp_granularities[]"] = timestamps
    return {name: value for name, value in fields.items() if value is not None}


def _seekable(audio: Audio, opened: ExitStack) -> Flow[IO[bytes]]:
    """A retry reads it again, so what comes through a pipe goes to a temporary file first."""
    if isinstance(audio, bytes | bytearray | memoryview):
        return io.BytesIO(audio)
    file = opened.enter_context(open(audio, "rb")) if isinstance(audio, str | os.PathLike) else audio  # noqa: SIM115
    if not hasattr(file, "read") or isinstance(file.read(0), str):
        raise Invalid(f'file must be a path, bytes or a file opened with "rb", but is a {type(file).__name__}', "file")
    if hasattr(file, "seekable") and file.seekable():
        return file
    copy = opened.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    yield lambda: shutil.copyfileobj(file, copy)
    return copy


class _Form:
    """A multipart body, whose file is read as it is sent."""

    def __init__(self, fields: dict[str, Any], file: IO[bytes]) -> None:
        boundary = secrets.token_hex(16)
        part = f"--{boundary}\r\nContent-Disposition: form-data; name="
        texts = "".join(f'{part}"{name}"\r\n\r\n{value}\r\n' for name, value in fields.items())
        self._head = f'{texts}{part}"file"; filename="recording"\r\n\r\n'.encode(errors="replace")
        self._file, self._file_size, self._tail = file, file.seek(0, os.SEEK_END), f"\r\n--{boundary}--\r\n".encode()
        self.media_type = f"multipart/form-data; boundary={boundary}"
        self.size = len(self._head) + self._file_size + len(self._tail)

    def __iter__(self) -> Iterator[bytes]:
        yield self._head
        self._file.seek(0)
        left = self._file_size
        while left:
            if not (piece := self._file.read(min(left, _READ_BYTES))):
                raise Invalid("the file became shorter while it was being sent", "file")
            left -= len(piece)
            yield piece
        yield self._tail


def _transcript(reply: dict[str, Any]) -> Transcript:
    return Transcript(
        reply["text"],
        [TimedText(each["start"], each["end"], each["text"].strip()) for each in reply.get("segments", ())],
        [TimedText(each["start"], each["end"], each["word"]) for each in reply.get("words", ())],
        next((each["code"] for each in reply.get("languages", ())), None),
    )


def _read_event(event: dict[str, Any]) -> Iterator[Transcript]:
    """The last event repeats all the others."""
    is_last = event["type"] == "transcript.text.done"
    yield _transcript({"text": "", "languages": event["languages"]} if is_last else event | {"text": event["delta"]})
