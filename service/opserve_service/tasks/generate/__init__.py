"""Generating text: a request in, and a stream of events out."""

from .events import Event, Text, Usage, collect
from .generate import generate
from .request import Chat, GenerationRequest

__all__ = ["Chat", "Event", "GenerationRequest", "Text", "Usage", "collect", "generate"]
