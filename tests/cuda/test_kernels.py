"""The Triton kernels at the edges of their own tiles, and as compiled for real GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from opserve_engine.backends.cuda import plain_attention
from tests.engine.checks import assert_close
from tests.engine.graphs import Builder, normal

from .watch import watched

J = np.arange(300)
ATTENTIONS = {
    "dense": ("bfloat16", 128, {}),
    "causal": ("float16", 64, {"causal": True}),
    "window": ("bfloat16", 20, {"window": [230, 40], "softcap": 3}),
    "lengths": ("bfloat16", 16, {"key_lengths": np.array([283]), "causal": True, "align": "bottom_right"}),
    "long lengths": ("float16", 16, {"key_lengths": np.array([2**40]), "window": [2**40, 0], "align": "bottom_right"}),
    "padded on both sides": ("bfloat16", 16, {"mask": (J > 70) & (J < 290)}),
    "holes": ("float16", 16, {"key_mask": (J % 7 > 0)[None], "mask": np.stack([J > 9, J < 99])[:, None]}),
    "key bias": ("float32", 8, {"bias": np.where(J % 9, normal(300), -np.inf), "window": [30, 9]}),
    "pair bias": ("bfloat16", 200, {"bias": normal(140, 300), "causal": True}),
}


def attention_with_gradients(engine, arrays, dtype, arguments):
    g = Builder()
    q, k, v = (g.input(name, arrays[name].astype(dtype)) for name in "qkv")
    masks = {
        name: g.input(name, x.astype(dtype) if name == "bias" else x) for name, x in arrays.items() if len(name) > 1
    }
    out = g.attention(q, k, v, **masks, **arguments)
    seed = normal(*arrays["q"].shape, dtype=arrays["q"].dtype).astype(dtype)
    result = engine.run(g.graph(out), g.feeds, grad={"of": out, "wrt": [q, k, v], "seed": seed})
    return [result[out], *result.grads.values()]


def compare_attention(engine, cpu, dtype, depth, arguments):
    arrays = {name: normal(1, 1, 300, depth, dtype=dtype, seed=seed) for seed, name in enumerate("kv")}
    arrays |= {"q": normal(1, 2, 140, depth, dtype=dtype)}
    arrays |= {name: x.astype(dtype) if name == "bias" else x for name, x in arguments.items() if hasattr(x, "shape")}
    attrs = {name: x for name, x in arguments.items() if name not in arrays}
    expected = attention_with_gradients(cpu, arrays, "float64", attrs)
    for actual, exact in zip(attention_with_gradients(engine, arrays, dtype, attrs), expected, strict=True):
        assert_close(actual, exact, dtype, roundings=2)


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_over_several_tiles(engine, cpu, monkeypatch, name):
    monkeypatch.delattr(plain_attention, "_strips")
    compare_attention(engine, cpu, *ATTENTIONS[name])


@pytest.mark.parametrize("name", ATTENTIONS)
def test_plain_attention_over_several_strips(engine, cpu, monkeypatch, name):
    monkeypatch.setattr(plain_attention, "STRIP_SCORES", 2 * 300 * 139)
    compare_attention(engine, cpu, "float64", *ATTENTIONS[name][1:])


@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "float64"])
def test_an_infinite_value_reaches_only_the_queries_that_see_it(engine, cpu, dtype):
    inputs = {name: normal(1, 1, 150, 4, dtype=dtype, seed=seed) for seed, name in enumerate("qkv")}
    inputs["v"][0, 0, 70, :3], inputs["v"][0, 0, 100, 0] = [np.inf, -np.inf, np.nan], -np.inf
    actual, expected = (each.run_op("attention", inputs, {"causal": True})["out"] for each in (engine, cpu))
    assert_close(actual, expected, roundings=2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("shape", [(70, 65), (3, 16384), (2, 16385)])
def test_residual_and_norm_are_one_step(engine, cpu, dtype, shape):
    g = Builder()
    total = g.add(g.input("x", normal(*shape, dtype=dtype)), g.input("r", normal(*shape, dtype=dtype, seed=1)))
    y = g.layer_norm(total, normal(shape[1], dtype=dtype), normal(shape[1], dtype=dtype, seed=1))
    call = engine.bind(g.graph(y), g.feeds)
    assert [step["op"] for step in call.explain()["steps"]] == ["add+layer_norm"]
    assert_close(call.run()[y], cpu.run(g.graph(y), g.feeds)[y], roundings=2)


@pytest.mark.parametrize(("name", "attrs"), [("swish", {}), ("gelu", {}), ("gelu", {"approximate": "tanh"})])
def test_an_activation_and_its_gate_are_one_step(engine, cpu, name, attrs):
    g, x = Builder(), 4 * normal(3, 1500)
    x[0, :4] = np.inf, -np.inf, np.nan, -200
    y = g.mul(g.transpose(g.input("gate", normal(1500, 3, seed=1))), getattr(g, name)(g.input("x", x), **attrs))
    call = engine.bind(g.graph(y), g.feeds)
    [step] = call.explain()["steps"]
    assert step["op"].endswith("+mul")
    assert_close(watched(call)[y], cpu.run(g.graph(y), g.feeds)[y])


@pytest.mark.parametrize("shape", [(2, 3, 40, 24), (2, 40, 3 * 24)])
def test_a_rotation_is_one_step(engine, cpu, shape):
    g = Builder()
    cos, sin = (g.input(name, normal(2, 40, 12, seed=seed)) for seed, name in enumerate(["cos", "sin"]))
    y = g.rotary_embedding(g.input("x", normal(*shape)), cos, sin, num_heads=3)
    call = engine.bind(g.graph(y), g.feeds)
    assert [step["op"] for step in call.explain()["steps"]] == ["rotary"]
    assert_close(watched(call)[y], cpu.run(g.graph(y), g.feeds)[y])


def test_norms_and_activations_round_for_the_product_that_follows(engine, cpu):
    g = Builder()
    y = g.matmul(g.gelu(g.matmul(g.rms_norm(g.input("x", normal(5, 40))), normal(40, 40) / 6)), normal(40, 8) / 6)
    call = engine.bind(engine.compile(g.graph(y), precision="bfloat16"), g.feeds)
    assert [step["op"] for step in call.explain()["steps"]] == ["rms_norm", "matmul", "gelu", "matmul"]
    np.testing.assert_allclose(call.run()[y], cpu.run(g.graph(y), g.feeds)[y], atol=0.02)


def test_constants_are_folded_before_anything_is_fused(engine, cpu):
    g = Builder()
    y = g.matmul(g.input("x", normal(2, 20)), g.add(g.matmul(normal(20, 30), normal(30, 20)), normal(20)))
    assert_close(engine.run(engine.compile(g.graph(y)), g.feeds)[y], cpu.run(g.graph(y), g.feeds)[y])


# Shared memory for a program. sm_80 has more, but its code is that of sm_86 and sm_89, which have this.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10, 100: 227 << 10}
TENSOR_CORES = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
KERNELS = {"_norm", "_activate", "_rotate", "attention", "query_gradient", "key_gradients"}
KERNELS |= {"append_to_cache", "paged_attention", "join_parts", "causal_conv", "delta_rule"}
COMPILED = [
    "rows:bfloat16:4096",
    "attention:bfloat16:128:padded",
    "segments:float32:64:relative",
    "paged:bfloat16:128:decode",
    "paged:float32:64:prefill",
    "paged:float32:512:prefill",
    "paged:float32:64:source",
    "recurrent:float32:128:paged",
    "recurrent:float64:128:whole",
]
if "FULL_TABLE" in os.environ:
    COMPILED += ["rows:float32:16384", "rows:float16:3", "paged:float32:64:one key head"]
    COMPILED += ["attention:bfloat16:128:dense", "attention:float16:64:nd4j", "attention:bfloat16:128:one"]
    kinds = {"attention": ("causal", "everything"), "segments": ("plain",), "paged": ("decode", "prefill")}
    COMPILED += [
        f"{launcher}:{dtype}:{depth}:{kind}"
        for dtype in ("float16", "float32")
        for depth in (64, 128, 256)
        for launcher in kinds
        for kind in kinds[launcher]
    ]


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_kernels_compile_ahead_of_time(capability):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), str(capability), *COMPILED]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in kernels} == KERNELS
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability] and "tf32" not in kernel["instructions"], kernel
        if kernel["for"] == "attention:bfloat16:128:padded":
            assert TENSOR_CORES[capability] in kernel["instructions"], kernel
