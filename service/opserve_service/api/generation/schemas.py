"""The bodies of requests to generate, and of their replies, which are only described."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from opserve.context import checkpoint, current_context
from opserve.wire.numbers import LongList

from ..openai_style import Lenient, OpenAIBody
from ..schemas import Body

MAX_CHOICES = 128
_MAX_TOP_LOGPROBS = 20
_BYTES_AN_ID = 40  # as a Python int in a list

Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenCount = Annotated[int, Field(ge=1)]
TopCount = Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)]
FinishReason = Literal["stop", "length"]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_parts(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _as_prompts(value: object) -> object:
    prompts = _listed(_unfolded(value))
    if not (isinstance(prompts, list) and prompts):
        return prompts
    return [prompts] if isinstance(prompts[0], int) else [_unfolded(prompt) for prompt in prompts[: MAX_CHOICES + 1]]


def _unfolded(value: object) -> object:
    """The codec reads a long list of numbers into arrays."""
    if not isinstance(value, LongList):
        return value
    items: list[Any] = []
    for run in value.runs:
        checkpoint()
        if not isinstance(run, list):
            current_context().reserve(_BYTES_AN_ID * run.size)
        items += run if isinstance(run, list) else run.tolist()
    return items


class StreamOptions(Lenient):
    ignored: ClassVar = {"include_obfuscation"}

    include_usage: bool = False
    """End with a chunk that has `usage` and no choices."""


class JsonSchema(Lenient):
    definition: dict[str, Any] = Field(default={}, alias="schema")
    name: str = ""
    description: str = ""
    strict: bool = True
    """The schema is enforced either way."""


class ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('should have json_schema exactly when its type is "json_schema"')
        return self

    @property
    def enforced_schema(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class GenerationCall(OpenAIBody):
    """`temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` default to the model's own settings."""

    max_tokens: TokenCount | None = None
    """The most tokens of each choice. A choice also ends where the context is full."""
    max_completion_tokens: TokenCount | None = None
    """The same, and wins over `max_tokens`."""
    temperature: float = Field(default=1, ge=0, le=100)
    """0 always takes the likeliest token."""
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    """0 or -1 for no limit."""
    min_p: float = Field(default=0, ge=0, le=1)
    seed: int | None = None
    """With a seed, a request always gives the same result."""
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]],
        Field(max_length=32),
        BeforeValidator(_listed, json_schema_input_type=str | list[str]),
    ] = []  # noqa: RUF012
    """A choice ends before the first of these."""
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    """How many choices to make for each prompt."""
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(default=1, gt=0, allow_inf_nan=False)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=4096
    )
    """By token id, what is added to its logit."""
    ignore_eos: bool = False
    """Go on after the model's end token."""
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream: bool = False
    """Reply with server-sent events: a chunk in each, and then `[DONE]`."""
    stream_options: StreamOptions = StreamOptions()


class CompletionCall(GenerationCall):
    unsupported: ClassVar = {"echo": (False,), "suffix": ("",), "best_of": (1,)}

    prompt: Annotated[
        list[Any],
        Field(min_length=1, max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    """A text or its token ids, or a list of such prompts."""
    max_tokens: TokenCount | None = 16
    logprobs: TopCount | None = None
    """Report each token's log-probability, and those of this many of the likeliest."""


class TextPart(Lenient):
    ignored: ClassVar = {"cache_control", "prompt_cache_breakpoint"}

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _is_text(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("type") not in (None, "text"):
            raise ValueError(f"should be text, since parts of the type {str(data['type'])[:40]!r} are not supported")
        return data


class Message(Lenient):
    # A reply's message may be sent back as a client has filled it in.
    ignored: ClassVar = {"annotations", "parsed", "refusal", "tool_calls"}

    role: Literal["system", "developer", "user", "assistant"]
    """A template sees `developer` as `system`."""
    content: Annotated[list[TextPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[TextPart])]
    """Parts are joined with line breaks."""
    name: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_no_tools(cls, data: Any) -> Any:
        for name in "tool_calls", "tool_call_id", "function_call", "audio":
            if isinstance(data, dict) and data.get(name):
                raise ValueError(f"should have no {name}, which is not supported")
        return data

    def for_template(self) -> dict[str, str]:
        role, content = self.role.replace("developer", "system"), "\n".join(part.text for part in self.content)
        return {"role": role, "content": content} | ({} if self.name is None else {"name": self.name})


class ChatCall(GenerationCall):
    ignored: ClassVar = OpenAIBody.ignored | {
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
    }
    unsupported: ClassVar = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "moderation": (),
        "reasoning_effort": (),
        "verbosity": (),
        "web_search_options": (),
    }

    messages: list[Message] = Field(min_length=1, max_length=10_000)
    logprobs: bool = False
    """Report each token's log-probability."""
    top_logprobs: TopCount = 0
    """With `logprobs`, also those of this many of the likeliest tokens."""
    chat_template_kwargs: dict[str, bool | int | float | str | None] = Field(default={}, max_length=64)
    """Further variables for the chat template, such as Qwen3's `enable_thinking`."""


class PromptTokensDetails(Body):
    cached_tokens: int
    """Tokens that the prefix cache held, and that were not computed again."""


class GenerationUsage(Body):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Generated(Body):
    id: str
    created: int
    model: str
    system_fingerprint: str
    """The model's name and version."""
    usage: GenerationUsage


class CompletionLogprobs(Body):
    tokens: list[str]
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]
    text_offset: list[int]


class CompletionChoice(Body):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: FinishReason


class Completion(Generated):
    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class TopLogprob(Body):
    token: str
    logprob: float
    bytes: list[int]
    """What the token adds to the text, in UTF-8. A special token adds nothing."""


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(Body):
    content: list[TokenLogprob]


class ReplyMessage(Body):
    role: Literal["assistant"]
    content: str


class ChatChoice(Body):
    index: int
    message: ReplyMessage
    """A chunk has `delta` in its place."""
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatCompletion(Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
