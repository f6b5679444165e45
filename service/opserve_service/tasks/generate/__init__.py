"""Generating text: a request in, and a stream of events out."""

from .events import Arguments, Call, Content, Event, Finish, Piece, Reasoning, Text, Usage, collect, joined
from .generate import generate
from .prompts import chat_tokens
from .request import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, Chat, GenerationRequest, Message, Tool

__all__ = [
    "MAX_MESSAGES",
    "MAX_PARTS",
    "MAX_TOOLS",
    "Arguments",
    "Call",
    "Chat",
    "Content",
    "Event",
    "Finish",
    "GenerationRequest",
    "Message",
    "Piece",
    "Reasoning",
    "Text",
    "Tool",
    "Usage",
    "chat_tokens",
    "collect",
    "generate",
    "joined",
]
