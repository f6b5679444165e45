"""Opens a file's audio, with only those parts of FFmpeg that recordings need."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import av
from av.container import InputContainer
from av.stream import Discard

# No playlist is among them. MP4 can name other files too, but no protocol is allowed, not even that of files.
_FORMATS = "wav,w64,aiff,caf,au,mp3,aac,mov,matroska,ogg,flac,amr,asf,avi,flv,mpeg,mpegts,ac3,eac3"
_CODECS = {
    *("aac", "aac_latm", "ac3", "alac", "amrnb", "amrwb", "dca", "eac3", "flac", "gsm_ms", "mp2", "mp2float", "mp3"),
    *("mp3float", "opus", "speex", "vorbis", "wmalossless", "wmapro", "wmav1", "wmav2", "wmavoice", "g722", "g726"),
    *(name for name in av.codecs_available if name.startswith(("pcm_", "adpcm_ima_", "adpcm_ms"))),
}
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "codec_whitelist": ",".join(sorted(_CODECS))}


class Track(NamedTuple):
    container: InputContainer
    stream: av.AudioStream
    is_length_guessed: bool
    """From the file's size and its first packets, because no header gives it."""

    @property
    def start(self) -> float | None:
        """When a player's clock starts. None for a broadcast's format, whose times may jump and so mean nothing."""
        if self.container.format.flags & av.format.Flags.ts_discont.value:  # type: ignore[operator]
            return None
        return (self.container.start_time or 0) / av.time_base


@contextmanager
def open_track(file: BinaryIO) -> Iterator[Track]:
    if not file.seek(0, os.SEEK_END):
        raise ValueError("it is empty")
    file.seek(0)
    av.logging.set_level(av.logging.WARNING)
    av.logging.set_skip_repeated(False)
    try:
        with av.logging.Capture() as warnings:
            container = av.open(file, "r", options=_OPTIONS, metadata_errors="ignore")
    except (av.FFmpegError, OSError):
        raise ValueError("it is cut off, or is not WAV, MP3, M4A, MP4, WebM, Ogg, FLAC or the like") from None
    finally:
        av.logging.set_level(None)
    with container:
        if not container.streams.audio:
            raise ValueError("it has no audio track")
        stream = container.streams.best("audio") or container.streams.audio[0]
        assert isinstance(stream, av.AudioStream)
        if not stream.codec_context or stream.codec_context.name not in _CODECS:
            raise ValueError("its codec is not supported")
        stream.codec_context.thread_count = 1
        for other in container.streams:
            if other is not stream:
                other.discard = Discard.all
        yield Track(container, stream, any("Estimating duration" in message for _, _, message in warnings))
