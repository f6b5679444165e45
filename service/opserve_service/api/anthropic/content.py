"""Anthropic's messages, and the blocks that they are made of."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from ...tasks.generate import MAX_MESSAGES, MAX_PARTS, Call, Message
from ..openai.bodies import Lenient, Open
from ..parts import at_most, by_type, json_text, or_text, text_of

# Claude Code puts it before its system prompt. It differs in each request, so no cached prompt would ever match.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:.*\n*", re.MULTILINE)
_SIGNED = "opserve:"


def signature(hidden: str) -> str:
    """Clients send thinking back only if it has one. It carries whatever the reply does not show."""
    return _SIGNED + b64encode(hidden.encode()).decode()


class TextBlock(Open):
    type: Literal["text"]
    text: str


class TextSource(Open):
    type: Literal["text"]
    data: str


class Citations(Open):
    enabled: Literal[False] = False


class DocumentBlock(Open):
    type: Literal["document"]
    source: Annotated[TextSource, by_type(TextSource)]
    title: str = ""
    context: str = ""
    citations: Citations = Citations()

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.context, self.source.data]))


class ToolReferenceBlock(Open):
    """The model already sees every tool."""

    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return self.tool_name


class ThinkingBlock(Open):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""

    @model_validator(mode="after")
    def _recover_what_was_hidden(self) -> Self:
        if not self.thinking and self.signature.startswith(_SIGNED):
            try:
                self.thinking = b64decode(self.signature.removeprefix(_SIGNED), validate=True).decode()
            except ValueError:
                raise ValueError("should have the signature that it was given") from None
        return self


class ToolUseBlock(Open):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Annotated[dict[str, Any], AfterValidator(json_text)]


_Result = Annotated[
    TextBlock | DocumentBlock | ToolReferenceBlock, by_type(TextBlock, DocumentBlock, ToolReferenceBlock)
]


class ToolResultBlock(Open):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_Result], or_text(_Result, "text", type="text")] = []  # noqa: RUF012
    is_error: bool = False
    """The model sees "Error: " before the content."""
    status: Literal["completed", "failed"] = "completed"

    def as_message(self) -> Message:
        has_failed = self.is_error or self.status == "failed"
        return Message("tool", "Error: " * has_failed + text_of(self.content), call_id=self.tool_use_id)


_Text = Annotated[TextBlock, by_type(TextBlock)]
System = Annotated[list[_Text], Field(max_length=MAX_PARTS), or_text(_Text, "text", type="text")]


def system_messages(blocks: list[TextBlock]) -> list[Message]:
    text = "\n".join(filter(None, (_BILLING_LINE.sub("", block.text) for block in blocks)))
    return [Message("system", text)] if text else []


_Block = Annotated[
    TextBlock | DocumentBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    by_type(TextBlock, DocumentBlock, ThinkingBlock, ToolUseBlock, ToolResultBlock),
]
_BLOCKS_OF = {
    "system": (TextBlock,),
    "user": (TextBlock, DocumentBlock, ToolResultBlock),
    "assistant": (TextBlock, ThinkingBlock, ToolUseBlock),
}


class EffortConfig(Lenient):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    """Turns thinking on, unless `thinking` is disabled."""


class Turn(Open):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], or_text(_Block, "text", type="text")] = []  # noqa: RUF012
    """Texts are joined with line breaks."""
    clear_at: Literal["never", "next_user_message"] = "never"
    """A system message may be left out once a user's has come after it."""
    output_config: EffortConfig = EffortConfig()
    """A system message's effort replaces the request's."""

    @model_validator(mode="after")
    def _blocks_fit_the_role(self) -> Self:
        for block in self.content:
            if not isinstance(block, _BLOCKS_OF[self.role]):
                raise ValueError(f"should have no block of the type {block.type}, since its role is {self.role}")
        return self

    def as_messages(self) -> Iterator[Message]:
        blocks = self.content
        texts = [block for block in blocks if isinstance(block, TextBlock | DocumentBlock)]
        if self.role == "system":
            yield from system_messages([block for block in texts if isinstance(block, TextBlock)])
        elif self.role == "user":
            yield from (results := [block.as_message() for block in blocks if isinstance(block, ToolResultBlock)])
            if texts or not results:
                yield Message("user", text_of(texts))
        else:
            thoughts = (block.thinking for block in blocks if isinstance(block, ThinkingBlock) and block.thinking)
            calls = [Call(each.id, each.name, str(each.input)) for each in blocks if isinstance(each, ToolUseBlock)]
            yield Message("assistant", text_of(texts), reasoning="\n".join(thoughts), calls=calls)


Turns = Annotated[
    list[Turn], Field(min_length=1, max_length=MAX_MESSAGES), at_most(MAX_PARTS, "blocks", "messages", "content")
]
