"""Reading a GGUF file as the folder that it was made from, so that the families serve both."""

from .folder import GgufFolder
from .model import GgufModel

__all__ = ["GgufFolder", "GgufModel"]
