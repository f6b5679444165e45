"""The replies of OpenAI's responses and decisions, which are only described."""

from typing import Literal

from pydantic import ConfigDict

from ..schemas import Body
from .reply_schemas import CompletionTokensDetails, PromptTokensDetails, TokenLogprob

ItemStatus = Literal["completed", "incomplete"]


class InputTokensDetails(PromptTokensDetails):
    cache_write_tokens: Literal[0]


class ResponseUsage(Body):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: CompletionTokensDetails
    total_tokens: int


class OutputText(Body):
    type: Literal["output_text"]
    text: str
    annotations: tuple[()]
    logprobs: list[TokenLogprob]


class OutputMessage(Body):
    type: Literal["message"]
    id: str
    status: ItemStatus
    role: Literal["assistant"]
    content: list[OutputText]


class ReasoningText(Body):
    type: Literal["summary_text", "reasoning_text"]
    text: str


class OutputReasoning(Body):
    type: Literal["reasoning"]
    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: list[ReasoningText]
    """The same text."""


class OutputCall(Body):
    type: Literal["function_call"]
    id: str
    status: ItemStatus
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str
    """JSON that fits the tool's schema, unless the call is incomplete."""


class IncompleteDetails(Body):
    reason: Literal["max_output_tokens"]


class Response(Body):
    """It also repeats the request's settings."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: ItemStatus
    incomplete_details: IncompleteDetails | None
    output: list[OutputReasoning | OutputMessage | OutputCall]
    usage: ResponseUsage


class PredicateAnswer(Body):
    type: Literal["predicate"]
    name: str | None
    probability: float


class ChoiceProbability(Body):
    value: str | bool
    probability: float


class ChoiceAnswer(Body):
    type: Literal["choice"]
    name: str | None
    choice: str | bool
    confidence: float
    """0 if all answers are equally likely, and 1 if one is certain."""
    probabilities: list[ChoiceProbability]


class LevelProbability(Body):
    value: int
    label: str
    probability: float


class ScoreAnswer(Body):
    type: Literal["score"]
    name: str | None
    score: float
    """The mean of the levels' values, weighted by their probabilities."""
    confidence: float
    probabilities: list[LevelProbability]


class Decision(Body):
    model: str
    answers: list[PredicateAnswer | ChoiceAnswer | ScoreAnswer]
    usage: ResponseUsage
