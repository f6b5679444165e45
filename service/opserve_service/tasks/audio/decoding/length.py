"""A recording's length, from its packets. They are read many times as fast as they are decoded.

A file is cut off if it holds less than it says. One that says nothing, as a browser's WebM, is read as far as it goes.
"""

import os
from collections.abc import Generator, Iterator
from typing import Any, BinaryIO

import av
import numpy as np

from .chains import links
from .samples import as_floats
from .sizes import least_size
from .track import Track, open_track

_PACKETS_A_REPORT = 20_000
_SLACK_SECONDS = 0.25
_HEAD_BYTES = 1 << 16


def measure(file: BinaryIO, max_seconds: float) -> Generator[dict[str, Any], None, float]:
    """Reports the length so far, now and then. Nobody asks for more once that is over `max_seconds`.

    Returns the largest of any samples that are stored as floats, since only those can be anything at all.
    """
    before = peak = 0.0
    for link in links(file):
        link.seek(0)
        if least_size(link.read(_HEAD_BYTES)) > link.seek(0, os.SEEK_END):
            raise ValueError("it is cut off")
        with open_track(link) as track:
            stated, seconds = _stated_seconds(track), 0.0
            if stated > max_seconds:
                yield {"seconds": stated, "is_whole": False}
            has_floats = track.stream.codec_context.name.startswith("pcm_f")
            for count, (packet, seconds) in enumerate(_packets_and_ends(track), 1):
                for frame in packet.decode() if has_floats and not packet.is_corrupt else ():
                    peak = max(peak, float(np.abs(as_floats(frame)).max(initial=0)))
                if count % _PACKETS_A_REPORT == 0 or before + seconds > max_seconds:
                    yield {"seconds": before + seconds, "is_whole": False}
        if seconds < stated - _SLACK_SECONDS:
            raise ValueError(f"it is cut off after {seconds:.1f} s of its {stated:.1f} s")
        before += seconds
    yield {"seconds": before, "is_whole": True}
    return peak


def _packets_and_ends(track: Track) -> Iterator[tuple["av.Packet[av.AudioStream]", float]]:
    unit, start, end = float(track.stream.time_base or 0), track.start, 0.0
    for packet in track.container.demux(track.stream):
        if start is not None and packet.pts is not None:
            end = max(end, packet.pts * unit - start) if packet.duration else packet.pts * unit - start
        end += (packet.duration or 0) * unit
        yield packet, end


def _stated_seconds(track: Track) -> float:
    container, stream = track.container, track.stream
    if track.is_length_guessed or track.start is None or container.format.name in ("wav", "ogg"):
        return 0
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    # The file's own length may be that of a video, which can outlast the sound.
    return (container.duration or 0) / av.time_base - track.start if len(container.streams) == 1 else 0
