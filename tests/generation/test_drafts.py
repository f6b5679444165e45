"""A draft model is part of its model's version: pushed, registered or given with --draft."""

import asyncio
import json
import os
import shutil
from contextlib import closing
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from pydantic import ValidationError
from typer.testing import CliRunner

import opserve
from opserve.cli import app
from opserve.errors import InUse, Invalid
from opserve_engine import Engine
from opserve_service.scheduler import Scheduler
from opserve_service.settings import Settings
from opserve_service.store import Options, Store, folder_stamps, upkeep
from opserve_service.store import preload as preload_module
from opserve_service.store.compiling import built_to_stored
from opserve_service.store.drafts import DRAFT_PRECISION
from opserve_service.store.tensor_file import file_of
from opserve_service.tasks import Loader
from tests.support import Server
from tests.support.gguf_files import converted, write_gguf
from tests.support.hub import Hub
from tests.support.models import write_bert, write_llama

MODEL, DRAFT = "hf://org/big", "hf://org/small"


def write_small(folder, seed=1):
    return write_llama(folder, seed=seed, width=32, layers=1, max_tokens=128)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    other = write_small(root / "other")
    form = json.loads((other / "tokenizer.json").read_text())
    ids = form["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    (other / "tokenizer.json").write_text(json.dumps(form))
    return SimpleNamespace(
        big=write_llama(root / "big"),
        small=write_small(root / "small"),
        other=other,
        first_difference=ids["b"],
        embed=write_bert(root / "embed", width=16, layers=1),
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its own, since a test collects and exports the whole store."""
    with Server(data_dir=tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.fixture
def client(server):
    with opserve.Client(server.url) as connected:
        yield connected


@pytest.fixture
def cli(server):
    def run(*words, code=0, url=server.url):
        result = CliRunner().invoke(app, [*map(str, words), "--url", url], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return " ".join(result.output.split())

    return run


def entry(client, name):
    return next((graph for graph in client.graphs() if graph["name"] == name), None)


def refs_of(graph):
    return {value["ref"] for value in graph["constants"].values() if isinstance(value, dict)}


def test_a_push_and_an_update_keep_the_draft_until_it_is_reset(cli, client, folders):
    assert "draft: small, up to 128 tokens options" in cli("push", "kept", folders.big, "--draft", folders.small)
    assert "draft: small, up to 128 tokens" in cli("graphs")
    draft = client.graph("kept").info()["draft"]
    assert "version 1 is current" in cli("push", "kept", folders.big)
    assert "tokens, kept from version 1" in cli("push", "kept", folders.big, "--precision", "int16")
    updated = client.graph("kept").update(constants={"model.norm.weight": np.ones(64)})
    assert (updated.version, updated.info()["draft"]) == (3, draft)

    assert "drop it with --reset" in cli("push", "kept", folders.other, code=1)
    assert "--reset" not in cli("push", "kept", folders.big, "--draft", folders.other, code=1)
    assert "draft" not in cli("push", "kept", folders.other, "--reset")
    assert [version["text"].get("draft", {}).get("name") for version in updated.versions()] == [*["small"] * 3, None]


def test_its_weights_are_counted_as_int8_and_change_no_reply(client, folders):
    big, small = map(opserve.from_pretrained, (folders.big, folders.small))
    client.register("plain", big)
    client.register("alone", small, precision="int8")
    client.register("both", big, draft=small)
    plain, alone, both = (entry(client, name) for name in ("plain", "alone", "both"))
    assert both["memory_bytes"] == pytest.approx(plain["memory_bytes"] + alone["memory_bytes"], rel=0.01)
    assert both["disk_bytes"] > plain["disk_bytes"] + sum(np.asarray(x).nbytes for x in small.constants.values()) / 2
    replies = [client.chat(name, "hello", temperature=0, max_tokens=8, logprobs=0) for name in ("plain", "both")]
    assert (replies[0].text, replies[0].logprobs) == (replies[1].text, replies[1].logprobs)


def test_a_quantised_and_padded_gguf_file_drafts_for_a_folder_and_stays_as_it_is(cli, client, folders, tmp_path):
    metadata, tensors = converted(folders.small)
    metadata["tokenizer.ggml.tokens"] += [f"[PAD{index}]" for index in range(8)]
    metadata["tokenizer.ggml.token_type"] += [int(gguf.TokenType.UNUSED)] * 8
    for name in ("token_embd.weight", "output.weight"):
        tensors[name] = np.pad(tensors[name], [(0, 8), (0, 0)])
    kind = gguf.GGMLQuantizationType.Q4_0
    tensors |= {name: (gguf.quantize(x, kind), kind.name) for name, x in tensors.items() if x.ndim == 2}
    write_gguf(file := tmp_path / "small.gguf", metadata, tensors)
    cli("push", "gguf-alone", file)
    cli("push", "gguf-plain", folders.big)
    assert "draft: small.gguf" in cli("push", "gguf-both", folders.big, "--draft", file)
    plain, alone, both = (entry(client, f"gguf-{name}")["memory_bytes"] for name in ("plain", "alone", "both"))
    assert both - plain == pytest.approx(alone, rel=0.02)


@pytest.mark.parametrize(
    ("model", "draft", "message"),
    [
        ("big", "other", "another tokenizer: token {} spells 'a' for the model, and 'b' for the draft"),
        ("big", "embed", "but the draft has the task embed"),
        ("embed", "small", "but the model has the task embed"),
    ],
)
def test_a_draft_that_does_not_fit_is_refused(client, folders, model, draft, message):
    model, draft = (opserve.from_pretrained(getattr(folders, name)) for name in (model, draft))
    with pytest.raises(Invalid, match=message.format(folders.first_difference)):
        client.register("refused", model, draft=draft)
    assert entry(client, "refused") is None


def test_a_malformed_draft_is_refused_with_nothing_stored(server, folders, tmp_path):
    big, small = (opserve.from_pretrained(x).to_json() for x in (folders.big, write_small(tmp_path, seed=7)))
    before = server.http.get("/v1/tensors").json()
    for draft, where, message in [
        ({"graph": small, "draft": {"graph": small}}, "draft", "draft cannot have a draft"),
        ({"graph": small | {"draft": {"graph": small}}}, "draft", "draft cannot have a draft"),
        ({"graph": 3}, "draft.graph", "must be an object"),
        ({"graph": {}}, "draft", "the draft is not a text model"),
        ({"graph": small | {"outputs": ["input_ids"]}}, "draft.graph.outputs", '"logits"'),
        ({"graph": small | {"text": small["text"] | {"tokenizer": "{"}}}, "draft.graph.text.tokenizer", "be read"),
    ]:
        reply = server.http.put("/v1/graphs/malformed", json={"graph": big, "draft": draft})
        assert (reply.status_code, reply.json()["where"]) == (422, where)
        assert message in reply.json()["error"]
    assert server.http.get("/v1/tensors").json() == before


def test_its_tensors_are_kept_backed_up_verified_and_collected(cli, client, server, start_server, folders, tmp_path):
    cli("push", "backed", folders.big, "--draft", write_small(tmp_path / "own", seed=5))
    draft = client.graph("backed").info()["draft"]
    ref = draft["graph"]["constants"]["lm_head.weight"]["ref"]

    def collected():
        return server.http.post("/v1/store/collect", json={"min_age_seconds": 0}).json()["removed"]

    assert refs_of(draft["graph"]).isdisjoint(collected())
    with pytest.raises(InUse):
        client.delete_tensor(ref)
    cli("store", "export", tmp_path / "backup.tar")
    other = start_server(data_dir=tmp_path / "restored")
    cli("store", "import", tmp_path / "backup.tar", url=other.url)
    assert other.http.get("/v1/graphs/backed").json() == server.http.get("/v1/graphs/backed").json()
    (tmp_path / "restored" / file_of(ref)).unlink()
    assert file_of(ref) in cli("store", "verify", url=other.url, code=1)
    client.graph("backed").delete()
    assert ref in collected()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as running:
        write_llama(running.root / "big")
        write_small(running.root / "small")
        running.stand_in(monkeypatch)
        yield running


def test_a_restart_asks_the_hub_nothing(start_server, hub, tmp_path):
    def start(*flags, **env):
        with start_server("--model", f"chat={MODEL}", *flags, data_dir=tmp_path / "store", env=hub.env | env) as server:
            [listed] = server.http.get("/v1/graphs").json()["graphs"]
            return listed

    first = start("--draft", DRAFT)
    assert (first["text"]["draft"]["name"], first["text"]["draft"]["revision"]) == ("org/small", hub.head("small"))
    write_small(hub.root / "small", seed=2)
    shutil.rmtree(hub.cache)
    hub.requests.clear()
    assert (start(OPSERVE_DRAFT=f"chat={DRAFT}"), hub.requests) == (first, [])


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store", 1 << 30, [Engine("cpu", 1)])


@pytest.fixture
def start(store):
    def started(draft, model=MODEL, precision=None):
        """The current version, and the newest."""
        preload_module.preload(store, "chat", model, precision, draft)
        index = store.graph("chat").index()
        return index.current, index.last

    return started


def test_adding_changing_and_dropping_the_flag_make_versions_at_the_stored_commits(start, store, hub):
    graph, old = store.graph("chat"), (hub.head("big"), hub.head("small"))

    def commits(number):
        text = graph.summary(number).text
        return text["revision"], text["draft"]["revision"]

    assert start(None) == (1, 1)
    write_llama(hub.root / "big", seed=3)
    assert start(DRAFT) == start(DRAFT) == (2, 2)
    write_small(hub.root / "small", seed=2)
    hub.requests.clear()
    assert start(DRAFT, precision="int8") == (3, 3)
    assert (commits(2), commits(3), [x for x in hub.requests if "safetensors" in x]) == (old, old, [])
    assert start(f"{DRAFT}@{hub.head('small')}") == (4, 4)
    assert commits(4) == (old[0], hub.head("small"))
    assert start(None) == (5, 5)
    assert graph.fingerprint(5) == graph.fingerprint(1)
    assert b"draft" not in graph.read(graph.file_of(5)) + graph.read(graph.index_file)


def test_a_change_of_draft_displaces_no_release(start, store, hub, folders):
    assert start(DRAFT) == (1, 1)
    graph, arrays = built_to_stored(opserve.from_pretrained(folders.small))
    store.put_version(store.graph("chat"), graph, None, arrays, Options(), lambda _, new: {"current": new.version})
    assert start(str(folders.small)) == (2, 3)


def test_a_drafts_folder_is_read_again_only_when_it_changes(start, hub, monkeypatch):
    monkeypatch.setattr(folder_stamps, "SETTLED_SECONDS", 0)
    folder = str(hub.root / "small")
    assert start(folder) == (1, 1)
    with monkeypatch.context() as patch:
        patch.setattr(preload_module, "read_model", lambda *_: pytest.fail("it was read"))
        assert start(folder) == (1, 1)
    write_small(folder, seed=2)
    hub.requests.clear()
    assert (start(folder), hub.requests) == ((2, 2), [])


def test_a_lost_tensor_of_the_draft_is_stored_again(start, store, hub, tmp_path):
    start(DRAFT)
    ref = store.graph("chat").version(1).draft["graph"]["constants"]["lm_head.weight"]["ref"]
    (tmp_path / "store" / file_of(ref)).unlink()
    assert start(DRAFT) == (1, 1)
    assert upkeep.verify(store.folder, store.tensors)["problems"] == []


def test_a_new_draft_that_cannot_be_had_stops_the_start(start, hub):
    start(None)
    hub.status = 401
    with pytest.raises(opserve.errors.OpserveError, match="org/small"):
        start(DRAFT)


def test_a_loaded_model_has_its_draft_with_its_own_context(folders, tmp_path):
    settings, engines = Settings(data_dir=tmp_path), [Engine("cpu", 1)]
    with closing(Loader(settings, Scheduler(settings, engines))) as loader:
        for _ in ("stored", "restarted"):
            store = Store(tmp_path, 1 << 30, engines, None, loader)
            preload_module.preload(store, "chat", str(folders.big), "int16", str(folders.small))
            model = asyncio.run(store.model("chat"))
            assert (model.text.max_tokens, model.draft.text.max_tokens) == (512, 128)
            assert (list(model.draft.compiled), model.draft.options.precision) == (["cpu"], DRAFT_PRECISION)


def test_the_flag_finds_its_model():
    settings = Settings(model=[MODEL], draft=["./a=b/../small"])
    assert Settings(**settings.model_dump(exclude_unset=True)).drafts == {"big": os.path.abspath("small")}
    assert Settings(model=f"a={MODEL},b={MODEL}", draft=f"b={DRAFT}").drafts == {"b": DRAFT}


@pytest.mark.parametrize(
    ("model", "draft", "message"),
    [
        ([], [DRAFT], "--draft goes with --model"),
        ([MODEL], [f"chat={DRAFT}"], "names 'chat', which is no --model; the models are big"),
        ([MODEL, f"b={MODEL}"], [DRAFT], "must name its model"),
        ([MODEL], [DRAFT, f"big={DRAFT}"], "twice for one model"),
    ],
)
def test_a_flag_that_fits_no_model_is_refused(model, draft, message):
    with pytest.raises(ValidationError, match=message):
        Settings(model=model, draft=draft)
