"""From a vector for each token, [batch, length, width], to one for each text. `pooled` marks the tokens that count.

Each is spelt as a sum or maximum to which padding adds nothing, which lets the engine prove that it may be skipped.
"""

import math

from .._graph import Value

_LEAST_COUNT = 1e-9  # so that a text with no token to pool gives zeros


def first(hidden: Value, pooled: Value) -> Value:
    return total(hidden, _outermost(pooled, reverse=False))


def last(hidden: Value, pooled: Value) -> Value:
    return total(hidden, _outermost(pooled, reverse=True))


def maximum(hidden: Value, pooled: Value) -> Value:
    g = hidden.graph
    return g.reduce_max(g.where(pooled[..., None], hidden, -math.inf), [1], keepdims=False)


def total(hidden: Value, weights: Value) -> Value:
    return hidden.graph.reduce_sum(hidden * _numbers(weights)[..., None], [1], keepdims=False)


def mean(hidden: Value, weights: Value) -> Value:
    return total(hidden, weights) / _count(weights)


def total_over_root_count(hidden: Value, pooled: Value) -> Value:
    return total(hidden, pooled) / hidden.graph.sqrt(_count(pooled))


def mean_weighted_by_position(hidden: Value, pooled: Value, mask: Value) -> Value:
    g = hidden.graph
    return mean(hidden, _numbers(pooled) * g.cum_sum(_numbers(g.cast(mask, "bool")), 1))


def _numbers(x: Value) -> Value:
    return x.graph.cast(x, "float32")


def _count(weights: Value) -> Value:
    return weights.graph.max(weights.graph.reduce_sum(_numbers(weights), [1]), _LEAST_COUNT)


def _outermost(pooled: Value, reverse: bool) -> Value:
    return pooled & (pooled.graph.cum_sum(_numbers(pooled), 1, reverse=reverse) == 1)
