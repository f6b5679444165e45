"""Generation: continuous batching with chunked prefill, over a paged KV cache that also serves as a prefix cache."""

from .generator import Generator, report
from .pages import PagedModel
from .sequences import UNREAD_TOKENS, Finish, Generation, Sequence, Token

__all__ = ["UNREAD_TOKENS", "Finish", "Generation", "Generator", "PagedModel", "Sequence", "Token", "report"]
