"""A GGUF file is served by its name: pushed or with --model, from a disk or from the Hub."""

import gguf
import pytest
from typer.testing import CliRunner

import opserve
from opserve.cli import app
from opserve_engine import Engine
from opserve_service.settings import Settings
from opserve_service.store import Store
from opserve_service.store.preload import preload
from tests.support.gguf_files import converted, write_gguf
from tests.support.hub import Hub

FILE = "hub/tiny/Q8_0/tiny-Q8_0.gguf"
SOURCE = "hf://org/tiny/Q8_0/tiny-Q8_0.gguf"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as running:
        running.stand_in(monkeypatch)
        yield running


@pytest.fixture
def blocks(llama):
    matrices = {name: x for name, x in converted(llama)[1].items() if x.ndim == 2}
    return {name: (gguf.quantize(x, gguf.GGMLQuantizationType.Q8_0), "Q8_0") for name, x in matrices.items()}


@pytest.fixture
def push(server):
    def pushed(*words, code=0):
        result = CliRunner().invoke(app, ["push", *map(str, words), "--url", server.url], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return " ".join(result.output.split())

    return pushed


def reply(client, model):
    """A chat's text, and the log-probability of each of its tokens."""
    answer = client.chat(model, "hello world", temperature=0, max_tokens=8, logprobs=0)
    assert answer.logprobs
    return answer.text, answer.logprobs


def test_a_pushed_file_answers_as_its_folder_does(push, client, write, llama):
    push("gguf-folder", llama)
    assert "generate, up to 512 tokens" in push("gguf-file", write())
    assert reply(client, "gguf-file") == reply(client, "gguf-folder")


def test_a_quantised_file_inherits_no_precision_and_is_not_rounded_again(push, client, write, blocks):
    push("gguf-blocks", write(), "--precision", "int16")
    assert "--precision int16" in push("gguf-blocks", write())
    file = write(tensors=blocks, name="blocks.gguf")
    assert "--precision" not in push("gguf-blocks", file)
    wanted = reply(client, "gguf-blocks")
    for precision in ("int8", "int4"):
        push("gguf-blocks", file, "--precision", precision)
        assert reply(client, "gguf-blocks") == wanted


def test_a_push_names_a_bad_file(push, tmp_path):
    (tmp_path / "bad.gguf").write_text("<html>")
    assert "bad.gguf: the file is not a GGUF file" in push("gguf-bad", tmp_path / "bad.gguf", code=1)


def test_a_server_starts_with_files(start_server, hub, push, client, write, blocks):
    file = write(tensors=blocks, name=FILE)
    assert f"from {SOURCE}" in push("gguf-hub", SOURCE)
    with opserve.Client(start_server("--model", SOURCE, "--model", f"own={file}", env=hub.env).url) as started:
        assert reply(started, "tiny-Q8_0") == reply(started, "own") == reply(client, "gguf-hub")


def test_a_split_file_is_named_without_its_part():
    given = Settings(model=["hf://org/x/a/big-Q4_0-00001-of-00002.gguf@v1", "small.GGUF"])
    assert list(given.models) == ["big-Q4_0", "small"]


def test_the_hub_gives_a_file_at_a_revision_and_no_other_file(hub, write, monkeypatch):
    write(name=FILE), write(name="hub/tiny/other.gguf")
    first = hub.head("tiny")
    write({"llama.context_length": 99}, name=FILE)
    assert opserve.from_pretrained(SOURCE).text.max_tokens == 99
    text = opserve.from_pretrained(f"{SOURCE}@{first}").text
    assert (text.max_tokens, text.revision) == (512, first)
    assert {request.rpartition("/")[2] for request in hub.requests if "/resolve/" in request} == {"tiny-Q8_0.gguf"}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert opserve.from_pretrained(SOURCE).text.max_tokens == 99


def test_the_hub_gives_every_part_of_a_split_file(hub, llama, write):
    write_gguf(hub.root / "tiny/model.gguf", *converted(llama), split_max_tensors=16)
    graph = opserve.from_pretrained("hf://org/tiny/model-00001-of-00002.gguf")
    assert graph.to_json()["constants"] == opserve.from_pretrained(write()).to_json()["constants"]


@pytest.mark.parametrize("source", ["hf://org/tiny", "hf://org/tiny/other.gguf"])
def test_a_repositorys_files_are_listed_to_choose_from(hub, write, source):
    write(name=FILE)
    with pytest.raises(opserve.NotFound, match=r"hf://org/tiny/FILE, are: Q8_0/tiny-Q8_0\.gguf"):
        opserve.from_pretrained(source)


def test_a_restart_keeps_the_commit_that_it_has(hub, write, tmp_path):
    write(name=FILE)
    store = Store(tmp_path / "store", 1 << 30, [Engine("cpu", 1)])
    preload(store, "chat", SOURCE, None)
    write({"llama.context_length": 99}, name=FILE)
    hub.requests.clear()
    preload(store, "chat", SOURCE, "int16")
    assert (store.graph("chat").version(2).graph["text"]["max_tokens"], hub.requests) == (512, [])
