"""Runs each kind of kernel on a small input, and compares it with plain PyTorch in float64 on the host.

A driver, a GPU or a release of Triton that the backend has not met then stops the start, and gives no caller a wrong
result. A check takes a function that draws a tensor, and yields pairs: what the device found, and what is right.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.cache_layout import PAGE_TOKENS
from . import fused_attention, paged_attention, recurrent
from .device import Device
from .kernels.activation import activate
from .kernels.norm import norm
from .kernels.rotary import rotate
from .products import multiply

Draw: TypeAlias = Callable[..., Tensor]
Pairs: TypeAlias = Iterator[tuple[Tensor, Tensor]]

# Of the largest right value. That of float32 is too tight for TF32, which no kernel may use.
TOLERANCES = {torch.float32: 5e-5, torch.bfloat16: 3e-2}
_DEPTH = 64  # the commonest head size, so that the compiled kernels serve traffic too
_STATE_DEPTH = 128


def _exact(x: Tensor) -> Tensor:
    return x.to("cpu", torch.float64)


def _activation(draw: Draw) -> Pairs:
    x, gate = draw(3, 80), draw(3, 80)
    yield activate("gelu", x), functional.gelu(_exact(x))
    yield activate("gelu_tanh", x), functional.gelu(_exact(x), approximate="tanh")
    yield activate("swish", x, gate), functional.silu(_exact(x)) * _exact(gate)


def _norm(draw: Draw) -> Pairs:
    x, residual, gain, bias = draw(5, 384), draw(5, 384), draw(384), draw(384)
    layer_norm = functional.layer_norm(_exact(x) + _exact(residual), [384], _exact(gain), _exact(bias), 1e-5)
    yield norm(x, residual, gain, bias, 1e-5, centered=True), layer_norm
    yield norm(x, None, gain, None, 1e-5, centered=False), functional.rms_norm(_exact(x), [384], _exact(gain), 1e-5)


def _rotary_embedding(draw: Draw) -> Pairs:
    operands = [draw(1, 5, 2, _DEPTH // 2) for _ in range(4)]
    x, y, cos, sin = map(_exact, operands)
    yield rotate(*operands), torch.cat([cos * x - sin * y, sin * x + cos * y], 3)


def _product(draw: Draw) -> Pairs:
    a, b, bias = draw(24, 256), draw(256, 40), draw(40)
    yield multiply(a, b, bias.float(), torch.float32), _exact(a) @ _exact(b) + _exact(bias)


def _attention(draw: Draw, backward: bool = False) -> Pairs:
    """It has more than one block of keys, and two query heads for its key head."""
    q, grad, k, v = (draw(1, heads, 80, _DEPTH) for heads in (2, 2, 1, 1))
    for causal in (True,) if backward else (False, True):
        exact = [_exact(x).requires_grad_() for x in (q, k, v)]
        right = functional.scaled_dot_product_attention(exact[0], exact[1], exact[2], is_causal=causal, enable_gqa=True)
        given = fused_attention.Operands(q, k, v, right=0 if causal else -1)
        out, statistics = torch.empty_like(q), q.new_empty(*q.shape[:3], 2, dtype=torch.float32)
        fused_attention.forward(given, out, statistics if backward else None)
        yield out, right
        if backward:
            gradients = [torch.empty_like(x) for x in (q, k, v)]
            fused_attention.backward(given, out, statistics, grad, gradients)
            yield from zip(gradients, torch.autograd.grad(right, exact, _exact(grad)), strict=True)


def _paged_attention(draw: Draw) -> Pairs:
    """A prompt, and then one token, whose block table is long enough for its keys to be shared out."""
    q, k, v = (draw(41, heads, _DEPTH) for heads in (2, 1, 1))
    right = functional.scaled_dot_product_attention(
        _exact(q).transpose(0, 1), _exact(k).transpose(0, 1), _exact(v).transpose(0, 1), is_causal=True, enable_gqa=True
    ).transpose(0, 1)
    table = torch.arange(2 * paged_attention.SHORTEST_PART // PAGE_TOKENS, device=q.device).flip(0)
    held_as = torch.float32 if q.dtype == torch.float32 else torch.float16
    held = q.new_zeros(len(table), PAGE_TOKENS * 2 * _DEPTH, dtype=held_as)
    for start, end, pages in (0, 40, table[:3]), (40, 41, table):
        out, chunks = torch.zeros_like(q[start:end]), torch.tensor([[0, end - start, start, 0]], device=q.device)
        step_q, step_k, step_v = (x[start:end].float() for x in (q, k, v))
        paged_attention.append(step_k, step_v, held, chunks, pages)
        paged_attention.attend(out, step_q, held, chunks, pages, key_heads=1)
        yield out, right[start:end]
    # As a source, the same keys give each query what they gave the last.
    out, whole = torch.zeros_like(q[-1:]), torch.tensor([[0, len(k), 0, 0]], device=q.device)
    held, page = held.view(2, -1), table.new_ones(1)
    paged_attention.append(k.float(), v.float(), held, whole, page, source=len(k))
    paged_attention.attend(out, q[-1:].float(), held, whole.clamp(max=1), page, key_heads=1, source=len(k))
    yield out, right[-1:]


def _in_two_steps(run: Callable[..., None], like: Tensor, inputs: list[Tensor]) -> Iterator[Tensor]:
    """A recurrent kernel's result for a whole sequence, and for a prompt and the token that goes on from its pages."""
    length, whole, paged = len(like), torch.zeros_like(like), torch.zeros_like(like)
    run(whole, [x[None] for x in inputs], None)
    yield whole
    table = torch.arange(2, device=like.device)
    caches = [(cache, cache.stride(0), table) for cache in like.new_zeros(2, 2, 2 * _STATE_DEPTH**2)]
    for start, end in (0, length - 1), (length - 1, length):
        chunks = torch.tensor([[0, end - start, start, 0]], device=like.device)
        run(paged[start:end], [x[start:end] for x in inputs], (chunks, *caches))
    yield paged


def _causal_conv(draw: Draw) -> Pairs:
    x, taps = draw(PAGE_TOKENS + 2, _DEPTH), draw(5, _DEPTH)
    sums = functional.conv1d(_exact(x).T, _exact(taps[:4]).T[:, None], _exact(taps[4]), padding=3, groups=_DEPTH)
    for found in _in_two_steps(lambda out, own, paging: recurrent.convolve(out, own[0], taps, True, paging), x, [x]):
        yield found, functional.silu(sums.T[: len(x)])


def _delta_rule(draw: Draw) -> Pairs:
    q, k, v = (draw(PAGE_TOKENS + 2, 1, _STATE_DEPTH) / _STATE_DEPTH**0.5 for _ in range(3))
    decay, beta = (draw(len(q), 1).sigmoid() for _ in range(2))
    inputs, rows = [q, k, v, -decay, beta, beta], []
    state = torch.zeros(_STATE_DEPTH, _STATE_DEPTH, dtype=torch.float64)
    for query, key, value, logarithm, rate in zip(*(_exact(x)[:, 0] for x in inputs[:5]), strict=True):
        state *= logarithm.exp()
        state += rate * torch.outer(key, value - key @ state)
        rows.append(query @ state)
    for found in _in_two_steps(
        lambda out, own, paging: recurrent.scan([out, None, None], own, None, paging), v, inputs
    ):
        yield found[:, 0], torch.stack(rows)


def _replay(device: Device, draw: Draw) -> Pairs:
    """A replay must read its inputs anew, both in cuBLAS and in Triton."""
    x, w = draw(8, 64), draw(64, 64) / 8
    replay = device.record(lambda: [activate("gelu", multiply(x, w, None, x.dtype))])
    x.copy_(draw(8, 64))
    yield replay()[0], functional.gelu(_exact(x) @ _exact(w))


_GIVEN_NO_HALVES = _rotary_embedding, _causal_conv, _delta_rule  # their ops widen halves first


@cache
def check(device: Device) -> None:
    """Raises an error that names the first kernel to fail."""
    checks: dict[str, Callable[[Draw], Pairs]] = {
        "activation": _activation,
        "norm": _norm,
        "rotary embedding": _rotary_embedding,
        "product": _product,
        "attention": _attention,
        "attention's gradient": partial(_attention, backward=True),
        "paged attention": _paged_attention,
        "causal convolution": _causal_conv,
        "the delta rule": _delta_rule,
        "CUDA graph": partial(_replay, device),
    }
    with device.selected(), device.computing(), torch.enable_grad():
        for name, pairs in checks.items():
            for dtype in [torch.float32] if pairs in _GIVEN_NO_HALVES else TOLERANCES:
                tolerance = TOLERANCES[dtype]
                kernel = f"the kernel for {name} in {str(dtype).removeprefix('torch.')}"
                try:
                    errors = [_error(*pair) for pair in pairs(_drawing(device, dtype))]
                except Exception as error:
                    raise RuntimeError(f"{kernel} does not run: {error}") from error
                if wrong := [error for error in errors if not error <= tolerance]:
                    raise RuntimeError(f"{kernel} differs from PyTorch by {wrong[0]:.2g}, and {tolerance:g} is allowed")


def _drawing(device: Device, dtype: torch.dtype) -> Draw:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(device.place, dtype)


def _error(found: Tensor, right: Tensor) -> float:
    return float(((_exact(found) - right.detach()).abs().max() / right.detach().abs().max()).item())
