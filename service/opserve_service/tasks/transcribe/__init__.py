"""Speech to text, with Whisper."""

from .events import Finished, Segment, TranscriptionRequest, Word

__all__ = ["Finished", "Segment", "TranscriptionRequest", "Word"]
