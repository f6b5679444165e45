"""`opserve serve --model`: what is served changes only when someone asks."""

import json
import logging
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from pydantic import ValidationError

import opserve
from opserve import wire
from opserve.models.loader import read_model
from opserve_engine import Engine
from opserve_service.settings import Settings
from opserve_service.store import Options, Store, builds, upkeep
from opserve_service.store import hub as hub_module
from opserve_service.store import preload as preload_module
from opserve_service.store.tensor_file import file_of
from tests.store.helpers import flip_bit, ref_of, unpack_release
from tests.support import wait_until
from tests.support.hub import Hub
from tests.support.models import write_bert
from tests.support.server import SERVE, clean_env

SOURCE = "hf://org/embed"
BIAS = "embeddings.LayerNorm.bias"


def write_model(folder, task="embed", seed=0):
    shutil.rmtree(folder, ignore_errors=True)
    return str(write_bert(folder, task, seed=seed, width=16, layers=1))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub(tmp_path / "hub") as running:
        write_model(running.root / "embed")
        running.stand_in(monkeypatch)
        monkeypatch.setattr(hub_module, "_silent_endpoints", set())
        yield running


class Starts:
    """Starts on one data folder, each with a store of its own as a process has, and an operator between them."""

    def __init__(self, data_dir, monkeypatch):
        self.dir, self._patch, self._engine = data_dir, monkeypatch, Engine("cpu", 1)
        self.graph = self.store().graph("embed")

    def store(self):
        return Store(self.dir, 1 << 30, [self._engine])

    def __call__(self, source=SOURCE, precision=None, name="embed"):
        """The current version, and the newest."""
        preload_module.preload(self.store(), name, source, precision)
        index = self.store().graph(name).index()
        return index.current, index.last

    def text(self, number):
        return self.graph.version(number).graph["text"]

    def push(self, source, **constants):
        model = opserve.from_pretrained(source)
        model.constants.update(constants)
        self.store().put_graph("embed", wire.decode(json.dumps(model.to_json()).encode(), wire.JSON), Options(), True)

    def activate(self, number):
        with self.graph.folder.changing():
            self.graph.release(number, force=False)

    def upgrade(self, build, mend=lambda text: replace(text, max_tokens=40)):
        """To a release whose reader gives another text."""

        def read(*args):
            model = read_model(*args)
            model.text = mend(model.text)
            return model

        self._patch.setattr(preload_module, "build_of", lambda package: build)
        self._patch.setattr(preload_module, "read_model", read)


@pytest.fixture
def start(tmp_path, monkeypatch, caplog):
    logger = logging.getLogger("opserve")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.WARNING, "opserve")
    return Starts(tmp_path / "store", monkeypatch)


@pytest.fixture(params=["hub", "folder"])
def source(request, hub):
    return SOURCE if request.param == "hub" else str(hub.root / "embed")


def test_a_restart_asks_the_hub_nothing_and_serves_the_same_vectors(start_server, hub, tmp_path):
    def start(**options):
        flags = "--model", SOURCE, "--processes", 2
        return start_server(*flags, data_dir=tmp_path / "store", env=hub.env, **options)

    def embed(server):
        return server.http.post("/v1/embeddings", json={"model": "org/embed", "input": "the cat"})

    hub.is_open.clear()
    server = start(ready=False)
    assert (server.http.get("/health/live").status_code, embed(server).status_code) == (200, 503)
    hub.is_open.set()
    wait_until(server.is_ready)
    expected = embed(server).raise_for_status().json()
    downloads = [request for request in hub.requests if request.startswith("GET") and "model.safetensors" in request]
    assert (len(server.pids()), len(downloads)) == (2, 1)
    server.kill()

    write_model(hub.root / "embed", seed=1)
    shutil.rmtree(hub.cache)  # as in a new container
    hub.requests.clear()
    assert (embed(start()).json(), hub.requests) == (expected, [])


def test_a_model_that_cannot_be_loaded_ends_the_server(hub, tmp_path):
    flags = ["--port", "0", "--data-dir", tmp_path / "store", "--model", "hf://org/other", "--processes", "2"]
    ended = subprocess.run([*SERVE, *flags], env=clean_env(hub.env), capture_output=True, text=True, timeout=60)
    assert ended.returncode == 1
    assert (ended.stdout + ended.stderr).count("does not give hf://org/other") == 1


def test_only_a_revision_or_a_push_moves_the_commit(start, hub):
    def commit_of_new_weights(seed):
        write_model(hub.root / "embed", seed=seed)
        return hub.head("embed")

    first = hub.head("embed")
    assert start() == (1, 1)
    second = commit_of_new_weights(1)
    shutil.rmtree(hub.cache)
    assert (start(), start(precision="int8"), start(f"{SOURCE}@main")) == ((1, 1), (2, 2), (3, 3))
    third = commit_of_new_weights(2)
    assert (start(f"{SOURCE}@main"), start(f"{SOURCE}@main", "int8"), start()) == ((3, 3), (4, 4), (5, 5))
    start.push(SOURCE)
    commit_of_new_weights(3)
    assert (start(), start(precision="int8")) == ((6, 6), (6, 7))
    assert [start.text(number)["revision"] for number in range(1, 8)] == [first] * 2 + [second] * 3 + [third] * 2


def test_a_release_stays_current_and_the_log_says_how_to_replace_it(start, source, caplog):
    start(source)
    start.push(source, **{BIAS: np.zeros(16, np.float32)})
    assert (start(source), caplog.messages) == ((2, 2), [])
    assert start(source, "int8") == start(source, "int8") == (2, 3)
    [warning] = caplog.messages
    assert "`opserve activate embed 3`" in warning
    assert start.graph.summary(3).options["precision"] == "int8"
    start.activate(3)
    assert start(source, "int16") == (4, 4)


def test_a_rollback_is_a_release_too(start, tmp_path):
    folder = write_model(tmp_path / "model")
    assert start(folder) == start(folder) == (1, 1)
    write_model(tmp_path / "model", seed=1)
    assert start(folder) == (2, 2)
    start.activate(1)
    assert (start(folder), start(folder, "int8")) == ((1, 2), (1, 3))
    start.store().delete_graph("embed", 3)
    assert start(folder, "int8") == (1, 3)
    start.store().delete_graph("embed")
    assert start(folder, "int8") == (4, 4)


def test_a_version_that_was_pushed_first_is_not_displaced(start, source):
    start.push(source, **{BIAS: np.zeros(16, np.float32)})
    assert start(source) == (1, 2)


def test_a_model_of_another_task_waits_for_force(start, tmp_path, caplog):
    assert start(write_model(tmp_path / "first")) == (1, 1)
    assert start(write_model(tmp_path / "tagger", "tag")) == (1, 2)
    assert "`opserve activate embed 2 --force`" in caplog.text
    assert start(write_model(tmp_path / "second", seed=1)) == (3, 3)


def test_a_source_that_is_gone_is_needed_only_for_a_change(start, tmp_path, caplog):
    start(folder := write_model(tmp_path / "model"))
    (tmp_path / "model/model.safetensors").write_text("cut short")
    with pytest.raises(opserve.Invalid):
        start(folder)
    shutil.rmtree(folder)
    assert (start(folder), caplog.messages) == ((1, 1), ["serving the model that the store has"])
    with pytest.raises(opserve.NotFound):
        start(folder, "int8")


def test_with_no_network_the_cache_stands_in_only_if_it_is_whole(start, hub, monkeypatch):
    start()
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert start(precision="int8") == (2, 2)
    next(hub.cache.rglob("tokenizer.json")).unlink()  # as after a download that was cut short
    assert start() == (2, 2)


def weights_downloaded(hub):
    return sum(request.startswith("GET") and "safetensors" in request for request in hub.requests)


def checkpoints_in(*folders):
    return [path for folder in folders for path in folder.rglob("model.safetensors")]


def test_the_store_has_the_only_copy_and_stands_in_for_the_checkpoint(start, hub):
    start()
    assert checkpoints_in(hub.cache, start.dir) == []
    shutil.rmtree(hub.cache)
    start.upgrade("mended")
    assert (start(), start(precision="int8"), start(name="other")) == ((2, 2), (3, 3), (1, 1))
    assert weights_downloaded(hub) == 1
    assert start.graph.version(3).graph["constants"] == start.graph.version(1).graph["constants"]


def test_a_reader_that_wants_a_weight_that_was_left_out_gets_it(start, hub, monkeypatch):
    def read(source, task, open_checkpoint):
        opened = []
        model = read_model(source, task, lambda *args: opened.append(open_checkpoint(*args)) or opened[0])
        assert "pooler.dense.bias" in opened[0] and "pooler.other.bias" not in opened[0]
        model.constant("pooler.dense.bias", opened[0]["pooler.dense.bias"].data)
        return model

    start()
    start.upgrade("with the pooler")
    monkeypatch.setattr(preload_module, "read_model", read)
    assert (start(), weights_downloaded(hub), checkpoints_in(hub.cache, start.dir)) == ((2, 2), 2, [])
    bias = safetensors.numpy.load_file(hub.root / "embed/model.safetensors")["pooler.dense.bias"]
    assert start.graph.version(2).graph["constants"]["pooler.dense.bias"] == {"ref": ref_of(bias)}


def test_a_checkpoint_in_the_hub_s_cache_is_used_and_left_alone(start, hub):
    opserve.from_pretrained(SOURCE)
    [cached] = checkpoints_in(hub.cache)
    before = cached.read_bytes(), cached.stat().st_ctime_ns
    assert (start(), weights_downloaded(hub)) == ((1, 1), 1)
    assert (cached.read_bytes(), cached.stat().st_ctime_ns) == before


def test_a_failed_start_keeps_its_download_for_the_next_or_until_a_collection(start, hub):
    for finish in (lambda: upkeep.collect(start.graph.folder, start.store().tensors)), start:
        with pytest.raises(opserve.Invalid, match="precision"):
            start(precision="int3")
        assert len(checkpoints_in(start.dir)) == 1
        finish()
        assert checkpoints_in(hub.cache, start.dir) == []
    assert weights_downloaded(hub) == 2


def test_a_folder_is_read_again_only_if_its_files_have_changed(start, tmp_path, monkeypatch):
    monkeypatch.setattr("opserve_service.store.folder_stamps.SETTLED_SECONDS", 0)
    reads = []
    start.upgrade("counting", lambda text: reads.append(text) or text)
    folder, other = write_model(tmp_path / "model"), write_model(tmp_path / "other", seed=1)
    assert (start(folder), start(folder), len(reads)) == ((1, 1), (1, 1), 1)
    before = os.stat(weights := f"{folder}/model.safetensors")
    shutil.copyfile(f"{other}/model.safetensors", weights)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert start(folder) == (2, 2)


def test_a_mended_reader_reads_the_same_commit_again(start, hub, source):
    start(source)
    if source == SOURCE:
        write_model(hub.root / "embed", seed=1)
    start.upgrade("unchanged", lambda text: text)
    hub.requests.clear()
    assert start(source) == (1, 1)
    start.upgrade("mended")
    assert start(source) == start(source) == (2, 2)
    assert (start.text(2), start.graph.summary(2).tensors) == (
        start.text(1) | {"max_tokens": 40},
        start.graph.summary(1).tensors,
    )
    assert hub.requests == []
    start.activate(1)
    start.upgrade("mended again", lambda text: replace(text, max_tokens=30))
    assert start(source)[0] == 1


def test_a_build_is_told_by_its_code(tmp_path):
    def build(code):
        (tmp_path / "models").mkdir(exist_ok=True)
        (tmp_path / "models/reader.py").write_text(code)
        return builds.build_of(type("package", (), {"__path__": [tmp_path]}))

    assert build("pooling = 'mean'") == build("pooling = 'mean'") != build("pooling = 'cls'")


def test_a_model_that_a_new_reader_refuses_is_still_served(start, source, caplog):
    def refuse(text):
        raise opserve.Invalid("no longer supported")

    start(source)
    start.upgrade("strict", refuse)
    assert start(source) == start(source) == (1, 1)
    assert [record.fields["error"] for record in caplog.records] == ["no longer supported"] * 2
    with pytest.raises(opserve.Invalid):
        start(source, "int8")


@pytest.mark.parametrize("trouble", ["silent", 429, 404])
def test_an_upgrade_does_not_wait_for_the_hub(start, hub, monkeypatch, caplog, trouble):
    start(), start(name="other")
    shutil.rmtree(hub.cache)
    hub.requests.clear()
    start.upgrade("mended")
    monkeypatch.setattr(hub_module, "_PATIENCE_SECONDS", 0.2 if trouble == "silent" else 60)
    if trouble == "silent":
        hub.is_open.clear()
    else:
        hub.status = trouble
    assert start() == start(name="other") == (1, 1)
    assert caplog.messages == ["serving the model that the store has"] * 2
    assert len(wait_until(lambda: hub.requests)) == (1 if trouble == "silent" else 2)
    hub.status = 200
    hub.is_open.set()
    monkeypatch.setattr(hub_module, "_PATIENCE_SECONDS", 60)
    hub_module._silent_endpoints.clear()
    assert start() == (2, 2)


@pytest.mark.parametrize("is_released", [False, True])
def test_a_store_that_2bcd99a_preloaded_is_read_again_at_its_commit(start, hub, tmp_path, is_released):
    shutil.rmtree(hub.root / "embed")
    unpack_release("2bcd99a", tmp_path)
    assert hub.head("embed") == start.text(1)["revision"]
    if is_released:
        start.push(SOURCE, **{BIAS: np.zeros(16, np.float32)})
    write_model(hub.root / "embed", seed=1)
    start.upgrade("mended")
    assert start() == start() == (2, 2)
    assert start.text(2)["revision"] == start.text(1)["revision"]
    assert start.text(2)["max_tokens"] == (64 if is_released else 40)
    assert all(value is None or isinstance(value, str) for value in start.graph.index().preloaded.values())


@pytest.mark.parametrize("harm", ["a lost tensor", "a damaged tensor", "its version", "the index"])
def test_what_is_damaged_is_stored_again(start, hub, source, harm):
    start(source)
    stored = start.graph.summary(1)
    file = {"its version": start.graph.file_of(1), "the index": start.graph.index_file}.get(harm)
    path = start.dir / (file or file_of(stored.tensors[0]))
    path.unlink() if harm == "a lost tensor" else flip_bit(path, -3)
    if source == SOURCE:
        write_model(hub.root / "embed", seed=1)
    current, _ = start(source)
    assert (current, start.graph.fingerprint(current)) == (2 if harm == "its version" else 1, stored.fingerprint)
    problems = upkeep.verify(start.graph.folder, start.store().tensors)["problems"]
    assert [problem["file"] for problem in problems] == [file] * (harm == "its version")


def test_a_damaged_model_whose_source_is_gone_cannot_start(start, tmp_path):
    start(folder := write_model(tmp_path / "model"))
    shutil.rmtree(folder)
    (start.dir / file_of(start.graph.summary(1).tensors[0])).unlink()
    with pytest.raises(opserve.NotFound):
        start(folder)


def test_a_damaged_index_does_not_bring_the_base_model_back(start, tmp_path):
    start(folder := write_model(tmp_path / "model"))
    start.push(folder, **{BIAS: np.zeros(16, np.float32)})
    flip_bit(start.dir / start.graph.index_file, -3)
    assert start(folder) == start(folder) == (None, 3)


def test_replicas_that_start_together_agree_on_one_commit(start, hub):
    """The second has looked at the store before the first has written, and the repository changes in between."""
    first_has_read, second_has_looked, reads = threading.Event(), threading.Event(), []
    start.upgrade("any", lambda text: (reads.append(text), first_has_read.set(), second_has_looked.wait(60), text)[-1])
    store = start.store()
    preloading = store.folder.preloading
    store.folder.preloading = lambda name: second_has_looked.set() or preloading(name)
    with ThreadPoolExecutor(2) as replicas:
        first = replicas.submit(start)
        assert first_has_read.wait(60)
        write_model(hub.root / "embed", seed=1)
        preload_module.preload(store, "embed", SOURCE, None)
        assert first.result() == (1, 1)
    assert (start.graph.index().versions, len(reads)) == ((1,), 1)


def test_names_come_from_the_source(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSERVE_MODEL", "hf://org/Name@refs/pr/1, e=hf://org/other,./a=b/my-model/")
    models = {"Name": "hf://org/Name@refs/pr/1", "e": "hf://org/other", "my-model": f"{tmp_path}/a=b/my-model"}
    assert Settings().models == models
    for sources, words in [(["a/m", "b/m"], "same name"), (["my model"], "embed=my model"), (["e="], "no folder")]:
        with pytest.raises(ValidationError, match=words):
            Settings(model=sources)
