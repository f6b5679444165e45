"""Speech to text, with Whisper."""

from .events import Finished, Segment, TranscriptionRequest, Word
from .transcribe import transcribe

__all__ = ["Finished", "Segment", "TranscriptionRequest", "Word", "transcribe"]
