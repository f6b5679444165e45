"""What the tests of whole encoders share."""

from collections import Counter

import numpy as np
import pytest

SHAPES = [(1, 1), (1, 16), (3, 37), (8, 70), (2, 128)]


def tokens(names, batch, length, vocabulary=100):
    """A padded batch. A third row has a hole in its mask, and a fourth is padded on the left."""
    rng = np.random.default_rng([batch, length])
    mask = np.arange(length) < rng.integers(1, length + 1, (batch, 1))
    mask[2:3, 1::3] = False
    mask[3:4] = mask[3:4, ::-1]
    inputs = {
        "input_ids": np.where(mask, rng.integers(2, vocabulary, mask.shape), 1),
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": rng.integers(0, 2, mask.shape),
    }
    return {name: inputs[name] for name in names}


def onnx_session(model):
    """ONNX Runtime as a reference, for a path or a model's bytes."""
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    # Without this its 8-bit products saturate on processors that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    return runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def onnx_runtime(path):
    """A function from inputs to the model's first output."""
    session = onnx_session(path)
    return lambda inputs: session.run(None, inputs)[0]


def assert_fused(plan, layers):
    """A BERT layer is six products, an attention and two norms, with nothing between them."""
    ops = [step["op"] for step in plan["steps"]]
    start = next(index for index, op in enumerate(ops) if op.endswith("layer_norm"))
    parts = Counter(part for op in ops[start:] for part in op.split("+"))
    assert (parts["attention"], parts["layer_norm"], parts["gelu"]) == (layers, 2 * layers + 1, layers)
    assert parts["matmul"] == parts["bias"] > 0
    assert parts["residual"] + ops[start + 1 :].count("add+layer_norm") == 2 * layers
    kernels = {"matmul", "attention", "layer_norm"}
    others = [step for step in plan["steps"][start:] if kernels.isdisjoint(step["op"].split("+"))]
    batch, length, _ = next(iter(plan["outputs"].values()))["shape"]
    assert [step["op"] for step in others if step["outputs"][0]["shape"] != [batch, 1, 1, length]] == []
