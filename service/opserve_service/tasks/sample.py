"""The built-in texts that int4 measures a model's activations on."""

import tomllib
from pathlib import Path

import numpy as np

from opserve.wire import Array

from .tokenizer import ROWS, Tokenizer

_MOST_TOKENS = 128


def sample_calls(tokenizer: Tokenizer, max_tokens: int) -> list[dict[str, Array]]:
    texts = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["texts"]
    frame = tokenizer.single
    encodings = tokenizer.library.encode_batch_fast(texts, add_special_tokens=False)
    length = min(min(_MOST_TOKENS, max_tokens) - frame.size, *map(len, encodings))
    calls = (frame.fill(np.array(encoding.ids[:length])).astype(np.int64) for encoding in encodings)
    return [{name: row[None] for name, row in zip(ROWS, rows, strict=True)} for rows in calls]
