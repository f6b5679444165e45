"""Devices, memory, recorded graphs and stopping."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch

from opserve_engine import Cancel, Cancelled, Context, Engine, Invalid, Spec, TooLarge
from opserve_engine.backends.cuda import (
    attention,
    device,
    fused_attention,
    pacing,
    plain_attention,
    plan,
    products,
    self_check,
)
from opserve_engine.backends.cuda.memory import Memory
from tests.engine.checks import assert_close, assert_same_bits
from tests.engine.graphs import Builder, normal
from tests.engine.table.case import DTYPES, INTEGERS

from .watch import watched

pytestmark = pytest.mark.usefixtures("memory")


def lookup(seed=0, rows=9):
    """A graph of enough steps to be recorded."""
    g = Builder()
    x = g.gather(normal(rows, 16, seed=seed), g.input("ids", np.array([1, 2, 3]), ["n"]))
    g.y = g.softmax(g.mul(g.tanh(g.matmul(x, normal(16, 8, seed=seed))), g.cast(g.size(x), to="float32")))
    return g.graph(g.y), g.y


def python(code, **env):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OPSERVE_CUDA", "TRITON_INTERP"))}
    return subprocess.run([sys.executable, "-c", code], env=kept | env, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["cuda:99", "cuda:", "cuda:-1", "gpu", ""])
def test_an_absent_device_is_an_error(name):
    with pytest.raises(Invalid, match=f'there is no device "{name}"'):
        Engine(name)


def test_no_gpu_is_never_a_run_on_the_cpu():
    done = python("from opserve_engine import Engine; Engine('cuda')", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    assert 'Invalid: there is no device "cuda": PyTorch' in done.stderr


def test_only_a_gpu_needs_pytorch():
    code = """
import sys
import opserve_service.cli, opserve_service.service
from opserve_engine import Engine
Engine().run_op("neg", {"x": 1})
assert not {"torch", "triton"} & sys.modules.keys()
sys.modules["torch"] = None
Engine("cuda")
"""
    assert "torch is not installed. Install opserve[cuda]" in python(code).stderr


@pytest.mark.parametrize(
    "error", [AssertionError("libcuda.so cannot found!"), ImportError("failed to map segment from shared object")]
)
def test_whatever_keeps_triton_from_working_is_an_error_at_the_start(gpu, monkeypatch, error):
    def fail(*given):
        raise error

    monkeypatch.setattr(self_check, "activate", fail)
    monkeypatch.setattr(device, "open_device", lambda index, settings: type(gpu)(gpu.place, settings))
    with pytest.raises(Invalid, match=f'the device "cuda" cannot be used: .* does not run: {error}'):
        Engine("cuda")


def test_the_image_looks_for_the_driver_where_gke_mounts_it():
    [stage] = re.findall(r"AS cuda\n(.*?)\nFROM", Path(__file__).parents[2].joinpath("Dockerfile").read_text(), re.S)
    assert re.search(r"^ENV .*LD_LIBRARY_PATH=/usr/local/nvidia/lib64\b", stage, re.M)


def test_every_thread_selects_the_device_before_it_uses_a_stream(engine, gpu, monkeypatch):
    inside, streams, selected, stream = threading.local(), [], gpu.selected, gpu.runtime.stream

    @contextmanager
    def selecting():
        with selected():
            inside.is_selected = True
            yield
            inside.is_selected = False

    def use():
        compiled = engine.compile(lookup()[0])
        for _ in range(3):
            engine.run(compiled, {"ids": [1]})
        engine._backend.state(2, 8).copy(0, 1)

    monkeypatch.setattr(gpu, "selected", selecting)
    monkeypatch.setattr(gpu.runtime, "stream", lambda x: streams.append(vars(inside).get("is_selected")) or stream(x))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(use).result()
    assert set(streams) == {True}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
def test_the_second_gpu_makes_no_context_on_the_first():
    code = """
import torch
from opserve_engine import Engine
Engine("cuda:1").run_op("matmul", {"a": [[1.0]], "b": [[2.0]]})
print([torch._C._cuda_hasPrimaryContext(index) for index in range(2)])
"""
    assert python(code).stdout == "[False, True]\n"


def test_a_bad_setting_is_named(monkeypatch):
    monkeypatch.setenv("OPSERVE_CUDA_MEMORY_BYTES", "lots")
    with pytest.raises(Invalid, match="OPSERVE_CUDA_MEMORY_BYTES cannot be 'lots'"):
        Engine("cuda")


ODD = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 2.0**63, -(2.0**63), 1e30, -1e30, 300.7, -129.5, 3e9]


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        *(("cast", {"x": np.array(ODD, "float32")}, {"to": to}) for to in INTEGERS),
        *(("top_k", {"x": np.array(ODD[::-1] * 400)}, {"k": 2000, "largest": largest}) for largest in (True, False)),
        *(("reduce_min", {"x": np.zeros((2, 0), dtype)}, {"axes": [1]}) for dtype in DTYPES),
        *(("reduce_max", {"x": np.zeros((2, 0), dtype)}, {"axes": [1]}) for dtype in ("bool", "uint8", "int16")),
        ("reduce_mean", {"x": np.zeros((2, 0), "int32")}, {"axes": [1]}),
        ("reduce_mean", {"x": np.full(4, 3e38, "float32")}, {}),
        ("pow", {"a": np.array([-2, -1, 0, 1, 3], "int8"), "b": np.array([[-3], [-2], [100]], "int8")}, {}),
        ("div", {"a": np.array([255, 7], "uint8"), "b": np.array(255, "uint8")}, {}),
        ("div", {"a": np.zeros(0, "int64"), "b": np.array(0)}, {}),
        ("mod", {"a": np.array([4.0, -4.0]), "b": np.array([[2.0], [-2.0]])}, {}),
        ("sign", {"x": np.array(ODD[2:])}, {}),
        ("not", {"x": np.array([0, 1, 2, 255], "uint8").view(bool)}, {}),
        ("gather", {"x": np.zeros((2, 0)), "indices": np.array([5])}, {}),
        ("standardize", {"x": np.array([[1e300, -1e300], [1e-300, -1e-300], [5e-324, 0]])}, {}),
        ("layer_norm", {"x": np.array([1, -1], "float32")}, {"epsilon": 2.0**200}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_edge_cases_mean_what_they_do_on_the_cpu(engine, cpu, op, inputs, attrs):
    actual, expected = (each.run_op(op, inputs, attrs) for each in (engine, cpu))
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)
        assert (np.signbit(actual[name]) == np.signbit(array))[array == 0].all()


def test_a_large_tensor_crosses_in_pieces(engine, monkeypatch):
    monkeypatch.setattr(device, "PIECE_BYTES", 1000)
    x = normal(7, 501, dtype="bfloat16")
    assert_same_bits(engine.run_op("transpose", {"x": x})["out"], x.T)


def test_a_repeated_plan_is_replayed_with_each_calls_own_data_and_errors(engine, cpu, memory, uploads):
    graph, y = lookup()
    compiled, calls = engine.compile(graph), [{"ids": np.array([turn, 0, -1])} for turn in range(5)]
    results = [engine.run(compiled, calls[0])]
    assert len(memory.recordings) == 0
    uploads.clear()
    results += [engine.run(compiled, feeds) for feeds in calls[1:3]]
    with pytest.raises(Invalid, match=r"gather.*index 9 is out of range for an axis of size 9"):
        engine.run(compiled, {"ids": np.array([0, 9, 10])})
    results += [engine.run(compiled, feeds) for feeds in calls[3:]]
    assert len(memory.recordings) == 1 and set(uploads) == {(3,)}
    for result, feeds in zip(results, calls, strict=True):
        assert_close(result[y], cpu.run(graph, feeds)[y], roundings=100)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="only a GPU has CUDA graphs")
def test_dropped_recordings_give_back_their_memory_and_spare_the_others(engine, cpu, gpu, monkeypatch):
    monkeypatch.setattr(gpu, "memory", Memory(3 << 30))  # room for four recordings
    g, depth, reserved = Builder(), 8192, []  # so deep a product that cuBLAS sums it in parts, in its workspace
    y = g.softmax(g.tanh(g.neg(g.matmul(g.input("x", normal(1, depth), ["n", depth]), normal(depth, 8) / 100))))
    compiled = engine.compile(g.graph(y))
    for rows in range(2, 30):
        for count in (1, rows, rows, 1):
            feeds = {"x": normal(count, depth, seed=rows)}
            assert_close(engine.run(compiled, feeds)[y], cpu.run(g.graph(y), feeds)[y], roundings=100)
        reserved.append(torch.cuda.memory_reserved())
    assert len(gpu.memory.recordings) == 4 and reserved[-1] < reserved[10] + (32 << 20)


def test_calls_from_many_threads_get_their_own_results(engine):
    graph, y = lookup(rows=50)
    compiled = engine.compile(graph)

    def answer(number):
        try:
            return engine.run(compiled, {"ids": np.full(1 + number % 3, number)})[y].tobytes()
        except Invalid as error:
            return error.message

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(60))) == [answer(number) for number in range(60)]


def test_weights_are_bounded_and_come_back_when_needed(engine, cpu, gpu, monkeypatch, uploads):
    monkeypatch.setattr(gpu, "memory", Memory(400_000))
    graphs, feeds = [lookup(seed, rows=1000) for seed in range(5)], {"ids": np.array([7])}
    compiled = [engine.compile(graph) for graph, _ in graphs]
    for index in (0, 1, 0, 2, 3, 4, 0):
        graph, y = graphs[index]
        assert_close(engine.run(compiled[index], feeds)[y], cpu.run(graph, feeds)[y], roundings=100)
    assert uploads.count((1000, 16)) == 6
    with pytest.raises(TooLarge, match=r"the weights would take [\d,]+ bytes of the GPU's memory.*200,000"):
        engine.run(engine.compile(lookup(rows=4000)[0]), feeds)


def test_evicting_a_weight_drops_the_recordings_that_may_hold_it(engine, memory):
    compiled = engine.compile(lookup()[0])
    for _ in range(2):
        engine.run(compiled, {"ids": [1]})
    assert len(memory.recordings) == 1
    memory.keep("huge", torch.zeros(1, dtype=torch.uint8).expand(memory.for_weights))
    assert len(memory.recordings) == 0


def test_a_call_is_admitted_by_device_memory(engine, memory):
    with pytest.raises(TooLarge, match="of the GPU's memory"):
        engine.bind_op("neg", {"x": Spec("float32", (1 << 28,))})
    call = engine.bind_op("neg", {"x": normal(100_000)})
    assert call.peak_bytes >= 800_000
    with ThreadPoolExecutor(1) as pool:
        with memory.reserved(memory.for_calls - call.peak_bytes + 1):
            waiting = pool.submit(call.run)
            with pytest.raises(Cancelled):
                call.run(Cancel(timeout=0.05))
            assert not waiting.done()
        assert_same_bits(waiting.result()["out"], -normal(100_000))


@pytest.mark.parametrize("op", ["attention", "attention_bp"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_attentions_memory_is_linear_in_length(engine, op, dtype):
    inputs = dict.fromkeys(["q", "k", "v", "grad"][: 3 + (op != "attention")], Spec(dtype, (1, 1, 32768, 64)))
    assert engine.bind_op(op, inputs, {"causal": True}).peak_bytes < 1 << 30


OUT_OF_MEMORY = {
    "PyTorch": torch.OutOfMemoryError(),
    "cuBLAS": RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    "Triton": RuntimeError("Triton Error [CUDA]: out of memory"),
    "the driver": torch.AcceleratorError("CUDA error: out of memory"),
}


@pytest.mark.parametrize("source", OUT_OF_MEMORY)
def test_out_of_memory_is_retried_without_the_caches_and_then_refused(engine, memory, monkeypatch, source):
    (graph, y), failures, softmax = lookup(), [], torch.Tensor.softmax

    def scarce(*arguments):
        if failures:
            raise failures.pop()
        return softmax(*arguments)

    monkeypatch.setattr(torch.Tensor, "softmax", scarce)
    expected = engine.run(graph, {"ids": [1]})[y]
    failures += [OUT_OF_MEMORY[source]]
    assert_same_bits(engine.run(graph, {"ids": [1]})[y], expected)
    failures += [OUT_OF_MEMORY[source]] * 2
    with pytest.raises(TooLarge, match="cuda:0 has not enough free memory"):
        engine.run(graph, {"ids": [1]})
    assert len(memory.weights) == 0
    assert_same_bits(engine.run(graph, {"ids": [1]})[y], expected)


def test_a_call_stops_between_steps(engine, monkeypatch):
    monkeypatch.setattr(plan, "QUEUED_FLOPS", 0)
    cancel, select = Cancel(), torch.Tensor.index_select
    monkeypatch.setattr(torch.Tensor, "index_select", lambda *arguments: cancel.set() or select(*arguments))
    call = engine.bind(lookup(seed=7)[0], {"ids": [1]})
    with pytest.raises(Cancelled):
        call.run(cancel)
    assert [step["op"] for step in call.run(profile=True).profile] == [step["op"] for step in call.explain()["steps"]]


LONG_STEPS = {
    "matmul": ("matmul", {"a": normal(3, 5, 8), "b": normal(3, 8, 20)}, {}),
    "attention": ("attention", dict.fromkeys("qkv", normal(1, 2, 40, 4)), {"causal": True}),
    "its gradient": ("attention_bp", dict.fromkeys([*"qkv", "grad"], normal(1, 2, 40, 4)), {}),
    "in float64": ("attention", dict.fromkeys("qkv", normal(1, 1, 4, 4, dtype="float64")), {}),
}


@pytest.mark.parametrize("name", LONG_STEPS)
def test_a_long_step_is_queued_in_pieces_and_stops_between_them(engine, cpu, gpu, monkeypatch, name):
    monkeypatch.setattr(pacing, "PIECE_FLOPS", 1)
    monkeypatch.setattr(plain_attention, "STRIP_SCORES", 1)
    call, cancel, pauses, pause = Engine("cuda").bind_op(*LONG_STEPS[name]), Cancel(), [], gpu.pause
    found = watched(call)
    for output, expected in cpu.run_op(*LONG_STEPS[name]).items():
        assert_close(found[output], expected, roundings=4)
    monkeypatch.setattr(gpu, "pause", lambda: pauses.append(cancel.set()) or pause())
    with pytest.raises(Cancelled), Context(cancel):
        call.run()
    assert len(pauses) == 1 and engine.run_op("neg", {"x": 1})["out"] == -1


def test_no_kernel_loops_over_more_keys_than_memory_could_hold(engine):
    g = Builder()
    keys = g.expand(g.input("k", normal(1, 1, 1, 4)), shape=[1, 1, 10**9, 4])
    with pytest.raises(TooLarge, match="memory"):
        engine.run(g.graph(g.attention("k", keys, keys)), g.feeds)


def test_planning_stops_with_its_context(engine):
    call = engine.bind(engine.compile(lookup()[0]), {"ids": [1]})
    with pytest.raises(Cancelled), Context(Cancel(0)):
        call.binding.variant.program.bind(call.binding.sizes)


@pytest.mark.parametrize(
    ("precision", "weighted", "plain"),
    [("int16", "float32", "float32"), ("int8", "bfloat16", "float32"), ("bfloat16", "bfloat16", "bfloat16")],
)
def test_explain_says_what_each_precision_runs_as(engine, precision, weighted, plain):
    g = Builder()
    x = g.matmul(g.input("x", normal(1, 1, 5, 40)), normal(40, 32))
    y = g.matmul(g.attention(x, x, x), x, transpose_b=True)
    plan = engine.bind(engine.compile(g.graph(y), precision=precision), g.feeds).explain()
    assert [step["precision"] for step in plan["steps"] if "precision" in step] == [weighted, plain, plain]
    note = f"{precision} is allowed, but cuda:0 runs the products in {weighted}."
    assert plan["precision"] == weighted and plan["notes"] == [note] * (precision != weighted)


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_weights_keep_their_size_and_give_what_they_would_widened(engine, monkeypatch, half):
    monkeypatch.setattr(products, "WIDENED_BYTES", 4 * 50 * 16)
    g, table, bias = Builder(), normal(90, 50, dtype=half), normal(90)
    wide = g.cast(table, to="float32")
    y = g.add(g.matmul(g.gather(wide, g.input("ids", np.array([3, 89]))), wide, transpose_b=True), bias)
    call = engine.bind(engine.compile(g.graph(y)), g.feeds)
    assert call.weight_bytes == table.nbytes + bias.nbytes
    assert_close(watched(call)[y], table.astype(float)[[3, 89]] @ table.astype(float).T + bias, "float32")


def test_products_round_only_when_precision_allows(engine):
    g, a, b, bias = Builder(), normal(2, 30, 200), normal(200, 20), normal(20)
    y = g.add(g.matmul(g.input("a", a), b), bias)
    for precision in ("float32", "bfloat16"):
        call = engine.bind(engine.compile(g.graph(y), precision=precision), g.feeds)
        assert call.explain()["precision"] == precision and call.explain()["steps"][-1]["op"] == "matmul+bias"
        assert_close(
            call.run()[y], a.astype(precision).astype(float) @ b.astype(precision).astype(float) + bias, "float32"
        )


def test_pytorchs_attention_is_used_by_choice_and_only_where_nothing_is_hidden(cpu, monkeypatch):
    monkeypatch.setenv("OPSERVE_CUDA_ATTENTION", "pytorch")
    engine, launches, forward = Engine("cuda"), [], fused_attention.forward
    monkeypatch.setattr(attention.fused_attention, "forward", lambda *given: launches.append(forward(*given)))
    inputs = {name: normal(1, 2, 20, 64, dtype="bfloat16", seed=seed) for seed, name in enumerate("qkv")}
    for attrs, count in [({"scale": 0.2}, 0), ({"causal": True}, 1)]:
        actual, expected = (each.run_op("attention", inputs, attrs)["out"] for each in (engine, cpu))
        assert_close(actual, expected, roundings=2)
        assert len(launches) == count
