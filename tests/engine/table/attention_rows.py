"""The rows of the attention ops. Queries come in strips of 4 to 64 and tasks of 128, keys in blocks of 96 or 192, and
up to 4 queries take a path of their own."""

from itertools import product

import numpy as np

from .case import DTYPES, Drawn, Given, case

WIDE = ("float32", "float64")
POSITIONS = [
    {},
    {"causal": True},
    {"causal": True, "align": "bottom_right"},
    {"window": [20, 3]},
    {"window": [100, -1], "align": "bottom_right"},
]


def qkv(queries, keys, depth=8, value_depth=5, batch=2, heads=2, key_heads=2):
    return {
        "q": Drawn(batch, heads, queries, depth),
        "k": Drawn(batch, key_heads, keys, depth),
        "v": Drawn(batch, key_heads, keys, value_depth),
    }


def masking_combinations():
    """Every set of masks under every rule of position, for few queries and for many. The rest varies at random."""
    rng = np.random.default_rng(0)

    def pick(*options):
        return options[rng.integers(len(options))]

    def keep(*shape):
        """Scattered holes, padding on either side, or a hole of whole blocks."""
        j, edge = np.arange(shape[-1]), rng.integers(0, shape[-1] + 1, (*shape[:-1], 1))
        kept = pick(rng.random(shape) < 0.7, j < edge, j >= edge, (j < edge // 8) | (j > 192))
        return kept.astype(pick("bool", "int64", "uint8"))

    names = ("mask", "key_mask", "key_lengths", "bias")
    for present, position, few in product(product((False, True), repeat=4), POSITIONS, (True, False)):
        queries, keys = (pick(1, 3, 4), pick(17, 99, 200)) if few else pick((5, 197), (67, 99), (131, 70), (35, 200))
        shapes = [(2, 2, queries, keys), (queries, keys), (2, 1, 1, keys), (2, 1, keys), (2, 1, queries, 1)]
        masks = (
            keep(*pick(*shapes)),
            keep(2, keys),
            rng.integers(0, keys + 1, 2).astype(pick("int64", "int32")),
            Drawn(*pick(*shapes), hide=pick(0, 0.2)),
        )
        chosen = {name: mask for name, mask, used in zip(names, masks, present, strict=True) if used}
        extra = pick({}, {}, {"softcap": 1.5}) | pick({}, {}, {"with_weights": True})
        yield case("attention", WIDE, **qkv(queries, keys, key_heads=pick(1, 2)), **chosen, **position, **extra)


def attention_rows():
    for sizes in [(1, 1, 1, 1), (0, 5), (5, 0), (3, 20, 0, 3), (7, 20, 3, 0), (2, 15), (4, 16, 67, 35), (5, 96, 16, 16),
                  (64, 97, 64, 64), (129, 193, 33, 7), (1, 401, 64, 64), (17, 30, 390, 70)]:  # fmt: skip
        yield case("attention", **qkv(*sizes))
    yield case("attention", **qkv(3, 5, batch=0))
    yield case("attention", **qkv(300, 300, batch=1, heads=1, key_heads=1), causal=True)
    yield case("attention", **qkv(260, 70, batch=1, heads=2, key_heads=1), bias=Drawn(70), with_weights=True)
    for queries in (2, 21):
        plain, lengths = qkv(queries, 37), np.array([37, 9])
        yield case("attention", **qkv(queries, 37, heads=6, key_heads=2), scale=0.7, with_weights=True)
        yield case("attention", **plain, key_lengths=lengths, bias=Drawn(2, 1, 37), causal=True, softcap=2)
        yield from (case("attention", WIDE, **plain, scale=scale) for scale in (0, -0.5, 4))
        yield from (
            case("attention", WIDE, **plain, window=window) for window in ([0, 0], [-1, 2], [2, -1], [2**40] * 2)
        )
        yield case("attention", WIDE, **plain, window=[2, 5], causal=True, softcap=0)
        yield case("attention", WIDE, **plain, key_lengths=np.array([99, -1], "int8"), with_weights=True)
        yield case("attention", WIDE, **plain, mask=np.array(False), with_weights=True)
        yield case("attention", WIDE, **plain, mask=np.arange(37, dtype="int32") % 3 * 256, bias=Drawn())
        for name in ("q", "k", "v"):
            yield case("attention", WIDE, **plain | {name: qkv(queries, 37, batch=1)[name]})
        yield case("attention", WIDE, **plain, key_mask=np.arange(37)[None] % 2, key_lengths=lengths[1:])
        yield case("attention", WIDE, **qkv(queries, 37, batch=1), key_lengths=lengths)
        time_first = {"q": Drawn(2, queries, 4, 8), "k": Drawn(2, 37, 2, 8), "v": Drawn(2, 37, 2, 5)}
        yield case("attention", **time_first, bias=Drawn(4, queries, 37), layout="bthd", with_weights=True)
        lowest = Given(lambda limits: [[[[limits.min] * 37]], [[[0] * 20 + [limits.min] * 17]]])
        yield case("attention", ("float64", "float32", "bfloat16"), **plain, bias=lowest, with_weights=True)
        yield case("attention", **plain, bias=Given([[[[0] * 36 + [np.nan]]], [[[np.inf] + [0] * 36]]]))
    rows = {"q": Drawn(2, 5, 8), "k": Drawn(2, 7, 8), "v": Drawn(1, 7, 3), "with_weights": True}
    yield case("attention", **rows, bias=Drawn(2, 5, 7), mask=np.arange(7) != 1, key_lengths=np.array([7, 4]))
    row = {"q": Drawn(5, 8), "k": Drawn(7, 8), "v": Drawn(7, 3), "with_weights": True}
    yield case("attention", WIDE, **row, bias=Drawn(5, 7), key_mask=np.arange(7) != 1, key_lengths=np.array(6))
    yield from masking_combinations()

    padding = np.arange(19) < np.array([[19], [7], [0]])
    for heads, (scaled, with_weights) in product([(), (2,)], [(True, False), (False, True)]):
        sequences = {
            "queries": Drawn(3, *heads, 6, 21),
            "keys": Drawn(3, *heads, 6, 19),
            "values": Drawn(3, *heads, 4, 19),
        }
        yield case("dot_product_attention", **sequences, scaled=scaled, with_weights=with_weights)
        yield case("dot_product_attention", **sequences, mask=padding, scaled=scaled, with_weights=with_weights)
    few = {"queries": Drawn(1, 6, 1), "keys": Drawn(3, 6, 19), "values": Drawn(3, 4, 19)}
    yield from (case("dot_product_attention", WIDE, **few, mask=padding.astype(dtype)) for dtype in DTYPES)
    yield case("dot_product_attention", queries=Drawn(2, 17, 131), keys=Drawn(2, 17, 197), values=Drawn(2, 9, 197))
    small = {"low": -0.5, "high": 0.5}
    weights = {"wq": Drawn(2, 4, 6, **small), "wk": Drawn(2, 4, 5, **small), "wv": Drawn(2, 3, 7), "wo": Drawn(6, 9)}
    sequences = {"queries": Drawn(3, 6, 21), "keys": Drawn(3, 5, 19), "values": Drawn(3, 7, 19)}
    op = "multi_head_dot_product_attention"
    yield case(op, **sequences, **weights)
    yield case(op, **sequences, **weights, mask=padding.astype("float32"), scaled=False, with_weights=True)
    yield case(op, **sequences | {"queries": Drawn(1, 6, 2)}, **weights, mask=padding[1:2])
    yield case(op, **sequences | {"keys": Drawn(3, 5, 0), "values": Drawn(3, 7, 0)}, **weights)

    yield case("distance_bias", q=Drawn(4, 1, 3, 2), k=Drawn(4, 1, 3, 2), for_q=Drawn(1, 5, 2), for_k=Drawn(1, 5, 2))
    for length, count, depth in [(1, 1, 3), (19, 61, 17), (19, 7, 5), (0, 3, 2), (3, 3, 0), (150, 21, 2)]:
        tables = {name: Drawn(2, count, depth) for name in ("for_q", "for_k")}
        yield case("distance_bias", q=Drawn(2, 2, length, depth), k=Drawn(2, 2, length, depth), **tables)
    yield case("distance_bias", q=Drawn(1, 7, 2, 2), k=Drawn(1, 7, 2, 2), **tables, layout="bthd")

    positions = np.array([[0, 4, 2], [6, 6, 1]])
    for interleaved in (False, True):
        by_place = {"cos_cache": Drawn(2, 3, 4), "sin_cache": Drawn(2, 3, 4), "interleaved": interleaved}
        by_id = by_place | {"cos_cache": Drawn(7, 2), "sin_cache": Drawn(7, 2), "position_ids": positions}
        yield case("rotary_embedding", x=Drawn(2, 5, 3, 8), **by_place)
        yield case("rotary_embedding", x=Drawn(2, 3, 14), **by_id, num_heads=2, rotary_embedding_dim=4)
