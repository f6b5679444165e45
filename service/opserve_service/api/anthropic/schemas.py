"""Anthropic's replies, which are only described."""

from typing import Any, Literal

from ..schemas import Body
from .content import TextBlock, ThinkingBlock


class ToolUse(Body):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]
    """It fits the tool's schema, unless it is the last block of a reply that ran out of tokens."""


class ThinkingTokens(Body):
    thinking_tokens: int


class MessageUsage(Body):
    input_tokens: int
    """Those that the prefix cache did not hold."""
    cache_read_input_tokens: int
    cache_creation_input_tokens: Literal[0]
    output_tokens: int
    output_tokens_details: ThinkingTokens


class AssistantMessage(Body):
    id: str
    type: Literal["message"]
    role: Literal["assistant"]
    model: str
    content: list[ThinkingBlock | TextBlock | ToolUse]
    stop_reason: Literal["end_turn", "tool_use", "stop_sequence", "max_tokens", "model_context_window_exceeded"]
    stop_sequence: str | None
    usage: MessageUsage


class TokenCount(Body):
    input_tokens: int
