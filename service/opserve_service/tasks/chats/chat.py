"""A chat and the pieces of its reply, in the form that every dialect shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self, TypeAlias

from ..grammars import schema_text

Json: TypeAlias = dict[str, Any]

MAX_MESSAGES, MAX_PARTS, MAX_TOOLS = 10_000, 50_000, 512
NAME = r"[a-zA-Z0-9_.:/-]{1,128}"
"""A tool's. No format has any of these characters right after a name."""
NO_ARGUMENTS: Json = {"type": "object", "properties": {}}


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Call:
    """In a stream it has no arguments yet. They are a JSON object, which is left open if the call is cut."""

    id: str
    name: str
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the last call's, with no other piece between them."""

    text: str


Piece: TypeAlias = Content | Reasoning | Call | Arguments


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    """Of its author."""
    reasoning: str = ""
    calls: Sequence[Call] = ()
    """An assistant's."""
    call_id: str = ""
    """The call whose result a tool's message is."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json | None = None
    """The JSON schema of its arguments, if it takes any."""

    @cached_property
    def schema(self) -> str:
        return schema_text(self.parameters or NO_ARGUMENTS)


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    allowed: Sequence[str] | None = None
    """The names of the only tools that may be called now. The prompt shows all, and so stays in the cache."""
    is_once: bool = False
    """The reply ends with its first call."""

    @classmethod
    def named(cls, name: str) -> Self:
        return cls("required", [name], is_once=True)


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    """More for the template."""
    tools: Sequence[Tool] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    reasoning_effort: str | None = None
    """It is off with "none" and on with "auto". Any other effort turns it on too, and is shown to the template."""
    reasoning_budget: int | None = None
    """The most tokens of reasoning, after which the model must answer."""
    continues: bool = False
    """The reply goes on with the last message, which is an assistant's."""

    def characters(self) -> int:
        """Of its messages and its variables."""
        texts = [text for each in self.messages for text in (each.content, each.name, each.reasoning, each.call_id)]
        texts += (
            text for each in self.messages for call in each.calls for text in (call.id, call.name, call.arguments)
        )
        return sum(len(text or "") for text in texts) + sum(len(str(value)) for value in self.variables.values())
