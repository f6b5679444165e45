"""Devices, memory, recorded graphs and buckets."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from benchmarks.cuda_encoder import Encoder
from opserve_engine import Cancel, Cancelled, Engine, Invalid, Spec, TooLarge
from opserve_engine.backends.cuda import attention, device, fused_attention, plan
from opserve_engine.backends.cuda.buckets import bucket
from opserve_engine.backends.cuda.memory import Memory
from tests.engine.checks import assert_close, assert_same_bits
from tests.engine.graphs import Builder, normal
from tests.engine.table.case import DTYPES, INTEGERS
from tests.engine.test_padding import test_padding_that_real_queries_see_is_computed  # noqa: F401

from .watch import watched


@pytest.fixture(autouse=True)
def memory(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "memory", Memory(4 << 30))
    return gpu.memory


@pytest.fixture
def uploads(monkeypatch):
    """The shape of each array that is sent to the device."""
    shapes, upload = [], device.Transfers.upload
    monkeypatch.setattr(device.Transfers, "upload", lambda self, x: shapes.append(x.shape) or upload(self, x))
    return shapes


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
        with memory.reserved(memory.for_calls - call.peak_bytes + 1, None):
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


def test_out_of_memory_is_retried_without_the_caches_and_then_refused(engine, memory, monkeypatch):
    (graph, y), failures, softmax = lookup(), [], torch.Tensor.softmax

    def scarce(*arguments):
        if failures:
            raise failures.pop()
        return softmax(*arguments)

    monkeypatch.setattr(torch.Tensor, "softmax", scarce)
    expected = engine.run(graph, {"ids": [1]})[y]
    failures += [torch.OutOfMemoryError()]
    assert_same_bits(engine.run(graph, {"ids": [1]})[y], expected)
    failures += [torch.OutOfMemoryError()] * 2
    with pytest.raises(TooLarge, match="cuda:0 has not enough free memory"):
        engine.run(graph, {"ids": [1]})
    assert len(memory.weights) == 0
    assert_same_bits(engine.run(graph, {"ids": [1]})[y], expected)


def test_a_call_stops_between_steps(engine, monkeypatch):
    monkeypatch.setattr(plan, "STRETCH_FLOPS", 0)
    cancel, select = Cancel(), torch.Tensor.index_select
    monkeypatch.setattr(torch.Tensor, "index_select", lambda *arguments: cancel.set() or select(*arguments))
    call = engine.bind(lookup(seed=7)[0], {"ids": [1]})
    with pytest.raises(Cancelled):
        call.run(cancel)
    assert [step["op"] for step in call.run(profile=True).profile] == [step["op"] for step in call.explain()["steps"]]


def test_buckets_are_few_and_close():
    lengths = range(4097)
    assert all(length <= bucket(length) <= max(length + 15, 1.25 * length) for length in lengths)
    assert len(set(map(bucket, lengths))) == 29


def test_nearby_lengths_share_a_recording_up_to_the_end_of_the_positions(engine, cpu, memory):
    encoder = Encoder(1, 16, 1, 50, positions=40)
    ours, reference = (each.compile(encoder.graph(), padding_mask="mask") for each in (engine, cpu))
    for length in (17, 20, 32, 31, 33, 40):
        inputs = encoder.tokens([length, 3], seed=length)
        actual = engine.run(ours, inputs)["hidden"]
        assert actual.flags.c_contiguous
        assert_close(actual, cpu.run(reference, inputs)["hidden"])
    assert len(memory.recordings) == 1


def test_a_bucket_past_the_end_of_a_looked_up_table_is_no_error(engine):
    g, table = Builder(), normal(5, 3)
    mask = g.input("mask", np.ones((1, 5), "int64"), ["b", "t"])
    y = g.gather(table, g.expand(g.range(limit="t"), shape=["b", "t"]))
    compiled = engine.compile(g.graph(y), padding_mask=mask)
    assert_same_bits(engine.run(compiled, g.feeds)[y], table[None])
    with pytest.raises(Invalid, match=r"index 5|6"):
        engine.run(compiled, {"mask": np.ones((1, 6), "int64")})


def test_a_position_that_only_the_bucket_has_is_out_of_range(engine):
    g = Builder()
    y = g.gather(g.input("mask", np.ones((1, 3), "int64"), ["b", "t"]), np.array([0, 5, 2]), axis=1)
    with pytest.raises(Invalid, match="index 5 is out of range"):
        engine.run(engine.compile(g.graph(y), padding_mask="mask"), g.feeds)


def test_without_a_padding_mask_no_length_is_rounded(engine, uploads):
    encoder = Encoder(1, 16, 1, 50)
    watched(engine.bind(engine.compile(encoder.graph()), encoder.tokens([17])))
    assert uploads.count((1, 17)) == 3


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
