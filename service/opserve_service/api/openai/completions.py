"""OpenAI's completions."""

from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from opserve.context import checkpoint, current_context
from opserve.errors import Invalid
from opserve.wire.numbers import LongList
from opserve_engine.generation import Sample

from ...http.auth import Role
from ...http.events import EventStream
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...service import Service
from ...tasks import Vocabulary
from ...tasks.generate import Json, Text
from .bodies import read_body
from .errors import error_form
from .generation_calls import MAX_CHOICES, GenerationCall, TopCount, listed
from .generation_replies import Form, answer, finite
from .models import find_text_model
from .reply_schemas import Completion

routes = Routes[Service]("Generation", error_form)

_BYTES_AN_ID = 40  # as a Python int in a list


def _as_prompts(value: object) -> object:
    prompts = listed(_unfolded(value))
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


class CompletionCall(GenerationCall):
    unsupported: ClassVar = {"echo": (False,), "suffix": ("",), "best_of": (1,)}

    prompt: Annotated[
        list[Any],
        Field(min_length=1, max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts, json_schema_input_type=str | list[int] | list[str] | list[list[int]]),
    ]
    """A text or its token ids, or a list of such prompts."""
    logprobs: TopCount | None = None
    """Report each token's log-probability, and those of this many of the likeliest."""


@routes.add("POST", "/v1/completions", Role.INFER, body=CompletionCall, reply=Completion, streams=True)
async def complete(service: Service, request: Request) -> Reply | EventStream:
    """Continue a text, as OpenAI's route does."""
    body = await read_body(request, CompletionCall)
    if (choices := len(body.prompt) * body.n) > MAX_CHOICES:
        raise Invalid(f"the prompts and n make {choices} choices, but the limit is {MAX_CHOICES}", "n")
    model = await find_text_model(service, request, body.model, "generate")
    prompts = {f"prompt[{index}]" if body.prompt[1:] else "prompt": given for index, given in enumerate(body.prompt)}
    for where, given in prompts.items():
        if not isinstance(given, str | list):
            raise Invalid(f"{where} should be a text or a list of token ids", where)
    return await answer(request, model, body, prompts, body.logprobs, _FORM)


def _logprobs(text: Text, vocabulary: Vocabulary) -> Json:
    def by_name(sample: Sample) -> dict[str, float]:
        """The chosen token is always listed. Of two tokens that are spelled alike, the likelier is."""
        found: dict[str, float] = {}
        for token, logprob in (*sample.top, (sample.token, sample.logprob)):
            found.setdefault(vocabulary.name(token), finite(logprob))
        return found

    return {
        "tokens": [vocabulary.name(sample.token) for sample in text.samples],
        "token_logprobs": [finite(sample.logprob) for sample in text.samples],
        "top_logprobs": list(map(by_name, text.samples)),
        "text_offset": text.offsets,
    }


_FORM = Form("cmpl", "text_completion", "text_completion", lambda text: {"text": text.text}, _logprobs)
