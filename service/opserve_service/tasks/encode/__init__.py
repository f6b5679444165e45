"""The tasks of encoders: each reads its texts into rows of tokens, runs those in batches, and joins the results."""

from .embedding import embed
from .tasks import classify, match_labels, rerank, tag, tokenize

__all__ = ["classify", "embed", "match_labels", "rerank", "tag", "tokenize"]
