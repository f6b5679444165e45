"""The items in which OpenAI's responses and decisions take a conversation."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from ...tasks.generate import MAX_MESSAGES, MAX_PARTS, Call, Message
from ..parts import at_most, by_type, json_text, or_text, text_of
from .bodies import Open
from .chat_calls import RefusalPart


class InputText(Open):
    type: Literal["input_text", "output_text", "text", "summary_text", "reasoning_text"]
    text: str


class InputJson(Open):
    type: Literal["input_json"]
    data: Annotated[Any, AfterValidator(json_text)]

    @property
    def text(self) -> str:
        return str(self.data)


_Part = Annotated[InputText | RefusalPart | InputJson, by_type(InputText, RefusalPart, InputJson)]
Parts = Annotated[list[_Part], or_text(_Part, "text", type="input_text")]


def qualified(namespace: str | None, name: str) -> str:
    """What the model calls a tool."""
    return f"{namespace}__{name}" if namespace else name


class MessageItem(Open):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    """A template sees `developer` as `system`."""
    content: Parts = Field(default=[])
    """Parts are joined with line breaks."""

    @model_validator(mode="before")
    @classmethod
    def _is_no_reference(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.keys() <= {"id", "type"} and data.get("id"):
            raise ValueError("is an item_reference, which is not supported, since the server stores no items")
        return data

    def as_message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, text_of(self.content))


class ReasoningItem(Open):
    type: Literal["reasoning"]
    content: Parts = Field(default=[])
    summary: Parts = Field(default=[])
    """It is read if there is no `content`."""

    def as_message(self) -> Message:
        return Message("assistant", reasoning=text_of(self.content or self.summary))


class _CallItem(Open):
    call_id: str
    name: str
    namespace: str | None = None

    def _with(self, arguments: str) -> Message:
        return Message("assistant", calls=[Call(self.call_id, qualified(self.namespace, self.name), arguments)])


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str

    def as_message(self) -> Message:
        return self._with(self.arguments)


class CustomCallItem(_CallItem):
    """The model sees a function's call with the one argument `input`."""

    type: Literal["custom_tool_call"]
    input: str

    def as_message(self) -> Message:
        return self._with(json_text({"input": self.input}))


class CallOutputItem(Open):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Parts

    def as_message(self) -> Message:
        return Message("tool", text_of(self.output), call_id=self.call_id)


_Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | CallOutputItem,
    by_type(MessageItem, ReasoningItem, FunctionCallItem, CustomCallItem, CallOutputItem, default="message"),
]
Items = Annotated[
    list[_Item],
    Field(min_length=1, max_length=MAX_MESSAGES),
    at_most(MAX_PARTS, "parts", "input", "content", "summary", "output"),
    or_text(_Item, "content", role="user"),
]
