"""A real model, from one `opserve push` to its answers."""

import subprocess
import sys
from collections import Counter
from pathlib import Path
from pydoc_data.topics import topics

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


def worst_cosine(found, expected, mask):
    """Between the embeddings of each row: the mean over its real tokens."""
    a, b = ((hidden * mask[..., None]).sum(1, dtype=float) for hidden in (found, expected))
    return ((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)).min()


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
                np.testing.assert_allclose(found, reference(inputs), rtol=0, atol=4e-5)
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
    near, exact = engine.run(graph, inputs)["last_hidden_state"], onnx_runtime(minilm)(inputs)
    assert worst_cosine(near, exact, inputs["attention_mask"]) > 0.999
    assert abs(near - exact).max() > 1e-3  # so it did round


@pytest.fixture(scope="module")
def paragraphs(minilm):
    """Real text from a few tokens long to 96, and ONNX Runtime's results for it in float32."""
    file = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
    tokenizer = pytest.importorskip("tokenizers").Tokenizer.from_file(file)
    tokenizer.enable_truncation(96)
    tokenizer.enable_padding(length=96)
    encoded = tokenizer.encode_batch("\n\n".join(topics.values()).split("\n\n")[::40])
    ids, mask = np.array([each.ids for each in encoded]), np.array([each.attention_mask for each in encoded])
    inputs = dict(zip(NAMES, [ids, mask, np.zeros_like(ids)], strict=True))
    return inputs, onnx_runtime(minilm)(inputs)


@pytest.mark.parametrize(("precision", "promised"), [("int16", 0.99999), ("int8", 0.998)])
def test_integers_keep_the_embeddings_of_real_text(minilm, paragraphs, start_server, precision, promised):
    inputs, exact = paragraphs
    with opserve.Client(start_server().url) as client:
        model = client.register("minilm", opserve.from_onnx(minilm), precision=precision, padding_mask=NAMES[1])
        found = model.run(inputs)["last_hidden_state"]
        alone = model.run({name: x[5:6] for name, x in inputs.items()})["last_hidden_state"]
        plan = model.explain(inputs)
    assert worst_cosine(found, exact, inputs["attention_mask"]) > promised
    assert abs(found - exact)[inputs["attention_mask"] == 1].max() > 1e-4  # so it did round
    np.testing.assert_array_equal(alone, found[5:6])
    ops = Counter(step["op"] for step in plan["steps"])
    assert (ops["matmul+bias"], ops["matmul+bias+gelu"], ops["matmul+bias+residual"]) == (18, 6, 12)
    in_floats = sum((step["op"], step.get("precision")) == ("attention", "float32") for step in plan["steps"])
    assert ops["quantize"] == in_floats * (plan["precision"] == precision)


def test_semantic_search_example(minilm, start_server):
    pytest.importorskip("tokenizers")
    printed = python(Path(__file__).parents[2] / "examples" / "semantic_search.py", start_server().url)
    for line, word in zip(printed.splitlines(), ["dough", "tyre", "bank"], strict=True):
        assert word in line
