"""The rows. Sizes are chosen to straddle the kernels' vectors, tiles, blocks and tasks on every instruction set."""

from itertools import product

import numpy as np
from numpy import inf, nan

from .attention_rows import attention_rows
from .blocks import FORMATS, random_blocks
from .case import DTYPES, FLOATS, INTEGERS, Drawn, Given, case
from .recurrent_rows import recurrent_rows
from .window_rows import window_rows

WIDE = ("float32", "float64")
SIGNED = ("int64", "int32", "int16", "int8")
POSITIVE = {"low": 0.25, "high": 2}
SPECIAL = [nan, inf, -inf, 0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-4, -1e-4, 1e-20, 9, -9, 30, -30, 88, -87, 100]
SPECIAL += [-110, 700, -800, 1e4, -1e4, 8388609, 1e15, -1e15]
LIMITS = Given(lambda limits: [limits.min, limits.max, 0, 1])


def indices(*values, dtype="int64"):
    return np.array(*values, dtype)


def spread(size, *shape):
    """Indices into an axis of this size, from both of its ends and with repeats."""
    return np.random.default_rng(size).integers(-size, size, shape)


def elementwise():
    # The longest is several tasks, and no whole number of vectors.
    shapes = [(), (0, 3), (3, 67), (33001,)]
    for op in ("neg", "abs", "sign", "relu", "floor", "ceil", "round", "exp", "sin", "cos", "erf", "tanh", "sigmoid",
               "softplus", "leaky_relu", "gelu", "swish", "is_nan", "is_inf", "reciprocal", "sqrt", "log"):  # fmt: skip
        span = POSITIVE if op in ("reciprocal", "sqrt", "log") else {"low": -6, "high": 6}
        yield from (case(op, x=Drawn(*shape, **span)) for shape in shapes[:3])
        yield case(op, FLOATS, x=Given(SPECIAL))
    for op in ("neg", "abs", "sign", "relu"):
        yield case(op, x=LIMITS)
    yield case("exp", x=Drawn(*shapes[3]))
    yield from (case("not", x=Drawn(*shape)) for shape in shapes)
    for x in (Drawn(5, 41, low=-6, high=6), Given(SPECIAL)):
        yield case("gelu", x=x, approximate="tanh")
        yield case("leaky_relu", x=x, alpha=0.3)
        yield case("swish", x=x, alpha=1.702)
    yield case("is_inf", x=Given(SPECIAL), detect_negative=False)
    yield case("is_inf", x=Given(SPECIAL), detect_positive=False)

    pairs = [((), ()), ((2, 1, 35), (3, 1)), ((0, 3), (1, 3))]
    special = [nan, inf, -inf, 0, 1, -1, 2, -3, 0.5]
    for op in ("add", "sub", "mul", "div", "mod", "pow", "max", "min", "equal", "less", "less_or_equal", "greater",
               "greater_or_equal", "and", "or", "xor"):  # fmt: skip
        left, right = POSITIVE if op == "pow" else {}, POSITIVE if op in ("div", "mod", "pow") else {}
        yield from (case(op, a=Drawn(*a, **left), b=Drawn(*b, **right)) for a, b in pairs)
        if op not in ("and", "or", "xor"):
            yield case(op, FLOATS, a=Given(special), b=Given([[x] for x in special]))
    for a, b in [((3, 515), (515,)), ((515, 3), (515, 1)), ((), (1030,)), ((130, 131), ()), ((33001,), (33001,)),
                 ((2, 1) * 6, (1, 2) * 6)]:  # fmt: skip
        yield case("sub", a=Drawn(*a), b=Drawn(*b))
    for op in ("add", "sub", "mul", "max", "less", "equal"):
        yield case(op, INTEGERS, a=LIMITS, b=Given(lambda limits: [[limits.min], [limits.max], [limits.max - 1]]))
    for op, attrs in (("div", {}), ("mod", {}), ("mod", {"fmod": True})):
        yield case(op, SIGNED + FLOATS, a=Given([7, -7, 6, -6, 0]), b=Given([[3], [-3], [-1]]), **attrs)
        yield case(op, SIGNED, a=Given(lambda limits: [limits.min, limits.max]), b=Given([[-1], [1], [2]]), **attrs)
    yield case("mod", a=Drawn(3, 35), b=Drawn(35, **POSITIVE), fmod=True)
    yield case("pow", SIGNED + FLOATS, a=Given([-3, -1, 0, 2]), b=Given([[0], [1], [2], [3]]))

    yield case("clip", x=Drawn(3, 35), min=Drawn(low=-1, high=0), max=Drawn(low=0.25, high=1))
    yield case("clip", x=Drawn(3, 35), min=Drawn(35))
    yield case("clip", x=Drawn(3, 35), max=Drawn(3, 1))
    yield case("clip", x=Drawn(3))
    yield case("clip", x=Given([0, 3, 9]), min=Given(5), max=Given(2))
    yield case("clip", FLOATS, x=Given(SPECIAL), min=Given(-1), max=Given(1))
    yield case("where", condition=spread(2, 3, 1, 35) >= 0, a=Drawn(4, 1), b=Drawn(35))
    yield case("where", condition=indices([0, 256, -1], dtype="int32"), a=Drawn(), b=Drawn(0, 3))
    yield case("where", FLOATS, condition=indices([0, 256, -1, 0]), a=Given([nan, 1, inf, inf]), b=Given([2, nan] * 2))
    for to in DTYPES:
        yield case("cast", x=Drawn(3, 35, low=0 if to == "uint8" else -30, high=30), to=to)
        yield case("cast", INTEGERS, x=LIMITS, to=to)
    for to in (*FLOATS, "bool"):
        # Ties, subnormals, and the first numbers that overflow float16.
        rounded = [
            1 + 2**-11,
            1 + 3 * 2**-11,
            1 + 2**-8,
            1 + 3 * 2**-8,
            6e-8,
            2.9e-8,
            3e-5,
            65519,
            65520,
            1e-40,
            3.4e38,
        ]
        yield case("cast", FLOATS, x=Given(SPECIAL + rounded), to=to)
    yield case("cast_like", x=Drawn(3, 5), target_type=np.zeros(2, "float64"))
    yield case("cast_like", x=Drawn(3, 5), target_type=np.zeros(0, "int16"))
    for shape, attrs in [((), {}), ((1,), {}), ((3,), {"axis": 0}), ((3, 5), {"axis": -1, "block_size": 8})]:
        steps, zero_point = spread(128, 3, 35).astype("int8"), spread(9, *shape).astype("int8")
        yield case("dequantize_linear", x=steps, scale=Drawn(*shape), zero_point=zero_point, **attrs)
        scale = Given(2.0 ** -np.abs(spread(8, *shape)))  # powers of two, so that no quotient is rounded
        yield case("quantize_linear", x=Drawn(3, 35), scale=scale, zero_point=zero_point, to="int8", **attrs)
    for format in FORMATS:
        yield case("dequantize_blocks", x=random_blocks(format, 3, 512), format=format)
    yield case("dequantize_blocks", x=random_blocks("q4_0", 32), format="q4_0", exact=True)
    yield case("dequantize_blocks", x=random_blocks("q6_k", 2, 70, 256), format="q6_k")
    yield case("dequantize_linear", x=indices([0, 255], dtype="uint8"), scale=Drawn())
    yield case("quantize_linear", x=Given([-inf, -1, 0.25, 0.75, 1.25, 127.75, inf]), scale=Given(0.5))
    yield case("quantize_linear", WIDE[1:], x=Drawn(3, 35), scale=Drawn(35, **POSITIVE), to="int16")


def layout():
    x, empty = Drawn(2, 3, 5), Drawn(2, 0, 5)
    yield from (case("identity", x=each) for each in (x, empty, Drawn()))
    yield from (case("reshape", x=x, shape=shape) for shape in ([5, 6], [-1], [0, -1], [3, 1, -1]))
    yield case("reshape", x=Drawn(1, 1), shape=[])
    yield case("reshape", x=empty, shape=[0, 7], allowzero=True)
    yield case("reshape", x=empty, shape=[-1, 5])
    yield from (case("flatten", x=x, axis=axis) for axis in (0, 2, 3, -1))
    yield case("flatten", x=empty)
    yield case("squeeze", x=Drawn(1, 3, 1, 0))
    yield case("squeeze", x=Drawn(1, 3, 1), axes=[-1])
    yield case("unsqueeze", x=x, axes=[4, 0, -4])
    yield case("unsqueeze", x=Drawn(), axes=[0])
    yield from (case("transpose", x=each) for each in (x, empty, Drawn(), Drawn(67, 131)))
    yield case("transpose", x=Drawn(2, 17, 3, 33), perm=[0, 2, 1, 3])
    yield case("transpose", x=Drawn(2, 65, 18), perm=[0, 2, 1])
    yield from (case("expand", x=Drawn(3, 1), shape=shape) for shape in ([2, 1, 35], [1], [3, 0], []))
    yield from (case("tile", x=x, repeats=repeats) for repeats in ([2, 1, 3], [1, 0, 2], [1, 1, 1]))
    far = 2**63 - 1
    forward = [(1, 4, 1), (-3, far, 1), (0, 9, 2), (4, 1, 1), (7, 9, 1), (-9, 2, 1), (0, far, far), (-2, -1, 3)]
    for start, end, step in [*forward, (-1, -far, -1), (9, 0, -2), (-9, -9, -1), (1, 3, -1), (far, -far, -far)]:
        yield case("slice", ("float64", "int8"), x=x, starts=[start], ends=[end], axes=[-1], steps=[step])
    yield case("slice", x=x, starts=[1, 0], ends=[2, -1])
    yield case("slice", x=empty, starts=[-1, 1], ends=[-far, 4], axes=[1, 2], steps=[-1, 2])
    yield case("slice", x=empty, starts=[-far], ends=[-far], axes=[1], steps=[-1])
    yield case("concat", x=[x, empty, Drawn(2, 4, 5)], axis=1)
    yield case("concat", x=[Drawn(3, 1), Drawn(3, 67), Drawn(3, 2)], axis=-1)
    yield case("concat", x=[x], axis=0)
    yield case("split", x=x, axis=2, split=[2, 0, 3])
    yield case("split", x=x, axis=-1, num_outputs=3)
    yield case("split", x=x, num_outputs=2)
    yield case("pad", x=x, pads=[0, 1, 2, 1, 0, 3])
    yield case("pad", x=x, constant_value=Drawn(), pads=[-1, 2, 1, -2], axes=[1, -1])
    yield case("pad", x=empty, constant_value=Drawn(1), pads=[2, 1], axes=[1])
    yield from (case("pad", x=x, pads=[0, 1, 4, 1, -1, 3], mode=mode) for mode in ("edge", "reflect", "wrap"))
    yield from (case("if", then=x, otherwise=Drawn(7), condition=condition) for condition in (0, 1))


def indexing():
    x = Drawn(4, 3, 5)
    yield from (case("gather", x=x, indices=spread(x.shape[axis], 2, 3), axis=axis) for axis in (0, 1, -1))
    yield case("gather", x=x, indices=indices(-1, dtype="int8"))
    yield case("gather", x=x, indices=indices([], dtype="int32"), axis=1)
    yield case("gather", x=Drawn(0, 3), indices=indices([2, 0], dtype="uint8"), axis=1)
    yield case("gather", FLOATS, x=Drawn(50, 259), indices=spread(50, 130))
    yield case("gather_elements", x=x, indices=spread(4, 6, 2, 5))
    yield case("gather_elements", x=x, indices=spread(5, 3, 3, 7).astype("int32"), axis=-1)
    yield case("gather_elements", x=x, indices=spread(3, 4, 0, 5), axis=1)
    yield from (case("gather_nd", x=x, indices=spread(3, *shape)) for shape in [(6, 2), (3,), (2, 2, 1), (0, 2)])
    yield case("gather_nd", x=x, indices=spread(3, 4, 6, 1), batch_dims=1)
    yield case("gather_nd", x=x, indices=spread(5, 4, 3, 1), batch_dims=2)
    for reduction in ("none", "add", "mul", "max", "min"):
        places = spread(3, 4, 7, 2)
        yield case("scatter_elements", x=x, indices=places, updates=Drawn(4, 7, 2), axis=1, reduction=reduction)
        yield case("scatter_nd", x=Drawn(4, 259), indices=spread(4, 6, 1), updates=Drawn(6, 259), reduction=reduction)
        odd, places = Given([nan, 1, 0, -inf, 2]), indices([0, 1, 2, 2, 3])
        yield case(
            "scatter_elements", FLOATS, x=odd, indices=places, updates=Given([1, nan, 3, 0, inf]), reduction=reduction
        )
    yield case("scatter_elements", INTEGERS, x=LIMITS, indices=indices([1, 1, 0, 3]), updates=LIMITS, reduction="add")
    yield case(
        "scatter_elements", FLOATS + SIGNED, x=x, indices=spread(4, 7, 3, 5), updates=Drawn(7, 3, 5), reduction="mean"
    )
    yield case("scatter_elements", x=x, indices=spread(4, 0, 3, 5), updates=Drawn(0, 3, 5))
    yield case("scatter_nd", x=x, indices=spread(3, 2, 6, 2).astype("int32"), updates=Drawn(2, 6, 5))
    yield case("scatter_nd", x=x, indices=spread(3, 3), updates=Drawn())
    yield case("scatter_nd", x=Drawn(0, 3), indices=spread(3, 0, 1), updates=Drawn(0, 3))
    yield from (case("trilu", x=x, k=k, upper=upper) for k, upper in [(1, True), (-1, False), (9, False)])
    yield case("trilu", x=Drawn(0, 3))
    yield case("trilu", FLOATS, x=Given([[1, nan], [inf, 2]]))
    yield case("one_hot", indices=indices([[0, -1, 4], [5, -5, -6]]), depth=5)
    yield case("one_hot", indices=spread(3, 2, 4).astype("int8"), values=Drawn(2), depth=3, axis=1)
    yield case("one_hot", indices=indices(1), depth=0, axis=0)
    yield from (case("shape", x=x, **attrs) for attrs in ({}, {"start": -2}, {"start": 1, "end": -1}, {"start": 9}))
    yield from (case("size", x=each) for each in (x, Drawn(), Drawn(2, 0)))
    yield from (case("constant_of_shape", shape=shape) for shape in ([], [2, 0], [3, 67]))
    yield from (case("constant_of_shape", shape=[2, 3], value=1, dtype=dtype) for dtype in DTYPES)
    yield case("constant_of_shape", shape=[2], value=-inf)
    yield from (case("range", limit=limit) for limit in (0, -3, 5, 33001))
    yield from (case("range", start=9, limit=-2, delta=-3, dtype=dtype) for dtype in SIGNED + FLOATS)
    yield case("range", start=2, limit=200, delta=7)
    yield from (case("sequence_mask", lengths=indices([1, 3, 0]), maxlen=4, dtype=dtype) for dtype in DTYPES)
    yield from (case("sequence_mask", lengths=indices([[1, 70], [0, 2]], dtype=dtype)) for dtype in INTEGERS)
    yield from (case("sequence_mask", lengths=indices(lengths), maxlen=2) for lengths in (3, [], [-1, 5]))
    yield from (case("sequence_mask", lengths=indices(lengths)) for lengths in ([], [0, -2]))


def reductions():
    odd = Given([[1, nan, 2], [inf, 1, -1], [-inf, -inf, -inf], [inf, -inf, 0], [0, 0, 0], [200, 201, -300]])
    for name in ("sum", "mean", "prod", "max", "min", "l1", "l2", "sum_square", "log_sum", "log_sum_exp"):
        op, span = f"reduce_{name}", POSITIVE if name == "log_sum" else {}
        yield case(op, x=Drawn(2, 3, 2, **span))
        yield case(op, x=Drawn(3, 2, 5, **span), axes=[-1, 0], keepdims=False)
        yield case(op, x=Drawn(3, 19, **span), axes=[0])
        yield case(op, x=Drawn(**span))
        yield case(op, x=Drawn(2, 3, **span), axes=[], noop_with_empty_axes=True)
        yield case(op, FLOATS, x=Drawn(2, 0, 3), axes=[1])
        yield case(op, x=Drawn(0, 3), axes=[1])
        yield case(op, FLOATS, x=odd, axes=[1])
    for op, (shape, axes) in product(
        ("reduce_sum", "reduce_mean", "reduce_max"), [((3, 1031), [1]), ((2, 67, 259), [1]), ((301, 11), [1])]
    ):
        yield case(op, x=Drawn(*shape), axes=axes)
    for op, axis in product(("reduce_max", "reduce_min"), (0, 1)):
        yield case(op, FLOATS, x=Given(np.where(np.eye(37), nan, 1)), axes=[axis])
    # Sums that a float32 accumulator, taking one element at a time, gets visibly wrong.
    yield case("reduce_mean", FLOATS, x=Drawn(300_001, **POSITIVE))
    yield case("reduce_mean", FLOATS, x=Drawn(100_001, 2, **POSITIVE), axes=[0])
    yield case("reduce_mean", INTEGERS, x=Given([100, 120, 127]))

    for exclusive, reverse in product((False, True), repeat=2):
        yield case("cum_sum", x=Drawn(2, 7, 67), axis=1, exclusive=exclusive, reverse=reverse)
    yield case("cum_sum", x=Drawn(3, 1031), axis=-1)
    yield case("cum_sum", x=Drawn(3, 0), axis=1)
    yield case("cum_sum", FLOATS, x=odd, axis=1, exclusive=True)
    for largest in (True, False):
        yield from (case("top_k", x=Drawn(3, 131), k=k, largest=largest) for k in (0, 1, 7, 131))
        yield case("top_k", FLOATS, x=odd, k=2, largest=largest)
        yield case("top_k", FLOATS, x=Given([[*[1] * 70, nan, 1], [nan, nan, *[1] * 70]]), k=2, largest=largest)
        yield case("top_k", x=LIMITS, k=4, largest=largest)
    yield case("top_k", x=Drawn(9, 2, 3), k=4, axis=0, sorted=False)
    yield case("top_k", x=Drawn(0, 3), k=2)
    for op in ("arg_max", "arg_min"):
        yield case(op, x=Drawn(35, 3))
        yield case(op, x=Drawn(3, 131), axis=-1, keepdims=False, select_last_index=True)
        yield case(op, FLOATS, x=odd, axis=1)


def norms():
    # Rows are taken a vector of them at a time, and long ones in runs of 256 vectors.
    for shape in [(1,), (0, 5), (3, 0), (5, 3), (17, 16), (35, 67), (300, 130), (2, 4099)]:
        x, row = Drawn(*shape), Drawn(shape[-1])
        yield case("layer_norm", x=x, gain=row, bias=row)
        yield case("rms_norm", x=x, gain=row)
        yield from (case(op, x=x) for op in ("standardize", "softmax", "log_softmax", "lp_normalization"))
    x = Drawn(2, 3, 4, 5)
    for axes in ([1], [-2, -1], [3, 0], [0, 1, 2, 3]):
        yield case("layer_norm", x=x, gain=Drawn(5), bias=Drawn(5), axes=axes, epsilon=0.1)
        yield case("layer_norm", x=x, gain=Drawn(3), bias=Drawn(3), axes=axes, epsilon=0, channels_first=True)
        yield case("layer_norm", x=x, gain=Drawn(4, 5), bias=Drawn(3, 1, 1), axes=axes)
        yield case("rms_norm", x=x, gain=Drawn(4, 1), axes=axes, epsilon=0)
        yield case("standardize", x=x, axes=axes)
    yield from (
        case("layer_norm", x=x, **{name: Drawn(*shape)}) for name in ("gain", "bias") for shape in [(), (1,), (5,)]
    )
    yield from (case(op, x=x, axis=axis) for op in ("softmax", "log_softmax") for axis in (0, -2))
    for shape in [(5, 3), (2, 3, 4, 35), (0, 3, 2)]:
        channel, variance = Drawn(3), Drawn(3, **POSITIVE)
        yield case(
            "batch_norm", x=Drawn(*shape), gain=channel, bias=channel, mean=channel, variance=variance, epsilon=0.1
        )
    yield case("instance_norm", x=x, gain=Drawn(3), bias=Drawn(3), epsilon=0.1)
    yield case("instance_norm", x=Drawn(2, 3, 67))
    yield case("lp_normalization", x=x, axis=1, p=1)
    yield case("layer_norm", WIDE, x=Drawn(3, 70, low=5000, high=5002), epsilon=0)
    hard = [[1.5678] * 3, [0] * 3, [1, nan, 2], [1, inf, 2], [3e4, -6e4, 1], [1, 2, 4]]
    extreme = [[1e30, -1e30, 0], [3e38, -3e38, 3e38], [1e-30, -1e-30, 0], [1, 2, 4]]
    for op, attrs in [("layer_norm", {}), ("standardize", {}), ("rms_norm", {}), ("rms_norm", {"epsilon": 0})]:
        yield case(op, x=Given(np.tile(hard, 7)), **attrs)
        yield case(op, ("float32", "float64", "bfloat16"), x=Given(np.tile(extreme, 7)), **attrs)
    yield case("lp_normalization", x=Given(hard))
    for op in ("softmax", "log_softmax"):
        yield case(op, x=Given(np.tile([*hard, [-inf, 0, 1], [-inf] * 3, [1000, 1001, -1000]], 7)))
        yield case(op, x=Given(lambda limits: [[limits.min, limits.min], [limits.min, 0], [limits.max, limits.max]]))


def products():
    # Tiles are 6 or 8 rows by 8 to 64 columns; sums are cut at a depth of 256 or 384; bands are 96 rows, tasks 1536.
    for m, k, n in [(1, 1, 1), (0, 3, 2), (2, 3, 0), (7, 0, 70), (5, 7, 3), (6, 16, 64), (13, 65, 65), (1, 385, 131),
                    (97, 257, 17), (150, 70, 259), (19, 771, 1), (1543, 5, 9)]:  # fmt: skip
        for ta, tb in product((False, True), repeat=2):
            a, b = Drawn(*((k, m) if ta else (m, k))), Drawn(*((n, k) if tb else (k, n)))
            yield case("matmul", FLOATS if ta == tb else WIDE, a=a, b=b, transpose_a=ta, transpose_b=tb)
    for rows in range(1, 18):  # every height of the last tile, with every width
        yield case("matmul", WIDE, a=Drawn(rows, 9), b=Drawn(9, 4 * rows - 1))
    for a, b in [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 3, 4, 5), (5, 7)), ((4, 5), (3, 5, 7)),
                 ((2, 1, 4, 5), (3, 5, 2)), ((300, 3, 4), (300, 4, 3)), ((9, 1, 70), (1, 70, 67)),
                 ((0, 2, 3), (1, 3, 4)), ((2, 20, 70), (2, 70, 67))]:  # fmt: skip
        yield case("matmul", a=Drawn(*a), b=Drawn(*b))
    yield case("matmul", a=Drawn(5), b=Drawn(2, 3, 5), transpose_a=True, transpose_b=True)
    yield case("matmul", a=Given([[1, 0], [nan, 1], [inf, 1]]), b=Given([[1, 0, 2], [inf, 1, 3]]))
    yield case("gemm", a=Drawn(7, 5), b=Drawn(5, 3))
    for c in [(), (3,), (7, 1), (7, 3)]:
        yield case("gemm", a=Drawn(5, 7), b=Drawn(3, 5), c=Drawn(*c), alpha=0.3, beta=-2, trans_a=True, trans_b=True)
    sizes = [(2, 6, 4), (7, 3, 19), (3, 0, 2)]
    for ta, tb in product((False, True), repeat=2):
        a = [Drawn(*((k, m) if ta else (m, k))) for m, k, _ in sizes]
        b = [Drawn(*((n, k) if tb else (k, n))) for _, k, n in sizes]
        c = [Drawn(m, n) for m, _, n in sizes]
        yield case("batched_gemm", a=a, b=b, alphas=Drawn(3), betas=Drawn(3), c=c, transpose_a=ta, transpose_b=tb)
    for extra in ({}, {"alphas": Drawn(1)}, {"betas": Drawn(1)}, {"c": [Drawn(2, 4)]}):
        yield case("batched_gemm", a=[Drawn(2, 6)], b=[Drawn(6, 4)], **extra)
    for tb in (False, True):
        b = Drawn(*((5, 70, 33) if tb else (5, 33, 70)))
        yield case("expert_matmul", a=Drawn(9, 1, 33), b=b, experts=spread(5, 9, 3), transpose_b=tb)
    for a, b, experts in [((2, 3, 2, 7), (4, 7, 5), (2, 3, 2)), ((7,), (4, 7, 5), ()), ((3, 7), (9, 7, 1), (2, 3)),
                          ((230, 1, 3), (2, 3, 2), (230, 2)), ((1, 1, 400), (3, 400, 600), (1, 2)),
                          ((0, 1, 7), (4, 7, 5), (0, 2)), ((2, 0), (4, 0, 5), (2,))]:  # fmt: skip
        yield case("expert_matmul", WIDE, a=Drawn(*a), b=Drawn(*b), experts=np.asarray(spread(b[0], *experts)))
    unread = Given([[[1, 2]], [[nan, inf]], [[3, 4]]])
    yield case("expert_matmul", a=Given([[1], [inf], [2]]), b=unread, experts=indices([2, 0, 0], dtype="int8"))
    yield case("multi_head_project", x=Drawn(2, 7, 19), weights=Drawn(3, 5, 7))
    yield case("multi_head_project", x=Drawn(2, 7, 0), weights=Drawn(1, 5, 7))


CASES = [
    *elementwise(),
    *layout(),
    *indexing(),
    *reductions(),
    *norms(),
    *products(),
    *attention_rows(),
    *window_rows(),
    *recurrent_rows(),
]
