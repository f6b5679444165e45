"""Decodes a track to one channel at one rate, with each sound at the time that a player gives it."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import BinaryIO

import av
import numpy as np
from numpy.typing import NDArray

from .chains import links
from .track import Track, open_track

Samples = NDArray[np.float32]

_PIECE_SECONDS = 10
_LEAST_GAP_SECONDS = 0.15
_SPARE_BAD_PACKETS = 8
_LOUDEST = 1 << 31  # full scale is 1, but some programs write integers as floats
_CANCELLED = 0.01  # of the channels' energy


def decode(file: BinaryIO, rate: int, gain: float) -> Iterator[bytes]:
    piece, is_empty = bytearray(), True
    for form, run in groupby(_frames_and_gaps(file), _form):
        for samples in _resample(run, rate) if form else _silence(run, rate):  # type: ignore[arg-type]
            piece += (samples * np.float32(gain)).tobytes()
            is_empty = is_empty and not piece
            if len(piece) >= _PIECE_SECONDS * rate * samples.itemsize:
                yield bytes(piece)
                piece.clear()
    if is_empty:
        raise ValueError("it has no samples")
    if piece:
        yield bytes(piece)


def _frames(track: Track) -> Iterator[av.AudioFrame]:
    """A few packets that cannot be decoded are passed over: the tags between joined MP3s are such."""
    good = bad = 0
    for packet in track.container.demux(track.stream):
        try:
            yield from packet.decode()
            good += 1
        except av.FFmpegError:
            bad += 1
            if bad > _SPARE_BAD_PACKETS + good // 10:
                raise


def _frames_and_gaps(file: BinaryIO) -> Iterator[av.AudioFrame | float]:
    """A gap is in seconds. Calls have them where nobody speaks, and a video's sound may start late."""
    for link in links(file):
        with open_track(link) as track:
            due = track.start
            for frame in _frames(track):
                if due is not None and (time := frame.time) is not None:
                    if time - due > _LEAST_GAP_SECONDS:
                        yield time - due
                    due = time + frame.samples / frame.sample_rate
                yield frame


def _form(frame: av.AudioFrame | float) -> tuple[int, str, str] | None:
    return None if isinstance(frame, float) else (frame.sample_rate, frame.format.name, frame.layout.name)


def _silence(gaps: Iterable[float], rate: int) -> Iterator[Samples]:
    for left in range(round(sum(gaps) * rate), 0, -rate):
        yield np.zeros(min(left, rate), np.float32)


def _resample(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[Samples]:
    resampler = av.AudioResampler("flt", "mono", rate, threads=1)
    for second in _seconds(frames):
        mono = av.AudioFrame.from_ndarray(_mix(as_floats(second))[None], "flt", "mono")
        mono.sample_rate = second.sample_rate
        yield from (frame.to_ndarray() for frame in resampler.resample(mono))  # type: ignore[misc]
    yield from (frame.to_ndarray() for frame in resampler.resample(None))  # type: ignore[misc]


def _seconds(frames: Iterable[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Frames of one form, joined into those of a second each: NumPy's calls cost more than a codec's frame does."""
    queue = av.AudioFifo()
    for frame in frames:
        frame.pts = None
        queue.write(frame)
        while second := queue.read(frame.sample_rate):
            yield second
    if rest := queue.read():
        yield rest


def as_floats(frame: av.AudioFrame) -> Samples:
    """[channels, samples], with full scale at 1."""
    values = frame.to_ndarray()
    if not frame.format.is_planar:
        values = values.reshape(frame.samples, -1).T
    if values.dtype.kind == "f":
        if not np.abs(values).max(initial=0) <= _LOUDEST:
            raise ValueError("it has samples that are NaN, infinite or far past full scale")
        return values.astype(np.float32, order="C")
    floats: Samples = values.astype(np.float32, order="C")
    floats /= 1 << frame.format.bits - 1
    return floats - 1 if values.dtype.kind == "u" else floats


def _mix(channels: Samples) -> Samples:
    """The mean of all channels, where FFmpeg's own mix drops some. A miswired pair cancels out, so one is taken."""
    total: Samples = channels.sum(axis=0)
    energies = np.square(channels).sum(axis=1)
    if np.square(total).sum() < _CANCELLED * energies.sum():
        return np.array(channels[0 if energies[0] > energies.max() / 2 else energies.argmax()])
    return total / np.float32(len(channels))
