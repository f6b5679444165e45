"""Whole models, a real server, and the benchmark."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import opserve
from benchmarks.cuda_encoder import Encoder
from tests.support import Server, wait_until
from tests.support.calls import ADD, error_of
from tests.support.models import write_bert, write_llama

SETTINGS = {name: value for name, value in os.environ.items() if name.startswith("OPSERVE_CUDA_")}
ROOT = Path(__file__).parents[2]


def python(code):
    """The command that runs `code` with the same kind of GPU as this process has."""
    simulate = f"import sys; sys.path.insert(0, {str(ROOT)!r}); import tests.cuda.simulator\n"
    return [sys.executable, "-c", code if torch.cuda.is_available() else simulate + code]


SERVE = [*python("from opserve_service.cli import main; main()"), "serve"]


@pytest.mark.model
def test_minilm_matches_the_cpu(engine, cpu):
    from huggingface_hub import hf_hub_download

    from tests.onnx_import.encoders import tokens

    graph = opserve.from_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).to_dict()
    inputs = tokens(["input_ids", "attention_mask", "token_type_ids"], 2, 11, vocabulary=30522)
    call = engine.bind(engine.compile(graph, padding_mask="attention_mask"), inputs)
    ops = [step["op"] for step in call.explain()["steps"]]
    assert [ops.count(op) for op in ("attention", "add+layer_norm", "matmul+bias", "gelu")] == [6, 13, 36, 6]
    expected = cpu.run(graph, inputs)["last_hidden_state"] * inputs["attention_mask"][..., None]
    np.testing.assert_allclose(call.run()["last_hidden_state"], expected, rtol=0, atol=2e-5)


def test_random_weights_of_minilms_shape_match_pytorch(engine):
    encoder = Encoder()
    inputs = encoder.tokens([9])
    expected = encoder.in_pytorch("cpu", torch.float64)(inputs)
    np.testing.assert_allclose(engine.run(encoder.graph(), inputs)["hidden"], expected, rtol=0, atol=2e-5)


def test_a_server_runs_ops_graphs_and_gradients_on_either_device(start_server):
    server = start_server(
        "--devices", "cpu,cuda:0", command=SERVE, env=SETTINGS | {"OPSERVE_CUDA_MEMORY_BYTES": "2 GiB"}
    )
    assert server.http.get("/v1/info").json()["devices"] == ["cpu", "cuda:0"]
    encoder = Encoder(1, 16, 2, 50)
    with opserve.Client(server.url) as client:
        graph = opserve.Graph.from_json(encoder.graph())
        model = client.register("encoder", graph, batch=True, padding_mask="mask")
        for length in (5, 9, 12):
            inputs = encoder.tokens([length])
            actual, expected = (model.run(inputs, device=device)["hidden"] for device in ("cuda", "cpu"))
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)
        with pytest.raises(opserve.Invalid, match="index 50 is out of range"):
            model.run(inputs | {"ids": inputs["ids"] * 0 + 50}, device="cuda:0")

        g = opserve.Graph()
        g.output("y", g.reduce_sum(g.tanh(g.input("x", "float32", [2]))))
        grads = client.grad(g, {"x": [0, 1]}, of="y", wrt=["x"], device="cuda")
        np.testing.assert_allclose(grads["x"], 1 - np.tanh([0, 1]) ** 2, rtol=1e-6)

    assert server.http.post("/v1/ops/add", json=ADD | {"device": "cuda"}).json()["outputs"]["out"]["data"] == [4, 6]
    assert (
        "cuda:1" in error_of(server.http.post("/v1/ops/add", json=ADD | {"device": "cuda:1"}), 422, "invalid")["error"]
    )
    large = {"inputs": {}, "attrs": {"limit": 1 << 26}, "device": "cuda"}
    assert "memory" in error_of(server.http.post("/v1/ops/range", json=large), 413, "too_large")["error"]
    wait_until(lambda: {"cpu", "cuda:0"} <= {line.get("device") for line in server.logs()})


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Of a server whose calls go to the GPU, where two KV caches fit."""
    store, env = tmp_path_factory.mktemp("store"), SETTINGS | {"OPSERVE_CUDA_MEMORY_BYTES": "4 GiB"}
    with (
        Server("--devices", "cuda:0,cpu", data_dir=store, env=env, command=SERVE) as server,
        opserve.Client(server.url) as client,
    ):
        yield client


@pytest.fixture
def cpu_client(server):
    with opserve.Client(server.url) as client:
        yield client


@pytest.mark.parametrize(("precision", "atol"), [(None, 1e-5), ("int8", 0.02)])
def test_a_server_embeds_texts_as_the_cpu_does(client, cpu_client, tmp_path, precision, atol):
    graph, texts = opserve.from_pretrained(write_bert(tmp_path)), ["the cat sat on the mat", "", "paris", "rain " * 20]
    client.register("embed", graph, precision=precision)
    cpu_client.register("embed", graph)
    np.testing.assert_allclose(client.embed("embed", texts), cpu_client.embed("embed", texts), rtol=0, atol=atol)


def test_a_server_streams_the_cpus_tokens_and_caches_prompts(client, cpu_client, tmp_path):
    graph, options = opserve.from_pretrained(write_llama(tmp_path, layers=1)), {"temperature": 0, "max_tokens": 4}
    prompts = ["the cat sat on the mat " * 3, "hello world", "what is the capital of france"]
    for each in (client, cpu_client):
        each.register("chat", graph)

    def streamed(prompt):
        return "".join(piece.text for piece in client.complete("chat", prompt, stream=True, **options))

    expected = [cpu_client.complete("chat", prompt, **options).text for prompt in prompts]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(streamed, prompts)) == expected
    again = client.complete("chat", prompts[0], **options)
    assert again.text == expected[0] and again.usage.cached_tokens >= 16


def test_more_models_generate_than_caches_fit(client, tmp_path):
    for seed in range(3):
        client.register(f"model{seed}", opserve.from_pretrained(write_llama(tmp_path / str(seed), layers=1, seed=seed)))
    texts = [client.complete(f"model{seed}", "hello", temperature=0, max_tokens=2).text for seed in (0, 1, 2, 0)]
    assert texts[0] == texts[3]


FAULTY = """
import os, pathlib, torch
from opserve_service.cli import main

add, fault = torch.add, pathlib.Path(os.environ["FAULT"])

def failing_add(*operands):
    if fault.exists():
        raise torch.OutOfMemoryError() if fault.read_text() == "memory" else RuntimeError("CUDA error: unknown error")
    return add(*operands)

torch.add = failing_add
main()
"""


def test_a_server_outlives_a_full_gpu_and_replaces_the_process_of_a_failed_one(start_server, tmp_path):
    fault = tmp_path / "fault"
    command = [*python(FAULTY), "serve"]
    server = start_server("--devices", "cuda", command=command, env=SETTINGS | {"FAULT": str(fault)})
    first = server.pids()
    fault.write_text("memory")
    assert "free memory" in error_of(server.http.post("/v1/ops/add", json=ADD), 413, "too_large")["error"]
    assert server.is_ready() and server.pids() == first
    fault.write_text("lost")
    assert "cuda:0 has failed" in error_of(server.http.post("/v1/ops/add", json=ADD), 503, "unavailable")["error"]
    fault.unlink()
    wait_until(lambda: server.pids() not in ([], first) and server.is_ready())
    assert server.http.post("/v1/ops/add", json=ADD).status_code == 200


NO_DRIVER = """
from opserve_engine.backends.cuda import self_check
from opserve_service.cli import main

def activate(*given):
    raise AssertionError("libcuda.so cannot found!")

self_check.activate = activate
main()
"""


def test_a_server_whose_triton_finds_no_driver_does_not_start(tmp_path):
    command = [*python(NO_DRIVER), "serve", "--devices", "cuda", "--port", "0", "--data-dir", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode and (done.stdout + done.stderr).count("does not run: libcuda.so cannot found") == 1


def test_the_benchmark_runs():
    command = [*python("from benchmarks.cuda import main; main()"), "--tiny", "--rounds", "1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = {"Ceilings": 1, "| attention": 4, "| residual": 1, "| MiniLM": 2, "| embedding": 2, "| generation": 2}
    assert {word: done.stdout.count(word) for word in rows} == rows
