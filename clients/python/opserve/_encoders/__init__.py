"""The client's methods that embed, rerank, classify and tokenize."""

from .methods import Encoding

__all__ = ["Encoding"]
