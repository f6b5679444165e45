"""Compiles the kernels for a GPU that need not be there, through their own launchers, and prints a JSON line for each.

python tests/cuda/compile_kernels.py 90 attention:bfloat16:128:causal paged:float32:64:decode
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from opserve_engine.backends.cuda import fused_attention, paged_attention, recurrent
from opserve_engine.backends.cuda.kernels.activation import NAMES, activate
from opserve_engine.backends.cuda.kernels.norm import norm
from opserve_engine.backends.cuda.kernels.rotary import rotate


def report(kernel, purpose):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    instructions = set(
        re.findall(r"\b(?:tcgen05\.mma|wgmma\.mma_async|mma\.sync|fma\.rn\.f32|tf32)", kernel.asm["ptx"])
    )
    line = {"kernel": kernel.name, "shared": kernel.metadata.shared, "registers": registers, "spilled": stack}
    print(json.dumps(line | {"for": purpose, "instructions": sorted(instructions)}), flush=True)


def compile_instead_of_launching(capability):
    """Gives a list, to which each launch adds its kernel."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    run, kernels = triton.JITFunction.run, []
    triton.JITFunction.run = lambda self, *args, warmup, **options: kernels.append(
        run(self, *args, warmup=True, **options)
    )
    return kernels


def launch_attention(dtype, depth, kind):
    q, keep = torch.empty(2, 4, 256, depth, dtype=dtype), torch.empty(2, 1, 256, 256, dtype=torch.bool)
    options = {
        "dense": {},
        "causal": {"right": 0},
        "padded": {"key_mask": keep[:, :, :1]},
        "biased": {"bias": torch.empty(2, 1, 1, 256, dtype=dtype)},
        "everything": {
            "mask": keep,
            "key_mask": keep[:, :, :1],
            "key_lengths": torch.empty(2, dtype=torch.int64),
            "bias": torch.empty(2, 4, 256, 256, dtype=dtype),
            "softcap": 2.0,
            "left": 9,
            "bottom_right": True,
        },
    }.get(kind, {})
    k = q.mT.contiguous().mT if kind == "nd4j" else q
    q = q[:, :, :1] if kind == "one" else k
    given, statistics = fused_attention.Operands(q, k, k, **options), torch.empty(*q.shape[:3], 2)
    fused_attention.forward(given, q, statistics)
    fused_attention.backward(given, q, statistics, q, [q, k, k])


def launch_segments(dtype, depth, kind):
    q = torch.empty(1, 512, 4, depth, dtype=dtype).transpose(1, 2)
    options = {"key_mask": torch.empty(1, 1, 1, 512, dtype=torch.bool)}
    options |= {"bias": torch.empty(1, 4, 256, 256, dtype=dtype), "left": 9, "right": 9} if kind == "relative" else {}
    segments = torch.empty(3, 2, dtype=torch.int64)
    fused_attention.forward(fused_attention.Operands(q, q, q, segments=segments, longest=256, **options), q, None)


def launch_paged(dtype, depth, kind):
    """A decode step shares out its keys. Its cache is float32, and a prefill's float16."""
    is_decode = kind == "decode"
    q, k = (
        torch.empty(1 if is_decode else 4096, heads, depth)
        for heads in ((71, 1) if kind == "one key head" else (12, 4))
    )
    cache = torch.empty(8, 16 * 4 * 2 * depth, dtype=torch.float32 if is_decode else torch.float16)
    chunks, pages = torch.empty(1, 4, dtype=torch.int64), torch.empty(256, dtype=torch.int64)
    source = 1500 if kind == "source" else 0
    paged_attention.append(k, k, cache, chunks, pages, source)
    softcap = 0 if is_decode else 30
    paged_attention.attend(q, q.to(dtype), cache, chunks, pages, k.shape[1], softcap=softcap, source=source)


def launch_recurrent(dtype, depth, kind):
    x, state = torch.empty(1, 64, 16, depth, dtype=dtype), torch.empty(1, 16, depth, depth, dtype=dtype)
    cache = torch.empty(2, 4096), 4096, torch.empty(4, dtype=torch.int64)
    paging = (torch.empty(1, 4, dtype=torch.int64), cache, cache) if kind == "paged" else None
    x, state = (x[0], None) if paging else (x, state)
    recurrent.convolve(x.flatten(-2), x.flatten(-2), torch.empty(5, 16 * depth, dtype=dtype), True, paging)
    recurrent.scan([x, None if paging else x, state], [x] * 3 + [x[..., 0]] * 3, state, paging)


def launch_rows(dtype, width):
    x, row = torch.empty(64, width, dtype=dtype), torch.empty(width, dtype=dtype)
    norm(x, x, row, row, 1e-5, centered=True)
    norm(x, None, None, None, 0.0, centered=False)
    for name in NAMES:
        activate(name, x, x if name == "swish" else None)
    rotate(*[torch.empty(1, 4, 64, 32)] * 4)


if __name__ == "__main__":
    kernels = compile_instead_of_launching(int(sys.argv[1]))
    launchers = {"attention": launch_attention, "segments": launch_segments, "paged": launch_paged, "rows": launch_rows}
    launchers["recurrent"] = launch_recurrent
    for word in sys.argv[2:]:
        launcher, dtype, size, *kind = word.split(":")
        launchers[launcher](getattr(torch, dtype), int(size), *kind)
        while kernels:
            report(kernels.pop(0), word)
