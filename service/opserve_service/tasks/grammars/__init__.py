"""JSON schemas, as masks of the tokens that may come next."""

from .constraint import JsonConstraint
from .grammar import CallSyntax, Grammar, Grammars, schema_text
from .tokens import Mask, Tokens, clear, has

__all__ = ["CallSyntax", "Grammar", "Grammars", "JsonConstraint", "Mask", "Tokens", "clear", "has", "schema_text"]
