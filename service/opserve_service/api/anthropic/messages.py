"""Anthropic's messages."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from opserve.errors import Invalid

from ...http.auth import Role
from ...http.events import EventStream
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...tasks.generate import MAX_TOOLS, Chat, Tool, ToolChoice, chat_tokens
from ..blocks import answer
from ..codec import encode
from ..openai.bodies import Lenient, Open, read_body
from ..openai.chat_calls import TemplateVariables
from ..openai.generation_calls import SampledCall, StopStrings
from ..openai.models import find_text_model
from ..parts import Callers, by_type, json_text
from .content import EffortConfig, System, Turns, system_messages
from .errors import error_form
from .schemas import AssistantMessage, TokenCount
from .writer import MessageWriter

routes = Routes[Service]("Generation", error_form)


class CustomTool(Open):
    type: Literal["custom"] = "custom"
    name: str
    description: str = ""
    input_schema: dict[str, Any]
    input_examples: list[Annotated[dict[str, Any], AfterValidator(json_text)]] = Field(default=[], max_length=64)
    """The model sees them after the description."""
    allowed_callers: Callers = Field(default=["direct"])

    def as_tool(self) -> Tool:
        examples = (f"Example input: {example}" for example in self.input_examples)
        return Tool(self.name, "\n".join([self.description, *examples]), self.input_schema)


class AnyToolChoice(Open):
    type: Literal["auto", "any", "none"]
    disable_parallel_tool_use: bool = False

    def as_choice(self) -> ToolChoice:
        return ToolChoice("required" if self.type == "any" else self.type, is_once=self.disable_parallel_tool_use)


class OneToolChoice(Open):
    """The tool is called exactly once."""

    type: Literal["tool"]
    name: str

    def as_choice(self) -> ToolChoice:
        return ToolChoice.named(self.name)


class Thinking(Lenient):
    ignored: ClassVar = {"block_binding"}

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=1)
    """Thinking is ended after this many tokens."""
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    """With `omitted`, only a block's signature holds the thinking. Any other shows all of it."""


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(EffortConfig):
    format: OutputFormat | None = None


_KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}


class MessagesCall(SampledCall):
    __doc__ = SampledCall.__doc__

    ignored: ClassVar = {
        "betas",
        "billing_policy",
        "cache_control",
        "diagnostics",
        "fallback_credit_token",
        "fallbacks",  # they stand in for a model that declines
        "inference_geo",
        "service_tier",
        "speed",
        "user_profile_id",
        "workspace_id",
    }
    unsupported: ClassVar = {
        "compaction": (),
        "container": (),
        "context_management": ({}, {"edits": []}, {"edits": [_KEEP_THINKING]}),
        "mcp_servers": ([],),
        "resumption": ({"type": "disabled"},),
        "server_timeout_minutes": (),
        "thread": (),
    }

    messages: Turns
    """If the last is an assistant's text, the reply goes on with it."""
    system: System = Field(default=[])
    max_tokens: int | None = Field(default=None, ge=0)
    """Thinking counts too. With 0, the prompt is computed for the cache and nothing is written."""
    stop_sequences: StopStrings = Field(default=[])
    tools: list[Annotated[CustomTool, by_type(CustomTool, default="custom")]] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Annotated[AnyToolChoice | OneToolChoice, by_type(AnyToolChoice, OneToolChoice)] = AnyToolChoice(
        type="auto"
    )
    thinking: Thinking | None = None
    """With none, the model does as its template has it."""
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: TemplateVariables = Field(default={})

    def as_chat(self) -> Chat:
        latest = max((at for at, turn in enumerate(self.messages) if turn.role == "user"), default=0)
        messages = system_messages(self.system)
        effort: str | None = self.output_config.effort
        for at, turn in enumerate(self.messages):
            effort = turn.output_config.effort or effort
            if turn.clear_at == "never" or at >= latest:
                messages += turn.as_messages()
        if not messages:
            raise Invalid("messages should hold more than an empty system message", "messages")
        if self.thinking:
            effort = "none" if self.thinking.type == "disabled" else effort or "auto"
        return Chat(
            messages,
            self.chat_template_kwargs,
            [tool.as_tool() for tool in self.tools],
            self.tool_choice.as_choice(),
            reasoning_effort=effort,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            continues=messages[-1].role == "assistant" and not messages[-1].calls,
        )


@routes.add("POST", "/v1/messages", Role.INFER, body=MessagesCall, reply=AssistantMessage, streams=True)
async def create_message(service: Service, request: Request) -> Reply | EventStream:
    """Answer a conversation, as Anthropic's route does."""
    body = await read_body(request, MessagesCall)
    model = await find_text_model(service, request, body.model, "generate")
    schema = body.output_config.format and body.output_config.format.definition
    prompts, stop = {"messages": body.as_chat()}, [*body.stop, *body.stop_sequences]
    # Its clients must give a limit, so they give a large one that says nothing of the reply that they expect.
    limit: dict[str, Any] = {"max_tokens": body.max_tokens, "max_tokens_must_fit": False}
    asked = body.as_request(request.caller, prompts, schema=schema, stop=stop, **limit)
    shows_thinking = not (body.thinking and body.thinking.display == "omitted")
    writer = MessageWriter(model, asked, request.context.timings, shows_thinking)
    return await answer(request, model, asked, writer, "output_config.format")


@routes.add("POST", "/v1/messages/count_tokens", Role.INFER, body=MessagesCall, reply=TokenCount)
async def count_message_tokens(service: Service, request: Request) -> Reply:
    """The length of the prompt that the same body gives /v1/messages, even if the model has no room for it."""
    body = await read_body(request, MessagesCall)
    model = await find_text_model(service, request, body.model, "generate")
    with request.context.timings.preparing():
        tokens = await chat_tokens(request.context, model, body.as_chat(), "messages")
    return await encode(request, {"input_tokens": len(tokens)})
