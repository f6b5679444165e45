import io
import os
import time
from pathlib import Path

import numpy as np
import pytest
import safetensors

import opserve
from opserve.wire import DTYPES
from opserve_engine import Engine
from opserve_service.store import Store
from tests.store.helpers import Api, contents, file_of, ref_of, scaling, to_array, typed, weights
from tests.support import wait_until


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_shape_comes_back_and_is_a_safetensors_file(api, dtype):
    for shape in [(), (0,), (3, 0, 2), (2, 3), (150, 150)]:
        array = np.asarray(np.random.default_rng(0).integers(0, 100, shape)).astype(DTYPES[dtype])
        assert api.post(array) == ref_of(array)
        assert api("GET", f"/v1/tensors/{ref_of(array)}") == typed(array)
        [(_, entry)] = safetensors.deserialize((api.dir / file_of(array)).read_bytes())
        assert (entry["shape"], bytes(entry["data"])) == (list(shape), array.tobytes())
    assert api.problems() == {}


def test_every_form_of_a_tensor_gets_the_same_ref(api):
    array = np.array([[1, 2], [3, 4]], np.float32)
    npy = io.BytesIO()
    np.save(npy, np.asfortranarray(array.astype(">f4")))
    post = api.server.http.post
    replies = [
        post("/v1/tensors", json={"dtype": "float32", "data": [[1, 2], [3, 4]]}),
        post("/v1/tensors", json={"dtype": "float32", "shape": [2, 2], "base64": "AACAPwAAAEAAAEBAAACAQA=="}),
        post("/v1/tensors", json=[[1, 2], [3, 4]]),
        post("/v1/tensors", json={"ref": ref_of(array)}),
        post("/v1/tensors", content=npy.getvalue(), headers={"content-type": "application/x-npy"}),
    ]
    assert [reply.json() for reply in replies] == [{"ref": ref_of(array)}] * 5
    entry = {"ref": ref_of(array), "dtype": "float32", "shape": [2, 2], "bytes": 16, "temporary": False}
    assert api("GET", "/v1/tensors") == {"tensors": [entry]}


def test_a_large_weight_is_uploaded_in_parts_that_do_not_stay(api, monkeypatch):
    monkeypatch.setattr("opserve._uploads._LARGEST_UPLOAD", 1000)
    table = np.random.default_rng(0).normal(size=(7, 331)).astype(DTYPES["bfloat16"])
    graph = opserve.Graph()
    graph.output("rows", graph.gather(graph.constant("table", table), graph.input("ids", "int64", ["count"])))
    with opserve.Client(api.server.url) as client:
        client.register("table", graph)
    assert [entry["ref"] for entry in api("GET", "/v1/tensors")["tensors"]] == [ref_of(table)]
    assert api("GET", f"/v1/tensors/{ref_of(table)}") == typed(table)


def test_parts_must_have_one_dtype_and_fill_the_shape(api):
    floats, integers = api.post(np.float32([1, 2])), api.post(np.int32([1, 2]))
    for refs, status, cause in [
        ([floats, integers], 422, "one dtype"),
        ([], 422, "one dtype"),
        ([floats] * 3, 422, "6 numbers, which do not fill the shape [2, 2]"),
        ([floats, ref_of(np.float32([3, 4]))], 404, "there is no tensor"),
    ]:
        reply = api.server.http.post("/v1/tensors/join", json={"refs": refs, "shape": [2, 2]})
        assert reply.status_code == status and cause in reply.json()["error"]
    reply = api.server.http.post("/v1/tensors/join", json={"refs": [floats] * 2, "shape": [2, 2]})
    assert reply.json() == {"ref": ref_of(np.float32([[1, 2], [1, 2]]))}


@pytest.mark.parametrize("bare", [3, [True, False], [2**60, 2**24, 1], [0.1, 1e30]])
def test_bare_values_are_stored_as_float32_or_bool(api, bare):
    array = np.asarray(bare)
    assert api("POST", "/v1/tensors", bare)["ref"] == ref_of(array if array.dtype == bool else array.astype(np.float32))


@pytest.mark.parametrize(
    ("query", "body", "words"),
    [
        ("", {"dtype": "float32", "shape": [3], "data": b"1234"}, "takes 12 bytes"),
        ("", {}, "dtype"),
        ("", [2**24 + 1], "cannot hold"),
        ("", [[0, -(2**60) - 1]], "cannot hold"),
        ("", 2**63 - 1, "cannot hold"),
        ("?temporary=maybe", [1], "true or false"),
        ("?temporay=true", [1], 'Did you mean "temporary"'),
    ],
)
def test_a_bad_upload_is_explained_and_stores_nothing(api, query, body, words):
    assert words in api("POST", f"/v1/tensors{query}", body, 422)["error"]
    assert contents(api.dir) == {}


def test_a_pickle_is_refused(api):
    npy = io.BytesIO()
    np.save(npy, np.array([{}], object))
    reply = api.server.http.post("/v1/tensors", content=npy.getvalue(), headers={"content-type": "application/x-npy"})
    assert (reply.status_code, "dtype" in reply.json()["error"]) == (422, True)


@pytest.mark.parametrize("ref", ["x", "sha256:AB", "sha256:" + "0" * 64 + "%0a0", "sha256:..%5c..%5clock", "%00"])
def test_a_malformed_ref_never_becomes_a_path(api, ref):
    for method in ("GET", "DELETE"):
        assert "64 lower-case hex" in api(method, f"/v1/tensors/{ref}", status=422)["error"]


def test_head_missing_and_delete_agree(api, peer):
    kept, gone = api.post(weights(1)), api.post(weights(2))
    assert peer.send("HEAD", f"/v1/tensors/{gone}").status_code == 200
    assert api("DELETE", f"/v1/tensors/{gone}") == {"deleted": gone}
    assert peer.send("HEAD", f"/v1/tensors/{gone}").status_code == 404
    assert peer("POST", "/v1/tensors/missing", {"refs": [kept, gone, gone]}) == {"missing": [gone]}
    for method in ("GET", "DELETE"):
        assert peer(method, f"/v1/tensors/{gone}", status=404)["code"] == "not_found"


def test_a_ref_stands_for_a_tensor_in_any_request(api):
    two, three = {"ref": api.post(weights(2))}, {"ref": api.post(weights(3))}
    api.put("g", 1)
    replies = [
        api("POST", "/v1/ops/matmul", {"inputs": {"a": two, "b": three}}),
        api("POST", "/v1/run", {"graph": scaling(two), "inputs": {"x": three}}),
        api("POST", "/v1/graphs/g/run", {"inputs": {"x": two}, "constants": {"w": three}}),
    ]
    for reply in replies:
        [output] = reply["outputs"].values()
        np.testing.assert_array_equal(to_array(output), weights(6))
    unknown = api("POST", "/v1/ops/matmul", {"inputs": {"a": two, "b": {"ref": ref_of(weights(9))}}}, 404)
    assert unknown["where"] == "inputs.b"


def test_a_tensor_that_any_version_uses_cannot_be_deleted(api, peer):
    ref = api.post(weights(2))
    api.put("g", {"ref": ref})
    api.put("g", 3)
    refusal = peer("DELETE", f"/v1/tensors/{ref}", status=409)
    assert (refusal["code"], '"g"' in refusal["error"]) == ("in_use", True)
    api("DELETE", "/v1/graphs/g/versions/1")
    peer("DELETE", f"/v1/tensors/{ref}")


def age(api, *refs):
    for ref in refs:
        os.utime(api.dir / "temporary" / ref.removeprefix("sha256:"), (time.time() - 86_500,) * 2)


def test_only_old_unused_temporary_tensors_are_collected(api):
    old, young, used, asked_for, promoted = (api.post(weights(factor), temporary=True) for factor in range(1, 6))
    api.put("g", {"ref": used})
    age(api, old, used, asked_for, promoted)
    api("POST", "/v1/tensors/missing", {"refs": [asked_for]})
    api.post(weights(5))
    posted = api.post(weights(6))
    api.post(weights(6), temporary=True)
    assert api.collect() == [old]
    assert set(api.collect(min_age_seconds=0)) == {young, asked_for}
    api("DELETE", "/v1/graphs/g")
    assert api.collect(min_age_seconds=0) == [used]
    assert api.refs() == {promoted, posted}


def test_the_quota_holds_across_processes_and_collects_before_it_refuses(start_server):
    first = Api(start_server("--store-quota", 250_000))
    second = Api(start_server("--store-quota", 250_000, data_dir=first.dir))
    a, b, c, d = (np.full(100_000, value, np.uint8) for value in range(4))
    first.post(a)
    second.post(b, temporary=True)
    before = contents(first.dir)
    assert "quota" in first("POST", "/v1/tensors", typed(c), 507)["error"]
    assert second("PUT", "/v1/graphs/g", {"graph": scaling(weights(1, 160))}, 507)["code"] == "store_full"
    assert contents(first.dir) == before
    second.post(a)  # What is there already takes no room.
    age(first, ref_of(b))
    first.post(c)
    second("DELETE", f"/v1/tensors/{ref_of(a)}")
    first.post(d)
    assert first.refs() == {ref_of(c), ref_of(d)}


needs_proc = pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads /proc")


@needs_proc
def test_tensors_are_mapped_aligned_and_hold_no_descriptor(tmp_path):
    store = Store(tmp_path, 1 << 30, [Engine(threads=1)])
    arrays = [np.full(shape, 7, np.uint8) for shape in [(3,), (1,) * 12, (100, 1000), (1, 1, 70_001)]]
    descriptors = len(os.listdir("/proc/self/fd"))
    loaded = [store.tensor(store.put_tensor(array, temporary=False)).array for array in arrays]
    assert len(os.listdir("/proc/self/fd")) <= descriptors
    assert [(array.ctypes.data % 64, array.flags.writeable) for array in loaded] == [(0, False)] * 4
    assert file_of(arrays[2]) in Path("/proc/self/maps").read_text()
    view = loaded[2][50]
    (tmp_path / file_of(arrays[2])).unlink()
    del loaded
    store.tidy()
    assert view.sum() == 7000
    del view
    assert file_of(arrays[2]) not in Path("/proc/self/maps").read_text()


@needs_proc
def test_other_processes_let_go_of_deleted_weights(api, peer):
    w = weights(2, 128)
    api.put("g", w)
    peer.run("g", width=128)
    maps = Path(f"/proc/{peer.server.pids()[0]}/maps")
    assert file_of(w) in maps.read_text()
    api("DELETE", "/v1/graphs/g")
    api.collect(min_age_seconds=0)
    wait_until(lambda: file_of(w) not in maps.read_text(), timeout=30)
