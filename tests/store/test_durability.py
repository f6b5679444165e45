"""Killed processes, full disks and folders that cannot be written."""

import asyncio
import fcntl
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pytest

from opserve_engine import Engine
from opserve_service.store import Options, Store, listing, upkeep
from tests.store.helpers import Api, contents, ref_of, scaling, serve_after_mount, typed, weights
from tests.support import wait_until

# After each of crashing.CHANGES: whether the posted tensor is there, and the graph's current version and versions.
STATES = [
    (False, None, ()),
    (True, None, ()),
    (True, 1, (1,)),
    (True, 2, (1, 2)),
    (True, 1, (1, 2)),
    (True, 1, (1,)),
    (True, 1, (1,)),
    (True, None, ()),
    (False, None, ()),
]


def test_a_kill_at_any_step_leaves_the_state_before_or_after_the_change(tmp_path):
    command = [sys.executable, "-m", "tests.store.crashing", tmp_path]
    rounds = subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout
    engines, reached = [Engine(threads=1)], set()
    for folder, acknowledged in map(json.loads, rounds.splitlines()):
        reached.add(acknowledged)
        store = Store(folder, 1 << 30, engines)
        assert upkeep.verify(store.folder, store.tensors)["problems"] == [], folder
        upkeep.collect(store.folder, store.tensors, 0)
        [graph] = listing.list_graphs(store.folder) or [{"version": None, "versions": ()}]
        refs, posted = set(store.tensors.refs()), ref_of(weights(9))
        assert (posted in refs, graph["version"], graph["versions"]) in STATES[acknowledged : acknowledged + 2], folder
        assert refs - {posted} == {ref_of(weights(number)) for number in graph["versions"]}, folder
        assert store.folder.entries("incoming") == []
        assert store.put_graph("g", scaling(5), Options(), activate=True).version > min(acknowledged - 1, 2)
    assert reached == set(range(len(STATES)))


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="reads /proc")
def test_a_file_is_synced_before_it_is_named_and_its_name_before_it_is_acknowledged(tmp_path, monkeypatch):
    """What a power cut needs, and a kill cannot show."""
    fsync, replace = os.fsync, os.replace
    synced, unsynced_folders, named = set(), set(), []

    def recording_fsync(descriptor):
        fsync(descriptor)
        path = os.readlink(f"/proc/self/fd/{descriptor}")
        synced.add(path)
        unsynced_folders.discard(path)

    def recording_replace(draft, path):
        synced.remove(draft)
        assert not (path.endswith("index.json") and unsynced_folders)
        replace(draft, path)
        unsynced_folders.add(os.path.dirname(path))
        named.append(os.path.splitext(path)[1])

    monkeypatch.setattr(os, "fsync", recording_fsync)
    monkeypatch.setattr(os, "replace", recording_replace)
    store = Store(tmp_path.resolve(), 1 << 30, [Engine(threads=1)])
    store.put_graph("g", scaling(2), Options(), activate=False)
    assert not unsynced_folders
    asyncio.run(store.release("g", 1))
    assert not unsynced_folders
    assert {".safetensors", ".json"} <= set(named)


def test_acknowledged_writes_survive_killing_the_server(start_server):
    api = Api(start_server())
    acknowledged = {}

    def write(first):
        with suppress(httpx.TransportError):
            for factor in range(first, 300, 3):
                acknowledged[factor] = api.put("g", weights(factor, 256))

    with ThreadPoolExecutor(3) as pool:
        writers = [pool.submit(write, first) for first in (1, 2, 3)]
        wait_until(lambda: len(acknowledged) >= 10 or any(writer.done() for writer in writers))
        api.server.kill()
    assert [writer.result() for writer in writers] == [None] * 3
    api = Api(start_server(data_dir=api.dir))
    for factor, version in acknowledged.items():
        assert api.serves("g", version=version, width=256) == (version, factor)
    assert (api.problems(), list((api.dir / "incoming").iterdir())) == ({}, [])


def test_a_full_disk_leaves_nothing_half_written_and_allows_rollback_and_deletion(start_server, tmp_path):
    api = Api(start_server(data_dir=tmp_path, command=serve_after_mount("-t", "tmpfs", "-o", "size=2m", "-", tmp_path)))
    disk = Path(f"/proc/{api.server.process.pid}/root{tmp_path}")
    api.put("g", 1)
    api.put("g", weights(2, 300))
    before = contents(disk)

    def fill():
        with suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))

    assert "disk is full" in api("POST", "/v1/tensors", typed(np.zeros(3 << 20, np.uint8)), 507)["error"]
    fill()
    for blocks in range(3):  # Each fails one write later: the tensor's, the version's, the index's.
        api("PUT", "/v1/graphs/g", {"graph": scaling(3)}, 507)
        api.collect(min_age_seconds=0)
        assert contents(disk) == before, blocks
        os.truncate(disk / "filler", (disk / "filler").stat().st_size - 4096)
    fill()
    assert len(api.export()) > 300 * 300 * 4
    api.activate("g", 1)
    fill()
    api("DELETE", "/v1/graphs/g/versions/2")
    assert api.collect(min_age_seconds=0) == [ref_of(weights(2, 300))]
    assert (api.put("g", 3), api.problems()) == (3, {})


def test_a_folder_that_cannot_be_made_still_serves_ops(start_server, tmp_path):
    (tmp_path / "file").touch()
    api = Api(start_server(data_dir=tmp_path / "file" / "store"))
    assert api("POST", "/v1/ops/add", {"inputs": {"a": [1], "b": 2}})["outputs"]["out"]["shape"] == [1]
    assert (api("GET", "/v1/graphs"), api.refs(), api.problems()) == ({"graphs": []}, set(), {})
    api.run("g", 404)
    assert "--data-dir" in api("PUT", "/v1/graphs/g", {"graph": scaling(1)}, 507)["error"]


def test_a_read_only_store_is_served_and_follows_its_writer(api, start_server, tmp_path):
    api.put("g", 1)
    reader = Api(start_server(data_dir=tmp_path, command=serve_after_mount("-o", "bind,ro", api.dir, tmp_path)))
    assert reader.serves("g") == (1, 1)
    api.put("g", 2)
    assert (reader.serves("g"), reader.problems(), len(reader.export())) == ((2, 2), {}, len(api.export()))
    assert "Read-only" in reader.activate("g", 1, 507)["error"]


def test_calls_are_served_while_writers_wait_for_the_disk(api):
    api.put("g", 1)
    with ThreadPoolExecutor(20) as pool, open(api.dir / "lock", "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        writers = [pool.submit(api.post, weights(factor)) for factor in range(2, 22)]
        wait_until(lambda: api.server.metric("opserve_requests_in_flight") >= 20, timeout=20)
        assert (api.serves("g"), api.server.is_ready()) == ((1, 1), True)
        assert not any(writer.done() for writer in writers)
    assert len(api.refs()) == 21


def test_a_graph_that_is_deleted_while_a_process_starts_is_not_reported_as_damaged(tmp_path, monkeypatch):
    running, starting = (Store(tmp_path, 1 << 30, [Engine(threads=1)]) for _ in range(2))
    running.put_graph("g", scaling(5), Options(), activate=True)
    errors = []
    monkeypatch.setattr(starting._registry, "has_room", lambda: running.delete_graph("g") or True)
    monkeypatch.setattr("opserve_service.store.store.log.error", lambda *given, **_: errors.append(given))
    starting.warm()
    assert errors == []
