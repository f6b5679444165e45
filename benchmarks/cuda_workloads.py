"""What `make bench-cuda` times. Kernels get tensors that are on the device; models are called from the host."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from opserve_engine import Engine
from opserve_engine.backends.cuda import fused_attention
from opserve_engine.backends.cuda.kernels.norm import norm
from opserve_engine.generation import Chunk, Decoder

from .cuda_decoder import Llama, steps
from .cuda_encoder import Encoder

Way = Callable[[], Sequence[Any]]

BFLOAT16_ERROR, FLOAT32_ERROR = 2e-2, 1e-5
# A decoder has five times the layers, and its peer keeps even its sums of layers in bfloat16.
DECODER_ERRORS = {"bfloat16": 0.1, "float32": 1e-4}
BACKENDS = {
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class Workload:
    name: str
    target: float | None
    ours: Way
    peers: dict[str, Way]
    expected: Sequence[Any]  # in float64, and only the `part` of each result that is checked
    part: Any
    tolerance: float  # of ‖result − expected‖ / ‖expected‖
    flops: float = 0
    nbytes: float = 0


def attention(place: torch.device, shape: tuple[int, ...], padded: bool, backward: bool) -> Workload:
    """Padded lengths are spread evenly from an eighth of the keys to all of them, and given as a bool mask."""
    batch, heads, length, depth = shape
    q, k, v, grad = (torch.randn(shape, dtype=torch.bfloat16, device=place) for _ in range(4))
    lengths = torch.linspace(length // 8 if padded else length, length, batch, device=place).long()
    mask = (torch.arange(length, device=place) < lengths[:, None])[:, None, None] if padded else None

    def ours() -> list[Tensor]:
        given, out = fused_attention.Operands(q, k, v, mask), torch.empty_like(q)
        statistics = q.new_empty(*shape[:3], 2, dtype=torch.float32) if backward else None
        fused_attention.forward(given, out, statistics)
        if statistics is None:
            return [out]
        gradients = [torch.empty_like(x) for x in (q, k, v)]
        fused_attention.backward(given, out, statistics, grad, gradients)
        return [out, *gradients]

    def pytorch(backend: SDPBackend, tensors: Sequence[Tensor], mask: Tensor | None) -> list[Tensor]:
        queries, keys, values = inputs = [x.detach().requires_grad_(backward) for x in tensors[:3]]
        with sdpa_kernel(backend):
            out = functional.scaled_dot_product_attention(queries, keys, values, mask)
            return [out.detach(), *(torch.autograd.grad(out, inputs, tensors[3]) if backward else ())]

    part = ([0, -1], slice(-1, None))
    exact = [x[part].double() for x in (q, k, v, grad)]
    expected = pytorch(SDPBackend.MATH, exact, None if mask is None else mask[part])
    name = f"attention {_listed(shape)}, {'padded' if padded else 'dense'}, forward{' and backward' * backward}"
    peers: dict[str, Way] = {peer: partial(pytorch, which, (q, k, v, grad), mask) for peer, which in BACKENDS.items()}
    flops = (14 if backward else 4) * heads * length * depth * int(lengths.sum())
    return Workload(name, 1.5 if padded else 1, ours, peers, expected, part, BFLOAT16_ERROR, flops)


def residual_norm(place: torch.device, shape: tuple[int, int]) -> Workload:
    x, residual, gain, bias = (
        torch.randn(size, dtype=torch.bfloat16, device=place) for size in (shape, shape, shape[1:], shape[1:])
    )
    part = slice(None, None, 61)
    expected = functional.layer_norm(x[part].double() + residual[part], shape[1:], gain.double(), bias.double())
    return Workload(
        f"residual + layer norm {_listed(shape)}",
        1.3,
        lambda: [norm(x, residual, gain, bias, 1e-5, centered=True)],
        {"PyTorch": lambda: [functional.layer_norm(x + residual, shape[1:], gain, bias)]},
        [expected],
        part,
        BFLOAT16_ERROR,
        nbytes=3 * x.nbytes,
    )


def model(
    engine: Engine, place: torch.device, encoder: Encoder, shape: tuple[int, int], precision: str, target: float | None
) -> Workload:
    compiled, inputs = engine.compile(encoder.graph(), precision=precision), encoder.tokens([shape[1]] * shape[0])
    eager, rounded, part = encoder.in_pytorch(place, torch.float32), precision == "bfloat16", [0, -1]

    def pytorch() -> list[Any]:
        with torch.autocast(place.type, torch.bfloat16, enabled=rounded):
            return [eager(inputs)]

    return Workload(
        f"MiniLM's shape {_listed(shape)}, {precision}",
        target,
        lambda: [engine.run(compiled, inputs)["hidden"]],
        {"eager": pytorch},
        [encoder.in_pytorch(place, torch.float64)({name: x[part] for name, x in inputs.items()})],
        part,
        BFLOAT16_ERROR if rounded else FLOAT32_ERROR,
    )


def embedding(
    engine: Engine, place: torch.device, encoder: Encoder, texts: int, longest: int, precision: str
) -> Workload:
    """Lengths are spread evenly from a 16th of the longest. One peer sorts them into batches of 32, as
    sentence-transformers does."""
    lengths = np.random.default_rng(0).permutation(np.linspace(longest // 16, longest, texts).astype(int))
    inputs, part = encoder.tokens(lengths.tolist()), [0, -1]
    compiled = engine.compile(encoder.graph(pooled=True), precision=precision, padding_mask="mask")
    eager, rounded = encoder.in_pytorch(place, torch.float32, pooled=True), precision == "bfloat16"

    def pytorch(batch: int) -> list[Any]:
        found = np.empty((texts, encoder.width), np.float32)
        with torch.autocast(place.type, torch.bfloat16, enabled=rounded):
            for rows in np.split(lengths.argsort(), range(batch, texts, batch)):
                found[rows] = eager({name: x[rows, : lengths[rows].max()] for name, x in inputs.items()})
        return [found]

    return Workload(
        f"embedding {texts} texts of up to {longest} tokens, {precision}",
        None,
        lambda: [engine.run(compiled, inputs)["embedding"]],
        {"one batch": partial(pytorch, texts), "sorted batches": partial(pytorch, 32)},
        [encoder.in_pytorch(place, torch.float64, pooled=True)({name: x[part] for name, x in inputs.items()})],
        part,
        BFLOAT16_ERROR if rounded else FLOAT32_ERROR,
    )


def generation(
    engine: Engine, place: torch.device, llama: Llama, streams: int, prompt: int, new: int, precision: str
) -> Workload:
    """Both sides are fed the same random tokens in place of those that they would sample, so they do the same work."""
    tokens, part = np.random.default_rng(0).integers(llama.words, size=(streams, prompt + new)), [0, -1]
    decoder = Decoder(engine.compile(llama.graph(), precision=precision))
    pages = -(-(prompt + new) // decoder.page_tokens)
    cache, tables = decoder.cache(streams * pages), np.arange(streams * pages).reshape(streams, pages).tolist()
    texts, eager = tokens.tolist(), llama.in_pytorch(place, getattr(torch, precision))

    def ours() -> list[Any]:
        for at in steps(prompt, prompt + new):
            logits = decoder.step(
                cache, [Chunk(x[at], at.start, table) for x, table in zip(texts, tables, strict=True)]
            )
        return [logits]

    return Workload(
        f"generation of {streams} × {new} tokens after {prompt}, {precision}",
        None,
        ours,
        {"eager": lambda: [eager(tokens, prompt)]},
        [llama.in_pytorch(place, torch.float64)(tokens[part], prompt + new)],
        part,
        DECODER_ERRORS[precision],
    )


def workloads(engine: Engine, place: torch.device, tiny: bool) -> Iterator[Workload]:
    for padded in (False, True):
        for backward in (False, True):
            yield attention(place, (2, 1, 40, 32) if tiny else (8, 16, 4096, 128), padded, backward)
    yield residual_norm(place, (8, 100) if tiny else (32768, 4096))
    encoder = Encoder(1, 32, 1, 50) if tiny else Encoder()
    for precision in ("float32", "bfloat16"):
        for shape, target in [((1, 8), 3)] if tiny else [((1, 128), 3), ((256, 128), 1.3)]:
            yield model(engine, place, encoder, shape, precision, target if precision == "float32" else None)
        yield embedding(engine, place, encoder, *((3, 16) if tiny else (256, 256)), precision)
    llama = Llama(1, 3, 1, 16, 50) if tiny else Llama()
    for precision in ("float32", "bfloat16"):
        for sizes in [(1, 5, 2)] if tiny else [(1, 128, 64), (32, 128, 64)]:
            yield generation(engine, place, llama, *sizes, precision)


def _listed(shape: Sequence[int]) -> str:
    return ",".join(map(str, shape))
