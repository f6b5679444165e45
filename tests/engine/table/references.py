"""What each op means, in plain NumPy on float64, int64 and bool. Nothing here comes from the engine."""

import itertools
import math
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np

from .blocks import dequantized


class Typed(NamedTuple):
    """A result whose dtype is not that of the op's inputs."""

    values: np.ndarray
    dtype: str


REFERENCES = {}


def reference(function):
    REFERENCES[function.__name__.rstrip("_")] = function
    return function


def is_float(x):
    return x.dtype.kind == "f"


def erf(x):
    return np.vectorize(math.erf, otypes=[float])(x)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def divide(a, b):
    return a / b if is_float(a) else (a - np.fmod(a, b)) // b


def gated(x, gate):
    """x · gate, and at −Inf its limit."""
    return np.where(gate == 0, 0, x * gate)


@reference
def gelu(x, approximate="none"):
    if approximate == "tanh":
        return gated(x, sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return gated(x, np.vectorize(math.erfc, otypes=[float])(-x / math.sqrt(2)) / 2)


@reference
def clip(x, min=None, max=None):
    x = x if min is None else np.maximum(x, min)
    return x if max is None else np.minimum(x, max)


@reference
def is_inf(x, detect_negative=True, detect_positive=True):
    return (np.isneginf(x) & detect_negative) | (np.isposinf(x) & detect_positive)


@reference
def cast(x, to):
    return Typed(x != 0 if to == "bool" else x.astype(np.float64 if "float" in to else np.int64), to)


BINARY = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": divide, "pow": np.power, "max": np.maximum,
    "min": np.minimum, "equal": np.equal, "less": np.less, "less_or_equal": np.less_equal, "greater": np.greater,
    "greater_or_equal": np.greater_equal, "and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor,
}  # fmt: skip
UNARY = {
    "neg": np.negative, "abs": np.abs, "sign": np.sign, "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "reciprocal": np.reciprocal, "sqrt": np.sqrt, "exp": np.exp, "log": np.log, "sin": np.sin, "cos": np.cos,
    "erf": erf, "tanh": np.tanh, "sigmoid": sigmoid, "is_nan": np.isnan, "not": np.logical_not, "identity": np.asarray,
}  # fmt: skip
REFERENCES |= {name: lambda a, b, function=function: function(a, b) for name, function in BINARY.items()}
REFERENCES |= {name: lambda x, function=function: function(x) for name, function in UNARY.items()}
REFERENCES |= {
    "mod": lambda a, b, fmod=False: np.fmod(a, b) if fmod else np.mod(a, b),
    "where": lambda condition, a, b: np.where(condition != 0, a, b),
    "cast_like": lambda x, target_type: cast(x, target_type.dtype.name),
    "softplus": lambda x: np.logaddexp(0, x),
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "swish": lambda x, alpha=1.0: gated(x, sigmoid(alpha * x)),
}


# Layout and indexing


@reference
def reshape(x, shape, allowzero=False):
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)])


@reference
def slice_(x, starts, ends, axes=None, steps=None):
    for axis, start, end, step in zip(axes or range(x.ndim), starts, ends, steps or [1] * x.ndim, strict=False):
        size = x.shape[axis]
        start, end = (position + size * (position < 0) for position in (start, end))
        top = size if step > 0 else size - 1
        picked = range(min(max(start, 0), top), min(max(end, 0 if step > 0 else -1), top), step)
        x = x.take(np.array(picked, int), axis)
    return x


@reference
def split(x, axis=0, split=None, num_outputs=None):
    sizes = split or [math.ceil(x.shape[axis] / num_outputs)] * num_outputs
    return np.split(x, np.cumsum(sizes)[:-1], axis)


@reference
def pad(x, pads, constant_value=0, axes=None, mode="constant"):
    for axis, before, after in zip(axes or range(x.ndim), pads, pads[len(pads) // 2 :], strict=False):
        x = x.take(np.arange(max(-before, 0), x.shape[axis] + min(after, 0)), axis)
        widths = np.zeros((x.ndim, 2), int)
        widths[axis] = max(before, 0), max(after, 0)
        filler = {"constant_values": np.asarray(constant_value).item()} if mode == "constant" else {}
        x = np.pad(x, widths, mode, **filler)
    return x


@reference
def if_(then, otherwise, condition):
    return then if condition else otherwise


COMBINE = {"none": lambda old, new: new, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


@reference
def scatter_elements(x, indices, updates, axis=0, reduction="none"):
    if reduction == "mean":
        sums = scatter_elements(x, indices, updates, axis, "add")
        counts = scatter_elements(np.ones_like(x), indices, np.ones_like(updates), axis, "add")
        return sums / counts if x.dtype.kind == "f" else sums // counts
    out = x.copy()
    for at in np.ndindex(indices.shape):
        place = list(at)
        place[axis] = indices[at]
        out[*place] = COMBINE[reduction](out[*place], updates[at])
    return out


@reference
def scatter_nd(x, indices, updates, reduction="none"):
    out = x.copy()
    for at in np.ndindex(indices.shape[:-1]):
        out[*indices[at]] = COMBINE[reduction](out[*indices[at]], updates[at])
    return out


@reference
def gather_elements(x, indices, axis=0):
    places = list(np.indices(indices.shape))
    places[axis] = indices
    return x[tuple(places)]


@reference
def gather_nd(x, indices, batch_dims=0):
    return x[(*np.indices(indices.shape[:-1])[:batch_dims], *np.moveaxis(indices, -1, 0))]


@reference
def one_hot(indices, depth, values=None, axis=-1):
    hot = np.moveaxis(np.where(indices < 0, indices + depth, indices)[..., None] == np.arange(depth), -1, axis)
    return Typed(hot, "float32") if values is None else np.where(hot, values[1], values[0])


@reference
def sequence_mask(lengths, maxlen=0, dtype="bool"):
    return Typed(np.arange(max(maxlen, lengths.max(initial=0))) < lengths[..., None], dtype)


REFERENCES |= {
    "flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "squeeze": lambda x, axes=None: x.squeeze(axes and tuple(axes)),
    "unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "transpose": lambda x, perm=None: x.transpose(perm),
    "expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "tile": lambda x, repeats: np.tile(x, repeats),
    "concat": lambda x, axis: np.concatenate(x, axis),
    "gather": lambda x, indices, axis=0: x.take(indices, axis),
    "trilu": lambda x, k=0, upper=True: np.triu(x, k) if upper else np.tril(x, k),
    "shape": lambda x, start=0, end=None: Typed(np.array(x.shape[start:end], int), "int64"),
    "size": lambda x: Typed(np.array(x.size), "int64"),
    "constant_of_shape": lambda shape, value=0, dtype="float32": Typed(np.full(shape, value), dtype),
    "range": lambda limit, start=0, delta=1, dtype="int64": Typed(np.arange(start, limit, delta), dtype),
}


# Reductions


def reduction(name):
    def register(combine):
        def reduce(x, axes=None, keepdims=True, noop_with_empty_axes=False):
            over = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
            out = np.asarray(combine(x, axis=over, keepdims=True))
            return out if keepdims else out.squeeze(over)

        REFERENCES[f"reduce_{name}"] = reduce

    return register


def mean(x, axis, keepdims):
    return divide(x.sum(axis, keepdims=keepdims), math.prod(x.shape[at] for at in axis))


def log_sum_exp(x, **over):
    peak = np.nan_to_num(np.max(x, initial=-np.inf, **over), posinf=0, neginf=0)
    return peak + np.log(np.sum(np.exp(x - peak), **over))


reduction("sum")(np.sum)
reduction("prod")(np.prod)
reduction("mean")(mean)
reduction("max")(lambda x, **over: np.max(x, **over, **({"initial": -np.inf} if is_float(x) else {})))
reduction("min")(lambda x, **over: np.min(x, **over, **({"initial": np.inf} if is_float(x) else {})))
reduction("l1")(lambda x, **over: np.sum(np.abs(x), **over))
reduction("l2")(lambda x, **over: np.sqrt(np.sum(x * x, **over)))
reduction("sum_square")(lambda x, **over: np.sum(x * x, **over))
reduction("log_sum")(lambda x, **over: np.log(np.sum(x, **over)))
reduction("log_sum_exp")(log_sum_exp)


@reference
def cum_sum(x, axis, exclusive=False, reverse=False):
    rows = np.moveaxis(np.flip(x, axis) if reverse else x, axis, 0)
    sums = np.cumulative_sum(rows, axis=0, include_initial=True)
    out = np.moveaxis(sums[:-1] if exclusive else sums[1:], 0, axis)
    return np.flip(out, axis) if reverse else out


def ranking(x, axis, largest):
    """Positions from best to worst. NaN is the largest, and the earlier of equals wins."""
    _, ranks = np.unique(x, return_inverse=True)
    return np.argsort(-ranks if largest else ranks, axis, kind="stable")


@reference
def top_k(x, k, axis=-1, largest=True, sorted=True):
    indices = ranking(x, axis, largest).take(np.arange(k), axis)
    return np.take_along_axis(x, indices, axis), Typed(indices, "int64")


def arg_extreme(largest):
    def find(x, axis=0, keepdims=True, select_last_index=False):
        index = ranking(np.flip(x, axis) if select_last_index else x, axis, largest).take([0] if keepdims else 0, axis)
        return Typed(x.shape[axis] - 1 - index if select_last_index else index, "int64")

    return find


REFERENCES |= {"arg_max": arg_extreme(True), "arg_min": arg_extreme(False)}


# Quantization


def for_each_element(value, x, axis=1, block_size=0):
    if np.size(value) == 1:
        return np.reshape(value, ())
    if block_size:
        return value.take(np.arange(x.shape[axis]) // block_size, axis)
    return np.expand_dims(value, tuple(np.delete(range(x.ndim), axis)))


@reference
def quantize_linear(x, scale, zero_point=0, to="uint8", **layout):
    steps = np.rint(x / for_each_element(scale, x, **layout)) + for_each_element(zero_point, x, **layout)
    return Typed(steps.clip(np.iinfo(to).min, np.iinfo(to).max), to)


@reference
def dequantize_linear(x, scale, zero_point=0, **layout):
    return (x - for_each_element(zero_point, x, **layout)) * for_each_element(scale, x, **layout)


@reference
def dequantize_blocks(x, format, exact=False):
    return Typed(dequantized(x.astype("uint8"), format), "float32")


# Norms and products


@reference
def log_softmax(x, axis=-1):
    with np.errstate(invalid="ignore"):  # a row of -Inf is NaN
        shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@reference
def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


@reference
def rms_norm(x, gain=1, axes=(-1,), epsilon=1e-5):
    root = np.sqrt(mean(x * x, tuple(axes), True) + epsilon)
    return x / np.where(root == 0, 1, root) * gain


@reference
def layer_norm(x, gain=1, bias=0, axes=(-1,), epsilon=1e-5, channels_first=False):
    if channels_first:
        gain, bias = (v.reshape(-1, *[1] * (x.ndim - 2)) if np.ndim(v) == 1 else v for v in (gain, bias))
    centered = x - mean(x, tuple(axes), True)
    centered -= mean(centered, tuple(axes), True)  # what rounding left of the mean: a constant group is now zero
    return rms_norm(centered, gain, axes, epsilon) + bias


@reference
def standardize(x, axes=(-1,)):
    return layer_norm(x, axes=axes, epsilon=0)


@reference
def batch_norm(x, gain, bias, mean, variance, epsilon=1e-5):
    return np.moveaxis((np.moveaxis(x, 1, -1) - mean) / np.sqrt(variance + epsilon) * gain + bias, -1, 1)


@reference
def instance_norm(x, **rest):
    return layer_norm(x, axes=range(2, x.ndim), channels_first=True, **rest)


@reference
def lp_normalization(x, axis=-1, p=2):
    norm = np.sum(np.abs(x) ** p, axis, keepdims=True) ** (1 / p)
    return x / np.where(norm == 0, 1, norm)


@reference
def matmul(a, b, transpose_a=False, transpose_b=False):
    return (a.mT if transpose_a and a.ndim > 1 else a) @ (b.mT if transpose_b and b.ndim > 1 else b)


@reference
def expert_matmul(a, b, experts, transpose_b=False):
    return np.einsum("...k,...kn->...n", a, (b.mT if transpose_b else b)[experts])


@reference
def gemm(a, b, c=0, alpha=1, beta=1, trans_a=False, trans_b=False):
    return alpha * matmul(a, b, trans_a, trans_b) + beta * c


@reference
def batched_gemm(a, b, alphas=None, betas=None, c=None, transpose_a=False, transpose_b=False):
    alphas, betas, c = ([default] * len(a) if x is None else x for x, default in ((alphas, 1), (betas, 0), (c, 0)))
    return [gemm(*terms, transpose_a, transpose_b) for terms in zip(a, b, c, alphas, betas, strict=True)]


# Attention


def visible(
    queries, keys, mask=True, key_mask=None, key_lengths=None, bias=0, causal=False, align="top_left", window=(-1, -1)
):
    """Which query sees which key, broadcastable to [B, H, Tq, Tk]."""
    i, j = np.arange(queries)[:, None], np.arange(keys)
    length = keys if key_lengths is None else key_lengths[:, None, None, None]
    p = i + (length - queries if align == "bottom_right" else 0)
    left, right = (np.inf if bound == -1 else bound for bound in window)
    seen = (
        (mask != 0) & (bias != -np.inf) & (j < length) & (p - left <= j) & (j <= p + right) & ((j <= p) | (not causal))
    )
    return seen if key_mask is None else seen & (key_mask != 0)[:, None, None, :]


@reference
def attention(q, k, v, scale=None, softcap=None, layout="bhtd", with_weights=False, **masking):
    if q.ndim < 4:
        return one_head_attention(q, k, v, scale=scale, softcap=softcap, with_weights=with_weights, **masking)
    if layout == "bthd":
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // max(k.shape[1], 1), axis=1) for x in (k, v))
    scores = q @ k.mT * (max(q.shape[3], 1) ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    seen = visible(q.shape[2], k.shape[2], **masking)
    weights = np.where(seen, softmax(np.where(seen, scores + masking.get("bias", 0), -np.inf)), 0)
    out = weights @ v
    weights = np.broadcast_to(weights, out.shape[:1] + weights.shape[1:])
    out = out.swapaxes(1, 2) if layout == "bthd" else out
    return (out, weights) if with_weights else (out,)


def one_head_attention(q, k, v, **rest):
    if q.ndim == 2:
        for name, shape in ("key_mask", (1, -1)), ("key_lengths", 1):
            rest |= {name: rest[name].reshape(shape)} if name in rest else {}
        return tuple(x[0] for x in one_head_attention(q[None], k[None], v[None], **rest))
    rest |= {name: rest[name][:, None] for name in ("mask", "bias") if name in rest and rest[name].ndim == 3}
    return tuple(x[:, 0] for x in attention(q[:, None], k[:, None], v[:, None], **rest))


@reference
def dot_product_attention(queries, keys, values, mask=None, scaled=True, with_weights=False):
    q, k, v = (x.mT if x.ndim == 4 else x.mT[:, None] for x in (queries, keys, values))
    results = attention(q, k, v, None if scaled else 1, with_weights=with_weights, key_mask=mask)
    return tuple(x.mT if queries.ndim == 4 else x.mT[:, 0] for x in results)


@reference
def multi_head_project(x, weights):
    return np.einsum("hpf,bft->bhpt", weights, x)


@reference
def multi_head_dot_product_attention(queries, keys, values, wq, wk, wv, wo, **rest):
    heads, *weights = dot_product_attention(*map(multi_head_project, (queries, keys, values), (wq, wk, wv)), **rest)
    return np.einsum("bhpt,hpo->bot", heads, wo.reshape(*wv.shape[:2], wo.shape[1])), *weights


@reference
def distance_bias(q, k, for_q, for_k, layout="bhtd"):
    q, k = (x.swapaxes(1, 2) if layout == "bthd" else x for x in (q, k))
    places, count = np.arange(q.shape[2]), for_q.shape[1]
    rows = np.clip(places - places[:, None] + count // 2, 0, count - 1)
    return np.einsum("bhid,hijd->bhij", q, for_q[:, rows]) + np.einsum("bhjd,hijd->bhij", k, for_k[:, rows])


@reference
def rotary_embedding(
    x, cos_cache, sin_cache, position_ids=None, interleaved=False, num_heads=0, rotary_embedding_dim=0
):
    heads = x.swapaxes(1, 2) if x.ndim == 4 else x.reshape(*x.shape[:2], num_heads, x.shape[2] // num_heads)
    turn = cos_cache + 1j * sin_cache
    turn = (turn if position_ids is None else turn[position_ids])[:, :, None]
    size = rotary_embedding_dim or heads.shape[3]
    real, imaginary = (
        (np.s_[0:size:2], np.s_[1:size:2]) if interleaved else (np.s_[: size // 2], np.s_[size // 2 : size])
    )
    turned, out = (heads[..., real] + 1j * heads[..., imaginary]) * turn, heads.copy()
    out[..., real], out[..., imaginary] = turned.real, turned.imag
    return out.swapaxes(1, 2) if x.ndim == 4 else out.reshape(x.shape)


# Windows, each taken by itself


def windows(x, kernel_shape, strides=None, pads=None, dilations=None, auto_pad="NOTSET", ceil_mode=False):
    """The shape of the grid of windows. For each: its elements within x, which taps those are, and how many taps lie
    within the padded x."""
    axes, per_axis = len(kernel_shape), []
    for axis, (size, taps) in enumerate(zip(x.shape[2:], kernel_shape, strict=True)):
        stride, dilation = (strides or [1] * axes)[axis], (dilations or [1] * axes)[axis]
        before, after = (pads or [0] * 2 * axes)[axis::axes]
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = max((math.ceil(size / stride) - 1) * stride + span - size, 0)
            before, after = sorted((total // 2, total - total // 2), reverse=auto_pad == "SAME_LOWER")
        last = min(size + after - span + stride - 1, size - 1) if ceil_mode else size + after - span
        per_axis.append(
            [(start + dilation * np.arange(taps), size, after) for start in range(-before, last + 1, stride)]
        )
    found = []
    for window in itertools.product(*per_axis):
        inside = [(places >= 0) & (places < size) for places, size, _ in window]
        elements = x[..., *np.ix_(*(places[kept] for (places, _, _), kept in zip(window, inside, strict=True)))]
        found.append((elements, np.ix_(*inside), math.prod((at < size + after).sum() for at, size, after in window)))
    return tuple(map(len, per_axis)), found


def in_grid(results, grid):
    return np.stack(results, -1).reshape(*results[0].shape, *grid)


@reference
def conv(x, filters, bias=0, group=1, **placement):
    def apply(elements, taps):
        pairs = zip(np.split(elements, group, 1), np.split(filters[..., *taps], group), strict=True)
        summed = list(range(1, x.ndim))
        return np.concatenate([np.tensordot(a, b, (summed, summed)) for a, b in pairs], 1) + bias

    grid, found = windows(x, filters.shape[2:], **placement)
    return in_grid([apply(elements, taps) for elements, taps, _ in found], grid)


@reference
def max_pool(x, **placement):
    grid, found = windows(x, **placement)
    return in_grid([elements.max(tuple(range(2, x.ndim))) for elements, _, _ in found], grid)


@reference
def average_pool(x, count_include_pad=False, **placement):
    grid, found = windows(x, **placement)
    counts = [padded if count_include_pad else math.prod(elements.shape[2:]) for elements, _, padded in found]
    return in_grid([elements.sum(tuple(range(2, x.ndim))) for elements, _, _ in found], grid) / np.reshape(counts, grid)


@reference
def resize(
    x,
    sizes,
    scales=None,
    axes=None,
    mode="nearest",
    coordinate_transformation_mode="half_pixel",
    nearest_mode="round_prefer_floor",
    cubic_coeff_a=-0.75,
    exclude_outside=False,
    antialias=False,
):
    """Each axis is multiplied by a whole matrix of weights."""
    for index, (axis, count) in enumerate(zip(axes or range(x.ndim), sizes, strict=True)):
        size, i, half = x.shape[axis], np.arange(count).astype(object), Fraction(1, 2)
        scale = Fraction(count or 1, size) if scales is None else Fraction(scales[index])
        centered = (i + half) / scale - half
        source = {
            "half_pixel": centered,
            "half_pixel_symmetric": centered + size * half * (1 - count / (scale * size)),
            "pytorch_half_pixel": centered * (count > 1),
            "align_corners": i * Fraction(size - 1, max(count - 1, 1)),
            "asymmetric": i / scale,
        }[coordinate_transformation_mode].astype(float)
        if mode == "nearest":
            low, rest = np.divmod(source, 1)
            up = {"round_prefer_floor": rest > 0.5, "round_prefer_ceil": rest >= 0.5, "floor": 0, "ceil": rest > 0}
            x = x.take((low + up[nearest_mode]).astype(int).clip(0, size - 1), axis)
            continue
        j, a = np.arange(-3 * size, 4 * size), cubic_coeff_a
        d = np.abs(source[:, None] - j) * (min(float(scale), 1) if antialias else 1)
        cubic = np.select([d < 1, d < 2], [(a + 2) * d**3 - (a + 3) * d**2 + 1, a * (d**3 - 5 * d**2 + 8 * d - 4)])
        weights = (cubic if mode == "cubic" else (1 - d).clip(0)) * ((j == j.clip(0, size - 1)) | (not exclude_outside))
        matrix = weights / weights.sum(1, keepdims=True) @ np.eye(size)[j.clip(0, size - 1)]
        x = np.moveaxis(np.tensordot(matrix, x, (1, axis)), 0, axis)
    return x
