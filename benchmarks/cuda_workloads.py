"""What `make bench-cuda` times. Kernels get tensors that are on the device; the model is called from the host."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from opserve_engine import Engine
from opserve_engine.backends.cuda import fused_attention
from opserve_engine.backends.cuda.kernels.norm import norm

from .cuda_encoder import Encoder

Way = Callable[[], Sequence[Any]]

BFLOAT16_ERROR, FLOAT32_ERROR = 2e-2, 1e-5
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


def workloads(engine: Engine, place: torch.device, tiny: bool) -> Iterator[Workload]:
    for padded in (False, True):
        for backward in (False, True):
            yield attention(place, (2, 1, 40, 32) if tiny else (8, 16, 4096, 128), padded, backward)
    yield residual_norm(place, (8, 100) if tiny else (32768, 4096))
    encoder = Encoder(1, 32, 1, 50) if tiny else Encoder()
    for precision in ("float32", "bfloat16"):
        for shape, target in [((1, 8), 3)] if tiny else [((1, 128), 3), ((256, 128), 1.3)]:
            yield model(engine, place, encoder, shape, precision, target if precision == "float32" else None)


def _listed(shape: Sequence[int]) -> str:
    return ",".join(map(str, shape))
