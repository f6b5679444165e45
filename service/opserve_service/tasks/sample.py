"""The built-in texts, images and sounds that int4 measures a model's activations on."""

import tomllib
from pathlib import Path

import numpy as np

from opserve.text import FEATURES, PIXELS, TextConfig
from opserve.wire import Array

from .tokenizer import ROWS, Tokenizer

_MOST_TOKENS = 128
_DISCS, _TINT = 400, 30


def sample_calls(config: TextConfig, tokenizer: Tokenizer | None) -> list[dict[str, Array]]:
    texts = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["texts"]
    calls = _tokenized(texts, tokenizer, config.max_tokens) if tokenizer else [{} for _ in texts]
    for seed, call in enumerate(calls):
        if config.image:
            call[PIXELS] = _scene(seed, *config.image.crop)[None]
        if config.task == "transcribe":
            call[FEATURES] = _spectrogram(seed, config.mel_bins)[None]
    return calls


def _spectrogram(seed: int, bins: int) -> Array:
    """Patches of about a syllable's length, over the range of levels that speech has."""
    patches = np.concatenate([_scene(10 * seed + part, bins, 100)[..., 0] for part in range(10)], axis=1)
    return patches.repeat(3, axis=1).astype(np.float32) / 140 - 0.8


def _scene(seed: int, height: int, width: int) -> Array:
    """Discs of all sizes that hide one another have the edges and the spectrum of a photo."""
    random, pixels = np.random.default_rng(seed), np.full((height, width, 3), 128, np.uint8)
    for radius in min(height, width) / 2 / np.sqrt(np.arange(1, _DISCS + 1)):
        middle = random.random(2) * (height, width)
        top, left = np.maximum(middle - radius, 0).astype(int)
        around = pixels[top : int(middle[0] + radius) + 1, left : int(middle[1] + radius) + 1]
        rows, columns = np.ogrid[: around.shape[0], : around.shape[1]]
        is_inside = np.hypot(rows + top - middle[0], columns + left - middle[1]) < radius
        around[is_inside] = np.clip(random.uniform(0, 255) + random.normal(0, _TINT, 3), 0, 255)
    return pixels


def _tokenized(texts: list[str], tokenizer: Tokenizer, max_tokens: int) -> list[dict[str, Array]]:
    frame = tokenizer.single
    encodings = tokenizer.library.encode_batch_fast(texts, add_special_tokens=False)
    length = min(min(_MOST_TOKENS, max_tokens) - frame.size, *map(len, encodings))
    calls = (frame.fill(np.array(encoding.ids[:length])).astype(np.int64) for encoding in encodings)
    return [{name: row[None] for name, row in zip(ROWS, rows, strict=True)} for rows in calls]
