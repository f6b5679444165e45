"""The routes that compute, as a caller with no SDK sees them."""

import base64
import re

import msgpack
import numpy as np
import pytest
from pydantic import TypeAdapter

from opserve_service.api.openai.responses import ResponseCall
from tests.support.calls import ADD, MSGPACK, call, error_of, node, pack, unpack

rng = np.random.default_rng(0)
X, W = rng.standard_normal((4, 3)), rng.standard_normal((3, 2))
SQUARES = {
    "inputs": {"x": {"dtype": "float64", "shape": ["batch", 3]}},
    "constants": {"w": W},
    "nodes": [
        node("matmul", {"a": "x", "b": "w"}, "h"),
        node("mul", {"a": "h", "b": "h"}, "squares"),
        node("reduce_sum", {"x": "squares"}, "loss", keepdims=0),
    ],
    "outputs": ["loss"],
}


def test_a_plain_curl_call_works(server):
    form = {"content-type": "application/x-www-form-urlencoded"}
    reply = server.http.post("/v1/ops/add", content='{"inputs": {"a": [1, 2], "b": 0.5}}', headers=form)
    assert reply.json() == {"outputs": {"out": {"dtype": "float32", "shape": [2], "data": [1.5, 2.5]}}}
    assert re.fullmatch(r"queue;dur=[\d.]+, compile;dur=[\d.]+, compute;dur=[\d.]+", reply.headers["server-timing"])


@pytest.mark.parametrize(
    "form",
    [
        {"dtype": "float32", "shape": [2, 2], "data": [1, 2, 3, 4]},
        {"dtype": "float32", "data": [[1, 2], [3, 4]]},
        {"dtype": "float32", "shape": [2, 2], "base64": base64.b64encode(np.arange(1, 5, dtype="<f4")).decode()},
        [[1, 2], [3, 4]],
    ],
)
def test_every_form_of_a_tensor_means_the_same(server, form):
    reply = server.http.post("/v1/ops/matmul", json={"inputs": {"a": form, "b": form}})
    assert reply.json()["outputs"]["out"] == {"dtype": "float32", "shape": [2, 2], "data": [7, 10, 15, 22]}


def test_a_stored_tensor_is_an_input(server):
    ref = call(server, "/v1/tensors", W)
    np.testing.assert_allclose(call(server, "/v1/ops/matmul", {"inputs": {"a": X, "b": ref}})["outputs"]["out"], X @ W)
    reply = server.http.post("/v1/ops/relu", json={"inputs": {"x": {"ref": "sha256:" + "0" * 64}}})
    assert error_of(reply, 404, "not_found")["where"] == "inputs.x"


@pytest.mark.parametrize("media", ["application/msgpack", "application/x-msgpack", "application/vnd.msgpack; v=1"])
def test_the_reply_takes_the_format_of_the_request_unless_accept_names_the_other(server, media):
    reply = server.http.post("/v1/ops/add", content=pack(ADD), headers={"content-type": media})
    assert unpack(reply.content)["outputs"]["out"].tolist() == [4, 6]
    headers = {"content-type": media, "accept": "application/json"}
    assert server.http.post("/v1/ops/add", content=pack(ADD), headers=headers).json()["outputs"]["out"]["data"] == [
        4,
        6,
    ]
    reply = server.http.post("/v1/ops/add", json=ADD, headers={"accept": media})
    assert unpack(reply.content)["outputs"]["out"].tolist() == [4, 6]


def test_non_finite_numbers_travel_in_json(server):
    reply = server.http.post("/v1/ops/neg", content='{"inputs": {"x": [NaN, "Infinity", -Infinity]}}')
    assert reply.json()["outputs"]["out"]["data"] == ["NaN", "-Infinity", "Infinity"]


def test_lists_of_tensors_go_in_and_come_out(server):
    out = call(server, "/v1/ops/batched_gemm", {"inputs": {"a": [X, W.T], "b": [W, W]}})["outputs"]["out"]
    np.testing.assert_allclose(out[0], X @ W)
    np.testing.assert_allclose(out[1], W.T @ W)


def test_every_example_in_the_catalogue_runs(server):
    records = server.http.get("/v1/ops").json()["ops"]
    assert {"attention", "layer_norm_bp"} <= {record["name"] for record in records}
    assert server.http.get(f"/v1/ops/{records[0]['name']}").json() == records[0]
    for record in records:
        reply = server.http.post(f"/v1/ops/{record['name']}", json=record["example"])
        assert reply.status_code == 200, reply.text
        assert set(reply.json()["outputs"]) <= {output["name"] for output in record["outputs"]}


def test_a_call_picks_outputs_and_replaces_constants(server):
    reply = call(server, "/v1/run", {"graph": SQUARES, "inputs": {"x": X}})
    assert reply.keys() == {"outputs"}
    np.testing.assert_allclose(reply["outputs"]["loss"], ((X @ W) ** 2).sum())
    reply = call(server, "/v1/run", {"graph": SQUARES, "inputs": {"x": X}, "outputs": ["h"], "constants": {"w": 2 * W}})
    assert list(reply["outputs"]) == ["h"]
    np.testing.assert_allclose(reply["outputs"]["h"], 2 * X @ W)


@pytest.mark.parametrize(("seed", "factor"), [({}, 1), ({"seed": 3}, 3), ({"seed": np.array(0.5)}, 0.5)])
@pytest.mark.parametrize("registered", [False, True])
def test_gradients(server, seed, factor, registered):
    body = {"inputs": {"x": X}, "grad": {"of": "loss", "wrt": ["w", "x"], **seed}}
    if registered:
        call(server, "/v1/graphs/routes-squares", {"graph": SQUARES}, "PUT")
        reply = call(server, "/v1/graphs/routes-squares/run", body)
        assert reply["version"] == 1
    else:
        reply = call(server, "/v1/run", body | {"graph": SQUARES})
    np.testing.assert_allclose(reply["grads"]["w"], factor * 2 * X.T @ X @ W)
    np.testing.assert_allclose(reply["grads"]["x"], factor * 2 * X @ W @ W.T)


def test_explain_needs_no_data(server):
    inputs = {"x": {"dtype": "float64", "shape": [1000, 3]}}
    plan = call(server, "/v1/explain", {"graph": SQUARES, "inputs": inputs, "outputs": ["h"]})
    assert plan["outputs"] == {"h": {"dtype": "float64", "shape": [1000, 2]}}
    assert [step["op"] for step in plan["steps"]] == ["matmul"]
    assert plan["flops"] == 2 * 1000 * 3 * 2
    assert plan["peak_bytes"] >= 1000 * 2 * 8
    call(server, "/v1/graphs/routes-squares", {"graph": SQUARES}, "PUT")
    by_name = call(server, "/v1/explain", {"graph": "routes-squares", "inputs": inputs, "outputs": ["h"]})
    assert (by_name["outputs"], by_name["version"]) == (plan["outputs"], 1)
    reply = server.http.post("/v1/run", content=pack({"graph": SQUARES, "inputs": inputs}), headers=MSGPACK)
    assert error_of(reply, 422, "invalid")["where"] == "inputs.x"


def test_a_profile_times_each_step(server):
    body = {"graph": SQUARES, "inputs": {"x": X}}
    steps = call(server, "/v1/explain", body)["steps"]
    profile = call(server, "/v1/run", body | {"profile": True})["profile"]
    assert [step["op"] for step in profile] == [step["op"] for step in steps]
    assert all(step["ms"] >= 0 for step in profile)


def test_a_device_is_served_or_refused(server):
    assert server.http.post("/v1/ops/add", json=ADD | {"device": "cpu"}).status_code == 200
    for device in ("cuda", "cuda:1", ""):
        reply = server.http.post("/v1/ops/add", json=ADD | {"device": device})
        assert error_of(reply, 422, "invalid")["where"] == "device"


@pytest.mark.parametrize(
    "tensor",
    [
        {"dtype": "float32", "shape": [-1, 4], "data": [1, 2, 3, 4]},
        {"dtype": "float32", "shape": [2**32, 2**32], "data": []},
        {"dtype": "float32", "shape": [1.5], "data": [1]},
        {"dtype": "float32", "shape": "3", "data": [1, 2, 3]},
        {"dtype": "float32", "shape": [3], "data": [1, 2]},
        {"dtype": "float32", "shape": [3], "data": [1, 2, 3, 4]},
        {"dtype": "float32", "shape": [3], "data": bytes(11)},
        {"dtype": "int32", "data": [1.9]},
        {"dtype": "object", "shape": [1], "data": bytes(8)},
        {b"nd": True, b"kind": b"O", b"data": b"a pickle, as msgpack-numpy writes it"},
        {"dtype": "float32", "shape": [1], "data": bytes(4), "strides": [1 << 40]},
        {"ref": "../../format.json"},
        [[1, 2], [3]],
        [1, None],
        None,
    ],
)
def test_a_bad_tensor_is_named(server, tensor):
    reply = server.http.post("/v1/ops/relu", content=msgpack.packb({"inputs": {"x": tensor}}), headers=MSGPACK)
    error = error_of(reply, 422, "invalid")
    assert error["where"] == "inputs.x"
    assert "inputs.x" in error["error"]


@pytest.mark.parametrize("media", ["application/json", "application/msgpack"])
def test_an_empty_or_cut_off_body_is_refused(server, media):
    whole = pack(ADD) if "msgpack" in media else b'{"inputs": {"a": [1, 2], "b": [3, 4]}}'
    for length in range(1, len(whole)):
        reply = server.http.post("/v1/ops/add", content=whole[:length], headers={"content-type": media})
        error_of(reply, 400, "unreadable")
    error_of(server.http.post("/v1/ops/add", headers={"content-type": media}), 400, "unreadable")


@pytest.mark.parametrize(
    ("path", "body", "status", "suggestion"),
    [
        ("/v1/ops/matmull", ADD, 404, "matmul"),
        ("/v1/ops/add", {"input": ADD["inputs"]}, 422, "inputs"),
        ("/v1/ops/add", ADD | {"timeout": 5}, 422, "timeout_ms"),
        ("/v1/ops/layer_norm", {"inputs": {"x": [1], "gian": [1]}}, 422, "gain"),
        ("/v1/ops/layer_norm", {"inputs": {"x": [1]}, "attrs": {"epsilom": 0}}, 422, "epsilon"),
        ("/v1/run", {"graph": SQUARES, "inputs": {"x": X}, "outputs": ["square"]}, 422, "squares"),
        (
            "/v1/run",
            {"graph": SQUARES | {"nodes": [node("rellu", {"x": "x"}, "loss")]}, "inputs": {"x": X}},
            422,
            "relu",
        ),
    ],
)
def test_an_unknown_name_gets_the_nearest_one(server, path, body, status, suggestion):
    reply = server.http.post(path, content=pack(body), headers=MSGPACK)
    error = error_of(reply, status, "not_found" if status == 404 else "invalid")
    assert f'Did you mean "{suggestion}"?' in error["error"]


@pytest.mark.parametrize(
    "change",
    [
        {"outputs": ["loss", "loss"]},
        {"timeout_ms": 0},
        {"timeout_ms": float("nan")},
        {"profile": "yes"},
        {"graph": "routes-squares"},
        {"graph": [1]},
        {"inputs": [1]},
        {"grad": "loss"},
    ],
)
def test_a_bad_field_is_named(server, change):
    reply = server.http.post("/v1/run", content=pack({"graph": SQUARES, "inputs": {"x": X}} | change), headers=MSGPACK)
    assert error_of(reply, 422, "invalid")["where"].startswith(*change)


@pytest.mark.parametrize(
    ("value", "words"),
    [([0.5] * 100_000, "a long list of numbers"), ([1], "a list"), ({"a": 1}, "an object"), (True, "true")],
    ids=["long list", "list", "object", "bool"],
)
def test_a_wrong_value_is_described_in_jsons_words(server, value, words):
    graph = {"nodes": [node("neg", {"x": value}, "y")], "outputs": ["y"]}
    for path, body in ("/v1/ops/add", {"device": value}), ("/v1/run", {"graph": graph}):
        assert server.http.post(path, json=body).json()["error"].endswith(f"but is {words}")


def test_no_schema_of_the_openapi_document_is_named_after_its_module(server):
    """As pydantic names two models that have one name."""
    assert [name for name in server.http.get("/openapi.json").json()["components"]["schemas"] if "__" in name] == []


@pytest.mark.filterwarnings("error")
def test_making_the_openapi_document_prints_nothing_into_the_log():
    assert "TextOptions" in TypeAdapter(ResponseCall).json_schema()["$defs"]


def test_unknown_routes_and_methods_get_json_errors(server):
    for path in ("/v1", "/v1/nothing", "/v1/ops/add/", "/v1/info%0A", "/%FF"):
        error_of(server.http.get(path), 404, "not_found")
    reply = server.http.get("/v1/run")
    error_of(reply, 405, "method_not_allowed")
    assert reply.headers["allow"] == "POST"


def test_a_sane_request_id_is_echoed(server):
    def reply_id(given):
        return server.http.get("/nothing", headers={"x-request-id": given}).headers["x-request-id"]

    assert reply_id("trace-7.a_b") == "trace-7.a_b"
    made = {reply_id(given) for given in ("", "two words", "x" * 200, '"><script>')}
    assert len(made) == 4
    assert all(re.fullmatch("[0-9a-f-]+", each) for each in made)


def test_the_openapi_document_describes_real_bodies(server):
    document = server.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    assert set(re.findall(r"'\$ref': '#/components/schemas/([^']+)'", str(document))) <= set(schemas)
    assert "#/$defs" not in str(document)
    operations = [operation["operationId"] for path in document["paths"].values() for operation in path.values()]
    assert len(set(operations)) == len(operations)

    def body(path):
        return document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]

    attention = body("/v1/ops/attention")["properties"]
    assert attention["inputs"]["required"] == ["q", "k", "v"]
    assert attention["attrs"]["properties"]["causal"]["default"] is False
    example = schemas[body("/v1/run")["$ref"].rpartition("/")[2]]["examples"][0]
    assert server.http.post("/v1/run", json=example).status_code == 200
    assert "openapi.json" in server.http.get("/docs").text
