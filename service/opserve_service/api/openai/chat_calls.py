"""A chat as OpenAI's clients write it: its messages, its tools, and what is asked of the reply."""

from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ModelWrapValidatorHandler, model_validator

from ...tasks.generate import MAX_MESSAGES, MAX_PARTS, MAX_TOOLS, Call, Chat, Message, Tool, ToolChoice
from ..parts import at_most, by_type, json_text, or_text, text_of
from .bodies import Lenient, Open

TemplateVariables = Annotated[dict[str, bool | int | float | str | None], Field(max_length=64)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class TextPart(Open):
    type: Literal["text"]
    text: str


class RefusalPart(Open):
    type: Literal["refusal"]
    refusal: str

    @property
    def text(self) -> str:
        return self.refusal


Part = Annotated[TextPart | RefusalPart, by_type(TextPart, RefusalPart)]


def _as_text(arguments: object) -> object:
    return json_text(arguments) if isinstance(arguments, dict) else arguments


class CalledFunction(Open):
    name: str
    arguments: Annotated[str, BeforeValidator(_as_text, json_schema_input_type=str | dict[str, Any])] = ""


class ToolCall(Open):
    type: Literal["function"] = "function"
    id: str = ""
    function: CalledFunction


class ChatMessage(Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    """A template sees `developer` as `system`."""
    content: Annotated[list[Part], or_text(Part, "text", type="text")]
    """Parts are joined with line breaks. An assistant's may be null."""
    name: str | None = None
    reasoning_content: str = ""
    """An assistant's. `reasoning` is read too."""
    tool_calls: list[Annotated[ToolCall, by_type(ToolCall, default="function")]] = []  # noqa: RUF012
    tool_call_id: str = ""
    """The call whose result a tool's message is."""

    @model_validator(mode="before")
    @classmethod
    def _as_replayed(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name in "function_call", "audio":
            if data.get(name):
                raise ValueError(f"should have no {name}, which is not supported")
        if data.get("role") != "assistant":
            return data
        reasoning = data.get("reasoning") if isinstance(data.get("reasoning"), str) else ""
        content = data.get("refusal") or "" if data.get("content") is None else data["content"]
        return data | {"content": content, "reasoning_content": data.get("reasoning_content") or reasoning}

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("should have tool_calls only if its role is assistant")
        if self.tool_call_id and self.role != "tool":
            raise ValueError("should have a tool_call_id only if its role is tool")
        return self

    def as_message(self) -> Message:
        calls = [Call(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        role = "system" if self.role == "developer" else self.role
        return Message(role, text_of(self.content), self.name, self.reasoning_content, calls, self.tool_call_id)


class Function(Open):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    """A JSON schema, which every call fits whether or not the tool is `strict`."""

    @model_validator(mode="wrap")
    @classmethod
    def _from_other_dialects(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """A tool that was written for Anthropic or for MCP would otherwise lose its arguments without a word."""
        if isinstance(data, dict) and data.get("parameters") is None:
            data = data | {"parameters": data.get("input_schema", data.get("inputSchema"))}
        return validate(data)


class FunctionTool(Open):
    type: Literal["function"] = "function"
    function: Function

    def as_choice(self) -> ToolChoice:
        return ToolChoice.named(self.function.name)


Tools = Annotated[list[Annotated[FunctionTool, by_type(FunctionTool, default="function")]], Field(max_length=MAX_TOOLS)]


class AllowedTools(Open):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedChoice(Open):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools

    def as_choice(self) -> ToolChoice:
        return ToolChoice(self.allowed_tools.mode, [tool.function.name for tool in self.allowed_tools.tools])


class Mode(Open):
    type: Literal["none", "auto", "required"]

    def as_choice(self) -> ToolChoice:
        return ToolChoice(self.type)


def or_mode(others: Any) -> BeforeValidator:
    """Lets a text stand for a `Mode`, among the other forms of a `tool_choice`."""
    return BeforeValidator(
        lambda value: {"type": value} if isinstance(value, str) else value,
        json_schema_input_type=Literal["none", "auto", "required"] | others,
    )


def limited(choice: ToolChoice, parallel_tool_calls: bool) -> ToolChoice:
    return choice if parallel_tool_calls else replace(choice, is_once=True)


_Choice = Annotated[
    Mode | FunctionTool | AllowedChoice,
    by_type(Mode, FunctionTool, AllowedChoice),
    or_mode(FunctionTool | AllowedChoice),
]
Messages = Annotated[
    list[ChatMessage],
    Field(min_length=1, max_length=MAX_MESSAGES),
    at_most(MAX_PARTS, "parts and calls", "messages", "content", "tool_calls"),
]


class ChatFields(Lenient):
    """Those that make a chat's prompt."""

    tools: Tools = []  # noqa: RUF012
    tool_choice: _Choice = Mode(type="auto")
    """A named function is called exactly once."""
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    """`none` turns reasoning off. Any other turns it on, and is shown to the template."""
    verbosity: Verbosity | None = None
    """It is shown to the template."""
    chat_template_kwargs: TemplateVariables = {}  # noqa: RUF012
    """Further variables for the chat template, such as Qwen3's `enable_thinking`."""
    continue_final_message: bool = False
    """Go on with the last message, which is an assistant's."""

    def as_chat(self, messages: list[ChatMessage]) -> Chat:
        return Chat(
            [message.as_message() for message in messages],
            self.model_dump(include={"verbosity"}, exclude_none=True) | self.chat_template_kwargs,
            [Tool(tool.function.name, tool.function.description, tool.function.parameters) for tool in self.tools],
            limited(self.tool_choice.as_choice(), self.parallel_tool_calls),
            reasoning_effort=self.reasoning_effort,
            continues=self.continue_final_message,
        )
