"""The protocol as bytes: what stock clients cannot be made to send, and seeded fuzzing of the parser."""

import gzip
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opserve import wire
from opserve.errors import OpserveError
from opserve_service.api.v2 import protocol
from tests.store.helpers import Api, file_of, flip_bit, weights
from tests.support.calls import occupied, wait_for_calls

INFER = "/v2/models/v2.scale/infer"
LENGTH = "Inference-Header-Content-Length"
X = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": [1, 2, 3, 4]}
RAW_X = {"name": "x", "datatype": "FP32", "shape": [1, 4], "parameters": {"binary_data_size": 16}}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def post(server, request, raw=b"", path=INFER, **headers):
    text = json.dumps(request).encode()
    return server.http.post(path, content=text + raw, headers={LENGTH: str(len(text))} | headers)


def test_a_plain_json_call(models):
    reply = post(models, {"inputs": [X | {"data": [[1, 2, 3, 4]]}], "outputs": [], "id": None, "parameters": None})
    output = {"name": "y", "datatype": "FP32", "shape": [1, 4], "data": [2, 4, 6, 8]}
    assert reply.json() == {"model_name": "v2.scale", "model_version": "1", "outputs": [output]}
    assert reply.headers["content-type"] == "application/json"
    assert "compute" in reply.headers["server-timing"]
    assert not {LENGTH.lower(), "content-encoding"} & set(reply.headers)


def test_an_output_may_override_the_requests_binary_data_output(models):
    outputs = [{"name": "h", "parameters": {"binary_data": False}}, {"name": "y"}]
    reply = post(models, {"inputs": [X], "outputs": outputs, "parameters": {"binary_data_output": True}})
    split = int(reply.headers[LENGTH])
    h, y = json.loads(reply.content[:split])["outputs"]
    assert (h["data"], y["parameters"]) == ([2, 4, 6, 8], {"binary_data_size": 16})
    assert np.frombuffer(reply.content[split:], "<f4").tolist() == [2, 4, 6, 8]


@pytest.mark.parametrize(
    ("request_", "raw", "status", "words"),
    [
        *(({"inputs": [X | {"shape": s}]}, b"", 422, "inputs.x") for s in ([-1, 4], [2**32] * 2, [1.5], "3", None)),
        *(({"inputs": [X | {"data": d}]}, b"", 422, "inputs.x") for d in ([1], [1] * 5, [None] * 4, "abcd", None, {})),
        ({"inputs": [X | {"datatype": "UINT32"}]}, b"", 422, "UINT32"),
        ({"inputs": [X, X]}, b"", 422, "twice"),
        ({"inputs": [X | RAW_X]}, bytes(16), 422, "either"),
        ({"inputs": [RAW_X]}, bytes(15), 400, "15 bytes are left"),
        ({"inputs": [RAW_X]}, bytes(17), 400, "ends with 1 bytes"),
        ({"inputs": [RAW_X | {"shape": [2, 4]}]}, bytes(16), 422, "takes 32 bytes"),
        ({"inputs": [RAW_X | {"parameters": {"binary_data_size": -1}}]}, bytes(16), 422, "from 0 up"),
        ({"inputs": [X], "outputs": [{"name": "y"}] * 2}, b"", 422, "twice"),
        ({"inputs": [X], "outputs": [{"name": "z"}]}, b"", 422, '"z"'),
        ({"inputs": [X], "outputs": ["y"]}, b"", 422, "outputs[0] must be an object"),
        ({"inputs": [X], "parameters": {"device": "tpu"}}, b"", 422, "no device"),
        ({"inputs": {"x": X}}, b"", 422, "must be a list"),
        ({"input": [X]}, b"", 422, 'Did you mean "inputs"'),
        ({}, b"", 422, '"x"'),
        ([], b"", 422, "must be an object"),
    ],
)
def test_a_bad_request_is_explained_in_plain_json(models, request_, raw, status, words):
    reply = post(models, request_, raw, **{"accept-encoding": "gzip"})
    assert (reply.status_code, words in reply.json()["error"]) == (status, True), reply.text
    assert (reply.headers["content-type"], reply.headers.get("content-encoding")) == ("application/json", None)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
def test_a_reply_is_not_compressed_for_a_client_that_merely_accepts_that(models, coding):
    reply = post(models, {"inputs": [X]}, **{"accept-encoding": coding})
    assert (reply.status_code, reply.headers.get("content-encoding")) == (200, None)


def test_only_extensions_that_exist_are_listed(server):
    assert server.http.get("/v2").json()["extensions"] == ["binary_tensor_data", "model_configuration", "parameters"]


@pytest.mark.parametrize("length", ["0", "-1", "1e2", "5", "9999", "9" * 5000])
def test_a_wrong_header_length_is_unreadable(models, length):
    assert post(models, {"inputs": [X]}, **{LENGTH: length}).json()["code"] == "unreadable"


def test_versions_are_digits(models):
    statuses = [models.http.get(f"/v2/models/v2.scale/versions/{version}").status_code for version in ("2", "0", "v2")]
    assert statuses == [200, 404, 422]


def test_limits_hold_after_inflating_and_damage_shows_in_the_index(start_server, tmp_path):
    writer = Api(start_server(data_dir=tmp_path))
    writer.put("v2.scale", 2)
    writer.put("v2.scale", 3)
    writer.put("other", 4)
    flip_bit(tmp_path / "graphs/v2.scale+0/1.json", 30)
    flip_bit(tmp_path / file_of(weights(4)))
    server = start_server("--max-body-bytes", 100_000, data_dir=tmp_path)
    bomb = gzip.compress(b" " * 10_000_000)
    assert server.http.post(INFER, content=bomb, headers={"content-encoding": "gzip"}).status_code == 413
    assert server.http.post(INFER, content=b"[" * 50_000).status_code == 400
    everything, ready = (
        server.http.post("/v2/repository/index", json={"ready": only}).json() for only in (False, True)
    )
    assert [entry["state"] for entry in everything] == ["UNAVAILABLE", "UNAVAILABLE", "READY"]
    assert ("1.json" in everything[1]["reason"], ready) == (True, everything[2:])
    assert server.http.get("/v2/models/other/ready").status_code == 503


def test_the_timeout_covers_the_wait_for_a_version_to_compile(start_server):
    writer = Api(start_server())
    server = start_server(data_dir=writer.dir)
    writer.put("v2.scale", 2)
    version = writer.dir / "graphs/v2.scale+0/1.json"
    version.unlink()
    os.mkfifo(version)  # Reading it waits, as a disk that hangs does.
    reply = post(server, {"inputs": [X], "parameters": {"timeout": 1000}})
    os.close(os.open(version, os.O_RDWR))  # ends that wait, and does not itself wait for a reader
    assert (reply.status_code, reply.json()["code"]) == (504, "deadline")


def test_waiting_calls_are_joined_with_those_of_v1(start_server):
    api = Api(start_server())
    api.put("v2.scale", 2, options={"batch": True})
    with ThreadPoolExecutor(4) as pool, occupied(api.server):
        v1 = pool.submit(api.serves, "v2.scale")
        v2 = [pool.submit(post, api.server, {"inputs": [X | {"data": [value] * 4}]}) for value in (1, 2, 3)]
        wait_for_calls(api.server, 2 + 4)
    assert v1.result() == (1, 2)
    assert [call.result().json()["outputs"][0]["data"] for call in v2] == [[2] * 4, [4] * 4, [6] * 4]
    assert [api.server.metric(f"opserve_batch_requests_{part}", graph="v2.scale") for part in ("sum", "count")] == [
        4,
        1,
    ]


@st.composite
def requests(draw):
    """A well-formed request, its binary part, and the arrays that they hold."""
    request, raw, arrays = {"inputs": [], "parameters": {"timeout": 5}, "id": "1"}, b"", {}
    for name in draw(st.lists(st.text(max_size=3), unique=True, min_size=1, max_size=3)):
        datatype = draw(st.sampled_from(list(protocol.DTYPES)))
        shape = draw(st.lists(st.integers(0, 3), max_size=3))
        values = np.random.default_rng(draw(st.integers(0, 9))).uniform(0, 100, shape)
        array = arrays[name] = np.asarray(values).astype(wire.DTYPES[protocol.DTYPES[datatype]])
        item = {"name": name, "datatype": datatype, "shape": shape}
        if draw(st.booleans()):
            item["parameters"], raw = {"binary_data_size": array.nbytes}, raw + array.tobytes()
        else:
            item["data"] = array.ravel().tolist()
        request["inputs"].append(item)
    request["outputs"] = [{"name": name, "parameters": {"binary_data": draw(st.booleans())}} for name in arrays]
    return request, raw, arrays


def read(text, raw):
    return protocol.read_request(memoryview(text + raw), len(text), wire.MAX_NESTING)


def same(first, second):
    def summary(arrays):
        return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}

    return summary(first) == summary(second)


@seeded
@given(requests())
def test_tensors_survive_reading_and_writing(case):
    request, raw, arrays = case
    inference = read(json.dumps(request).encode(), raw)
    assert same(inference.inputs, arrays)
    text, parts = protocol.write_reply(inference, "m", 1, arrays)
    echoed = {"inputs": json.loads(b"".join(text))["outputs"]}
    assert same(read(json.dumps(echoed).encode(), b"".join(parts)).inputs, arrays)


WORDS = st.sampled_from(["name", "data", "shape", "parameters", "ref", "binary_data_size", "FP32", "NaN", "device"])
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from([2**63, 10**400]) | st.floats() | st.text() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def assert_read_or_refused(text, raw):
    try:
        inference = read(text, raw)
    except OpserveError as error:
        assert error.status in (400, 413, 422)
        assert wire.encode(error.to_json(), wire.JSON)
    else:
        assert protocol.write_reply(inference, "m", 1, dict.fromkeys(inference.outputs or (), np.zeros(1)))


@seeded
@given(requests(), st.data())
def test_any_value_in_any_place_is_read_or_refused(case, data):
    request, raw, _ = case
    found = list(places(request))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = data.draw(JUNK)
    assert_read_or_refused(json.dumps(request).encode(), raw)


@seeded
@given(requests(), st.data())
def test_any_bytes_are_read_or_refused(case, data):
    request, raw, _ = case
    text = json.dumps(request).encode()
    at = data.draw(st.integers(0, len(text)))
    text = text[:at] + data.draw(st.binary(max_size=3)) + text[at + data.draw(st.integers(0, 3)) :]
    assert_read_or_refused(text, raw[: data.draw(st.integers(0, len(raw)))])
