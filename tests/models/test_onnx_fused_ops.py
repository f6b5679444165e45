"""ONNX Runtime's own ops, one node at a time, against ONNX Runtime."""

import numpy as np
import pytest

import opserve
from opserve_engine import Engine
from tests.onnx_import.encoders import onnx_session

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.model
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32) / 2


def integers(*items):
    return np.array(items, np.int32)


def bytes_(*shape):
    return rng.integers(0, 256, shape, np.uint8)


def scales(*shape):
    return rng.uniform(0.01, 0.05, shape).astype(np.float32)


def quantized(*shape):
    return bytes_(*shape), np.float32(0.02), np.uint8(120)


X, LONGER, MASK = normal(2, 5, 32), normal(2, 7, 32), integers([1, 1, 0, 1, 0], [0, 0, 0, 0, 0])
PROJECTION, ROW = (normal(32, 96), normal(96)), normal(32)
ANGLES = normal(16, 8) * 6
COS_SIN, RESULT = (np.cos(ANGLES), np.sin(ANGLES)), (np.float32(0.03), np.uint8(100))
KV, PAST = (normal(2, 5, 16), normal(2, 5, 16)), (normal(2, 1, 6, 16), normal(2, 1, 6, 16))
GROUPED = {"num_heads": 2, "kv_num_heads": 1}
IDS = rng.integers(0, 9, (2, 5), np.int32)
HEADS, CAUSAL = {"num_heads": 4}, {"num_heads": 4, "unidirectional": 1}
PAST_HEADS = normal(2, 4, 3, 8), normal(2, 4, 3, 8)
PROMPT = [X, *KV, None, None, integers(4, 4), np.int32(5)]
PADDED_PROMPT = [X, *KV, None, None, integers(4, 1), np.int32(5)]
NEXT_TOKEN = [X[:, :1], *(x[:, :1] for x in KV), *PAST, integers(4, 2), np.int32(5)]
ROTATED = GROUPED | {"do_rotary": 1}
# Square, so that a scale on the wrong axis fits too.
A, B, STEP, ZERO = bytes_(2, 6, 6), bytes_(6, 6), np.float32(0.02), np.uint8(120)
# Dynamic quantizing loses nothing of these.
ON_STEPS = np.append(bytes_(70), [0, 255]).reshape(2, 6, 6).astype(np.float32) / 64
PARAMETERS = {"activation_alpha": 0.3, "activation_beta": 0.6, "activation_gamma": 1.2}
# The op, its inputs, which of its outputs to compare, and its attributes.
CASES = [
    ("Attention", [X, *PROJECTION, MASK], "y", {"num_heads": 4, "mask_filter_value": -30.0}),
    ("Attention", [X, *PROJECTION, integers(5, 2), None, normal(1, 4, 5, 5)], "y", {"num_heads": 4, "scale": 0.5}),
    ("Attention", [X, *PROJECTION, np.tile(np.tri(5, dtype=np.int32), (2, 1, 1))], "y", {"num_heads": 2}),
    ("Attention", [X, *PROJECTION], "y", {"num_heads": 2, "qkv_hidden_sizes": [24, 24, 48]}),
    ("Attention", [X, *PROJECTION, None, normal(2, 2, 4, 3, 8)], "yp", {"num_heads": 4, "unidirectional": 1}),
    ("MultiHeadAttention", [X, LONGER, normal(2, 7, 16), normal(80), integers(7, 3)], "y", {"num_heads": 4}),
    ("MultiHeadAttention", [X, normal(2, 4, 7, 8), normal(2, 4, 7, 8)], "y", {"num_heads": 4}),
    (
        "MultiHeadAttention",
        [X, -X, X * 2, normal(96), None, normal(2, 1, 5, 8), normal(2, 4, 3, 8), normal(2, 4, 3, 8)],
        "ykv",
        {"num_heads": 4, "unidirectional": 1},
    ),
    ("GroupQueryAttention", [X, *KV, None, None, integers(4, 4), np.int32(5)], "ykv", GROUPED | {"softcap": 2.0}),
    (
        "GroupQueryAttention",
        [normal(2, 1, 64), None, None, *PAST, integers(6, 3), np.int32(7), *COS_SIN],
        "ykv",
        GROUPED | {"do_rotary": 1, "local_window_size": 3},
    ),
    (
        "GroupQueryAttention",
        [X[:1], *(x[:1] for x in (*KV, *PAST)), integers(10), np.int32(11), *COS_SIN],
        "ykv",
        GROUPED | {"do_rotary": 1, "rotary_interleaved": 1, "scale": 0.7},
    ),
    ("RotaryEmbedding", [X, np.array([3]), *COS_SIN], "y", {}),
    ("RotaryEmbedding", [normal(2, 3, 5, 16), IDS.astype(int), *COS_SIN], "y", {"interleaved": 1}),
    ("RotaryEmbedding", [X, IDS.astype(int), *COS_SIN], "y", {"num_heads": 1, "rotary_embedding_dim": 16}),
    ("SkipLayerNormalization", [X, normal(1, 5, 32), ROW, -ROW, ROW * 3], "y__s", {"epsilon": 0.1}),
    ("SkipSimplifiedLayerNormalization", [X, X * X, ROW], "y__s", {}),
    ("SimplifiedLayerNormalization", [X, normal(5, 32)], "y", {"axis": 1, "epsilon": 0.1}),
    ("LayerNormalization", [X, ROW, -ROW], "y", {}),
    ("EmbedLayerNormalization", [IDS, None, normal(9, 32), normal(9, 32), None, ROW, ROW, MASK, IDS], "yms", {}),
    ("Gelu", [X], "y", {}),
    ("FastGelu", [X, ROW], "y", {}),
    ("QuickGelu", [X], "y", {}),
    ("FusedMatMul", [X, LONGER], "y", {"transB": 1, "alpha": 0.25}),
    ("FusedMatMul", [normal(5, 2, 3), normal(2, 5, 4)], "y", {"transBatchA": 1, "transA": 1}),
    ("FusedGemm", [X[0], LONGER[0], normal(7)], "y", {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.2}),
    ("FusedConv", [X, normal(4, 5, 1), normal(4), normal(2, 4, 32)], "y", {"activation": "Tanh"}),
    ("FusedConv", [X, normal(4, 5, 3)], "y", {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]}),
    (
        "MatMulNBits",
        [X, bytes_(6, 2, 4), normal(6, 2), bytes_(6, 1)],
        "y",
        {"K": 32, "N": 6, "block_size": 16, "bits": 2},
    ),
    ("MatMulNBits", [normal(3, 40), bytes_(6, 3, 8), normal(18), bytes_(12)], "y", {"K": 40, "N": 6, "block_size": 16}),
    ("QLinearMul", [*quantized(3, 4), *quantized(4), *RESULT], "y", {}),
    ("QLinearSigmoid", [*quantized(3, 4), *RESULT], "y", {}),
    ("QLinearLeakyRelu", [*quantized(3, 4), *RESULT], "y", {"alpha": 0.3}),
    ("QLinearSoftmax", [*quantized(2, 3, 4), np.float32(1 / 256), np.uint8(0)], "y", {"opset": 11, "axis": 1}),
    ("QLinearAveragePool", [*quantized(2, 3, 8), *RESULT], "y", {"kernel_shape": [3], "strides": [2]}),
    ("QLinearGlobalAveragePool", [*quantized(2, 3, 4, 4), *RESULT], "y", {}),
    ("QLinearConcat", [*RESULT, *quantized(3, 4), *quantized(3, 2)], "y", {"axis": 1}),
    ("QLinearWhere", [MASK == 1, *quantized(2, 5), *quantized(5), *RESULT], "y", {}),
    # Masks of 2B and of 3B + 2 values
    ("Attention", [X[:1], *PROJECTION, integers(4, 1)], "y", HEADS),
    ("Attention", [X, *PROJECTION, integers(4, 2, 1, 3)], "y", CAUSAL | {"mask_filter_value": -3.0}),
    ("Attention", [X[:1], *PROJECTION, integers(3, 0, 5, 0, 3)], "y", HEADS),
    ("MultiHeadAttention", [X[:1], X[1:], -X[1:], None, integers(3, 0, 5, 0, 3)], "y", HEADS),
    ("MultiHeadAttention", [X, LONGER, -LONGER, None, integers(6, 3, 0, 5, 10, 0, 6, 9)], "y", HEADS),
    (
        "QAttention",
        [A, bytes_(6, 24), normal(24), STEP / 4, scales(24) / 4, integers(4, 6, 1, 2), ZERO, bytes_(24)],
        "y",
        {"num_heads": 2, "scale": 0.1, "do_rotary": 0},
    ),
    # More or fewer queries than new keys
    ("MultiHeadAttention", [X, LONGER, -LONGER], "y", CAUSAL),
    ("MultiHeadAttention", [LONGER, X, -X, None, integers(5, 3)], "y", CAUSAL),
    ("MultiHeadAttention", [X[:, :1], LONGER, -LONGER], "y", CAUSAL),
    ("MultiHeadAttention", [X, normal(2, 4, 7, 8), normal(2, 4, 7, 8)], "y", CAUSAL),
    ("MultiHeadAttention", [X, LONGER, -LONGER, None, None, None, *PAST_HEADS], "ykv", CAUSAL),
    ("MultiHeadAttention", [LONGER, X, -X, None, None, None, *PAST_HEADS], "ykv", CAUSAL),
    # Positions, padding and caches of grouped attention
    ("GroupQueryAttention", [*PROMPT, *COS_SIN, IDS.astype(int)], "ykv", ROTATED),
    ("GroupQueryAttention", [*NEXT_TOKEN, *COS_SIN, IDS[:, :1].astype(int)], "ykv", ROTATED),
    ("GroupQueryAttention", [*NEXT_TOKEN, *COS_SIN, IDS.astype(int)], "ykv", ROTATED),
    ("GroupQueryAttention", [*PROMPT, np.cos(ANGLES / 2), np.sin(ANGLES / 2)], "ykv", ROTATED),
    ("GroupQueryAttention", [normal(2, 5, 64), X, -X, *PROMPT[3:], *COS_SIN], "ykv", ROTATED),
    ("GroupQueryAttention", PADDED_PROMPT, "ykv", GROUPED),
    ("GroupQueryAttention", PADDED_PROMPT, "ykv", GROUPED | {"local_window_size": 2}),
    ("GroupQueryAttention", PADDED_PROMPT, "ykv", GROUPED | {"causal": 0}),
    ("GroupQueryAttention", [*NEXT_TOKEN, None, None, None, normal(2, 2, 1, 5)], "ykv", GROUPED),
    ("GroupQueryAttention", [X[:, :1], normal(2, 0, 16), normal(2, 0, 16), *NEXT_TOKEN[3:], *COS_SIN], "ykv", ROTATED),
    # Attributes that ask for nothing
    ("GroupQueryAttention", PROMPT, "ykv", GROUPED | {"smooth_softmax": 0}),
    ("GroupQueryAttention", PROMPT, "ykv", GROUPED | {"smooth_softmax": -1, "qk_output": 0, "k_quant_type": "NONE"}),
    ("RotaryEmbedding", [X, IDS.astype(int), *COS_SIN], "y", {"is_packed_batching": 0}),
    ("RotaryEmbedding", [X, IDS.astype(int), *COS_SIN], "y", {"is_packed_batching": 1, "scale": 2.0}),
    (
        "MatMulNBits",
        [X, bytes_(6, 2, 8), normal(6, 2)],
        "y",
        {"K": 32, "N": 6, "block_size": 16, "weight_prepacked": 0},
    ),
    # A part of each head turns, and the caches are for all of it
    ("RotaryEmbedding", [X, IDS.astype(int), *COS_SIN], "y", {"num_heads": 2, "rotary_embedding_dim": 8}),
    ("RotaryEmbedding", [X, np.array([3]), *COS_SIN], "y", {"num_heads": 2, "rotary_embedding_dim": 12}),
    # Scales and zero points, in either place and of any shape
    ("MatMulIntegerToFloat", [A, B, scales(6), STEP, ZERO, ZERO, normal(6)], "y", {}),
    ("MatMulIntegerToFloat", [A, B, scales(1, 6), STEP, ZERO, None, normal(6)], "y", {}),
    ("MatMulIntegerToFloat", [A, B, STEP, scales(1, 6), ZERO, bytes_(1, 6), normal(6)], "y", {}),
    ("MatMulIntegerToFloat", [A, B, scales(2, 6, 1), scales(6), ZERO, ZERO], "y", {}),
    ("MatMulIntegerToFloat", [A, B, scales(6), scales(6, 1), ZERO, ZERO], "y", {}),
    ("MatMulIntegerToFloat", [A, bytes_(2, 6, 6), STEP, scales(2, 1, 6), ZERO, bytes_(2, 1, 6)], "y", {}),
    ("DynamicQuantizeMatMul", [ON_STEPS, B, scales(1, 6), bytes_(1, 6), normal(6)], "y", {}),
    ("DynamicQuantizeMatMul", [ON_STEPS, B, scales(6, 1), ZERO], "y", {}),
    ("MatMulInteger", [A, B, ZERO, bytes_(1, 6)], "y", {}),
    ("QLinearMatMul", [A, STEP, ZERO, B, scales(1, 6), bytes_(1, 6), np.float32(0.2), ZERO], "y", {}),
    ("QGemm", [A[0], STEP, ZERO, B, scales(6), bytes_(6), integers(*range(0, 600, 100))], "y", {"alpha": 0.5}),
    (
        "QGemm",
        [A[0], STEP, ZERO, B, scales(6), bytes_(6), None, np.float32(0.2), ZERO],
        "y",
        {"transA": 1, "transB": 1},
    ),
    ("QuantizeLinear", [X, scales(32), bytes_(32)], "y", {"axis": -1}),
    ("DequantizeLinear", [A, scales(6), bytes_(6)], "y", {}),
    (
        "QLinearAveragePool",
        [*quantized(2, 3, 6, 7), *RESULT],
        "y",
        {"kernel_shape": [3, 3], "pads": [1, 1, 1, 0], "strides": [2, 2], "count_include_pad": 1, "ceil_mode": 1},
    ),
    # Every activation that the optimizer fuses
    ("FusedConv", [X, normal(4, 5, 3) * 4], "y", {"activation": "HardSwish"}),
    *(
        ("FusedGemm", [X[0], LONGER[0]], "y", {"transB": 1, "activation": activation, **PARAMETERS})
        for activation in (
            *("Relu", "Sigmoid", "Tanh", "Softplus", "HardSigmoid", "Elu", "Celu", "Selu", "Softsign"),
            *("ThresholdedRelu", "ScaledTanh", "ParametricSoftplus"),
        )
    ),
]
# What ONNX Runtime runs and we do not, with the words that say so.
REFUSED = [
    ("GroupQueryAttention", PROMPT, "ykv", GROUPED | {"smooth_softmax": 1}, "smooth_softmax"),
    ("GroupQueryAttention", [*PROMPT, None, None, None, None, normal(2)], "ykv", GROUPED, "head_sink"),
    ("GroupQueryAttention", PROMPT, "ykv", GROUPED | {"local_window_size": 0}, "local_window_size"),
    ("GroupQueryAttention", PROMPT, "ykvs", GROUPED | {"qk_output": 1}, "qk_output"),
    ("MultiHeadAttention", [X, X, X, None, None, None, *PAST_HEADS], "y", HEADS, "a past with no present"),
    ("MatMulIntegerToFloat", [A, B, scales(6, 1), STEP, None, None, normal(6)], "y", {}, "a bias beside scales"),
    ("QGemm", [A[0], STEP, ZERO, B, STEP, ZERO, None, STEP, None], "y", {}, "a scale for its result with no zero"),
    ("QLinearGlobalAveragePool", [*quantized(2, 4, 4, 3), *RESULT], "y", {"channels_last": 1}, "channels_last"),
]
# These inputs are stored in the model, as exporters store them.
STORED = COS_SIN
WITHOUT_DOMAIN = "LayerNormalization", "SimplifiedLayerNormalization", "MatMulInteger", "QLinearMatMul"


def one_node(op, inputs, outputs, attrs):
    """The model, and the inputs of a call."""
    helper, names = onnx.helper, [f"x{index}" * (x is not None) for index, x in enumerate(inputs)]
    given = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    stored = [onnx.numpy_helper.from_array(given.pop(n), n) for n in [*given] if any(given[n] is x for x in STORED)]
    domain = "" if op in WITHOUT_DOMAIN else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(op, names, [name.strip("_") for name in outputs], domain=domain, **attrs)],
        op,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in given.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs.replace("_", "")],
        stored,
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), given


def theirs(model, given):
    return onnx_session(model.SerializeToString()).run(None, given)


def ours(model, given):
    return list(Engine(threads=1).run(opserve.from_onnx(model).to_dict(), given).values())


def assert_agree(found, expected):
    """To float32's rounding. A quantized result near the middle of two steps may land on either."""
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    tolerance = {"uint8": {"atol": 1}, "int32": {"rtol": 0}}.get(found.dtype.name, {"rtol": 1e-5, "atol": 2e-5})
    np.testing.assert_allclose(found.astype(float), expected, **tolerance)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_op(case):
    model, given = one_node(*case)
    for found, expected in zip(ours(model, given), theirs(model, given), strict=True):
        assert_agree(found, expected)


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case[-1])
def test_a_form_that_we_lack_is_named(case):
    model, given = one_node(*case[:-1])
    assert theirs(model, given)
    with pytest.raises(opserve.Invalid, match=rf"lacks: com\.microsoft\.{case[0]} \({case[-1]}"):
        opserve.from_onnx(model)


def test_chunks_with_padding():
    """What either gives for the padding itself is unspecified."""
    counts, ends = integers(3, 2), integers(4, 2)
    inputs = [X, *KV, *PAST, ends - 1, np.int32(6), *COS_SIN, *[None] * 7, counts]
    model, given = one_node("GroupQueryAttention", inputs, "ykv", ROTATED)
    for found, expected, lengths in zip(ours(model, given), theirs(model, given), (counts, ends, ends), strict=True):
        for row, length in enumerate(lengths):
            assert_agree(found[row, ..., :length, :], expected[row, ..., :length, :])


def test_a_mask_of_another_length_is_refused():
    with pytest.raises(opserve.Invalid, match=r"a mask of B, 2B or 3B \+ 2 values"):
        ours(*one_node("Attention", [X[:1], *PROJECTION, integers(1, 2, 3)], "y", HEADS))


def test_causal_attention_with_lengths_is_batched_and_compiled_once():
    model, given = one_node("MultiHeadAttention", [X, -X, X * X, None, integers(5, 2)], "y", CAUSAL)
    for declared in model.graph.input:
        for dim, name in zip(declared.type.tensor_type.shape.dim, ["batch", "time"], strict=False):
            dim.dim_param = name
    engine = Engine(threads=1)
    call = engine.bind(engine.compile(opserve.from_onnx(model).to_dict(), batch=True), given)
    assert not call.explain()["notes"]
    assert_agree(call.run()["y"], *theirs(model, given))
