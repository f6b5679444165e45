"""MatMulNBits with stored weights, against ONNX Runtime and against the exact result."""

import numpy as np
import pytest

import opserve
from opserve_engine import Engine
from tests.onnx_import.encoders import onnx_session

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.model
COLUMNS = 96


def packed(numbers, bits):
    padded = np.pad(numbers, [(0, 0), (0, -numbers.shape[1] % (8 // bits))]).reshape(len(numbers), -1, 8 // bits)
    return (padded << np.arange(0, 8, bits)).sum(2).astype("uint8")


def layer(bits, block_size, depth, dtype, has_zeros, level):
    """The model, an input, and the exact result."""
    rng, blocks, helper = np.random.default_rng(0), -(-depth // block_size), onnx.helper
    codes = rng.integers(0, 1 << bits, (COLUMNS, blocks * block_size))
    zeros = rng.integers(0, 1 << bits, (COLUMNS, blocks)) if has_zeros else np.full((COLUMNS, blocks), 1 << bits - 1)
    scales, x, bias = (rng.normal(size=shape).astype(dtype) / 8 for shape in (zeros.shape, (4, 9, depth), COLUMNS))
    weights = (codes - zeros.repeat(block_size, 1)) * scales.repeat(block_size, 1).astype(float)
    stored = {"b": packed(codes, bits).reshape(COLUMNS, blocks, -1), "scales": scales, "bias": bias}
    stored |= {"zeros": packed(zeros, bits)} if has_zeros else {}
    attrs = {"K": depth, "N": COLUMNS, "bits": bits, "block_size": block_size, "accuracy_level": level}
    inputs = ["x", "b", "scales", "zeros" * has_zeros, "", "bias"]
    graph = helper.make_graph(
        [helper.make_node("MatMulNBits", inputs, ["y"], domain="com.microsoft", **attrs)],
        "layer",
        [helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)],
        [onnx.ValueInfoProto(name="y")],
        [onnx.numpy_helper.from_array(array, name) for name, array in stored.items()],
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), x, x @ weights[:, :depth].T + bias


@pytest.mark.parametrize("level", [0, 1, 2, 3, 4])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_no_further_from_the_exact_result_than_onnx_runtime(bits, dtype, level):
    engine = Engine(threads=1)
    for index, sizes in enumerate([(16, 512), (32, 512), (64, 512), (128, 512), (256, 512), (128, 160), (32, 72)]):
        model, x, exact = layer(bits, *sizes, dtype, (index + level) % 2, level)
        ours = engine.run(engine.compile(opserve.from_onnx(model).to_dict()), {"x": x})["y"]
        [theirs] = onnx_session(model.SerializeToString()).run(None, {"x": x})
        own, their = (np.linalg.norm(y - exact) / np.linalg.norm(exact) for y in (ours, theirs))
        # Float32's sums are taken in another order, and with blocks of 32 both round to the same bytes.
        assert ours.dtype == dtype and own < 1.01 * their + 3e-7, sizes


@pytest.mark.parametrize("block_size", [16, 32, 64, 128, 256])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("bits", [4, 8])
def test_weights_keep_their_size(bits, dtype, block_size):
    model, x, _ = layer(bits, block_size, 1024, dtype, False, 4)
    engine, graph = Engine(threads=1), opserve.from_onnx(model).to_dict()
    call = engine.bind(engine.compile(graph), {"x": x})
    for held in graph["constants"].values(), call.binding.variant.program.constants:
        assert sum(np.asarray(array).nbytes for array in held) < 1.25 * model.ByteSize()
    assert {step.get("precision") for step in call.explain()["steps"]} - {None} == {
        "float32" if block_size == 16 else "int8"
    }
