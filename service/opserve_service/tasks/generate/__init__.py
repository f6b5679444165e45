"""Generating text: a request in, and a stream of events out."""

from ..chats.chat import (
    MAX_MESSAGES,
    MAX_PARTS,
    MAX_TOOLS,
    Arguments,
    Call,
    Chat,
    Content,
    Json,
    Message,
    Piece,
    Reasoning,
    Tool,
    ToolChoice,
)
from .events import Event, Finish, Text, Usage, collect, joined
from .generate import generate
from .prompts import PastTheWindow, chat_tokens, read_prompt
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
    "Json",
    "Message",
    "PastTheWindow",
    "Piece",
    "Reasoning",
    "Text",
    "Tool",
    "ToolChoice",
    "Usage",
    "chat_tokens",
    "collect",
    "generate",
    "joined",
    "read_prompt",
    "scope_digest",
]
