"""A real model, from one `opserve push` to its answers."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import opserve
from opserve_engine import Engine
from tests.onnx_import.encoders import SHAPES, assert_fused, onnx_runtime, tokens

pytestmark = pytest.mark.model
NAMES = ["input_ids", "attention_mask", "token_type_ids"]


@pytest.fixture(scope="module")
def minilm():
    return pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def python(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_pushed_once_it_survives_a_restart_and_matches(minilm, start_server):
    triton = pytest.importorskip("tritonclient.http")
    reference = onnx_runtime(minilm)
    first = start_server()
    python("-m", "opserve.cli", "push", "minilm", minilm, "--batch", "--url", first.url)
    first.kill()
    server = start_server(data_dir=first.data_dir)

    with opserve.Client(server.url) as client, triton.InferenceServerClient(f"127.0.0.1:{server.port}") as v2:
        model = client.graph("minilm")
        for shape in [*SHAPES, (1, 512)]:
            inputs = tokens(NAMES, *shape, vocabulary=30522)
            inputs["attention_mask"][4:5] = 0
            fed = [triton.InferInput(name, shape, "INT64").set_data_from_numpy(x) for name, x in inputs.items()]
            for found in model.run(inputs)["last_hidden_state"], v2.infer("minilm", fed).as_numpy("last_hidden_state"):
                np.testing.assert_allclose(found, reference(inputs), rtol=0, atol=1e-4)
            assert_fused(model.explain(inputs), layers=6)
        with pytest.raises(opserve.Invalid, match="513"):
            model.run(tokens(NAMES, 1, 513))


def test_bfloat16_keeps_the_embeddings(minilm):
    """On the processor's own instructions, or else on their imitation."""
    engine = Engine()
    if not engine._backend.has_bfloat16:
        engine = Engine(isa="baseline")
        engine._backend.has_bfloat16 = True
    inputs = tokens(NAMES, 3, 40, vocabulary=30522)
    graph = engine.compile(opserve.from_onnx(minilm).to_dict(), precision="bfloat16")
    real = inputs["attention_mask"][..., None]
    near, exact = (
        (x * real).sum(1) for x in (engine.run(graph, inputs)["last_hidden_state"], onnx_runtime(minilm)(inputs))
    )
    cosines = (near * exact).sum(1) / np.linalg.norm(near, axis=1) / np.linalg.norm(exact, axis=1)
    assert cosines.min() > 0.999
    assert abs(near - exact).max() > 1e-3  # so it did round


def test_semantic_search_example(minilm, start_server):
    pytest.importorskip("tokenizers")
    printed = python(Path(__file__).parents[2] / "examples" / "semantic_search.py", start_server().url)
    for line, word in zip(printed.splitlines(), ["dough", "tyre", "bank"], strict=True):
        assert word in line
