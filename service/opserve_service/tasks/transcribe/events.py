"""What a transcription is asked for, and what it gives. Times are seconds from the start of the recording."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class TranscriptionRequest:
    language: str | None = None
    """A code such as "en". It is detected if there is none."""
    translate: bool = False
    """Into English."""
    prompt: str = ""
    temperature: float = 0.0
    timestamps: bool = False
    """Whether the reply shows times. If not, a recording that fits one window is one segment."""
    words: bool = False
    """Whether each word is to have its times."""
    caller: Hashable = None
    """Callers get equal shares of the generator."""


class Word(NamedTuple):
    word: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """The whole text is those of the segments, joined and stripped."""

    seek: int
    """Where its window starts, in hundredths of a second."""
    start: float
    end: float
    text: str
    tokens: list[int]
    logprobs: list[float]
    # These four are of its whole window.
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    words: list[Word]


@dataclass(frozen=True)
class Finished:
    language: str
    duration: float
    input_tokens: int
    output_tokens: int
