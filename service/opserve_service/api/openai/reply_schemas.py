"""The replies of the routes that generate, which are only described."""

from typing import Literal

from ..schemas import Body

FinishReason = Literal["stop", "length", "tool_calls"]


class PromptTokensDetails(Body):
    cached_tokens: int
    """Tokens that the prefix cache held, and that were not computed again."""


class CompletionTokensDetails(Body):
    reasoning_tokens: int


class GenerationUsage(Body):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: CompletionTokensDetails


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


class ReplyFunction(Body):
    name: str
    arguments: str
    """A JSON object, which is left open if the reply ends with `length` in the middle of it."""


class ReplyToolCall(Body):
    id: str
    type: Literal["function"]
    function: ReplyFunction


class ReplyMessage(Body):
    role: Literal["assistant"]
    content: str | None
    """Null if the reply only calls tools."""
    reasoning_content: str = ""
    tool_calls: list[ReplyToolCall] = []  # noqa: RUF012


class ChatChoice(Body):
    index: int
    message: ReplyMessage
    """A chunk has `delta` in its place."""
    logprobs: ChatLogprobs | None
    finish_reason: FinishReason


class ChatCompletion(Generated):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
