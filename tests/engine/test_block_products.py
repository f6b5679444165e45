"""Products with weights that come quantized in blocks, against NumPy on what the `gguf` package dequantizes."""

import numpy as np
import pytest

from opserve_engine import Invalid, _native, catalogue
from opserve_engine.generation import Chunk, Decoder

from .checks import about, assert_close, assert_same_bits
from .graphs import Builder, normal
from .table.blocks import FORMATS, block_sizes, dequantized, random_blocks
from .test_decoder import named
from .test_integer_products import WAYS, engine_for, steps

IN_INT8 = [format for format in FORMATS if "_16_" not in format]
# One for each kind of codes, and of offset.
KINDS = "q4_k", "q5_1", "q6_k", "q8_0", "iq4_xs", "u4_32_f32"


@pytest.fixture(scope="module", params=WAYS, ids=str)
def engine(request):
    return engine_for(*request.param)


def linear(g, x, stored, format, **attrs):
    return g.matmul(x, g.dequantize_blocks(stored, format=format, **attrs), transpose_b=True)


def multiplier(engine, stored, format, precision=None):
    g = Builder()
    values, size = block_sizes(format)
    y = linear(g, g.input("x", normal(1, depth := stored.shape[1] // size * values), ["rows", depth]), stored, format)
    compiled = engine.compile(g.graph(y), precision=precision)
    return lambda x: engine.run(compiled, {"x": x})[y]


def on_steps(*shape):
    """Activations that int8 holds exactly: in each 16, whole steps up to 127."""
    whole = (40 * normal(*shape)).round().clip(-127, 127)
    whole[..., ::16] = 127
    return whole * np.repeat(2.0 ** (normal(*shape[:-1], shape[-1] // 32) * 2).round(), 32, -1).astype("float32")


def assert_near(found, x, w, tolerance):
    x, w = x.astype(float), w.astype(float)
    bound = np.linalg.norm(x, axis=-1, keepdims=True) * np.linalg.norm(w, axis=1)
    assert (found.dtype, found.shape) == (np.float32, bound.shape)
    assert (abs(found - x @ w.T) <= tolerance * bound + 1e-43).all()


def test_the_op_takes_every_format_of_the_table():
    [format] = (attr for attr in catalogue()["dequantize_blocks"]["attrs"] if attr["name"] == "format")
    assert all(name in str(format) for name in FORMATS)
    assert {name: (block.values, block.bytes) for name, block in _native.BLOCK_FORMATS.items()} == {
        name: block_sizes(name) for name in FORMATS
    }


@pytest.mark.parametrize("format", IN_INT8)
def test_weights_are_not_rounded_again(engine, format):
    block = block_sizes(format)[0]
    for depth, columns in (3 * block, 33), (3328, 70):
        stored = random_blocks(format, columns, depth)
        multiply, x, w = multiplier(engine, stored, format), on_steps(13, depth), dequantized(stored, format)
        with about((depth, columns)):
            assert_near(whole := multiply(x), x, w, 3e-7)
            for rows in range(7):
                assert_same_bits(multiply(x[5 : 5 + rows]), whole[5 : 5 + rows])
            assert_near(multiply(x := normal(9, depth)), x, w, 3e-3)


@pytest.mark.parametrize("format", FORMATS)
def test_float32_has_the_bits_of_a_product_with_the_dequantized_weights(engines, deal, format):
    for engine in deal(format):
        for rows, depth, columns in (1, block_sizes(format)[0], 5), (15, 1280, 330):
            stored, g = random_blocks(format, columns, depth), Builder()
            y = g.matmul(g.input("x", x := normal(rows, depth)), dequantized(stored, format), transpose_b=True)
            assert_same_bits(multiplier(engine, stored, format, "float32")(x), engine.run(g.graph(y), g.feeds)[y])


@pytest.mark.parametrize("format", KINDS)
def test_no_sum_overflows(engine, format):
    stored = np.concatenate([random_blocks(format, 8, 512, fill=fill) for fill in (0, 0x7F, 0x80, 0xFF)])
    x = np.array([[1], [-1]], "float32").repeat(512, 1)
    assert_near(multiplier(engine, stored, format)(x), x, dequantized(stored, format), 1e-6)
    # Steps of just under a half fill the second layer.
    x[:, :32] *= np.append(127, np.full(31, 0.499)) * 8
    x[:, 16] = x[:, 0]
    assert_near(multiplier(engine, stored, format)(x), x, dequantized(stored, format), 2e-5)


@pytest.mark.parametrize("format", KINDS)
def test_each_row_has_its_own_range_and_its_own_nans(engine, format):
    stored = random_blocks(format, 40, 768)
    multiply, w = multiplier(engine, stored, format), dequantized(stored, format)
    x = (normal(12, 768) * np.resize([0, 1e-36, 1e-20, 1, 1e20, 1e33], (12, 1))).astype("float32")
    assert_near(clean := multiply(x), x, w, 3e-3)
    x[:5] = normal(5, 768)
    x[0, 5], x[1, 767], x[2, 520], x[3, [0, 600]], x[4, :2] = np.nan, np.inf, -np.inf, np.inf, np.inf
    found = multiply(x)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found[:4], (x[:4, None] * w).sum(2))
    assert np.isnan(found[4]).all()
    assert_same_bits(found[5:], clean[5:])


@pytest.mark.parametrize("format", KINDS)
def test_an_outlier_does_not_drown_its_group(engine, format):
    stored, x = random_blocks(format, 40, 768), normal(9, 768)
    multiply, w = multiplier(engine, stored, format), dequantized(stored, format)
    usual = np.linalg.norm(multiply(x) - x @ w.T)
    x[[0, 3, 3, 8], [5, 300, 767, 40]] = 200, -150, 100, 200
    whole = multiply(x)
    assert np.linalg.norm(whole - x.astype(float) @ w.T) < 1.1 * usual
    assert_same_bits(np.concatenate([multiply(row[None]) for row in x]), whole)


@pytest.mark.parametrize("precision", [None, "float32"])
def test_a_scale_that_is_not_finite_makes_its_own_column_nan(default_engine, precision):
    stored = random_blocks("q4_0", 40, 64)
    stored[[3, 39], :2] = np.array([[np.nan], [np.inf]], "float16").view("uint8")
    found = multiplier(default_engine, stored, "q4_0", precision)(normal(3, 64))
    assert (np.isnan(found) == np.isin(range(40), [3, 39])).all()


@pytest.mark.parametrize("format", KINDS)
def test_instruction_sets_agree(format):
    """Bit for bit, but for the baseline, which has no fused multiply-add."""
    stored, x = random_blocks(format, 70, 512), normal(11, 512)
    found = {way: multiplier(engine_for(*way), stored, format)(x) for way in WAYS}
    for (isa, _), result in found.items():
        (assert_close if isa == "baseline" else assert_same_bits)(result, found[WAYS[-1]])


def model():
    """An embedding, a feed-forward layer and a head that is tied to the embedding."""
    g = Builder()
    ids = g.input("ids", np.random.default_rng(0).integers(0, 96, (40, 5)), ["batch", "time"])
    mask = g.input("mask", np.ones((40, 5), "int64"), ["batch", "time"])
    table = g.constant(random_blocks("q6_k", 96, 256), "table")
    x = g.mul(g.dequantize_blocks(g.gather(table, ids), format="q6_k"), 0.1)
    gate, up = (linear(g, x, random_blocks("q4_k", 512 + extra, 256)[:512], "q4_k") for extra in (0, 1))
    hidden = g.mul(g.tanh(g.add(g.mul(gate, 0.01), normal(512))), up)
    y = g.add(g.add(linear(g, hidden, random_blocks("q5_0", 256, 512), "q5_0"), normal(256)), x)
    return g, x, mask, linear(g, y, table, "q6_k")


@pytest.mark.parametrize("precision", [None, "int8", "int16", "float32", "bfloat16"])
def test_weights_keep_their_size_and_explain_says_what_they_run_in(default_engine, precision):
    g, *_, y = model()
    call = default_engine.bind(default_engine.compile(g.graph(y), precision=precision), g.feeds)
    runs_in = "float32" if precision in ("float32", "bfloat16") else "int8"
    products = [step for step in steps(call) if step[1]]
    assert products == [(op, runs_in) for op in ("matmul", "matmul", "matmul+bias+residual", "matmul")]
    assert steps(call).count(("quantize", None)) == 3 * (runs_in == "int8")
    given = sum(np.asarray(x).nbytes for x in g.constants.values()) + g.constants["table"].nbytes
    assert sum(x.nbytes for x in call.binding.variant.program.constants) < 1.05 * given


def test_exact_weights_are_multiplied_in_int8_only_if_the_graph_says_so(default_engine):
    g = Builder()
    y = linear(g, g.input("x", normal(2, 64)), random_blocks("u4_32_f16", 32, 64), "u4_32_f16", exact=True)
    for precision, runs_in in (None, "float32"), ("int16", "float32"), ("int8", "int8"):
        call = default_engine.bind(default_engine.compile(g.graph(y), precision=precision), g.feeds)
        assert steps(call)[-1] == ("matmul", runs_in)


def test_batches_threads_and_padding_change_no_bit(make_engine):
    g, _, mask, y = model()
    one, three = make_engine(threads=1), make_engine(threads=3)
    whole = three.run(three.compile(g.graph(y)), g.feeds)[y]
    real = np.arange(5) < np.array([[5], [2], [3]])
    feeds = {"ids": g.feeds["ids"][7:10], "mask": real.astype("int64")}
    call = one.bind(one.compile(g.graph(y), batch=True, padding_mask=mask), feeds)
    assert call.explain()["notes"] == []
    assert_same_bits(call.run()[y][real], whole[7:10][real])


@pytest.mark.parametrize("format", ["q4_k", "q8_0", "int16", "int8"])
def test_a_few_deep_rows_are_taken_whole_with_the_bits_of_many_that_are_taken_in_runs(engine, format):
    g, x, is_own = Builder(), normal(9, 3328), format.startswith("int")
    g.input("x", x, ["rows", 3328])
    y = g.matmul("x", normal(3328, 130)) if is_own else linear(g, "x", random_blocks(format, 130, 3328), format)
    compiled = engine.compile(g.graph(y), precision=format if is_own else None)
    assert_same_bits(engine.run(compiled, {"x": x[:2]})[y], engine.run(compiled, {"x": x})[y][:2])


def decoder_graph(width=256):
    g, stored = Builder(), random_blocks("q4_k", 5 * width, width)
    for name in ("input_ids", "attention_mask"):
        g.input(name, np.zeros((1, 1), np.int64), ["batch", "length"])
    named(g, "position_ids", g.cum_sum("attention_mask", axis=1, exclusive=True))
    table, *projections, out = np.split(stored, 5)
    x = g.mul(g.dequantize_blocks(g.gather(g.constant(table, "table"), "input_ids"), format="q4_k"), 0.01)
    q, k, v = (g.reshape(linear(g, x, w, "q4_k"), shape=[0, 0, -1, 64]) for w in projections)
    attended = g.attention(q, k, v, key_mask="attention_mask", causal=True, layout="bthd")
    hidden = named(g, "last_hidden_state", g.add(x, linear(g, g.reshape(attended, shape=[0, 0, -1]), out, "q4_k")))
    return g.graph(named(g, "logits", linear(g, hidden, "table", "q4_k")))


def assert_decodes(engine, precision, tolerance):
    """Two chunks of a text, against the whole graph in float32."""
    graph, ids = decoder_graph(), np.arange(3, 23)
    feeds = {"input_ids": ids[None], "attention_mask": np.ones((1, 20), "int64")}
    expected = engine.run(engine.compile(graph, precision="float32"), feeds)["logits"][0, [18, 19]]
    decoder = Decoder(engine.compile(graph, precision=precision))
    cache, chunks = decoder.cache(2), [Chunk(ids[:19].tolist(), 0, [0, 1]), Chunk([22], 19, [0, 1])]
    found = np.concatenate([decoder.step(cache, [chunk]) for chunk in chunks])
    assert np.linalg.norm(found - expected) < tolerance * np.linalg.norm(expected)
    return decoder


def test_a_decoder_that_rounds_its_activations_holds_its_cache_in_halves(default_engine):
    rounded, exact = assert_decodes(default_engine, None, 2e-2), assert_decodes(default_engine, "float32", 1e-5)
    assert 2 * rounded.page_bytes == exact.page_bytes


def test_gradients_reach_inputs_and_keep_no_floats(default_engine):
    g, stored, seed = Builder(), random_blocks("q4_k", 64, 256), normal(3, 64)
    y = linear(g, g.input("x", normal(3, 256)), stored, "q4_k")
    call = default_engine.bind(default_engine.compile(g.graph(y)), g.feeds, grad={"of": y, "wrt": ["x"], "seed": seed})
    assert_near(call.run().grads["x"], seed, dequantized(stored, "q4_k").T, 3e-7)
    assert {x.dtype.name for x in call.binding.variant.program.constants} == {"int32", "uint8"}


def test_weights_that_a_call_sends_are_multiplied_exactly(default_engine):
    g, stored, x = Builder(), random_blocks("q5_k", 40, 256), normal(3, 256)
    y = linear(g, g.input("x", x), g.input("w", stored), "q5_k")
    assert_near(default_engine.run(g.graph(y), g.feeds)[y], x, dequantized(stored, "q5_k"), 3e-7)


@pytest.mark.parametrize(
    ("x", "words"),
    [(np.zeros((2, 35), "uint8"), "whole blocks of q4_0, which have 18 bytes"), (np.zeros(18, "int8"), "be uint8")],
)
def test_bytes_that_are_not_whole_blocks_are_refused(default_engine, x, words):
    with pytest.raises(Invalid, match=words):
        default_engine.run_op("dequantize_blocks", {"x": x}, {"format": "q4_0"})
