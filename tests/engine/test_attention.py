"""What attention promises beyond its values: other queries and hidden keys have no effect, and memory is linear."""

import subprocess
import sys

import numpy as np
import pytest

from opserve_engine import Spec

from .checks import about, assert_close, assert_same_bits
from .graphs import Builder, normal
from .table import CASES, references
from .table.case import Given

MASKS = ("mask", "key_mask", "key_lengths", "bias", "causal", "align", "window")
MASKED = [
    case
    for case in CASES
    if case.op == "attention"
    and any(name in MASKS for name in (*case.operands, *case.attrs))
    and "layout" not in case.attrs
    and len(case.operands["q"].shape) == 4
    and not isinstance(case.operands.get("bias"), Given)
    and case.operands["q"].shape[0] == case.operands["k"].shape[0] == 2
]


def dealt(deal, *key):
    return [(case, engine) for case in MASKED for engine in deal(case, *key)]


def sight(case, inputs):
    """Whether each query sees each key, as [B, key heads, query heads that share one, Tq, Tk]."""
    (batch, heads, queries, _), (_, key_heads, keys, _) = inputs["q"].shape, inputs["k"].shape
    seen = references.visible(queries, keys, **{name: x for name, x in (inputs | case.attrs).items() if name in MASKS})
    return np.broadcast_to(seen, (batch, heads, queries, keys)).reshape(batch, key_heads, -1, queries, keys)


def poisoned(array, where, rng):
    return np.where(where[..., None], rng.choice([np.nan, np.inf, -np.inf], array.shape).astype(array.dtype), array)


@pytest.mark.parametrize("name", ["k", "v"])
def test_nan_at_a_key_changes_no_bit_for_the_queries_that_cannot_see_it(deal, name):
    for case, engine in dealt(deal, name):
        inputs, rng = case.inputs("float32"), case.rng()
        seen = sight(case, inputs)
        bad = ~seen.any((2, 3))
        bad[:, :, rng.integers(bad.shape[2])] = True
        safe = ~(seen & bad[:, :, None, None]).any(4).reshape(inputs["q"].shape[:3])
        clean = engine.run_op("attention", inputs, case.attrs)
        dirty = engine.run_op("attention", inputs | {name: poisoned(inputs[name], bad, rng)}, case.attrs)
        with about(case):
            for output in clean:
                np.testing.assert_array_equal(dirty[output][safe], clean[output][safe])


def test_hidden_keys_and_blind_queries_get_zero_gradients_and_spread_no_nan(deal):
    for case, engine in dealt(deal):
        inputs, rng = case.inputs("float32"), case.rng()
        seen = sight(case, inputs)
        hidden, blind = ~seen.any((2, 3)), ~seen.any(4).reshape(inputs["q"].shape[:3])
        inputs["grad"] = normal(*inputs["q"].shape[:3], inputs["v"].shape[3])
        if case.attrs.get("with_weights"):
            inputs["grad_weights"] = normal(*blind.shape, hidden.shape[2])
        unused = {"q": blind, "k": hidden, "v": hidden}
        clean = engine.run_op("attention_bp", inputs, case.attrs)
        inputs |= {name: poisoned(inputs[name], where, rng) for name, where in unused.items()}
        dirty = engine.run_op("attention_bp", inputs, case.attrs)
        with about(case):
            assert not any(dirty[f"d_{name}"][where].any() for name, where in unused.items())
            for name in clean:
                assert_close(dirty[name], clean[name])


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_nan_that_a_query_sees_reaches_its_result(engine, name, queries):
    inputs = {"q": normal(1, 1, queries, 8), "k": normal(1, 1, 200, 8), "v": normal(1, 1, 200, 8, seed=1)}
    inputs[name][0, 0, 0] = np.nan
    assert np.isnan(engine.run_op("attention", inputs | {"key_lengths": [199]})["out"][0, 0, 0]).all()


@pytest.mark.parametrize(
    ("depth", "width", "dtype"), [(64, 64, "float32"), (32, 48, "float32"), (20, 7, "float32"), (16, 9, "float64")]
)
@pytest.mark.parametrize("option", ["none", "causal", "window", "softcap", "mask", "key_mask", "bias"])
def test_a_query_has_the_same_bits_alone_and_among_any_others(engine, option, depth, width, dtype):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((1, 2, 300, size)).astype(dtype) for size in (depth, depth, width))
    pairwise = {"mask": rng.random((300, 300)) < 0.7, "bias": rng.standard_normal((300, 300)).astype(dtype)}
    attrs = {"causal": {"causal": True}, "window": {"window": [101, 0]}, "softcap": {"softcap": 2}}.get(option, {})

    def attend(start, stop):
        inputs = {"q": q[:, :, start:stop], "k": k, "v": v}
        if option in pairwise:
            inputs[option] = pairwise[option][start:stop]
        elif option == "key_mask":
            inputs[option] = pairwise["mask"][:1]
        elif option in ("causal", "window"):
            inputs["key_lengths"] = [stop]  # which puts the queries at their own positions
        return engine.run_op("attention", inputs, attrs | {"align": "bottom_right"})["out"]

    whole = attend(0, 300)
    for start, count in (0, 1), (299, 1), (150, 1), (95, 2), (190, 3), (17, 4), (250, 5), (3, 70):
        with about((start, count)):
            assert_same_bits(attend(start, start + count), whole[:, :, start : start + count])


def test_in_bfloat16_too_a_query_has_the_same_bits_alone(make_engine):
    engine, g = make_engine(threads=2), Builder()
    if engine.isa == "avx512" and not engine._backend.has_bfloat16:
        pytest.skip("this processor has AVX-512, but its products do not run in bfloat16")
    engine._backend.has_bfloat16 = True  # the other instruction sets imitate it
    q, k, v = (normal(1, 2, 300, 64, seed=seed) for seed in range(3))
    inputs = g.input("q", q, [1, 2, "queries", 64]), g.input("k", k), g.input("v", v)
    out = g.attention(*inputs, key_lengths=g.input("end", np.array([300])), window=[101, 0], align="bottom_right")
    compiled = engine.compile(g.graph(out), precision="bfloat16")
    whole = engine.run(compiled, g.feeds)[out]
    for start, stop in (0, 1), (150, 151), (151, 152), (190, 193), (3, 73):
        part = engine.run(compiled, g.feeds | {"q": q[:, :, start:stop], "end": np.array([stop])})[out]
        with about(start):
            assert_same_bits(part, whole[:, :, start:stop])


def random_masking(rng, queries, keys):
    """Some inputs and some attributes, for a batch of 2 with 2 heads."""
    masks = {
        "mask": rng.random((queries, keys)) < 0.8,
        "key_mask": np.arange(keys) >= rng.integers(keys, size=(2, 1)),
        "key_lengths": rng.integers(keys + 1, size=2),
        "bias": rng.standard_normal((2, queries, keys), np.float32),
    }
    options = {"causal": True, "window": rng.integers(-1, 99, 2).tolist(), "align": "bottom_right", "softcap": 5}
    return ({name: x for name, x in some.items() if rng.random() < 0.3} for some in (masks, options))


@pytest.mark.parametrize("seed", range(3))
def test_random_sizes_and_options_agree_with_the_reference(engine, target, seed):
    """The sizes fall on both sides of those of vectors, tiles, strips, blocks and tasks."""
    rng = np.random.default_rng([seed, *target.encode()])
    for _ in range(12):
        queries, keys = (int(rng.integers(1, rng.choice([6, 40, 110, 300]))) for _ in range(2))
        depth, width = rng.choice([1, 7, 16, 32, 33, 64, 80], 2).tolist()
        shapes = {"q": (2, 2, queries, depth), "k": (2, 1, keys, depth), "v": (2, 1, keys, width)}
        inputs, attrs = random_masking(rng, queries, keys)
        floats = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
        [expected] = references.attention(**{name: x.astype(float) for name, x in floats.items()}, **inputs, **attrs)
        with about((shapes, list(inputs), attrs)):
            assert_close(engine.run_op("attention", floats | inputs, attrs)["out"], expected)


def test_padding_before_the_keys_changes_no_bit(engine):
    q, k, v = normal(1, 2, 21, 32), normal(1, 2, 250, 32), normal(1, 2, 250, 32, seed=1)
    for padding in 1, 50, 131:
        padded = engine.run_op("attention", {"q": q, "k": k, "v": v, "key_mask": np.arange(250)[None] >= padding})
        alone = engine.run_op("attention", {"q": q, "k": k[:, :, padding:], "v": v[:, :, padding:]})
        assert_same_bits(padded["out"], alone["out"])


MEASURE_MEMORY = """
import numpy as np
from opserve_engine import Engine

inputs = {name: np.full((1, 1, 32768, 64), 0.5, "float32") for name in "qkv"}
call = Engine(threads=2).bind_op("attention", inputs, {"causal": True, "window": [256, -1]})
peak = lambda: 1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
before = peak()
out = call.run()["out"]
print(peak() - before - out.nbytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_32768_tokens_need_under_64_mib_beyond_inputs_and_outputs():
    output = subprocess.run([sys.executable, "-c", MEASURE_MEMORY], capture_output=True, text=True, check=True)
    assert int(output.stdout) < 64 << 20


@pytest.mark.parametrize("op", ["attention", "attention_bp"])
def test_planned_memory_is_linear_in_length(default_engine, op):
    def peak_bytes(length):
        names = ["q", "k", "v", "grad"] if op == "attention_bp" else ["q", "k", "v"]
        inputs = dict.fromkeys(names, Spec("float32", (1, 1, length, 64))) | {"bias": Spec("float32", (length,))}
        return default_engine.bind_op(op, inputs, {"causal": True}).peak_bytes

    assert peak_bytes(32768) <= 8 * peak_bytes(4096)
