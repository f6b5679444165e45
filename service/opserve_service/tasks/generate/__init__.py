"""Generating text: a request in, and a stream of events out."""

from ..chats.chat import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Arguments,
    Call,
    Chat,
    Content,
    Message,
    Piece,
    Reasoning,
    Tool,
)
from .events import Event, Finish, Text, Usage, collect, joined
from .generate import generate
from .prompts import chat_tokens, read_prompt
from .request import GenerationRequest, scope_digest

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
    "read_prompt",
    "scope_digest",
]
