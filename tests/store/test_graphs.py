import asyncio
import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from opserve import NotFound, Unavailable
from opserve_engine import Engine, Limits
from opserve_service.store import Options, Store
from opserve_service.store.graphs import GraphFolder
from opserve_service.store.indexes import SETTLED_SECONDS
from tests.store.helpers import Api, contents, ref_of, scaling, to_array, typed, weights

BINARY_ATTR = {"op": "layer_norm", "inputs": {"x": "x"}, "attrs": {"epsilon": b"0.1"}, "outputs": ["y"]}
SIGNATURE = {"dtype": "float32", "shape": ["batch", 4]}


def test_a_graph_is_registered_listed_read_explained_and_run(api):
    registered = api("PUT", "/v1/graphs/g", {"graph": scaling(2), "options": {"batch": True}})
    assert registered == {"name": "g", "version": 1, "inputs": {"x": SIGNATURE}, "outputs": {"y": SIGNATURE}}
    current = api("GET", "/v1/graphs/g")
    assert current == api("GET", "/v1/graphs/g/versions/1")
    assert current.pop("graph") == {"format": 1} | scaling({"ref": ref_of(weights(2))})
    assert current == registered | {"options": {"batch": True}, "created": current["created"]}
    sizes = {"precision": "float32", "disk_bytes": 64, "memory_bytes": 64}
    assert api("GET", "/v1/graphs") == {"graphs": [current | {"versions": [1]} | sizes]}
    plan = api("POST", "/v1/explain", {"graph": "g", "inputs": {"x": {"dtype": "float32", "shape": [5, 4]}}})
    assert plan["outputs"] == {"y": {"dtype": "float32", "shape": [5, 4]}}
    assert api.serves("g") == (1, 2)


def test_release_rollback_and_pinning_are_seen_at_once_by_other_processes(api, peer):
    assert api.put("g", 1, activate=False) == 1
    assert "no current version" in peer.run("g", 404)["error"]
    assert api.put("g", 2) == 2
    assert peer.serves("g") == (2, 2)
    assert peer.put("g", 3, activate=False) == 3
    assert (api.serves("g"), api.serves("g", version=3)) == ((2, 2), (3, 3))
    for version in (3, 1, 3, 2, 1):
        assert api.activate("g", version)["version"] == version
        assert peer.serves("g") == (version, version)
    assert api("DELETE", "/v1/graphs/g/versions/1", status=409)["code"] == "in_use"
    api("DELETE", "/v1/graphs/g/versions/3")
    for version in (3, 4, -1):
        assert "no version" in peer.activate("g", version, 404)["error"]
    assert "no version 3" in peer.run("g", 404, version=3)["error"]
    api("DELETE", "/v1/graphs/g")
    assert 'no graph "g"' in peer.run("g", 404)["error"]
    assert peer("GET", "/v1/graphs") == {"graphs": []}


def test_an_equal_put_makes_no_version_however_it_is_spelled(api):
    assert api.put("g", 2, activate=False) == 1
    spelled = {"format": 1} | dict(reversed(scaling({"ref": ref_of(weights(2))}).items()))
    spelled["nodes"][0]["attrs"] = {}
    reply = api.server.http.put("/v1/graphs/g", json={"graph": spelled, "options": {"batch": False}})
    assert (reply.json()["version"], api.serves("g")) == (1, (1, 2))
    assert api.put("g", 2, options={"batch": True}) == 2
    assert api.put("g", 2) == 3


def test_numbers_are_never_reused(api):
    assert [api.put("g", 1), api.put("g", 2, activate=False)] == [1, 2]
    api("DELETE", "/v1/graphs/g/versions/2")
    assert api.put("g", 2) == 3
    api("DELETE", "/v1/graphs/g")
    api.collect(min_age_seconds=0)
    api("DELETE", "/v1/graphs/g", status=404)
    assert (api.put("g", 2), api.versions("g")) == (4, [4])


@pytest.mark.parametrize("value", [0.5, 3, "-Infinity", [1, 2], list(range(300))])
def test_a_bare_constant_stays_bare(api, peer, value):
    size = np.size(value)
    graph = {
        "inputs": {"x": {"dtype": "float16", "shape": [size]}},
        "constants": {"c": value},
        "nodes": [{"op": "add", "inputs": {"a": "x", "b": "c"}, "outputs": ["y"]}],
        "outputs": ["y"],
    }
    api("PUT", "/v1/graphs/g", {"graph": graph})
    api.collect(min_age_seconds=0)
    y = to_array(peer("POST", "/v1/graphs/g/run", {"inputs": {"x": [1] * size}})["outputs"]["y"])
    np.testing.assert_array_equal(y, np.array(value, np.float16, ndmin=1) + 1, strict=True)
    stored = peer.server.http.get("/v1/graphs/g").json()["graph"]
    assert stored["constants"] == {"c": value}
    assert api("PUT", "/v1/graphs/g", {"graph": stored})["version"] == 1


def test_names_that_differ_in_case_have_folders_that_differ_without_it(api):
    names = ["bert", "Bert", "BERT", "a.", "a..b", "1", "index.json", "Z" * 128]
    for factor, name in enumerate(names, 1):
        api.put(name, factor)
    assert [api.serves(name)[1] for name in names] == list(range(1, 9))
    assert {graph["name"] for graph in api("GET", "/v1/graphs")["graphs"]} == set(names)
    assert len({folder.name.casefold().rstrip(".") for folder in (api.dir / "graphs").iterdir()}) == len(names)
    assert 'Did you mean "bert"' in api.run("berth", 404)["error"]


@pytest.mark.parametrize("name", ["%2e%2e", ".a", "-a", "a%20b", "a%5cb", "a%00", "a%0a", "é", "a+0", "a" * 129])
def test_a_bad_name_never_becomes_a_path(api, name):
    assert "128 letters" in api("PUT", f"/v1/graphs/{name}", {"graph": scaling(1)}, 422)["error"]
    api("DELETE", f"/v1/graphs/{name}", status=422)
    api.run(name, 422)
    assert contents(api.dir) == {}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ({}, 422, '"graph" is missing'),
        ([1], 422, "object"),
        ({"graph": scaling(1), "activte": False}, 422, 'Did you mean "activate"'),
        ({"graph": scaling(1), "options": {"bach": True}}, 422, 'Did you mean "batch"'),
        ({"graph": scaling(1), "options": {"precision": "int3"}}, 422, "precision"),
        ({"graph": scaling(1), "options": {"padding_mask": "nope"}}, 422, "nope"),
        ({"graph": scaling(1) | {"output": []}}, 422, 'Did you mean "outputs"'),
        ({"graph": scaling(1) | {"format": 2}}, 422, "format"),
        ({"graph": scaling(1) | {"outputs": ["z"]}}, 422, '"z"'),
        ({"graph": scaling(1) | {"outputs": ["w"]}, "options": {"batch": True}}, 422, '"w" has the shape'),
        ({"graph": scaling(typed(weights(1, 3)))}, 422, "matmul"),
        ({"graph": scaling({"ref": ref_of(weights(1))})}, 404, "no tensor"),
        ({"graph": scaling({"ref": ref_of(weights(1)), "bare": True})}, 422, "bare"),
        ({"graph": scaling(1) | {"nodes": [BINARY_ATTR]}}, 422, "binary data|bytes"),
    ],
)
def test_a_refused_graph_is_explained_and_leaves_nothing(api, body, status, words):
    assert re.search(words, api("PUT", "/v1/graphs/g", body, status)["error"])
    assert contents(api.dir) == {}


def test_writers_in_several_processes_each_get_a_number_of_their_own(api, peer):
    with ThreadPoolExecutor(8) as pool:
        numbers = list(pool.map(lambda factor: (api, peer)[factor % 2].put("g", factor), range(1, 25)))
    assert sorted(numbers) == api.versions("g") == list(range(1, 25))
    assert [peer.serves("g", version=number)[1] for number in numbers] == list(range(1, 25))


def test_calls_in_flight_get_one_whole_version_while_versions_come_and_go(api, peer):
    api.put("g", 1)
    done = threading.Event()

    def call(server):
        answers = []
        while not (done.is_set() and answers):
            answers.append(server.serves("g"))
            assert "error" not in server("GET", "/v1/graphs")["graphs"][0]
            server("GET", "/v1/graphs/g")
        return answers

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call, server) for server in (api, peer, peer)]
        try:
            for version in range(2, 25):
                api.put("g", version)
                api("DELETE", f"/v1/graphs/g/versions/{version - 1}")
                api.collect(min_age_seconds=0)
        finally:
            done.set()
    for answers in (caller.result() for caller in callers):
        assert answers == sorted((version, version) for version, _ in answers)


def test_each_role_sees_what_it_may(start_server, tmp_path):
    keys = tmp_path / "keys"
    keys.write_text("".join(f"{role} {role} {role}-key-0123456789\n" for role in ("admin", "compute", "infer")))
    server = start_server("--key-file", keys)
    admin, compute, infer = (Api(server, f"{role}-key-0123456789") for role in ("admin", "compute", "infer"))
    admin.put("g", 2)
    admin.put("bare", weights(1234.5).tolist())
    ref = ref_of(weights(2))
    changes = [
        ("POST", "/v1/tensors"),
        ("DELETE", f"/v1/tensors/{ref}"),
        *(("PUT", f"/v1/graphs/g{rest}") for rest in ("", "/current")),
        *(("DELETE", f"/v1/graphs/g{rest}") for rest in ("", "/versions/1")),
        *(("POST", f"/v1/store/{action}") for action in ("import", "verify", "collect")),
        ("GET", "/v1/store/export"),
    ]
    reads = [("GET", "/v1/tensors"), ("GET", f"/v1/tensors/{ref}"), ("HEAD", f"/v1/tensors/{ref}")]
    assert {compute.send(*call).status_code for call in changes} == {403}
    assert {compute.send(*call).status_code for call in reads} == {200}
    assert {infer.send(*call).status_code for call in [*changes, *reads, ("POST", "/v1/tensors/missing")]} == {403}
    assert infer.serves("g") == (1, 2)
    for fields in ({"outputs": ["h"]}, {"outputs": ["w"]}, {"inputs": {"x": {"ref": ref}}}):
        infer.run("g", 403, **fields)
    paths = ["", *(f"/{name}{rest}" for name in ("g", "bare") for rest in ("", "/versions", "/versions/1"))]
    seen = repr([infer("GET", f"/v1/graphs{path}") for path in paths])
    assert [secret for secret in ("sha256", "1234.5", "matmul") if secret in seen] == []
    assert "graph" in compute("GET", "/v1/graphs/g")


def test_compiled_versions_are_shared_by_callers_and_bounded_by_their_weights(tmp_path):
    engines = [Engine(threads=1, limits=Limits(weight_bytes=5 << 19))]
    writer, store = Store(tmp_path, 1 << 30, engines), Store(tmp_path, 1 << 30, engines)
    for factor in (1, 2, 3):
        writer.put_graph("g", scaling(weights(factor, 512)), Options(), activate=True)  # 1 MiB each.

    async def models(*versions):
        return await asyncio.gather(*(store.model("g", version) for version in versions))

    first, *same = asyncio.run(models(1, 1, 1, 1))
    assert all(model is first for model in same)
    [second] = asyncio.run(models(2))
    assert asyncio.run(models(1)) == [first]
    asyncio.run(models(3))
    assert asyncio.run(models(1)) == [first]
    assert asyncio.run(models(2)) != [second]


def test_suggesting_a_name_reads_few_graphs_however_many_there_are(tmp_path, monkeypatch):
    store = Store(tmp_path, 1 << 30, [Engine(threads=1)])
    for name in "encoder-large", "encoder-largo":
        store.put_graph(name, scaling(1), Options(), activate=True)
    store.delete_graph("encoder-largo")
    for number in range(1000):
        (tmp_path / "graphs" / f"encoder-{number}+0").mkdir()
    read, index = [], GraphFolder.index
    monkeypatch.setattr(GraphFolder, "index", lambda graph: read.append(graph.name) or index(graph))
    for typo in "encoder-largoo", "xncoder-large":
        with pytest.raises(NotFound, match='Did you mean "encoder-large"'):
            asyncio.run(store.model(typo))
    assert len(read) < 10


@pytest.mark.parametrize("versions", [1, 2])
def test_a_graph_that_seems_absent_is_never_overwritten(tmp_path, monkeypatch, versions):
    """As on NFS, where a machine remembers for a while that a name was not there."""
    store = Store(tmp_path, 1 << 30, [Engine(threads=1)])
    for factor in range(versions):
        store.put_graph("g", scaling(factor), Options(), activate=True)
    before = {path: path.read_bytes() for path in tmp_path.glob("graphs/*/*")}
    monkeypatch.setattr(GraphFolder, "written_index", lambda graph: None)
    monkeypatch.setattr(GraphFolder, "_matching", lambda graph, pattern: iter(()))
    with pytest.raises(Unavailable, match="lookupcache=positive"):
        store.put_graph("g", scaling(9), Options(), activate=True)
    assert {path: path.read_bytes() for path in tmp_path.glob("graphs/*/*")} == before


def test_a_remembered_index_hides_no_release(api, peer):
    api.put("g", 1)
    api.put("g", 2)
    for version in (1, 2, 1):
        os.utime(api.server.data_dir / "graphs/g+0/index.json", (0, time.time() - 2 * SETTLED_SECONDS))
        assert peer.serves("g") == peer.serves("g") == (3 - version, 3 - version)
        api.activate("g", version)
        assert peer.serves("g") == (version, version)
    api("DELETE", "/v1/graphs/g")
    peer.run("g", 404)
