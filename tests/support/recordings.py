"""Audio files of every kind, written by FFmpeg's encoders."""

import io
import struct
from fractions import Fraction

import av
import numpy as np

RATE = 16_000


def tone(seconds, rate=RATE, hertz=440, level=0.4):
    return (level * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def wav(samples, rate=RATE, dtype="<i2", stated=None):
    """`samples` is [samples] or [channels, samples]. `stated` is the size that the header gives the data."""
    channels, dtype = np.atleast_2d(samples), np.dtype(dtype)
    if dtype.kind != "f":
        channels = np.round((channels.astype(np.float64) + (dtype.kind == "u")) * 2.0 ** (8 * dtype.itemsize - 1))
    data, block = channels.T.astype(dtype).tobytes(), len(channels) * dtype.itemsize
    size = len(data) if stated is None else stated
    form = 3 if dtype.kind == "f" else 1, len(channels), rate, rate * block, block, 8 * dtype.itemsize
    whole = min(size + 36, 0xFFFFFFFF)
    return struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", whole, b"WAVEfmt ", 16, *form, b"data", size) + data


class _Pipe:
    def __init__(self, file):
        self.write = file.write


def encoded(samples, container, codec, rate=RATE, *, live=False, video=0, retime=None, options=None):
    """A `live` file is written without seeking, as a browser's is. `video` is the seconds of a picture track.

    `retime` maps each packet's time to the one that it is stored with.
    """
    file = io.BytesIO()
    with av.open(_Pipe(file) if live else file, "w", container, options=options or {}) as output:
        if video:
            pictures = output.add_stream("mpeg4", 1, width=32, height=32)
        if codec:
            channels = np.ascontiguousarray(np.atleast_2d(samples), np.float32)
            layout = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1"}[len(channels)]
            stream = output.add_stream(codec, rate, layout=layout, options={"strict": "experimental"})
        if video:
            for frame in [av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8)) for _ in range(video)] + [None]:
                output.mux(pictures.encode(frame))
        if codec:
            frame = av.AudioFrame.from_ndarray(channels, "fltp", layout)
            frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
            for packet in stream.encode(frame) + stream.encode(None):
                if retime:
                    packet.pts = packet.dts = round(retime(packet.pts * packet.time_base) / packet.time_base)
                output.mux(packet)
    return file.getvalue()


def babble(seconds, seed=0):
    """Bursts of tones with pauses between them, which pass for speech."""
    random, count = np.random.default_rng(seed), round(seconds * RATE)
    syllables = (tone(0.3, hertz=random.uniform(150, 3000)) * (random.random() < 0.7) for _ in range(count // 4800 + 1))
    return np.concatenate(list(syllables))[:count]
