import pytest

import opserve
from tests.support import Server
from tests.support.models import write_bert

KEYS = {"admin": "an-admin-key-0123456789", "infer": "an-infer-key-0123456789"}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """A tiny model for each task, in a folder of that name. Each reads at most 64 tokens."""
    root = tmp_path_factory.mktemp("models")
    write_bert(root / "embed", prompts={"query": "query: "}, include_prompt=False)
    return {"embed": root / "embed"} | {task: write_bert(root / task, task) for task in ("rerank", "classify", "tag")}


@pytest.fixture(scope="session")
def server(folders, tmp_path_factory):
    """It serves the four models, with small batches and low limits. Tests that add an embedder delete it again."""
    root = tmp_path_factory.mktemp("text")
    (root / "keys").write_text(f"app infer {KEYS['infer']}\n")
    flags = [word for folder in folders.values() for word in ("--model", folder)]
    flags += ["--max-batch-tokens", 128, "--max-texts", 3000, "--max-request-tokens", 150_000]
    with Server(*flags, "--api-key", KEYS["admin"], "--key-file", root / "keys", data_dir=root / "store") as running:
        running.infer_key = KEYS["infer"]
        yield running


@pytest.fixture(scope="session")
def client(server):
    with opserve.Client(server.url, api_key=server.api_key) as connected:
        yield connected


@pytest.fixture
def name(client):
    """A graph's name, which is free again after the test."""
    yield "extra"
    if "extra" in [graph["name"] for graph in client.graphs()]:
        client.graph("extra").delete()
