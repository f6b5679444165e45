"""ONNX Runtime's MatMulNBits, whose weights are never rounded a second time."""

import numpy as np

from .._graph import Graph, Value
from .converter import Site, converts
from .tensors import Unsupported, refuse_any

# The accuracy level at which ONNX Runtime too rounds activations to int8. With 2 bits it may not.
_INT8 = 4


@converts("com.microsoft.MatMulNBits")
def _matmul_n_bits(
    at: Site,
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    k: int,
    n: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    g = at.graph
    refuse_any(weight_prepacked=weight_prepacked)
    if groups is not None or bits not in (2, 4, 8) or (zero_points is not None and at.dtype(zero_points) != "uint8"):
        raise Unsupported("other than 2, 4 or 8 bits in consecutive blocks with integer zero points")
    if min(k, n) < 1 or block_size < 16 or block_size & block_size - 1:
        raise ValueError("K and N must be positive, and block_size a power of 2 from 16 on")
    blocks = -(-k // block_size)
    codes = g.reshape(b, [n, blocks * block_size * bits // 8])
    if zero_points is None:
        zeros = g.expand(np.uint8(1 << bits - 1), [n, blocks])
    else:
        zeros = _unpacked(g, zero_points, bits, n)[:, :blocks]

    if scales in at.constants and k % 16 == 0:
        rows = _in_blocks(at, codes, scales, zeros, k, n, block_size, bits, exact=accuracy_level != _INT8 or bits == 2)
    else:  # not by `dequantize_linear`, whose weights a product would round again
        steps = g.cast(g.reshape(_unpacked(g, codes, bits, n), [n, blocks, block_size]), to="float32")
        steps = steps - g.cast(g.reshape(zeros, [n, blocks, 1]), to="float32")
        rows = g.reshape(steps * g.reshape(at.cast(scales, "float32"), [n, blocks, 1]), [n, -1])[:, :k]
    out = at.biased(
        g.matmul(at.cast(a, "float32"), rows, transpose_b=True), None if bias is None else at.cast(bias, "float32")
    )
    return at.typed(out if at.dtype(a) == "float32" else g.cast(out, to=at.dtype(a)), at.dtype(a), at.rank(a))


def _unpacked(g: Graph, packed: Value, bits: int, rows: int) -> Value:
    """A byte for each number, from bytes that hold their first number in their lowest bits."""
    packed = g.reshape(packed, [rows, -1, 1])
    parts = [g.mod(packed / (1 << shift), 1 << bits) for shift in range(0, 8, bits)] if bits < 8 else [packed]
    return g.reshape(g.concat(parts, axis=2), [rows, -1])


def _in_blocks(
    at: Site, codes: Value, scales: Value, zeros: Value, k: int, n: int, block_size: int, bits: int, exact: bool
) -> Value:
    """The weights by `dequantize_blocks`, in the largest of its blocks that divides the file's."""
    g = at.graph
    if bits == 2:
        pairs = g.reshape(_unpacked(g, codes, bits, n), [n, -1, 2])
        codes, bits = pairs[:, :, 0] + pairs[:, :, 1] * 16, 4
    values = next(size for size in (128, 32, 16) if not (block_size % size or k % size or (size, bits) == (128, 8)))
    scale_bytes = 2 if at.dtype(scales) == "float16" and bits == 4 and values < 128 else 4
    owners = np.arange(k // values) * values // block_size
    # No op reads a float's bytes, so these take the place of the file's scales.
    own_scales = at.constants[scales].reshape(n, -(-k // block_size)).take(owners, 1).astype(f"<f{scale_bytes}")
    at.superseded.add(scales)
    parts = [g.identity(own_scales.view(np.uint8)), g.gather(zeros, owners, axis=1), codes[:, : k * bits // 8]]
    stored = g.reshape(g.concat([g.reshape(part, [n, len(owners), -1]) for part in parts], axis=2), [n, -1])
    attrs = {"format": f"u{bits}_{values}_f{8 * scale_bytes}", "exact": exact}
    return g.node("dequantize_blocks", {"x": stored}, attrs)[0]
