"""The replies of the routes that generate, which are only described."""

from typing import Literal

from ..schemas import Body

FinishReason = Literal["stop", "length"]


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
