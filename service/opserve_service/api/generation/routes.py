"""From a request to its prompts and sequences."""

import asyncio
import secrets
from collections.abc import Mapping
from dataclasses import replace
from time import perf_counter
from typing import Any

from opserve.context import checkpoint
from opserve.errors import Invalid, TooLarge
from opserve_engine.generation import Sampler, Sampling

from ...http.auth import Role
from ...http.events import EventStream
from ...http.replies import Reply
from ...http.request import Request
from ...http.routing import Routes
from ...scheduler.generation import UNREAD_TOKENS, Generation, PagedModel, Sequence
from ...service import Service
from ...store import TextModel
from ...tasks.grammars import Grammar
from ..openai_style import error_form, find_text_model, read_body
from .choices import ChatChoice, Choice, CompletionChoice
from .language_model import language_model
from .replies import Replier
from .schemas import MAX_CHOICES, ChatCall, ChatCompletion, Completion, CompletionCall, GenerationCall

routes = Routes[Service]("Generation", error_form)

_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"}
# Far apart, so that the second choice of one seed is not the first of the next.
_SEED_STRIDE = 0x9E3779B97F4A7C15
# What Python takes for a token of a sequence, and for one log-probability on its way to a reply.
_BYTES_A_TOKEN, _BYTES_A_LOGPROB = 128, 640


@routes.add("POST", "/v1/completions", Role.INFER, body=CompletionCall, reply=Completion, streams=True)
async def complete(service: Service, request: Request) -> Reply | EventStream:
    """Continue a text, as OpenAI's route does."""
    body = await read_body(request, CompletionCall)
    if (choices := len(body.prompt) * body.n) > MAX_CHOICES:
        raise Invalid(f"the prompts and n make {choices} choices, but the limit is {MAX_CHOICES}", "n")
    model = await find_text_model(service, request, body.model, "generate")
    prompts = {f"prompt[{index}]" if body.prompt[1:] else "prompt": given for index, given in enumerate(body.prompt)}
    return await _generate(service, request, model, body, prompts, body.logprobs, CompletionChoice)


@routes.add("POST", "/v1/chat/completions", Role.INFER, body=ChatCall, reply=ChatCompletion, streams=True)
async def chat(service: Service, request: Request) -> Reply | EventStream:
    """Answer a conversation, as OpenAI's route does."""
    body = await read_body(request, ChatCall)
    if body.top_logprobs and not body.logprobs:
        raise Invalid("top_logprobs needs logprobs to be true", "top_logprobs")
    model = await find_text_model(service, request, body.model, "generate")
    prompts = {"messages": await language_model(model).render(request.context, body)}
    logprobs = body.top_logprobs if body.logprobs else None
    return await _generate(service, request, model, body, prompts, logprobs, ChatChoice)


async def _generate(
    service: Service,
    request: Request,
    model: TextModel,
    body: GenerationCall,
    prompts: Mapping[str, object],
    logprobs: int | None,
    form: type[Choice],
) -> Reply | EventStream:
    """`prompts` are texts or token ids, each under the name of its field."""
    context, language, start = request.context, language_model(model), perf_counter()
    generator = service.generators[service.scheduler.worker_for(None)]
    graph = model.compiled[generator.worker.engine.device]
    paged = await context.wait(asyncio.create_task(generator.load(model, graph)))
    schema, logits = body.response_format.enforced_schema, paged.decoder.vocabulary
    constraint = None if schema is None else await language.constraint(context, schema, logits)
    context.timings.compile += perf_counter() - start

    def prepare() -> list[Sequence]:
        sequences = []
        for where, given in prompts.items():
            # A chat template writes the special tokens itself.
            prompt = language.tokenize(given, where, where != "messages") if isinstance(given, str) else given
            tokens = _checked(prompt, where, model.text.max_tokens, logits)
            max_tokens = _max_tokens(body, len(tokens), model.text.max_tokens, paged)
            context.reserve(body.n * _bytes_needed(body, len(tokens), max_tokens, logits, logprobs))
            sequences += _sequences(model, body, tokens, max_tokens, logits, logprobs, constraint)
        return sequences

    sequences = await context.offload(prepare)
    generation = Generation(paged, request.caller, sequences, is_watched=body.stream or bool(body.stop))
    choices = [form(index, language.vocabulary, body.stop, logprobs is not None) for index in range(len(sequences))]
    replier = Replier(service, request, model, body, generator, generation, choices)
    return await EventStream.begin(replier.events()) if body.stream else await replier.whole()


def _checked(prompt: object, where: str, context_length: int, logits: int) -> list[int]:
    if not isinstance(prompt, list):
        raise Invalid(f"{where} should be a text or a list of token ids", where)
    if not prompt:
        raise Invalid(f"{where} has no tokens, and the model needs one to start from", where)
    if len(prompt) >= context_length:
        limit = f"the model's context is {context_length} tokens, of which the reply needs at least one"
        raise Invalid(f"the prompt has {len(prompt)} tokens, but {limit}", where)
    for token in prompt:
        if type(token) is not int or not 0 <= token < logits:
            raise Invalid(f"{where} holds {token!r:.40}, but a token id is a whole number below {logits}", where)
    return prompt


def _max_tokens(body: GenerationCall, prompt_length: int, context_length: int, paged: PagedModel) -> int:
    """Every sequence fits the KV cache by itself, so none fails for lack of room."""
    asked = body.max_completion_tokens or body.max_tokens
    length = min(context_length, prompt_length + (asked or 1))
    if length > paged.max_tokens:
        held = f"the KV cache holds {paged.max_tokens} of this model's; see --kv-cache-bytes"
        raise TooLarge(f"the prompt and the reply need room for {length} tokens, but {held}")
    return (length if asked else min(context_length, paged.max_tokens)) - prompt_length


def _bytes_needed(body: GenerationCall, prompt_length: int, max_tokens: int, logits: int, logprobs: int | None) -> int:
    """All that a choice will take outside the KV cache: its row of logits, its tokens, and what waits to be sent."""
    unsent = min(max_tokens, 2 * UNREAD_TOKENS) if body.stream else max_tokens
    entries = 0 if logprobs is None else unsent * (1 + logprobs)
    tokens = prompt_length + max_tokens + len(body.logit_bias)
    return 4 * logits + _BYTES_A_TOKEN * tokens + _BYTES_A_LOGPROB * entries


def _sequences(
    model: TextModel,
    body: GenerationCall,
    prompt: list[int],
    max_tokens: int,
    logits: int,
    logprobs: int | None,
    constraint: Grammar | None,
) -> list[Sequence]:
    settings: dict[str, Any] = {name: value for name, value in model.text.sampling.items() if name in _SAMPLING}
    settings |= body.model_dump(include=_SAMPLING & body.model_fields_set)
    settings["top_k"] = max(0, int(settings.get("top_k", 0)))
    bias = {int(token): value for token, value in body.logit_bias.items()}
    sampling = Sampling(**settings, logit_bias=bias, logprobs=logprobs)
    seed = secrets.randbits(64) if body.seed is None else body.seed
    end_ids = frozenset(() if body.ignore_eos else model.text.eos_token_ids)
    sequences = []
    for index in range(body.n):
        checkpoint()
        sampler = Sampler(logits, prompt, replace(sampling, seed=seed + index * _SEED_STRIDE))
        sequences.append(Sequence(prompt, max_tokens, sampler, end_ids, constraint.start() if constraint else None))
    return sequences
