"""What a model that is larger than the memory needs, shown on one of 25 MB."""

import logging
import mmap
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import opserve
from opserve import wire
from opserve.mapped import reading
from opserve.progress import watching
from opserve_engine import Engine
from opserve_service.store import Store, WeightCache, progress_log, upkeep
from opserve_service.store import preload as preload_module
from opserve_service.store.faults import Damaged
from opserve_service.store.tensor_file import file_of
from tests.store.helpers import Api, flip_bit, ref_of, weights
from tests.support import Server, wait_until
from tests.support.models import write_llama
from tests.support.server import clean_env

needs_proc = pytest.mark.skipif(not Path("/proc/self/pagemap").exists(), reason="reads mappings from /proc")
MiB = 1 << 20
EMBEDDINGS, MATRIX = "model.embed_tokens.weight", "model.layers.1.mlp.up_proj.weight"
# A server that reports at once, and whose packing takes long enough for every part to be reported.
EAGER = """
import time
from opserve_service.api.store import progress
from opserve_service.cli import main
from opserve_service.store import WeightCache
progress.INTERVAL_SECONDS, put = 0.001, WeightCache.put
WeightCache.put = lambda *args: time.sleep(0.005) or put(*args)
if __name__ == "__main__":
    main()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No tensor has over 2 MiB."""
    return write_llama(tmp_path_factory.mktemp("llama"), width=512, layers=3)


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    script = tmp_path_factory.mktemp("eager") / "serve.py"
    script.write_text(EAGER)
    flags = "--memory-budget-bytes", "6MiB", "--max-body-bytes", "12MiB"
    with Server(*flags, data_dir=script.parent / "store", command=(sys.executable, script, "serve")) as server:
        yield server


@pytest.fixture
def start(folder, tmp_path, monkeypatch):
    """Gives the store of a process that has started, and the generator's compiled graph."""
    monkeypatch.setattr("opserve_engine.compiler.fold._RUN_BYTES", 1)

    def start():
        cache = WeightCache(tmp_path / "cache")
        store = Store(tmp_path, 1 << 30, [Engine("cpu", 1, weight_cache=cache)], cache)
        preload_module.preload(store, "chat", str(folder), "int8")
        return store, store._compile_version(store.graph("chat"), 1)

    return start


def resident(*folders):
    """The bytes of this process's memory that are pages of files in these folders."""
    maps = re.findall(r" (/\S+).*\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    return sum(int(kilobytes) << 10 for file, kilobytes in maps if file.startswith(tuple(map(str, folders))))


def decay(path):
    """As on a failing disk, where nothing but the contents changes."""
    before = path.stat()
    flip_bit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@needs_proc
def test_the_originals_are_never_resident_together(start, folder, tmp_path):
    peaks = {}

    def note(progress):
        if progress.part == progress.parts:
            peaks[progress.stage] = resident(folder, tmp_path / "incoming", tmp_path / "tensors")

    with watching(note):
        start()
    assert list(peaks) == ["reading", "storing", "packing"]
    assert max(peaks.values()) < (folder / "model.safetensors").stat().st_size / 4


@needs_proc
def test_a_push_lets_go_of_what_it_has_sent(folder, api):
    model = opserve.from_pretrained(folder)
    with opserve.Client(api.server.url) as client:
        client.register("chat", model)
    assert resident(folder) < (folder / "model.safetensors").stat().st_size / 4


def test_a_weight_that_was_changed_in_place_stays_changed(tmp_path):
    np.zeros(64 * mmap.PAGESIZE, np.uint8).tofile(tmp_path / "file")
    weight = np.asarray(np.memmap(tmp_path / "file", np.uint8, "c"))[100:]
    weight[9 * mmap.PAGESIZE] = 7
    for _ in range(2):
        with reading(weight):
            assert weight.sum() == 7


def test_the_log_says_how_far_a_start_has_come_every_few_seconds(monkeypatch, caplog):
    monkeypatch.setattr(progress_log, "log", logging.getLogger("test"))
    monkeypatch.setattr(progress_log, "time", clock := type("Clock", (), {"now": 0, "monotonic": lambda: clock.now}))
    with caplog.at_level(logging.INFO), progress_log.logging_progress("chat"):
        for _ in opserve.progress.counted("packing", range(8)):
            clock.now += 1
    assert caplog.messages == ["packing part 4 of 8", "packing part 7 of 8"]


def test_a_restart_packs_nothing_and_hashes_only_what_calls_read(start, folder, monkeypatch):
    _, first = start()
    monkeypatch.setattr("opserve_service.store.folder_stamps.SETTLED_SECONDS", 0)
    start()
    hashed, reports, ref_of = [], [], wire.ref_of
    monkeypatch.setattr(wire, "ref_of", lambda array: hashed.append(array) or ref_of(array))
    with watching(reports.append):
        _, second = start()
    embeddings = opserve.from_pretrained(folder).constants[EMBEDDINGS]
    assert (reports, second.weights) == ([], first.weights)
    assert all(x.nbytes < MiB for x in hashed if not np.array_equal(x, embeddings))
    assert any(np.array_equal(x, embeddings) for x in hashed)


@pytest.mark.parametrize("weight", [EMBEDDINGS, MATRIX])
def test_a_decayed_file_is_never_used_and_the_next_start_mends_it(start, folder, tmp_path, monkeypatch, weight):
    monkeypatch.setattr("opserve_service.store.tensors._SMALLEST_CHECKED_LATE", 1)
    store, _ = start()
    decay(tmp_path / file_of(ref_of(opserve.from_pretrained(folder).constants[weight])))
    for packed in (tmp_path / "cache").iterdir() if weight == MATRIX else ():
        packed.unlink()
    with pytest.raises(Damaged, match="do not match"):
        start()
    start()
    assert upkeep.verify(store.folder, store.tensors)["problems"] == []


def test_a_tensor_may_be_larger_than_the_memory_for_requests(eager):
    api, table = Api(eager), np.random.default_rng(0).random((2048, 1024), np.float32)
    assert api.post(table) == ref_of(table) and not any((api.dir / "incoming").iterdir())
    stored = (api.dir / file_of(ref_of(table))).read_bytes()
    assert stored.endswith(table.tobytes())
    assert "limit" in api("POST", "/v1/tensors", bytes(13 * MiB), 413)["error"]
    assert "msgpack" in api("POST", "/v1/tensors", bytes(2 * MiB), 400)["error"]


def test_a_push_shows_the_server_s_packing_on_a_terminal(eager, folder):
    controller, terminal = pty.openpty()
    command = [sys.executable, "-m", "opserve.cli", "push", "chat", folder, "--precision", "int8", "--url", eager.url]
    pushing = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=clean_env({"TERM": "xterm"}))
    os.close(terminal)
    shown = b""
    with open(controller, "rb", 0) as screen, suppress(OSError):  # how Linux says that the terminal has closed
        while piece := screen.read(1 << 16):
            shown += piece
    assert pushing.wait(60) == 0
    assert re.search(rb"Reading.*Uploading.*Packing.*chat version 1 is current", shown, re.DOTALL)


def test_a_refusal_after_progress_is_the_usual_error(eager, folder):
    with opserve.Client(eager.url) as client:
        client.register("kept", opserve.from_pretrained(folder), precision="int8")
        with pytest.raises(opserve.InUse, match="serves the task generate") as refusal:
            client.register("kept", opserve.from_pretrained(folder, task="embed"), precision="int16")
        assert refusal.value.request_id and client.graph("kept").info()["version"] == 1
    wait_until(lambda: any(line.get("status") == 409 for line in eager.logs()))


def test_the_list_gives_precision_disk_and_memory(api, peer):
    def sizes(server):
        [graph] = server("GET", "/v1/graphs")["graphs"]
        return graph["precision"], graph["disk_bytes"], graph["memory_bytes"]

    api.put("listed", weights(13, 1024), options={"precision": "int8"})
    [packed] = (file.stat().st_size for file in (api.dir / "cache").iterdir())
    assert MiB < packed < 1.1 * MiB
    assert sizes(api) == ("int8", 4 * MiB + packed, packed - 4)
    assert sizes(peer) == ("int8", 4 * MiB, None)
