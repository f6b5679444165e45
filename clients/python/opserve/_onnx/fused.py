"""Converters for the fused ops that ONNX Runtime writes, but for attention. The server fuses their parts again."""

import functools
from collections.abc import Sequence
from typing import Any

from .._graph import Graph, Value
from .converter import Site, converts
from .ops import axes_from
from .tensors import Unsupported
from .windows import conv


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu")
def _gelu(at: Site, x: Value, bias: Value | None = None) -> Value:
    return at.graph.gelu(at.biased(x, bias))


@converts("com.microsoft.FastGelu")
def _fast_gelu(at: Site, x: Value, bias: Value | None = None) -> Value:
    return at.graph.gelu(at.biased(x, bias), approximate="tanh")


@converts("com.microsoft.QuickGelu")
def _quick_gelu(at: Site, x: Value, *, alpha: float = 1.702) -> Value:
    return at.graph.swish(x, alpha=alpha)


@converts("com.microsoft.FusedMatMul", "com.microsoft.TransposeMatMul")
def _fused_matmul(
    at: Site,
    a: Value,
    b: Value,
    *,
    alpha: float = 1,
    trans_a: int = 0,
    trans_b: int = 0,
    trans_batch_a: int = 0,
    trans_batch_b: int = 0,
) -> Value:
    def rows_moved(x: Value) -> Value:
        """The first axis goes behind the batch's."""
        if (rank := at.rank(x)) is None:
            raise Unsupported("transBatch on a value of unknown rank")
        return at.graph.transpose(x, perm=[*range(1, rank - 1), 0, rank - 1])

    product = at.graph.matmul(
        rows_moved(a) if trans_batch_a else a,
        rows_moved(b) if trans_batch_b else b,
        transpose_a=bool(trans_a) and at.rank(a) != 1,
        transpose_b=bool(trans_b) and at.rank(b) != 1,
    )
    rank = None if 1 in (at.rank(a), at.rank(b)) else at.broadcast_rank(a, b)
    return at.typed(product * alpha, at.dtype(a), rank)


def _activated(g: Graph, x: Value, activation: str, parameters: Sequence[float]) -> Value:
    match activation, parameters:
        case "Relu" | "Sigmoid" | "Tanh" | "Softplus", _:
            return g.node(activation.lower(), {"x": x})[0]
        case "LeakyRelu", [alpha, *_]:
            return g.leaky_relu(x, alpha=alpha)
        case "Clip", [low, high]:
            return g.clip(x, low, high)
        case "HardSigmoid", [alpha, beta, *_]:
            return g.clip(x * alpha + beta, 0, 1)
        case "HardSwish", _:
            return x * g.clip(x / 6 + 0.5, 0, 1)
        case "Softsign", _:
            return x / (abs(x) + 1)
        case "ThresholdedRelu", [alpha, *_]:
            return g.where(x > alpha, x, 0)
        case "ScaledTanh", [alpha, beta, *_]:
            return g.tanh(x * beta) * alpha
        case "ParametricSoftplus", [alpha, beta, *_]:
            return g.softplus(x * beta) * alpha
        case "Elu", [alpha, *_]:
            return g.where(x > 0, x, (g.exp(x) - 1) * alpha)
        case "Celu", [alpha, *_]:
            return _activated(g, x / alpha, "Elu", [1]) * alpha
        case "Selu", [alpha, _, gamma]:
            return _activated(g, x, "Elu", [alpha]) * gamma
    raise Unsupported(f'the activation "{activation}"')


@converts("com.microsoft.FusedGemm")
def _fused_gemm(
    at: Site,
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str,
    activation_alpha: float = 0.01,
    activation_beta: float = 0.5,
    activation_gamma: float = 1,
    **attrs: Any,
) -> Value:
    parameters = activation_alpha, activation_beta, activation_gamma
    return _activated(at.graph, at.graph.gemm(a, b, c, **attrs), activation, parameters)


@converts("com.microsoft.FusedConv")
def _fused_conv(
    at: Site,
    x: Value,
    filters: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **placement: Any,
) -> Value:
    out = at.biased(conv(at, x, filters, bias, **placement), residual)
    return _activated(at.graph, out, activation, activation_params) if activation else out


@converts("SimplifiedLayerNormalization")
def _simplified_layer_norm(
    at: Site, x: Value, gain: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    out = at.graph.rms_norm(at.cast(x, at.dtype(gain)), gain, axes=axes_from(at, x, axis), epsilon=epsilon)
    return at.typed(out, at.dtype(gain), at.rank(x))


@converts("com.microsoft.SkipLayerNormalization")
def _skip_layer_norm(
    at: Site,
    x: Value,
    skip: Value,
    gain: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value | None]:
    total = at.biased(x, bias) + skip
    return [at.graph.layer_norm(total, gain, beta, epsilon=epsilon), None, None, total]


@converts("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    at: Site, x: Value, skip: Value, gain: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value | None]:
    total = at.biased(x, bias) + skip
    return [at.graph.rms_norm(total, gain, epsilon=epsilon), None, None, total]


def _embedded(
    at: Site,
    rows: Sequence[Value],
    gain: Value,
    bias: Value,
    mask: Value | None,
    ids: Value,
    dtype: str,
    epsilon: float,
) -> list[Value]:
    g, total = at.graph, functools.reduce(at.graph.add, rows)
    lengths = g.reduce_sum(ids * 0 if mask is None else g.cast(mask == 1, to="int32"), axes=[1], keepdims=False)
    out = g.layer_norm(total, gain, bias, epsilon=epsilon)
    return [at.typed(out, dtype, 3), at.typed(lengths, "int32", 1), at.typed(total, dtype, 3)]


@converts("com.microsoft.EmbedLayerNormalization")
def _embed_layer_norm(
    at: Site,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gain: Value,
    bias: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    lookups = _lookups(at, ids, position_ids, segment_ids)
    tables = words, positions, segments
    rows = [at.graph.gather(table, index) for table, index in zip(tables, lookups, strict=False) if table is not None]
    return _embedded(at, rows, gain, bias, mask, ids, at.dtype(words), epsilon)


@converts("com.microsoft.QEmbedLayerNormalization")
def _quantized_embed_layer_norm(
    at: Site, ids: Value, segment_ids: Value | None, *inputs: Any, epsilon: float = 1e-12
) -> list[Value]:
    """Three tables, the gain and the bias; the mask; a scale for each of those five; a zero point for each."""
    stored, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    lookups = _lookups(at, ids, None, segment_ids)
    rows = [
        at.graph.dequantize_linear(at.graph.gather(table, index), scale, zero)
        for index, table, scale, zero in zip(lookups, stored, scales, zeros, strict=False)
    ]
    gain, bias = (at.graph.dequantize_linear(stored[index], scales[index], zeros[index]) for index in (3, 4))
    return _embedded(at, rows, gain, bias, mask, ids, "float32", epsilon)


def _lookups(at: Site, ids: Value, position_ids: Value | None, segment_ids: Value | None) -> list[Value]:
    positions = at.graph.range(limit=at.size(ids, 1)) if position_ids is None else position_ids
    return [ids, positions] if segment_ids is None else [ids, positions, segment_ids]
