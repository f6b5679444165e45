"""OpenAI's responses, with no state."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from ...http.auth import Role
from ...http.events import EventStream
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...tasks.generate import MAX_TOOLS, Chat, Json, Message, Tool, ToolChoice
from ..blocks import answer
from ..parts import Callers, at_most, by_type
from .bodies import Lenient, Open, read_body
from .chat_calls import Effort, Function, Mode, TemplateVariables, Verbosity, limited, or_mode
from .errors import error_form
from .generation_calls import JsonSchema, SampledCall, TokenLimit, TopCount
from .models import find_text_model
from .responses_items import Items, qualified
from .responses_schemas import Response
from .responses_writer import ResponseWriter

routes = Routes[Service]("Generation", error_form)


class ResponseFunction(Function):
    type: Literal["function"]
    strict: bool = True
    """The schema is enforced either way."""
    allowed_callers: Callers = Field(default=["direct"])

    @property
    def members(self) -> "list[tuple[ResponseNamespace | None, ResponseFunction]]":
        return [(None, self)]


class ResponseNamespace(Open):
    """The model sees each of its functions as `namespace__function`."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Annotated[ResponseFunction, by_type(ResponseFunction)]]

    @property
    def members(self) -> "list[tuple[ResponseNamespace | None, ResponseFunction]]":
        return [(self, function) for function in self.tools]


class NamedFunction(Open):
    type: Literal["function"]
    name: str
    namespace: str | None = None

    def as_choice(self) -> ToolChoice:
        return ToolChoice.named(qualified(self.namespace, self.name))


class AllowedFunctions(Open):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[NamedFunction, by_type(NamedFunction)]] = Field(max_length=MAX_TOOLS)

    def as_choice(self) -> ToolChoice:
        return ToolChoice(self.mode, [qualified(tool.namespace, tool.name) for tool in self.tools])


class PlainFormat(Lenient):
    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]


class TextOptions(Lenient):
    format: Annotated[PlainFormat | SchemaFormat, by_type(PlainFormat, SchemaFormat)] = PlainFormat(type="text")
    verbosity: Verbosity | None = None
    """It is shown to the chat template."""

    @property
    def enforced_schema(self) -> Json | None:
        if isinstance(self.format, SchemaFormat):
            return self.format.definition
        return {"type": "object"} if self.format.type == "json_object" else None


class ReasoningOptions(Lenient):
    """The reply has all of the reasoning, whatever kind of summary is asked for."""

    ignored: ClassVar = {"summary", "generate_summary"}

    effort: Effort | None = None
    """`none` turns reasoning off."""
    context: Literal["auto", "current_turn"] = "auto"
    """With `auto`, the model's template chooses which earlier reasoning the model sees."""
    mode: Literal["standard"] = "standard"


class CacheOptions(Lenient):
    ignored: ClassVar = {"mode", "ttl", "comparison_response_id"}

    prewarm: bool = False
    """Compute the prompt for the cache, and write nothing."""


_Choice = Annotated[
    Mode | NamedFunction | AllowedFunctions,
    by_type(Mode, NamedFunction, AllowedFunctions),
    or_mode(NamedFunction | AllowedFunctions),
]


class ResponseCall(SampledCall):
    __doc__ = SampledCall.__doc__

    ignored: ClassVar = SampledCall.ignored - {"prompt_cache_options"} | {
        "access_programs",
        "background_options",
        "client_metadata",
        "image",
        "max_tool_calls",  # it counts only hosted tools
        "storage_routing",
        "stream_options",
    }
    unsupported: ClassVar = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "context_management": ([],),
        "moderation": (),
        "truncation": ("disabled",),
    }

    input: Items
    """A user's text, or the whole conversation, since the server keeps none."""
    instructions: str | None = None
    """A system message before the input."""
    max_output_tokens: TokenLimit | None = None
    """Reasoning counts too. With none, the reply ends where the context is full at the latest."""
    tools: Annotated[
        list[Annotated[ResponseFunction | ResponseNamespace, by_type(ResponseFunction, ResponseNamespace)]],
        Field(max_length=MAX_TOOLS),
        at_most(MAX_TOOLS, "functions in namespaces", "tools", "tools"),
    ] = []  # noqa: RUF012
    tool_choice: _Choice = Mode(type="auto")
    """A named function is called exactly once."""
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field(default=[], max_length=64)
    """Only `message.output_text.logprobs` adds anything."""
    top_logprobs: TopCount = 0
    """Report each token's log-probability, and those of this many of the likeliest."""
    prompt_cache_options: CacheOptions = CacheOptions()
    chat_template_kwargs: TemplateVariables = Field(default={})
    metadata: dict[str, str] = Field(default={}, max_length=64)
    """It comes back in the reply. Its `user_id` counts for the cache."""

    def as_chat(self) -> Chat:
        messages = [item.as_message() for item in self.input]
        if self.reasoning.context == "current_turn":
            turn = max((at for at, message in enumerate(messages) if message.role == "user"), default=0)
            messages[:turn] = [message for message in messages[:turn] if not message.reasoning]
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        tools = [_as_tool(*member) for tool in self.tools for member in tool.members]
        variables = self.text.model_dump(include={"verbosity"}, exclude_none=True) | self.chat_template_kwargs
        choice = limited(self.tool_choice.as_choice(), self.parallel_tool_calls)
        return Chat(messages, variables, tools, choice, self.reasoning.effort)

    def repeated(self) -> Json:
        """The settings that a response repeats."""
        given = {name: getattr(self, name) if name in self.model_fields_set else None for name in _SAMPLING}
        choice = self.tool_choice.type if isinstance(self.tool_choice, Mode) else self.tool_choice
        return given | {name: getattr(self, name) for name in _REPEATED} | {"tool_choice": choice}


_SAMPLING = "temperature", "top_p"
_REPEATED = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "tools",
    "top_logprobs",
)


def _as_tool(namespace: ResponseNamespace | None, function: ResponseFunction) -> Tool:
    if namespace is None:
        return Tool(function.name, function.description, function.parameters)
    description = f"{namespace.description}\n{function.description}".strip()
    return Tool(qualified(namespace.name, function.name), description, function.parameters)


@routes.add("POST", "/v1/responses", Role.INFER, body=ResponseCall, reply=Response, streams=True)
async def respond(service: Service, request: Request) -> Reply | EventStream:
    """Answer a conversation, as OpenAI's route does. Nothing is stored, so each request holds all of it."""
    body = await read_body(request, ResponseCall)
    model = await find_text_model(service, request, body.model, "generate")
    logprobs = body.top_logprobs if body.top_logprobs or "message.output_text.logprobs" in body.include else None
    max_tokens = 0 if body.prompt_cache_options.prewarm else body.max_output_tokens
    prompts, schema = {"input": body.as_chat()}, body.text.enforced_schema
    asked = body.as_request(request.caller, prompts, logprobs, max_tokens=max_tokens, schema=schema)
    namespaced = {
        qualified(namespace.name, function.name): {"namespace": namespace.name, "name": function.name}
        for tool in body.tools
        for namespace, function in tool.members
        if namespace
    }
    writer = ResponseWriter(model, body.repeated(), namespaced, logprobs is not None)
    return await answer(request, model, asked, writer, "text.format")
