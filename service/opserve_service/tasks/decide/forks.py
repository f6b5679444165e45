"""A question's answers form a tree of tokens. The model is consulted only where that tree forks."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from opserve.context import checkpoint
from opserve.errors import Invalid
from opserve.wire import Array
from opserve_engine.generation import Sample, Sampler, Sampling


class Fork(NamedTuple):
    path: list[int]
    """The tokens of any answer that passes it."""
    depth: int
    """How many of them come before it."""
    branches: dict[int, list[int]]
    """By each token that may come next, the answers that go on with it."""
    ended: int | None
    """The answer that ends here, such as "New York" beside "New York City"."""

    def share_out(self, logprobs: Sequence[float], probabilities: Array) -> None:
        """Given its branches' log-probabilities. An answer that has ended gets all that no branch takes."""
        groups, logs = list(self.branches.values()), np.array(logprobs)
        if self.ended is None:
            weights = np.exp(logs - logs.max())
        else:
            groups.append([self.ended])
            weights = np.append(np.exp(logs), max(0, 1 - np.exp(logs).sum()))
        for group, share in zip(groups, weights / weights.sum(), strict=True):
            probabilities[group] *= share


def forks(answers: Sequence[list[int]], where: str) -> Iterator[Fork]:
    """Each comes before those that lie beyond it."""
    groups = [(list(range(len(answers))), 0)]
    for group, start in groups:  # which grows meanwhile
        checkpoint()
        depth = start + shared_length([answers[index][start:] for index in group])
        ended = [index for index in group if len(answers[index]) == depth]
        if len(ended) > 1:
            raise Invalid(f"the model cannot tell the answers {ended[0]} and {ended[1]} of {where} apart", where)
        branches: dict[int, list[int]] = {}
        for index in group:
            if index not in ended:
                branches.setdefault(answers[index][depth], []).append(index)
        yield Fork(answers[group[0]], depth, branches, ended[0] if ended else None)
        groups += [(branch, depth) for branch in branches.values() if len(branch) > 1]


def shared_length(lists: Sequence[list[int]]) -> int:
    """Of the start that they all have."""
    least, greatest = min(lists), max(lists)
    return next((at for at, token in enumerate(least) if token != greatest[at]), len(least))


class Reader(Sampler):
    """Keeps the log-probabilities of some tokens. What it samples is never used."""

    def __init__(self, vocabulary: int, tokens: list[int]) -> None:
        super().__init__(vocabulary, (), Sampling(temperature=0, logprobs=0))
        self._wanted = tokens
        self.logprobs: list[float] = []

    def sample(self, logits: Array, allowed: Array | None = None) -> Sample:
        sample = super().sample(logits, allowed)
        assert sample.logprob is not None
        log_sum = float(logits[sample.token]) - sample.logprob
        self.logprobs = [logit - log_sum for logit in logits[self._wanted].tolist()]
        return sample
