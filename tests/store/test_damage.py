"""Damaged files and a newer release's files: each is named, and stops only what needs it."""

import hashlib
import json
import shutil

import pytest

from tests.store.helpers import Api, contents, file_of, flip_bit, overwrite, ref_of, scaling, typed, weights

HARMS = {
    "a flipped bit": lambda path: flip_bit(path, -90 if path.suffix == ".json" else -2),
    "a flipped header": lambda path: flip_bit(path, 3),
    "cut short": lambda path: overwrite(path, path.read_bytes()[:-9]),
    "emptied": lambda path: overwrite(path, b""),
    "zeroed": lambda path: overwrite(path, bytes(path.stat().st_size)),
    "removed": lambda path: path.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", [file_of(weights(2)), "graphs/bad+0/1.json", "graphs/bad+0/index.json"])
def test_a_damaged_file_is_named_stops_nothing_else_and_is_mended_by_import(api, peer, file, harm):
    api.put("bad", 2)
    api.put("good", 3)
    backup = api.export()
    HARMS[harm](api.dir / file)
    assert file in peer.run("bad", 503)["error"]
    assert list(peer.problems()) == [file]
    assert peer.serves("good") == (1, 3)
    assert [graph["name"] for graph in peer("GET", "/v1/graphs")["graphs"]] == ["bad", "good"]
    assert ref_of(weights(3)) in peer.refs()
    assert api("POST", "/v1/store/import", backup)["problems"] == []
    assert (peer.serves("bad"), peer.problems()) == ((1, 2), {})


def test_a_damaged_tensor_counts_as_missing_and_uploading_mends_it(api):
    ref = api.post(weights(2))
    api("GET", f"/v1/tensors/{ref}")
    flip_bit(api.dir / file_of(weights(2)))
    assert "do not match" in api.problems()[file_of(weights(2))]
    assert file_of(weights(2)) in api("GET", f"/v1/tensors/{ref}", status=503)["error"]
    assert api("POST", "/v1/tensors/missing", {"refs": [ref]}) == {"missing": [ref]}
    api.post(weights(2))
    assert api("GET", f"/v1/tensors/{ref}") == typed(weights(2))


def test_a_file_copied_from_another_version_is_not_served_as_this_one(api, peer):
    api.put("g", 1)
    api.put("g", 2)
    shutil.copy(api.dir / "graphs/g+0/1.json", api.dir / "graphs/g+0/2.json")
    assert "another graph or version" in peer.run("g", 503)["error"]


def test_a_damaged_index_keeps_its_tensors_and_numbers_and_is_mended_by_a_release(api):
    for factor in (1, 2, 3):
        api.put("g", factor, activate=False)
    api("DELETE", "/v1/graphs/g/versions/3")
    (api.dir / "graphs/g+0/index.json").write_text("{")
    assert api.collect(min_age_seconds=0) == [ref_of(weights(3))]
    api.activate("g", 1)
    assert (api.serves("g"), api.versions("g"), api.put("g", 4)) == ((1, 1), [1, 2], 4)


def test_a_damaged_version_cannot_be_released_but_can_be_deleted(api, peer):
    api.put("g", 1)
    api.put("g", 2)
    flip_bit(api.dir / "graphs/g+0/1.json", 40)
    assert "1.json" in api.activate("g", 1, 503)["error"]
    assert "1.json" in peer("GET", "/v1/graphs/g/versions")["versions"][0]["error"]
    api("DELETE", "/v1/graphs/g/versions/1")
    assert (peer.serves("g"), peer.problems()) == ((2, 2), {})


def test_a_server_starts_on_a_damaged_store_and_logs_the_file(api, start_server):
    api.put("bad", 2)
    api.put("good", 3)
    flip_bit(api.dir / file_of(weights(2)))
    (api.dir / "graphs/.DS_Store").touch()
    (api.dir / "tensors/notes.txt").touch()
    restarted = Api(start_server(data_dir=api.dir))
    assert restarted.serves("good") == (1, 3)
    assert list(restarted.problems()) == [file_of(weights(2))]
    assert restarted.server.stop() == 0
    assert file_of(weights(2)) in restarted.server.output()


@pytest.mark.parametrize("file", ["graphs/new+0/1.json", "graphs/new+0/index.json"])
def test_a_newer_releases_graph_fails_alone_is_never_rewritten_and_keeps_its_tensors(api, peer, file):
    api.put("new", 2)
    api.put("old", 3)
    backup = api.export()
    (api.dir / file).write_text(json.dumps({"format": 2, "weights": [ref_of(weights(2))]}))
    before = contents(api.dir)
    error = peer.run("new", 503)["error"]
    assert (file in error, "newer release" in error) == (True, True)
    assert peer.serves("old") == (1, 3)
    assert ["error" in graph for graph in peer("GET", "/v1/graphs")["graphs"]] == [True, False]
    assert peer.collect(min_age_seconds=0) == []
    peer("DELETE", f"/v1/tensors/{ref_of(weights(2))}", status=409)
    assert [problem["file"] for problem in peer("POST", "/v1/store/import", backup)["problems"]] == [file]
    if "index" in file:
        peer("PUT", "/v1/graphs/new", {"graph": scaling(4)}, 503)
        peer("DELETE", "/v1/graphs/new", status=503)
    assert contents(api.dir) == before


def rewrite(path, **fields):
    """Change a graph's file as a later release might, within format 1."""
    known = json.loads(path.read_text())
    del known["sha256"]
    text = json.dumps(known | fields)[:-1]
    path.write_text(f'{text},"sha256":"{hashlib.sha256(text.encode()).hexdigest()}"}}\n')


def test_a_later_op_or_option_fails_alone_and_a_later_field_is_kept(api, peer):
    for factor in (1, 2, 3):
        api.put("g", factor)
    folder = api.dir / "graphs/g+0"
    graph = api("GET", "/v1/graphs/g/versions/2")["graph"]
    graph["nodes"][1]["op"] = "later_op"
    rewrite(folder / "1.json", options={"later_option": True})
    rewrite(folder / "2.json", graph=graph)
    rewrite(folder / "3.json", author="someone")
    rewrite(folder / "index.json", labels=["kept"])
    assert "later_option" in peer.run("g", 503, version=1)["error"]
    assert "later_op" in peer.activate("g", 2, 503)["error"]
    assert (peer.serves("g"), peer.collect(min_age_seconds=0), peer.put("g", 4)) == ((3, 3), [], 4)
    assert json.loads((folder / "index.json").read_text())["labels"] == ["kept"]


def test_a_folder_in_a_newer_format_is_left_alone_and_ops_are_served(start_server, tmp_path):
    (tmp_path / "store.json").write_text('{"format": 2}')
    api = Api(start_server(data_dir=tmp_path))
    for call in [("GET", "/v1/graphs"), ("POST", "/v1/graphs/g/run", {"inputs": {}}), ("POST", "/v1/tensors", [1])]:
        assert "store.json has format 2" in api(*call, status=503)["error"]
    assert api("POST", "/v1/ops/add", {"inputs": {"a": 1, "b": 2}})["outputs"]["out"]["shape"] == []
    assert [entry.name for entry in tmp_path.iterdir()] == ["store.json"]
