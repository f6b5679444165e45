"""A text model in the store: its tokenizer goes wherever its version does."""

from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import opserve
from opserve.cli import app
from tests.support.models import write_bert, write_llama

BIAS = "embeddings.LayerNorm.bias"


def command(server, *words):
    return CliRunner().invoke(app, [*map(str, words), "--url", server.url, "--api-key", server.api_key]).output


def test_a_tokenizer_is_rolled_back_collected_and_backed_up(start_server, folders, tmp_path):
    first, second = start_server(), start_server()
    with opserve.Client(first.url) as client, opserve.Client(second.url) as restored:
        client.register("m", opserve.from_pretrained(folders["embed"]))
        old = client.tokenize("m", "the cat")
        client.register("m", opserve.from_pretrained(write_llama(tmp_path)), force=True)
        new = client.tokenize("m", "the cat")
        client.graph("m").activate(1, force=True)
        assert client.tokenize("m", "the cat") == old != new
        assert first.http.post("/v1/store/collect", json={"min_age_seconds": 0}).json()["removed"] == []
        second.http.post("/v1/store/import", content=first.http.get("/v1/store/export").content).raise_for_status()
        assert (restored.tokenize("m", "the cat"), restored.tokenize("m:2", "the cat")) == (old, new)
        client.graph("m").delete()
        first.http.post("/v1/store/collect", json={"min_age_seconds": 0})
        assert client.tensors() == []


def test_it_is_an_ordinary_graph(client, server, folders):
    graph = opserve.from_pretrained(folders["embed"])
    assert client.register("embed", graph).version == 1  # what --model made
    info = client.graph("embed").info()
    assert opserve.Graph.from_json(info["graph"]).text == graph.text
    assert info["options"] == {"batch": True, "padding_mask": "attention_mask"}
    ids = np.int64([client.tokenize("embed", "the cat")])
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    np.testing.assert_allclose(client.run(graph, inputs)["embedding"][0], client.embed("embed", "the cat"), atol=1e-6)
    body = {"graph": graph.to_json(), "inputs": {key: x.tolist() for key, x in inputs.items()}}
    assert server.http.post("/v1/run", json=body).status_code == 200
    assert client.grad("embed", inputs, of="embedding", wrt=[BIAS])[BIAS].shape == (32,)
    assert server.http.get("/v2/models/embed").json()["outputs"][0]["name"] == "embedding"


def test_update_replaces_constants_and_keeps_the_rest(client, server, folders, name):
    first = client.register(name, opserve.from_pretrained(folders["classify"]), precision="int16")
    weight, bias = np.zeros((3, 32)), [0.0, np.log(2), 0.0]
    second = client.graph(name).update(constants={"classifier.weight": weight, "classifier.bias": bias})
    assert second.version == first.version + 1
    assert client.classify(name, "a")[0] == {"label": "neutral", "score": pytest.approx(0.5)}
    assert second.info()["options"] == first.info()["options"]
    assert first.update(constants={"classifier.bias": bias}, activate=False).version == second.version + 1
    assert client.graph(name).info()["version"] == second.version
    with pytest.raises(opserve.Invalid, match=r'Did you mean "classifier\.bias"'):
        first.update(constants={"classifier.bais": bias})
    with pytest.raises(opserve.Invalid, match=r"shape \[3\], but has \[1\]"):
        first.update(constants={"classifier.bias": [1.0]})
    with opserve.Client(server.url, api_key=server.infer_key) as other, pytest.raises(opserve.Forbidden):
        other.graph(name).update(constants={"classifier.bias": bias})


@pytest.mark.parametrize(
    ("change", "where"),
    [
        ({"task": "translate"}, "graph.text.task"),
        ({"task": "embed"}, "graph.outputs"),
        ({"task": "tag"}, "graph.outputs"),
        ({"labels": ["one"]}, "graph.text.labels"),
        ({"max_tokens": 3}, "graph.text.max_tokens"),
        ({"tokenizer": "{}"}, "graph.text.tokenizer"),
        ({"default_prompt_name": "query"}, "graph.text.default_prompt_name"),
    ],
)
def test_a_text_that_does_not_fit_its_graph_is_refused(client, folders, name, change, where):
    graph = opserve.from_pretrained(folders["classify"])
    graph.text = replace(graph.text, **change)
    with pytest.raises(opserve.Invalid) as raised:
        client.register(name, graph)
    assert raised.value.where == where


def test_a_change_of_task_needs_force(server, client, folders, name):
    def current():
        return client.graph(name).info()["version"]

    plain, embedder = opserve.from_pretrained(folders["embed"]), opserve.from_pretrained(folders["embed"])
    plain.text = None
    without_task = client.register(name, plain)
    tagger = client.register(name, opserve.from_pretrained(folders["tag"]))  # no call for a task can break
    stored = client.register(name, embedder, activate=False)
    bias = {BIAS: np.zeros(32)}
    for change in (
        lambda **force: client.register(name, embedder, **force),
        lambda **force: client.register(name, plain, **force),
        lambda **force: stored.update(constants=bias, **force),
        stored.activate,
        without_task.activate,
    ):
        before = len(stored.versions())
        with pytest.raises(opserve.InUse, match="serves the task tag"):
            change()
        assert (current(), len(stored.versions())) == (tagger.version, before)
        change(force=True)
        assert current() != tagger.version
        tagger.activate(force=True)
    for words in ["push", name, folders["embed"]], ["activate", name, stored.version]:
        assert ("--force" in command(server, *words), current()) == (True, tagger.version)
        assert "is current" in command(server, *words, "--force")
        assert client.embed(name, "the cat").shape == (32,)
        tagger.activate(force=True)


def test_a_push_with_an_infer_key_names_the_role_that_it_needs(server, folders, name):
    words = ["push", name, str(folders["embed"]), "--url", server.url, "--api-key", server.infer_key]
    assert "needs a key with the role admin, but this one's is infer" in CliRunner().invoke(app, words).output


def test_push_takes_a_folder(server, client, name, tmp_path):
    folder = write_bert(tmp_path, "rerank")
    assert "rerank, up to 64 tokens" in command(server, "push", name, folder)
    flags = "--task", "classify", "--precision", "int8", "--force"
    assert "task:    classify" in command(server, "push", name, folder, *flags)
    assert client.graph(name).info()["options"]["precision"] == "int8"
    assert "task:     classify" in command(server, "graphs")
    assert "hf://org/model" in command(server, "push", name, "org/model")
    assert "--task goes with" in command(server, "push", name, folder / "config.json", "--task", "embed")
