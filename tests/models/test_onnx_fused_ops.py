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


def quantized(*shape):
    return bytes_(*shape), np.float32(0.02), np.uint8(120)


X, LONGER, MASK = normal(2, 5, 32), normal(2, 7, 32), integers([1, 1, 0, 1, 0], [0, 0, 0, 0, 0])
PROJECTION, ROW = (normal(32, 96), normal(96)), normal(32)
ANGLES = normal(16, 8) * 6
COS_SIN, RESULT = (np.cos(ANGLES), np.sin(ANGLES)), (np.float32(0.03), np.uint8(100))
KV, PAST = (normal(2, 5, 16), normal(2, 5, 16)), (normal(2, 1, 6, 16), normal(2, 1, 6, 16))
GROUPED = {"num_heads": 2, "kv_num_heads": 1}
IDS = rng.integers(0, 9, (2, 5), np.int32)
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
]
# These inputs are stored in the model, as exporters store them.
STORED = COS_SIN


@pytest.mark.parametrize(("op", "inputs", "outputs", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_op(op, inputs, outputs, attrs):
    helper, names = onnx.helper, [f"x{index}" * (x is not None) for index, x in enumerate(inputs)]
    given = {name: np.asarray(x) for name, x in zip(names, inputs, strict=True) if name}
    stored = [onnx.numpy_helper.from_array(given.pop(n), n) for n in [*given] if any(given[n] is x for x in STORED)]
    domain = "" if op in ("LayerNormalization", "SimplifiedLayerNormalization") else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(op, names, [name.strip("_") for name in outputs], domain=domain, **attrs)],
        op,
        [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for n, x in given.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs.replace("_", "")],
        stored,
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8)
    expected = onnx_session(model.SerializeToString()).run(None, given)
    found = Engine(threads=1).run(opserve.from_onnx(model).to_dict(), given)
    for ours, theirs in zip(found.values(), expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours.astype(float), theirs, rtol=1e-5, atol=1 if ours.dtype == np.uint8 else 2e-5)
