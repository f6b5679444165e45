"""A store written by each release, by `releases/write.py`, is whole and gives what it gave."""

import json
import shutil

import pytest

from tests.store.helpers import RELEASES, contents, unpack_release


def assert_same(got, recorded, where):
    """A later release may add fields. Another instruction set may round a float32 differently."""
    if isinstance(recorded, dict):
        for key in recorded:
            assert_same(got[key], recorded[key], f"{where}.{key}")
    elif isinstance(recorded, list):
        assert len(got) == len(recorded), where
        for pair in zip(got, recorded, strict=True):
            assert_same(*pair, where)
    else:
        assert got == (pytest.approx(recorded, abs=1e-4) if isinstance(recorded, float) else recorded), where


@pytest.mark.parametrize("route", ["folder", "backup"])
@pytest.mark.parametrize("release", RELEASES)
def test_a_store_of_each_release_is_whole_and_gives_the_same_results(api, tmp_path, release, route):
    unpack_release(release, tmp_path)
    written = contents(tmp_path / "store")
    if route == "folder":
        shutil.copytree(tmp_path / "store", api.dir, dirs_exist_ok=True)
    else:
        assert api("POST", "/v1/store/import", (tmp_path / "backup.tar").read_bytes())["problems"] == []
    assert api.problems() == {}
    for method, path, body, reply in json.loads((tmp_path / "calls.json").read_text()):
        assert_same(api.server.http.request(method, path, json=body).raise_for_status().json(), reply, path)
    found = contents(api.dir)
    assert found.keys() == written.keys()
    assert all(found[file] == written[file] for file in written if route == "folder" or "index" not in file)
    assert (api.put("Layer", 1), api.put("gone", 1)) == (5, 2)
