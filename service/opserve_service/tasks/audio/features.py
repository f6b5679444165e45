"""Whisper's log-mel spectrogram. It calls no BLAS, whose sums would depend on its threads."""

from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .recording import RATE, Samples

_FRAMES, _HOP, _WIDTH = 3000, 160, 400
_FRAMES_AT_ONCE = 125  # which stay in the cache
_HANN = np.hanning(_WIDTH + 1)[:-1]
_LEAST_POWER, _DECADES = 1e-10, 8


def log_mel(samples: Samples, bins: int) -> Samples:
    """[bins, 3000], for up to 30 seconds, which silence follows."""
    half = _WIDTH // 2
    padded = np.zeros(_FRAMES * _HOP + _WIDTH, np.float32)
    padded[half : half + len(samples)] = samples
    padded[:half], padded[-half:] = padded[_WIDTH:half:-1], padded[-half - 2 : -_WIDTH - 2 : -1]
    heard = min(_FRAMES, (len(samples) + half) // _HOP + 1)
    frames = sliding_window_view(padded, _WIDTH)[::_HOP][:heard]
    power = np.empty((half + 1, heard), np.float32)
    for start in range(0, heard, _FRAMES_AT_ONCE):
        some = slice(start, start + _FRAMES_AT_ONCE)
        spectra = np.fft.rfft(frames[some] * _HANN).astype(np.complex64)
        power[:, some] = (spectra.real**2 + spectra.imag**2).T
    mel = np.zeros((bins, _FRAMES), np.float32)
    for row, (first, weights) in zip(mel, _filters(bins), strict=True):
        np.einsum("f,ft->t", weights, power[first : first + len(weights)], out=row[:heard])
    np.log10(np.maximum(mel, _LEAST_POWER, out=mel), out=mel)
    np.maximum(mel, mel.max() - _DECADES, out=mel)
    mel += 4
    mel /= 4
    return mel


@cache
def _filters(bins: int) -> list[tuple[int, NDArray[np.float32]]]:
    """Triangles of equal area on Slaney's scale, each as its first frequency's index and its weights from there.

    That scale has 15 even steps up to 1 kHz, and then 27 for each factor of 6.4.
    """
    mels = np.linspace(0, 15 + 27 * np.log(RATE / 2 / 1000) / np.log(6.4), bins + 2)
    corners = 1000 * np.where(mels < 15, mels / 15, 6.4 ** ((mels - 15) / 27))
    frequencies = np.fft.rfftfreq(_WIDTH, 1 / RATE)
    filters = []
    for low, peak, high in sliding_window_view(corners, 3):
        first, end = np.searchsorted(frequencies, [low, high])
        weights = np.interp(frequencies[first:end], [low, peak, high], [0, 2 / (high - low), 0])
        filters.append((int(first), weights.astype(np.float32)))
    return filters
