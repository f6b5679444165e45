"""What any dialect asks of a generator."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..chats.chat import Chat


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Mapping[str, Chat | str | list[int]]
    """Each under the name by which an error should call it."""
    n: int = 1
    """Choices for each prompt. They are numbered through all the prompts."""
    max_tokens: int | None = None
    max_tokens_must_fit: bool = True
    """Otherwise the reply ends where the KV cache does, for a dialect whose clients must always name a limit."""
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


def scope_digest(cache_scope: Sequence[object]) -> bytes:
    """What the cache keeps of a scope, however long that is."""
    return hashlib.sha256(repr(cache_scope).encode()).digest()
