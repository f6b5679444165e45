"""From a prompt and a request's settings to the sequences that the generator runs."""

import secrets
from collections.abc import Callable
from dataclasses import replace

from opserve.context import checked, current_context
from opserve.errors import Invalid, TooLarge
from opserve_engine.generation import Sampler

from ...scheduler.generation import UNREAD_TOKENS, Sequence
from ...scheduler.generation.sequences import Constraint
from ..model import TextModel
from .prompts import PastTheWindow
from .request import GenerationRequest

# Far apart, so that the second choice of one seed is not the first of the next.
_SEED_STRIDE = 0x9E3779B97F4A7C15
# What Python takes for a token of a sequence, for one that waits to be sent, and for a log-probability with it.
_BYTES_A_TOKEN, _BYTES_AN_UNSENT_TOKEN, _BYTES_A_LOGPROB = 128, 192, 640


class _PastTheCache(TooLarge, PastTheWindow):
    """The server's memory, and not the model, makes the window so short."""


def sequences_for(
    model: TextModel,
    request: GenerationRequest,
    prompt: list[int],
    logits: int,
    constrain: Callable[[], Constraint | None],
) -> list[Sequence]:
    config = model.text
    if not all(0 <= token < logits for token in request.stop_token_ids):
        raise Invalid(f"each of stop_token_ids must be a token id, which is below {logits}", "stop_token_ids")
    end_ids = frozenset([*request.stop_token_ids, *(() if request.ignore_eos else config.eos_token_ids)])
    sampling = replace(model.sampling, **dict(request.sampling))
    max_tokens = _max_tokens(model, request, len(prompt))

    unsent = min(max_tokens, 2 * UNREAD_TOKENS) if request.is_streamed else max_tokens
    logprobs = 0 if sampling.logprobs is None else 1 + sampling.logprobs
    outside_the_cache = (
        4 * logits
        + _BYTES_A_TOKEN * (len(prompt) + max_tokens + len(sampling.logit_bias))
        + (_BYTES_AN_UNSENT_TOKEN + _BYTES_A_LOGPROB * logprobs) * unsent
    )
    current_context().reserve(request.n * outside_the_cache)

    seed, sequences = secrets.randbits(64) if request.seed is None else request.seed, []
    for index in checked(range(request.n)):
        sampler = Sampler(logits, prompt, replace(sampling, seed=seed + index * _SEED_STRIDE))
        sequences.append(Sequence(prompt, max_tokens, sampler, end_ids, constrain()))
    return sequences


def _max_tokens(model: TextModel, request: GenerationRequest, prompt_length: int) -> int:
    """Every sequence fits the KV cache by itself, so none fails for lack of room."""
    asked = request.max_tokens
    length = min(model.text.max_tokens, prompt_length + (asked if asked and request.max_tokens_must_fit else 1))
    if length > model.max_tokens:
        held = f"the KV cache holds {model.max_tokens} of this model's; see --kv-cache-bytes"
        raise _PastTheCache(f"the prompt and the reply need {length} tokens, which exceeds the context window: {held}")
    return min(model.max_tokens - prompt_length, asked or model.text.max_new_tokens or model.max_tokens)
