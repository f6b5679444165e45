"""The fields that every dialect shares, those of OpenAI's chats and completions, and the request that they make."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from ...tasks.generate import Chat, GenerationRequest
from ..schemas import described_as
from .bodies import Lenient, OpenAIBody

MAX_CHOICES = 128
_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}


def listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _token_limit(count: int) -> int | None:
    if count < 1 and count != -1:
        raise ValueError("should be 1 or more, or -1 for no limit")
    return None if count == -1 else count


Penalty = Annotated[float, Field(ge=-2, le=2)]
TokenLimit = Annotated[int, AfterValidator(_token_limit)]
TopCount = Annotated[int, Field(ge=0, le=20)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=1024)]],
    Field(max_length=32),
    BeforeValidator(listed, json_schema_input_type=str | list[str]),
]
Label = Annotated[Any, described_as(str | None)]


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


class CachedCall(OpenAIBody):
    ignored: ClassVar = {"store", "prompt_cache_options", "prompt_cache_retention", "service_tier"}

    user: Label = None
    """Requests share cached prompts only if they agree in this, and in the next four."""
    safety_identifier: Label = None
    prompt_cache_key: Label = None
    cache_salt: Label = None
    metadata: Annotated[Any, described_as(dict[str, str] | None)] = None
    """Only its `user_id` counts."""

    @property
    def cache_scope(self) -> tuple[object, ...]:
        user_id = self.metadata.get("user_id") if isinstance(self.metadata, dict) else None
        return self.cache_salt, self.prompt_cache_key, self.safety_identifier, self.user, user_id


class SampledCall(CachedCall):
    """`temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` default to the model's own settings."""

    has_schemas: ClassVar = True

    temperature: float = Field(default=1, ge=0, le=100)
    """0 always takes the likeliest token."""
    top_p: float = Field(default=1, ge=0, le=1)
    top_k: int = Field(default=0, ge=-1)
    """0 or -1 for no limit."""
    min_p: float = Field(default=0, ge=0, le=1)
    seed: int | None = None
    """With a seed, a request always gives the same result."""
    stop: StopStrings = []  # noqa: RUF012
    """A choice ends before the first of these."""
    stop_token_ids: list[int] = Field(default=[], max_length=256)
    """It also ends at any of these tokens, which adds nothing to its text."""
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    repetition_penalty: float = Field(default=1, gt=0, allow_inf_nan=False)
    logit_bias: dict[Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=4096
    )
    """By token id, what is added to its logit."""
    ignore_eos: bool = False
    """Go on after the model's end token."""
    stream: bool = False
    """Reply with server-sent events."""

    def as_request(
        self, caller: Hashable, prompts: Mapping[str, Chat | str | list[int]], logprobs: int | None = None, **more: Any
    ) -> GenerationRequest:
        """`more` is the request's other fields, such as `max_tokens` and `schema`, which each dialect names its way."""
        bias = {int(token): value for token, value in self.logit_bias.items()}
        sampling = self.model_dump(include=_SAMPLING & self.model_fields_set)
        request = GenerationRequest(
            prompts,
            sampling=sampling | {"logit_bias": bias, "logprobs": logprobs},
            seed=self.seed,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            caller=caller,
            cache_scope=self.cache_scope,
            is_streamed=self.stream,
        )
        return replace(request, **more)


class GenerationCall(SampledCall):
    __doc__ = SampledCall.__doc__

    max_tokens: TokenLimit | None = None
    """The most tokens of each choice. With none, or -1, it ends where the context is full at the latest."""
    max_completion_tokens: TokenLimit | None = None
    """The same, and wins over `max_tokens`."""
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    """How many choices to make for each prompt."""
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
