"""Building graphs: the builder and its values, their operators, and the JSON form."""

from .builder import Graph, Value

__all__ = ["Graph", "Value"]
