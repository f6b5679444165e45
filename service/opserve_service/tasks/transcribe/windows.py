"""Cuts a recording into the windows that Whisper reads, at pauses, so that none depends on another's text."""

import sys
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from opserve.wire import Array

from ..audio import RATE, log_mel

# Places and lengths are in frames of the spectrogram.
SECOND = 100
FRAME_SAMPLES = RATE // SECOND
LONGEST = 30 * SECOND
_LEAD = SECOND // 5  # kept before the first sound
_PAUSE = 3 * SECOND // 10
_STRAY = 7 * SECOND // 10
_OVERLAP = 4 * SECOND  # where there is no pause to cut at

# Peaks of samples. Whisper takes faint speech for silence, so that is made louder.
_SILENT, _FAINT, _RAISED = 1e-4, 1e-2, 0.2
_BANDS = 8
_HEARD_DECIBELS = 6  # over its band's floor, which steady noise never is for a tenth of a second
_PAUSE_SHARE = 0.2  # of the loudness of the window's speech


@dataclass(eq=False)
class Window:
    start: int
    samples: Array
    bins: int
    is_timed: bool = True
    """Whether it is decoded with timestamps. Without them Whisper is quicker, and a little more often right."""

    @property
    def length(self) -> int:
        return -(-len(self.samples) // FRAME_SAMPLES)

    @property
    def end(self) -> int:
        return self.start + self.length

    @cached_property
    def features(self) -> Array:
        peak = np.abs(self.samples).max(initial=0)
        return log_mel(self.samples * (_RAISED / peak) if _SILENT < peak < _FAINT else self.samples, self.bins)

    @cached_property
    def sounds(self) -> Array:
        """The places in the recording at which something stands out from the background."""
        return self.start + np.flatnonzero(self._excess.max(axis=0) > _HEARD_DECIBELS)

    @cached_property
    def _excess(self) -> Array:
        """[bands, length]: decibels over the level that each band is under for a tenth of the time."""
        inner = np.arange(self.length).clip(2, self.length - 3).clip(0)  # the outer frames hear the edge as a click
        powers = np.exp(self.features[:, inner] * np.float32(4 * np.log(10)))
        bands = np.stack([band.mean(axis=0) for band in np.array_split(powers, _BANDS)])
        levels = 10 * np.log10(_smoothed(bands, SECOND // 10))
        excess: Array = np.maximum(levels - np.quantile(levels, 0.1, axis=1, keepdims=True), 0)
        return excess

    def part(self, start: int, end: int, is_timed: bool = True) -> "Window":
        first, last = ((place - self.start) * FRAME_SAMPLES for place in (start, end))
        return Window(start, self.samples[first:last], self.bins, is_timed)

    def sounds_within(self, start: int, end: int) -> Array:
        return self.sounds[slice(*np.searchsorted(self.sounds, [start, end]))]

    def longest_sound(self, start: int, end: int) -> tuple[int, int]:
        """The longest part of this range that has no pause in it."""
        sounds = self.sounds_within(start, end)
        run = max(np.split(sounds, np.flatnonzero(np.diff(sounds) > _PAUSE * 2 // 3) + 1), key=len)
        return (int(run[0]), int(run[-1]) + 1) if len(run) else (start, end)

    def pause_near(self, place: int) -> int:
        """Whisper's timestamps stray a little into the phrases on either side."""
        around = self.sounds_within(place - _STRAY, place + _STRAY)
        edges = np.concatenate([[max(place - _STRAY, self.start) - 1], around, [min(place + _STRAY, self.end)]])
        longest = int(np.diff(edges).argmax())
        first, last = int(edges[longest]) + 1, int(edges[longest + 1])
        return min(max(place, first), last) if last - first >= _PAUSE // 3 else place

    def onset(self, start: int) -> int:
        """Where to listen from, to miss nothing after `start`."""
        sounds = self.sounds_within(start, self.end)
        return max(start, (int(sounds[0]) if len(sounds) else self.end) - _LEAD)

    def cut(self, earliest: int, latest: int) -> tuple[int, int]:
        """Where one part should end and the next begin: at the best pause in this range, or else overlapping."""
        loudness = _smoothed(self._excess.mean(axis=0), _PAUSE)
        speech = np.quantile(loudness[self.sounds - self.start], 0.75)

        def quietest(first: int, last: int) -> int:
            first, last = max(first - self.start, 0), min(last - self.start, self.length - _PAUSE // 2)
            # Of pauses that are about as good, the later one leaves fewer windows.
            scores = loudness[first:last] - np.arange(last - first) * (0.01 * speech / SECOND)
            return self.start + first + int(scores.argmin())

        end = quietest(earliest, latest)
        if loudness[end - self.start] <= _PAUSE_SHARE * speech:
            return end, end
        overlap = min(_OVERLAP, (end - self.start) // 3)
        return end, quietest(end - overlap - overlap // 4, end - overlap + 1)


class Cutter:
    """It is given a recording's samples in order, and leaves out the silence between windows."""

    def __init__(self, bins: int, needs_times: bool) -> None:
        """Windows that overlap have times anyway, by which they are spliced."""
        self._rest, self._needs_times = Window(0, np.empty(0, np.float32), bins), needs_times
        self._last_end = 0
        self.samples_read, self.is_done = 0, False

    @property
    def position(self) -> int:
        """No later window starts before it."""
        return sys.maxsize if self.is_done else self._rest.start

    @property
    def wanted(self) -> int:
        """So many samples, of which one shows whether the recording goes on after a window."""
        return LONGEST * FRAME_SAMPLES + 1 - len(self._rest.samples)

    def add(self, samples: Array) -> Window | None:
        """The next window, if these complete one. Fewer than are `wanted` end the recording."""
        self.samples_read += len(samples)
        self.is_done = len(samples) < self.wanted
        start = self._rest.start
        held = Window(start, np.concatenate([self._rest.samples, samples]), self._rest.bins)
        window = held.part(start, start + LONGEST)
        if not (window.length and len(window.sounds)):
            self._rest = held.part(max(start, window.end - _LEAD), held.end)
            return None
        # Silence would take up the window, and Whisper seldom gives a first timestamp that is late enough after it.
        onset, is_timed = window.onset(start), self._needs_times or start < self._last_end
        if self.is_done:
            return window.part(onset if start else 0, window.end, is_timed)  # a clip is read just as it is
        if onset > start + SECOND // 2:
            self._rest = held.part(onset, held.end)
            return None
        self._last_end, following = window.cut(start + 2 * LONGEST // 3, window.end)
        self._rest = held.part(following, held.end)
        return window.part(start, self._last_end, is_timed or following < self._last_end)


def _smoothed(values: Array, width: int) -> Array:
    padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(width // 2, (width - 1) // 2)], "symmetric")
    means: Array = sliding_window_view(padded, width, axis=-1).mean(axis=-1)
    return means
