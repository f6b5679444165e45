"""Generating text: the client's methods, their replies, and tools."""

from .methods import ChatOptions, Generating
from .replies import Completion
from .tools import ToolCall

__all__ = ["ChatOptions", "Completion", "Generating", "ToolCall"]
