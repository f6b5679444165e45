"""Deciding: typed questions about one chat in, and a probability for each of their answers out."""

from .decide import decide
from .questions import Option, Question

__all__ = ["Option", "Question", "decide"]
