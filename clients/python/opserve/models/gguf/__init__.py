"""Reading a GGUF file as the folder that it was made from, so that the families serve both."""

from .folder import GgufFolder

__all__ = ["GgufFolder"]
