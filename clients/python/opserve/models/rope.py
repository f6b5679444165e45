"""Rotary position embeddings, and the scalings that stretch them over a longer context."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import wire
from .._graph import Graph, Value
from ..errors import Invalid
from .settings import Settings

Rotation = Callable[[Value, int], Value]  # of [batch, length, features], with so many heads


class LongContext(NamedTuple):
    """In a text of more than `after` tokens, all of them turn at other frequencies: the first ones too."""

    after: int
    frequencies: wire.Array

    def chosen(self, g: Graph, short: wire.Array) -> Value:
        """[batch, 1, pairs]. The engine generates by the values `short_context` and `is_long`."""
        counts = g.reduce_sum(g.cast(g.cast(g["attention_mask"], "bool"), "int64"), axes=[1])
        is_long = g.name("is_long", counts > g.constant("short_context", np.array(self.after, np.int64)))
        return g.where(is_long[..., None], self.frequencies, short)


class Rope(NamedTuple):
    frequencies: wire.Array  # radians a position, for each pair of a head's features
    max_tokens: int
    amplitude: float = 1
    is_partial: bool = False  # whether a head has further features, which do not turn
    long: LongContext | None = None

    def at(self, positions: Value) -> Rotation:
        """A table for each position would take megabytes."""
        g, short = positions.graph, self.frequencies.astype(np.float32)
        angles = g.cast(positions, "float32")[..., None] * (self.long.chosen(g, short) if self.long else short)
        cos, sin = (x if self.amplitude == 1 else x * self.amplitude for x in (g.cos(angles), g.sin(angles)))
        turned = 2 * len(self.frequencies) if self.is_partial else 0
        return lambda x, heads: g.rotary_embedding(x, cos, sin, num_heads=heads, rotary_embedding_dim=turned)


def read_rope(config: Settings, parameters: Settings, theta: float, head_size: int, in_part: bool = False) -> Rope:
    """`parameters` is the config's `rope_parameters`, or its older `rope_scaling`. `theta` holds if they have none.

    `in_part` says whether the family heeds `partial_rotary_factor`, and turns only the first features of a head.
    """
    kind = parameters.choice("rope_type" if "rope_type" in parameters else "type", _SCALINGS, "default")
    for settings in () if in_part or kind == "proportional" else (config, parameters):
        settings.expect(partial_rotary_factor=1)
    parameters.expect(full_attention=None, sliding_attention=None)
    share = (config | parameters).number("partial_rotary_factor", 1, above=0, most=1)
    turned = head_size if kind == "proportional" else int(head_size * share)
    if turned % 2 or not turned:
        raise Invalid(f"{config.where} gives a head {turned} features to turn, but rotary positions turn them in pairs")
    # In float32 and in this order, as models were trained: far into a context, the last bit shows.
    exponents = np.arange(0, turned, 2, dtype=np.float32) / turned
    periods = (parameters.number("rope_theta", theta, above=1) ** exponents.astype(np.float64)).astype(np.float32)
    plain = Rope(1 / periods, config.size("max_position_embeddings"), is_partial=turned < head_size)
    trained = "original_max_position_embeddings"
    usual = {"rope_theta": theta, trained: plain.max_tokens, "partial_rotary_factor": share}
    whole = Settings(usual, parameters.where) | parameters
    return _SCALINGS[kind](plain, whole | Settings({trained: config.data.get(trained)}, config.where))


def _linear(rope: Rope, parameters: Settings) -> Rope:
    return rope._replace(frequencies=rope.frequencies / parameters.number("factor", above=0))


def _proportional(rope: Rope, parameters: Settings) -> Rope:
    """The fastest pairs turn as they would in a head that turns whole, and the others stay."""
    pairs = len(rope.frequencies)
    turns = np.arange(pairs) < int(parameters.required("partial_rotary_factor", float) * pairs)
    return rope._replace(frequencies=rope.frequencies * turns / parameters.number("factor", 1, above=0))


def _blended(rope: Rope, factor: float, kept: wire.Array) -> Rope:
    """Slows each frequency by `factor`, but for the share of it that is `kept`."""
    kept = kept.clip(0, 1).astype(np.float32)
    return rope._replace(frequencies=rope.frequencies / factor * (1 - kept) + rope.frequencies * kept)


def _llama3(rope: Rope, parameters: Settings) -> Rope:
    low, high = parameters.number("low_freq_factor", above=0), parameters.number("high_freq_factor", above=0)
    turns = parameters.size("original_max_position_embeddings") * rope.frequencies / (2 * math.pi)
    kept = (turns - low) / (high - low) if high > low else turns > high
    return _blended(rope, parameters.number("factor", above=0), kept)


def _yarn(rope: Rope, parameters: Settings) -> Rope:
    trained, pairs = parameters.size("original_max_position_embeddings"), len(rope.frequencies)
    factor = parameters.number("factor", rope.max_tokens / trained, above=0)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(trained / (2 * math.pi * times), parameters.required("rope_theta", float))

    def amplitude(slope: float) -> float:
        return 1 + 0.1 * slope * math.log(max(factor, 1))

    fast = pair_that_turns(parameters.number("beta_fast", 0, least=0) or 32)
    slow = pair_that_turns(parameters.number("beta_slow", 0, least=0) or 1)
    if parameters.get("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
    slopes = parameters.number("mscale", 0, least=0), parameters.number("mscale_all_dim", 0, least=0)
    usual = amplitude(slopes[0]) / amplitude(slopes[1]) if all(slopes) else amplitude(1)
    return _blended(rope, factor, 1 - (np.arange(pairs) - fast) / (slow - fast or 1e-3))._replace(
        max_tokens=max(rope.max_tokens, int(trained * factor)),
        amplitude=parameters.number("attention_factor", usual, above=0),
    )


def _longrope(rope: Rope, parameters: Settings) -> Rope:
    def slowed(key: str) -> wire.Array:
        factors = parameters.items(key, float)
        if len(factors) != len(rope.frequencies) or min(factors) <= 0:
            raise Invalid(f'"{key}" in {parameters.where} must have {len(rope.frequencies)} numbers above 0')
        return rope.frequencies / np.array(factors, np.float32)

    parameters.expect(short_mscale=None, long_mscale=None)
    trained = parameters.size("original_max_position_embeddings", least=2)
    factor = parameters.number("factor", rope.max_tokens / trained, above=0)
    goes_on = "long_factor" in parameters and rope.max_tokens > trained
    return rope._replace(
        frequencies=slowed("short_factor"),
        max_tokens=rope.max_tokens if goes_on else trained,
        amplitude=parameters.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), trained)), above=0),
        long=LongContext(trained, slowed("long_factor")) if goes_on else None,
    )


_SCALINGS: dict[str, Callable[[Rope, Settings], Rope]] = {
    "default": lambda rope, _: rope,
    "dynamic": lambda rope, _: rope,  # it changes nothing up to max_position_embeddings, where the context ends
    "linear": _linear,
    "proportional": _proportional,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
