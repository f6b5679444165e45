"""The tasks of encoders: each reads its texts into rows of tokens, runs those in batches, and joins the results."""

from .tasks import classify, embed, rerank, tag, tokenize

__all__ = ["classify", "embed", "rerank", "tag", "tokenize"]
