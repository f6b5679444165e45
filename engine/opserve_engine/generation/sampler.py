"""Chooses a sequence's tokens from their logits."""

import math
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opserve.errors import Invalid

from .._native import log_sum_and_likeliest
from .._native import sample as sample_token
from ..core.tensors import Array

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Sampling:
    """The penalties, bias and bans apply first, and then the temperature, `top_k`, `top_p` and `min_p` in turn."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 or less for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # divides the logits of the prompt's tokens and of those sampled, as transformers'
    presence_penalty: float = 0.0  # these two are subtracted for the sampled tokens alone, as OpenAI's
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None  # how many of the likeliest tokens to report, or None for no log-probabilities at all

    # Bans, as transformers means them. They are lifted at a step where they would leave no token.
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()  # as the first token that is sampled
    bad_words_ids: Sequence[Sequence[int]] = ()  # the last token of each, straight after the others
    no_repeat_ngram_size: int = 0  # no run of so many tokens comes twice, in the prompt and the sampled ones together
    min_new_tokens: int = 0  # none of `end_tokens` until so many are sampled,
    min_length: int = 0  # and until there are so many with the prompt's
    end_tokens: Sequence[int] = ()


class Sample(NamedTuple):
    """Log-probabilities are the model's own, before anything in `Sampling` or a mask changes them."""

    token: int
    logprob: float | None
    top: list[tuple[int, float]]


class Sampler:
    """For one sequence. A token's noise depends only on it, the seed, and how many tokens were sampled before."""

    def __init__(self, vocabulary: int, prompt: Sequence[int], sampling: Sampling) -> None:
        if not (sampling.temperature >= 0 and 0 < sampling.repetition_penalty < math.inf):
            raise Invalid("temperature must not be negative, and repetition_penalty must be above 0")
        self._vocabulary, self._sampling = vocabulary, sampling
        self._sampled = 0
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        self._penalizes = penalties != (1, 0, 0)
        # A row for each token whose logit is changed: what divides it, and what is then added.
        self._rows: dict[int, int] = {}
        self._tokens, self._divisors, self._addends = array("q"), array("d"), array("d")
        self._seen: set[int] = set()
        self._bans = _Bans(vocabulary, prompt, sampling)
        for token, bias in sampling.logit_bias.items():
            self._addends[self._row(token, "logit_bias")] = bias
        for token in set(prompt) if sampling.repetition_penalty != 1 else ():
            self._divisors[self._row(token, "prompt")] = sampling.repetition_penalty

    def sample(self, logits: Array, allowed: Array | None = None) -> Sample:
        """`allowed` has a bit for each token, in int32 words, as llguidance makes it."""
        sampling = self._sampling
        if logits.shape != (self._vocabulary,):
            raise Invalid(f"the logits must have the shape [{self._vocabulary}], but have {list(logits.shape)}")
        try:
            token = self._draw(_without(self._bans.now(), self._adjusted(logits), allowed), allowed, self._sampled)
            sample = Sample(token, None, []) if sampling.logprobs is None else _scored(token, logits, sampling.logprobs)
        except ValueError as error:
            raise Invalid(f"no token can be sampled: {error}") from None
        self._record(token)
        return sample

    def guess(self, logits: Array, ahead: int) -> tuple[int, float]:
        """From another model's logits, with the noise of the token that is so far `ahead`: a token, and that model's
        probability for it. It changes nothing."""
        if len(logits) != self._vocabulary:  # models pad their vocabularies differently
            logits = np.pad(logits, (0, self._vocabulary), constant_values=-np.inf)[: self._vocabulary]
        try:
            token = self._draw(self._adjusted(logits), None, self._sampled + ahead)
            return token, math.exp(logits[token] - log_sum_and_likeliest(logits, 0)[0])
        except ValueError as error:
            raise Invalid(f"no token can be guessed: {error}") from None

    def _draw(self, logits: Array, allowed: Array | None, position: int) -> int:
        sampling = self._sampling
        limits = int(min(max(sampling.top_k, 0), self._vocabulary)), sampling.top_p, sampling.min_p
        return sample_token(logits, allowed, sampling.temperature, *limits, sampling.seed % 2**64, position)

    def _row(self, token: int, where: str | None = None) -> int:
        if token not in self._rows:
            if not 0 <= token < self._vocabulary:
                raise Invalid(f"the token {token} is not in the vocabulary of {self._vocabulary:,}", where)
            self._rows[token] = len(self._tokens)
            self._tokens.append(token)
            self._divisors.append(1)
            self._addends.append(0)
        return self._rows[token]

    def _record(self, token: int) -> None:
        self._sampled += 1
        self._bans.record(token)
        if self._penalizes:
            sampling, row = self._sampling, self._row(token)
            self._divisors[row] = sampling.repetition_penalty
            self._addends[row] -= sampling.frequency_penalty + (0 if token in self._seen else sampling.presence_penalty)
            self._seen.add(token)

    def _adjusted(self, logits: Array) -> Array:
        if not self._rows:
            return logits
        # Copies, since an array that is being viewed cannot grow.
        tokens, divisors, adjusted = np.array(self._tokens), np.array(self._divisors), logits.copy()
        old = logits[tokens]
        with np.errstate(over="ignore"):
            new = np.where(old > 0, old / divisors, old * divisors) + self._addends
            adjusted[tokens] = np.minimum(new, _LARGEST)
        return adjusted


class _Bans:
    """The tokens that may not come next."""

    def __init__(self, vocabulary: int, prompt: Sequence[int], sampling: Sampling) -> None:
        if not all(sampling.bad_words_ids):
            raise Invalid("each of bad_words_ids must have a token")
        for tokens in (sampling.suppress_tokens, sampling.begin_suppress_tokens, sampling.end_tokens):
            _check_tokens(tokens, vocabulary)
        self._endings: dict[tuple[int, ...], list[int]] = {}  # of the bad words, by the tokens before them
        for word in sampling.bad_words_ids:
            _check_tokens(word, vocabulary)
            self._endings.setdefault(tuple(word[:-1]), []).append(word[-1])
        self._stem_lengths = {len(stem) for stem in self._endings}
        self._sampling, self._sampled = sampling, 0
        self._least = max(sampling.min_new_tokens, sampling.min_length - len(prompt))
        self._history = array("i", prompt) if self._endings or sampling.no_repeat_ngram_size > 0 else None

    def record(self, token: int) -> None:
        self._sampled += 1
        if self._history is not None:
            self._history.append(token)

    def now(self) -> list[int]:
        sampling, history = self._sampling, self._history
        banned = [*sampling.suppress_tokens]
        if not self._sampled:
            banned += sampling.begin_suppress_tokens
        if self._sampled < self._least:
            banned += sampling.end_tokens
        if history is not None:
            for length in self._stem_lengths:
                banned += self._endings.get(tuple(history[len(history) - length :]), [])
            banned += _repeaters(np.array(history), sampling.no_repeat_ngram_size)
        return banned


def _check_tokens(tokens: Sequence[int], vocabulary: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocabulary:
        raise Invalid(f"a banned token is not in the vocabulary of {vocabulary:,}")


def _repeaters(history: Array, size: int) -> list[int]:
    """The tokens that would end a run of `size` which the history already has."""
    if not 0 < size <= len(history):
        return []
    stem = history[len(history) - size + 1 :]
    starts = np.arange(len(history) - size + 1)
    for offset, token in enumerate(stem):
        starts = starts[history[starts + offset] == token]
    return list(history[starts + size - 1].tolist())


def _without(banned: list[int], logits: Array, allowed: Array | None) -> Array:
    if not banned:
        return logits
    left = logits.copy()
    left[banned] = -np.inf
    possible = left != -np.inf
    if allowed is not None:
        possible &= np.unpackbits(allowed.view(np.uint8), count=len(logits), bitorder="little").view(bool)
    return left if possible.any() else logits


def _scored(token: int, logits: Array, count: int) -> Sample:
    log_sum, likeliest = log_sum_and_likeliest(logits, count)
    logprob, *top = (logit - log_sum for logit in logits[[token, *likeliest]].tolist())
    return Sample(token, logprob, list(zip(likeliest, top, strict=True)))
