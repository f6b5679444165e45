"""Chooses a sequence's tokens from their logits."""

import math
import random
from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from opserve.errors import Invalid

from .. import _native
from ..core.tensors import Array

_LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Sampling:
    """The penalties and the bias apply first, and then the temperature, `top_k`, `top_p` and `min_p` in that order."""

    temperature: float = 1.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # divides the logits of the prompt's tokens and of those sampled, as transformers'
    presence_penalty: float = 0.0  # these two are subtracted for the sampled tokens alone, as OpenAI's
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int = 0
    logprobs: int | None = None  # how many of the likeliest tokens to report, or None for no log-probabilities at all


class Sample(NamedTuple):
    """Log-probabilities are the model's own, before anything in `Sampling` or a mask changes them."""

    token: int
    logprob: float | None
    top: list[tuple[int, float]]


class Sampler:
    """For one sequence. Each random number depends only on the seed and on how many tokens were sampled before."""

    def __init__(self, vocabulary: int, prompt: Iterable[int], sampling: Sampling) -> None:
        if not (sampling.temperature >= 0 and sampling.top_k >= 0 and 0 < sampling.repetition_penalty < math.inf):
            raise Invalid("temperature and top_k must not be negative, and repetition_penalty must be above 0")
        self._vocabulary, self._sampling = vocabulary, sampling
        self._uniform = random.Random(sampling.seed % 2**64).random  # which would take a seed and its negative for one
        penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        self._penalizes = penalties != (1, 0, 0)
        # A row for each token whose logit is changed: what divides it, and what is then added.
        self._rows: dict[int, int] = {}
        self._tokens, self._divisors, self._addends = array("q"), array("d"), array("d")
        self._seen: set[int] = set()
        for token, bias in sampling.logit_bias.items():
            self._addends[self._row(token, "logit_bias")] = bias
        for token in set(prompt) if sampling.repetition_penalty != 1 else ():
            self._divisors[self._row(token, "prompt")] = sampling.repetition_penalty

    def sample(self, logits: Array, allowed: Array | None = None) -> Sample:
        """`allowed` has a bit for each token, in int32 words, as llguidance makes it."""
        sampling = self._sampling
        if logits.shape != (self._vocabulary,):
            raise Invalid(f"the logits must have the shape [{self._vocabulary}], but have {list(logits.shape)}")
        limits = min(sampling.top_k, self._vocabulary), sampling.top_p, sampling.min_p
        try:
            token = _native.sample(self._adjusted(logits), allowed, sampling.temperature, *limits, self._uniform())
            sample = Sample(token, None, []) if sampling.logprobs is None else _scored(token, logits, sampling.logprobs)
        except ValueError as error:
            raise Invalid(f"no token can be sampled: {error}") from None
        self._record(token)
        return sample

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


def _scored(token: int, logits: Array, count: int) -> Sample:
    log_sum, likeliest = _native.log_sum_and_likeliest(logits, count)
    logprob, *top = (logit - log_sum for logit in logits[[token, *likeliest]].tolist())
    return Sample(token, logprob, list(zip(likeliest, top, strict=True)))
