"""What any dialect asks of a generator."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .events import Call

MAX_MESSAGES, MAX_PARTS, MAX_TOOLS = 10_000, 50_000, 512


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
    parameters: dict[str, Any] | None = None
    """The JSON schema of its arguments, if it takes any."""


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    variables: Mapping[str, Any] = field(default_factory=dict)
    """More for the template."""
    tools: Sequence[Tool] = ()
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None
    """The names of the only tools that may be called now. The prompt shows all, and so stays in the cache."""
    parallel_calls: bool = True
    reasoning_effort: str | None = None
    """ "none" turns reasoning off. Any other turns it on if the template has a switch, and is shown to the template."""
    continues: bool = False
    """The reply goes on with the last message, which is an assistant's."""


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Mapping[str, Chat | str | list[int]]
    """Each under the name by which an error should call it."""
    n: int = 1
    """Choices for each prompt. They are numbered through all the prompts."""
    max_tokens: int | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Fields of the engine's `Sampling`, in place of the model's own."""
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    schema: dict[str, Any] | None = None
    """A JSON schema for the text."""
    caller: Hashable = None
    """Callers share the generator fairly, and share no cached prompt."""
    cache_scope: Sequence[object] = ()
    """Nor do a caller's requests whose scopes differ."""
    is_streamed: bool = False
    """Whether the reader wants each event at once, and keeps none."""

    @property
    def scope_digest(self) -> bytes:
        """What the cache keeps of the scope, however long that is."""
        return hashlib.sha256(repr(self.cache_scope).encode()).digest()
