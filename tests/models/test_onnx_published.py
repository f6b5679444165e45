"""Published vision, speech and quantised models, each from one `opserve push` to ONNX Runtime's answers."""

import os
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pytest

import opserve
from benchmarks.exports import VIT, WHISPER_ENCODER
from benchmarks.model import least_cosine, minilm_path
from opserve_engine import Engine
from tests.onnx_import.encoders import onnx_runtime

pytestmark = pytest.mark.model


@pytest.fixture
def push(server, client):
    def pushed(path, *flags):
        command = [sys.executable, "-m", "opserve.cli", "push", "published", path, *flags, "--url", server.url]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return client.graph("published")

    yield pushed
    client.graph("published").delete()


# A few of Whisper's values magnify float32's rounding: there each runtime is about 1e-3 from the result in float64.
@pytest.mark.parametrize(
    ("export", "layers", "tolerance"), [(VIT, 12, 4e-5), (WHISPER_ENCODER, 4, 2e-3)], ids=["vit", "whisper"]
)
def test_vision_and_speech(export, layers, tolerance, push):
    model, inputs = push(export.path(), "--batch"), export.inputs(batch=2)
    found = model.run(inputs)[export.output_name]
    np.testing.assert_allclose(found, onnx_runtime(export.path())(inputs), rtol=0, atol=tolerance)
    alone = model.run({name: x[1:] for name, x in inputs.items()})[export.output_name]
    np.testing.assert_array_equal(alone, found[1:])
    plan = model.explain(inputs)
    ops = [step["op"] for step in plan["steps"]]
    assert not plan["notes"] and ops.count("attention") == layers and "gelu" not in ops


def test_quantised_minilm(push):
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(minilm_path("tokenizer.json"))
    tokenizer.enable_truncation(128)
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch([text[: 40 * count] for count, text in enumerate([*topics.values()][:16], 1)])
    ids, mask = (np.array([getattr(one, part) for one in encoded]) for part in ("ids", "attention_mask"))
    inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    path = minilm_path("onnx/model_quantized.onnx")
    model = push(path, "--batch", "--padding-mask", "attention_mask")
    found, theirs = model.run(inputs)["last_hidden_state"], onnx_runtime(path)(inputs)
    exact = onnx_runtime(minilm_path())(inputs)
    # Each rounds activations in its own way, and ONNX Runtime's is the further from the float model.
    assert least_cosine(found, theirs, mask) > 0.985
    assert least_cosine(found, exact, mask) > least_cosine(theirs, exact, mask)

    alone = model.run({name: x[5:6] for name, x in inputs.items()})["last_hidden_state"]
    np.testing.assert_array_equal(alone, found[5:6])
    plan = model.explain(inputs)
    assert [step["precision"] for step in plan["steps"] if "matmul" in step["op"]] == ["int8"] * 36
    assert not plan["notes"] and sum(step["op"] == "attention" for step in plan["steps"]) == 6


def test_quantised_weights_stay_in_8_bits():
    path = minilm_path("onnx/model_quantized.onnx")
    held = Engine(threads=1).compile(opserve.from_onnx(path).to_dict()).weights()
    assert sum(held.values()) < 1.1 * os.path.getsize(path)
