"""Sound, from an uploaded file to the features that a model reads."""

from .features import log_mel
from .languages import LANGUAGE_NAMES, language_code
from .recording import RATE, Recording

__all__ = ["LANGUAGE_NAMES", "RATE", "Recording", "language_code", "log_mel"]
