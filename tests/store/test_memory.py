"""The memory of models: held once for the machine, counted, and given back."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from opserve_service.store import WeightCache
from tests.store.conftest import emptied
from tests.store.helpers import Api, flip_bit, overwrite, scaling, to_array, unpack_release, weights
from tests.support import wait_until

needs_proc = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads mappings from /proc")
WIDTH = 1024  # 4 MiB


def mapped(api):
    """The inode of each file of the store that the server has mapped."""
    (pid,) = api.server.pids()
    lines = re.findall(rf"(\d+) +{re.escape(str(api.dir))}/(\S+)", Path(f"/proc/{pid}/maps").read_text())
    return {file: inode for inode, file in lines}


def packed(api):
    return {file: inode for file, inode in mapped(api).items() if file.startswith("cache/")}


def factor(api, name):
    return to_array(api.run(name, width=WIDTH)["outputs"]["y"])[0, 0]


@needs_proc
def test_processes_share_packed_weights_and_let_go_of_deleted_ones(api, peer):
    wait_until(lambda: not (mapped(api) or mapped(peer)))
    api.put("g", weights(3, WIDTH))
    assert factor(api, "g") == factor(peer, "g") == 3
    assert len(packed(api)) == 1
    assert packed(api) == packed(peer)
    assert api.server.metric("opserve_memory_weights_bytes") == 4 << 20
    api("DELETE", "/v1/graphs/g")
    wait_until(lambda: not (mapped(api) or mapped(peer) or os.listdir(api.dir / "cache")), timeout=20)
    assert len(api.refs()) == 1


@needs_proc
def test_only_the_packed_copy_of_weights_stays_resident(api, peer):
    api.put("resident", weights(9, WIDTH))
    for each in api, peer:
        assert factor(each, "resident") == 9
        (pid,) = each.server.pids()
        maps = Path(f"/proc/{pid}/smaps").read_text()
        assert set(re.findall(rf"{re.escape(str(api.dir))}/(?:tensors|tmp)/.*?\nRss: +(\d+)", maps, re.DOTALL)) == {"0"}


def test_the_cache_may_be_damaged_or_deleted(api, peer):
    api.put("damaged", weights(5, WIDTH))
    (file,) = (api.dir / "cache").iterdir()
    flip_bit(file, at=3)
    assert factor(peer, "damaged") == 5
    api.put("deleted", weights(7, WIDTH))
    for file in (api.dir / "cache").iterdir():
        file.unlink()
    assert factor(api, "deleted") == factor(peer, "deleted") == 7


def test_a_restart_finds_its_weights_packed(start_server, tmp_path):
    flags = "--cache-dir", tmp_path, "--weight-budget-bytes", "6MiB", "--max-memory-bytes", "1MiB"
    first = Api(start_server(*flags))
    first.put("g", weights(3, WIDTH))
    assert "budget for weights" in first("PUT", "/v1/graphs/h", {"graph": scaling(weights(3, 2 * WIDTH))}, 413)["error"]
    (file,) = tmp_path.iterdir()
    written = file.stat().st_mtime_ns
    assert first.server.stop() == 0
    second = Api(start_server(*flags, data_dir=first.dir))
    assert factor(second, "g") == 3
    assert [file.stat().st_mtime_ns for file in tmp_path.iterdir()] == [written]
    wait_until(lambda: '"ready"' in second.server.output())
    _, loading, ready = (line for line in second.server.logs() if line["message"] != "request")
    assert (loading["message"], loading["graph"], ready["graphs"]) == ("loading graph 1 of 1", "g", ["g"])


def test_a_cache_that_cannot_be_written_shares_nothing(tmp_path):
    (tmp_path / "file").touch()
    assert WeightCache(tmp_path / "file").put("key", np.zeros(1 << 16, np.uint8)) is None


@needs_proc  # only on Linux does a mapping keep its lock
def test_no_file_that_any_build_has_mapped_is_removed(tmp_path, monkeypatch):
    data, cache = np.ones(1 << 16, np.uint8), WeightCache(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("opserve_service.store.weight_cache.build_of", lambda package: "0" * 16)
        held, held_by_a_peer = WeightCache(tmp_path).put("key", data), WeightCache(tmp_path).get("key")
    (used,) = tmp_path.iterdir()
    orphan, young = (tmp_path / f"{'0' * 16}-{letter * 64}.packed" for letter in "ab")
    unlockable, foreign = tmp_path / f"{'c' * 64}.packed", tmp_path / "notes.txt"  # the first is named as 2bcd99a does
    for file in orphan, young, unlockable, foreign:
        file.touch()
    for file in used, orphan, unlockable, foreign:
        os.utime(file, (0, 0))
    assert cache.get("key") is None
    del held
    cache.sweep()
    assert set(tmp_path.iterdir()) == {used, young, unlockable, foreign}
    assert held_by_a_peer.all() and used.stat().st_mode & 0o222 == 0
    del held_by_a_peer
    assert not used.exists()


def test_mapped_files_are_read_only_and_verified(api):
    api.put("changed", weights(11, WIDTH))
    (file,) = (api.dir / "cache").iterdir()
    assert [path.stat().st_mode & 0o222 for path in (file, *(api.dir / "tensors").iterdir())] == [0, 0]
    assert api.problems() == {}
    overwrite(file, b"oops" + file.read_bytes()[4:])
    assert list(api.problems()) == [str(file)]
    assert "restart" in api.problems()[str(file)]


@needs_proc
def test_a_generator_that_has_run_lets_go_of_its_weights(api, tmp_path):
    unpack_release("2bcd99a", tmp_path)
    api("POST", "/v1/store/import", (tmp_path / "backup.tar").read_bytes())
    api("POST", "/v1/completions", {"model": "chat", "prompt": "the cat", "max_tokens": 2})
    api("POST", "/v1/chat/completions", {"messages": [{"role": "user", "content": "the cat"}], "max_tokens": 2})
    assert mapped(api)
    emptied(api.server)
    wait_until(lambda: not mapped(api), timeout=20)
