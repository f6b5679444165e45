"""JSON schemas, as masks of the tokens that may come next."""

from .grammar import Grammar, Grammars

__all__ = ["Grammar", "Grammars"]
