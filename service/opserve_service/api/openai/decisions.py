"""OpenAI's decisions."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field

from ...http.auth import Role
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...tasks.decide import Option, Question, decide
from ...tasks.generate import Chat
from ..codec import encode
from ..parts import at_most, by_type, text_of
from .bodies import Open, read_body
from .errors import error_form
from .generation_calls import CachedCall
from .models import find_text_model
from .responses_items import Items, Parts
from .responses_schemas import Decision
from .responses_writer import usage_of

routes = Routes[Service]("Generation", error_form)

MAX_QUESTIONS, MAX_OPTIONS, _MAX_IN_ALL = 1024, 1024, 1 << 17
# Clients check in decimal arithmetic that the figures of an answer agree, as far as their digits go.
_DECIMALS = 10


class _Question(Open):
    name: str | None = None
    """It comes back with the answer. The model does not see it."""
    instructions: Parts

    @property
    def options(self) -> list[Option]:
        return []


class PredicateQuestion(_Question):
    """Is a statement about the input true?"""

    type: Literal["predicate"]

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        return {"probability": round(probabilities[0], _DECIMALS)}


class ChoiceOption(Open):
    value: str | bool
    description: str = ""

    def as_option(self) -> Option:
        return Option(self.value, self.description)


class ScoreLevel(Open):
    label: str
    description: str = ""

    def as_option(self) -> Option:
        return Option(self.label, self.description)


def _distinct(options: list[ChoiceOption | ScoreLevel]) -> object:
    if len({option.as_option().value for option in options}) < len(options):
        raise ValueError("should all differ")
    return options


_OPTIONS = Field(min_length=2, max_length=MAX_OPTIONS)


class ChoiceQuestion(_Question):
    """Which of these fits the input?"""

    type: Literal["choice"]
    choices: Annotated[list[ChoiceOption], _OPTIONS, AfterValidator(_distinct)]

    @property
    def options(self) -> list[Option]:
        return [choice.as_option() for choice in self.choices]

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        choice = self.choices[probabilities.index(max(probabilities))].value
        return {"choice": choice, **_spread(probabilities, [{"value": each.value} for each in self.choices])}


class ScoreQuestion(_Question):
    """Where on this scale, which counts from 0, does the input lie?"""

    type: Literal["score"]
    levels: Annotated[list[ScoreLevel], _OPTIONS, AfterValidator(_distinct)]

    @property
    def options(self) -> list[Option]:
        return [level.as_option() for level in self.levels]

    def answer(self, probabilities: list[float]) -> dict[str, Any]:
        score = sum(value * probability for value, probability in enumerate(probabilities))
        levels = [{"value": value, "label": level.label} for value, level in enumerate(self.levels)]
        return {"score": round(score, _DECIMALS), **_spread(probabilities, levels)}


def _spread(probabilities: list[float], options: list[dict[str, Any]]) -> dict[str, Any]:
    even = 1 / len(options)
    return {
        "confidence": round(max(0.0, (max(probabilities) - even) / (1 - even)), _DECIMALS),
        "probabilities": [
            option | {"probability": round(probability, _DECIMALS)}
            for option, probability in zip(options, probabilities, strict=True)
        ],
    }


class DecisionCall(CachedCall):
    has_schemas: ClassVar = True

    input: Items
    """A text, or a conversation."""
    questions: Annotated[
        list[
            Annotated[
                PredicateQuestion | ChoiceQuestion | ScoreQuestion,
                by_type(PredicateQuestion, ChoiceQuestion, ScoreQuestion),
            ]
        ],
        Field(min_length=1, max_length=MAX_QUESTIONS),
        at_most(_MAX_IN_ALL, "choices, levels and parts", "questions", "choices", "levels", "instructions"),
    ]
    """Each is asked by itself, so none changes another's answer."""


@routes.add("POST", "/v1/decisions", Role.INFER, body=DecisionCall, reply=Decision)
async def answer_questions(service: Service, request: Request) -> Reply:
    """Give a probability for each answer to some questions about one input, as OpenAI's route does."""
    body, context = await read_body(request, DecisionCall), request.context
    model = await find_text_model(service, request, body.model, "generate")

    def read() -> list[Question]:
        return [Question(text_of(each.instructions), each.options) for each in body.questions]

    chat = Chat([item.as_message() for item in body.input])
    found, usage = await decide(context, model, chat, await context.offload(read), request.caller, body.cache_scope)

    def write() -> list[dict[str, Any]]:
        pairs = zip(body.questions, found, strict=True)
        return [{"type": each.type, "name": each.name, **each.answer(probabilities)} for each, probabilities in pairs]

    answers = await context.offload(write)
    return await encode(request, {"model": model.name, "answers": answers, "usage": usage_of(usage)})
