"""Tools and reasoning: how a chat is put to a model, and how its reply is guided and read."""

from .chats import Chats
from .guide import Guide, Rules
from .reader import IN_A_CALL, Phase, Plan, ReplyReader

__all__ = ["IN_A_CALL", "Chats", "Guide", "Phase", "Plan", "ReplyReader", "Rules"]
