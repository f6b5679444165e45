"""Calls, their results, the caches behind them, and what happens when several run at once or one is stopped."""

import gc
import hashlib
import os
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from opserve_engine import Cancel, Cancelled, Engine, Invalid, NotQuick, Spec, Untyped, usable_cpus

from .checks import assert_close, assert_same_bits
from .graphs import Builder, normal


@pytest.fixture
def layer():
    g = Builder()
    g.hidden = g.matmul(g.input("x", normal(200, 64), ["n", 64]), g.constant(normal(64, 64), "w"))
    g.y = g.softmax(g.hidden)
    return g


@pytest.mark.parametrize(
    "form",
    [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x[::-1].copy()[::-1], lambda x: x.repeat(2, 1)[:, ::2]],
    ids=["column-major", "big-endian", "reversed", "spaced"],
)
def test_an_array_may_lie_in_any_way(default_engine, form):
    x = normal(5, 7)
    assert_same_bits(default_engine.run_op("neg", {"x": form(x)})["out"], -x)


def test_later_runs_never_overwrite_a_result_that_is_still_held(default_engine, layer):
    graph = default_engine.compile(layer.graph(layer.y))
    held = default_engine.run(graph, layer.feeds)[layer.y][3:]  # only a view keeps it
    expected = held.copy()
    for seed in range(1, 20):
        default_engine.run(graph, {"x": normal(200, 64, seed=seed)})
    assert_same_bits(held, expected)


def test_results_share_memory_with_nothing(default_engine, layer):
    twins = [layer.identity(layer.y), layer.flatten(layer.y), layer.softmax(layer.hidden), layer.neg("w")]
    graph, x = default_engine.compile(layer.graph("x", "w", layer.y, *twins)), layer.feeds["x"]
    first = default_engine.run(graph, layer.feeds)
    expected = {name: array.copy() for name, array in first.items()}
    for name, array in first.items():
        assert_same_bits(array, expected[name])
        array.fill(7)
    assert_same_bits(x, normal(200, 64))
    for name, array in default_engine.run(graph, layer.feeds).items():
        assert_same_bits(array, expected[name])


@pytest.mark.parametrize("width", [1, 70])
def test_an_inline_constant_is_read_anew_by_each_call_and_not_kept(default_engine, width):
    g, weights = Builder(), normal(3, width)
    graph = g.graph(g.matmul(g.input("x", np.eye(3, dtype="float32")), weights))
    for _ in range(2):
        assert_close(*default_engine.run(graph, g.feeds).values(), weights)
        weights += 1
    references = [weakref.ref(weights), weakref.ref(g.feeds["x"])]
    del g, graph, weights
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_bare_constant_is_read_anew_by_each_call(default_engine):
    g, bare = Builder(), Untyped(np.arange(100.0))
    graph = g.graph(g.neg(bare))
    for _ in range(2):
        assert_close(*default_engine.run(graph, {}).values(), -bare.array)
        bare.array[:] += 1


def test_a_compiled_graph_hashes_a_bare_constant_once(default_engine, monkeypatch):
    g, bare, hashed, sha256 = Builder(), np.arange(100.0), [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda data: hashed.append(data) or sha256(data))
    total = g.add(g.input("x", normal(100)), Untyped(bare))
    default_engine.run(default_engine.compile(g.graph(g.neg(total))), g.feeds, outputs=[total])
    assert hashed.count(bare.tobytes()) == 1


def test_outputs_pick_any_values_and_only_those_are_computed(default_engine, layer):
    call = default_engine.bind(layer.graph(layer.y), layer.feeds, outputs=[layer.hidden])
    result = call.run(profile=True)
    assert list(result) == [layer.hidden]
    assert_close(result[layer.hidden], layer.feeds["x"].astype(float) @ layer.constants["w"])
    assert [(step["op"], step["node"]) for step in result.profile] == [("matmul", layer.hidden)]


def test_a_call_is_explained_without_data(default_engine, layer):
    plan = default_engine.bind(layer.graph(layer.y), {"x": Spec("float32", (10**6, 64))}).explain()
    assert plan["outputs"] == {layer.y: {"dtype": "float32", "shape": [10**6, 64]}}
    assert [(step["op"], step["inputs"]) for step in plan["steps"]] == [
        ("matmul", ["x", "w"]),
        ("softmax", [layer.hidden]),
    ]
    assert plan["steps"][0]["flops"] == 2 * 10**6 * 64 * 64
    assert plan["flops"] == sum(step["flops"] for step in plan["steps"])


def test_a_long_chain_reuses_its_memory(default_engine):
    g = Builder()
    y = g.input("x", normal(1000))
    for _ in range(1500):  # deeper than Python lets anything recurse
        y = g.neg(y)
    call = default_engine.bind(g.graph(y), g.feeds)
    assert call.peak_bytes <= 3 * g.feeds["x"].nbytes
    assert_same_bits(call.run()[y], g.feeds["x"])


def test_a_repeated_call_finds_its_plan(layer):
    engine, graph = Engine(threads=1), layer.graph(layer.y)
    with pytest.raises(NotQuick):
        engine.bind(graph, layer.feeds, quick=True)
    assert not engine.bind(graph, layer.feeds).cached
    assert engine.bind(graph, layer.feeds, quick=True).cached
    resized = engine.bind(graph, {"x": normal(3, 64)}, quick=True)
    assert not resized.cached
    assert all(len(out) == 3 for out in resized.run().values())
    with pytest.raises(NotQuick):
        engine.bind(graph, layer.feeds, outputs=["x"], quick=True)


def test_only_an_op_that_was_bound_to_the_same_shapes_binds_quickly():
    engine = Engine(threads=1)
    engine.bind_op("neg", {"x": normal(2)})
    assert engine.bind_op("neg", {"x": normal(2)}, quick=True).cached
    with pytest.raises(NotQuick):
        engine.bind_op("neg", {"x": normal(3)}, quick=True)


def test_a_repeated_op_still_reads_each_array_as_it_lies(default_engine):
    x = normal(4, 4)
    for given in [x, x.T, x[::-1], x.astype(">f4"), x.astype("float64"), x.tolist()] * 3:
        np.testing.assert_array_equal(default_engine.run_op("neg", {"x": given})["out"], -np.asarray(given))


def test_every_cache_forgets_its_oldest_plans(layer):
    engine = Engine(threads=1)
    compiled = engine.compile(layer.graph(layer.y))

    def graph(n):
        return {"inputs": {"x": {"dtype": "float32", "shape": [n]}}, "outputs": ["x"]}

    for bind, count in [
        (lambda n: engine.bind_op("identity", {"x": Spec("float32", (n,))}), 1100),
        (lambda n: engine.bind(graph(n), {"x": Spec("float32", (n,))}), 100),
        (lambda n: engine.bind(compiled, {"x": Spec("float32", (n, 64))}), 1100),
    ]:
        assert not any(bind(n).cached for n in range(count))
        assert bind(count - 1).cached and not bind(0).cached


def test_calls_from_many_threads_get_their_own_results_and_errors(make_engine, layer):
    engine, alone = make_engine(threads=2), make_engine(threads=1)
    graph = layer.graph(layer.gather(layer.y, layer.input("row", np.array(0))))

    def answer(engine, number):
        try:
            feeds = {"x": normal(100 + number % 7 * 50, 64, seed=number), "row": 999 if number % 5 == 0 else number}
            return [array.tobytes() for array in engine.run(graph, feeds).values()]
        except Invalid as error:
            return error.message

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(answer, [engine] * 90, range(90)))
    assert answers == [answer(alone, number) for number in range(90)]
    assert sum(isinstance(found, str) for found in answers) == 18


def endless(engine, op):
    """A call of small inputs that would take many minutes."""
    g = Builder()
    x = g.input("x", normal(1, 1, 1, 1))
    if op == "matmul":
        y = g.matmul(g.expand(x, shape=[256, 10**8]), g.expand(x, shape=[10**8, 256]))
    else:
        q, k = g.expand(x, shape=[256, 64]), g.expand(x, shape=[10**9, 64])
        y = g.attention(q, k, k)
    return engine.bind(g.graph(y), g.feeds)


@pytest.mark.parametrize("op", ["matmul", "attention"])
def test_a_run_stops_when_cancelled_or_out_of_time_and_the_engine_carries_on(engine, op):
    call, cancel = endless(engine, op), Cancel()
    # This thread can set it only if the run lets go of the GIL.
    threading.Timer(0.02, cancel.set).start()
    for reason in (cancel, cancel, Cancel(timeout=0.02)):
        with pytest.raises(Cancelled):
            call.run(reason)
    x = normal(100_000)
    assert_same_bits(engine.bind_op("neg", {"x": x}).run(Cancel(timeout=600))["out"], -x)


V1 = {"cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "affinity", "expected"),
    [
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 64, 2),
        ("0::/\n", {"cpu.max": "200000 100000\n"}, 1, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64, 64),
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 64, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 64, 1),
        ("0::/pod/job\n", {"pod/cpu.max": "300000 100000\n", "pod/job/cpu.max": "max 100000\n"}, 64, 3),
        ("0::/my job\n", {"my job/cpu.max": "300000 100000\n"}, 64, 3),
        ("0::/seen/from/the/host\n", {"cpu.max": "400000 100000\n"}, 64, 4),
        ("5:memory:/job\n4:cpu,cpuacct:/job\n", V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "200000\n"}, 64, 2),
        ("4:cpu,cpuacct:/job\n", V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1\n"}, 64, 64),
        (None, {}, 64, 64),
    ],
)
def test_usable_cpus_follow_affinity_and_quota(tmp_path, monkeypatch, membership, files, affinity, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(affinity)), raising=False)
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cpus(tmp_path, tmp_path / "membership") == expected


def test_a_paused_run_waits_while_others_run_and_then_ends_or_is_cancelled(layer):
    engine = Engine(threads=2)
    call = engine.bind(layer.graph(layer.y), layer.feeds)
    resumed, cancelled = Cancel(), Cancel()
    with ThreadPoolExecutor(2) as pool:
        resumed.pause()
        cancelled.pause()
        first, second = pool.submit(call.run, resumed), pool.submit(call.run, cancelled)
        expected = call.run()[layer.y]
        finished = wait([first, second], 0.05).done
        resumed.resume()
        cancelled.set()
        assert not finished
        assert_same_bits(first.result()[layer.y], expected)
        assert isinstance(second.exception(), Cancelled)
