"""What compiling makes of constants: its limits, its caches, and how it is counted."""

import gc
import os
import weakref

import ml_dtypes
import numpy as np
import pytest

from opserve_engine import Engine, Limits, Stored, TooLarge, usable_memory

MiB = 1 << 20


def chain(weights, dtype="float32"):
    nodes = [
        {"op": "matmul", "inputs": {"a": f"h{layer}", "b": f"w{layer}"}, "outputs": [f"h{layer + 1}"]}
        for layer in range(len(weights))
    ]
    return {
        "inputs": {"h0": {"dtype": dtype, "shape": ["rows", len(getattr(weights[0], "array", weights[0]))]}},
        "constants": {f"w{layer}": weight for layer, weight in enumerate(weights)},
        "nodes": nodes,
        "outputs": [f"h{len(weights)}"],
    }


def doubling(width=512, dtype=np.float32):
    return (2 * np.eye(width)).astype(dtype)


@pytest.mark.parametrize(("layers", "width"), [(8, 512), (1, 2048)])
def test_weights_are_not_capped_by_the_limit_of_one_call(layers, width):
    engine = Engine(limits=Limits(memory_bytes=4 * MiB))
    model = engine.compile(chain([doubling(width) for _ in range(layers)]))
    assert (engine.run(model, {"h0": np.ones((1, width), np.float32)})[f"h{layers}"] == 2**layers).all()


def test_weights_have_a_budget_of_their_own():
    engine = Engine(limits=Limits(weight_bytes=4 * MiB))
    engine.compile(chain([doubling() for _ in range(4)]))
    with pytest.raises(TooLarge, match=r"5,242,880 bytes .* budget for weights is 4,194,304"):
        engine.compile(chain([doubling() for _ in range(5)]))


@pytest.mark.parametrize(
    ("dtype", "nbytes"), [(np.float32, MiB), (np.float16, MiB // 2), (ml_dtypes.bfloat16, MiB // 2)]
)
def test_weights_are_counted_as_they_are_held(dtype, nbytes):
    model = Engine().compile(chain([doubling(dtype=dtype)], np.dtype(dtype).name))
    assert sum(model.weights().values()) == nbytes


class Witness:
    """A weight cache that keeps nothing, and sees what is alive."""

    def __init__(self):
        self.made = []

    def get(self, key):
        return None

    def put(self, key, data):
        copy = data.copy()
        self.made.append(weakref.ref(copy))
        return copy

    def alive_bytes(self):
        return sum(data.nbytes for reference in self.made if (data := reference()) is not None)


@pytest.fixture
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_automatic_collection")
def test_graphs_sent_with_calls_hold_about_what_one_call_may():
    engine = Engine(limits=Limits(memory_bytes=4 * MiB), weight_cache=(witness := Witness()))
    for seed in range(24):
        engine.run(chain([Stored(f"w{seed}", doubling())]), {"h0": np.ones((1, 512), np.float32)})
        assert witness.alive_bytes() <= 10 * MiB
    assert len(witness.made) == 24


def test_one_graph_cannot_hoard_constants_through_choices_of_outputs():
    engine = Engine(limits=Limits(memory_bytes=4 * MiB))
    graph = chain([doubling()])
    graph["nodes"] += [{"op": "tile", "inputs": {"x": "w0"}, "attrs": {"repeats": [1, 1]}, "outputs": ["c0"]}]
    graph["nodes"] += [{"op": "sin", "inputs": {"x": f"c{step}"}, "outputs": [f"c{step + 1}"]} for step in range(20)]
    model = engine.compile(graph)
    for step in range(1, 21):
        engine.run(model, {}, outputs=[f"c{step}"])
        assert sum(model.weights().values()) <= 7 * MiB


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/system.slice/opserve.service", {"system.slice/opserve.service/memory.max": 1 << 30}, 1 << 30),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 1 << 29, "c/memory.max": 1}, 1 << 29),
        ("0::/", {"memory.max": 1 << 28}, 1 << 28),
        ("3:cpu:/a\n4:memory:/b", {"memory/b/memory.limit_in_bytes": 1 << 27}, 1 << 27),
        ("4:memory:/docker/1f", {"memory/memory.limit_in_bytes": 1 << 26}, 1 << 26),
        ("0::/a", {"a/memory.max": "max"}, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")),
    ],
)
def test_usable_memory_follows_the_process_s_own_cgroup(tmp_path, membership, files, expected):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_memory(tmp_path, tmp_path / "membership") == expected
