"""Compiles the kernels for a GPU that need not be there, through their own launchers, and prints a JSON line for each.

python tests/cuda/compile_kernels.py 90 bfloat16:128:causal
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

from opserve_engine.backends.cuda import fused_attention
from opserve_engine.backends.cuda.kernels.gelu import gelu
from opserve_engine.backends.cuda.kernels.norm import norm


def report(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    instructions = set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|fma\.rn\.f32|tf32)", kernel.asm["ptx"]))
    line = {"kernel": kernel.name, "shared": kernel.metadata.shared, "registers": registers, "spilled": stack}
    print(json.dumps(line | {"instructions": sorted(instructions)}), flush=True)


def compile_instead_of_launching(capability):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    run = triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, warmup, **options: report(run(self, *args, warmup=True, **options))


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


def launch_rows(dtype, width):
    x, row = torch.empty(64, width, dtype=dtype), torch.empty(width, dtype=dtype)
    norm(x, x, row, row, 1e-5, centered=True)
    norm(x, None, None, None, 0.0, centered=False)
    gelu(x)


if __name__ == "__main__":
    compile_instead_of_launching(int(sys.argv[1]))
    for dtype, size, kind in (word.split(":") for word in sys.argv[2:]):
        arguments = getattr(torch, dtype), int(size)
        launch_rows(*arguments) if kind == "rows" else launch_attention(*arguments, kind)
