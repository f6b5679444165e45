"""A body that is like a recent one skips parsing, and must still mean exactly what it says."""

import msgpack
import numpy as np
import pytest

from opserve import wire
from tests.support.calls import MSGPACK, call, error_of, node, pack

rng = np.random.default_rng(0)


def post(server, path, body):
    return server.http.post(path, content=body, headers=MSGPACK)


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (300, 200)])
def test_each_repeat_is_answered_from_its_own_data(server, shape):
    for _ in range(5):
        a, b = (np.asarray(rng.standard_normal(shape)) for _ in "ab")
        np.testing.assert_array_equal(
            call(server, "/v1/ops/sub", {"inputs": {"a": a, "b": b}})["outputs"]["out"], a - b
        )


def test_bodies_of_one_length_are_told_apart(server):
    x, y = rng.standard_normal((2, 2, 6))
    whole = np.arange(12).reshape(2, 6)
    cases = [
        ("sub", {"inputs": {"a": x, "b": y}}, x - y),
        ("sub", {"inputs": {"b": x, "a": y}}, y - x),
        ("add", {"inputs": {"a": x, "b": y}}, x + y),
        ("sub", {"inputs": {"a": x.reshape(3, 4), "b": y.reshape(3, 4)}}, (x - y).reshape(3, 4)),
        *[("cum_sum", {"inputs": {"x": whole}, "attrs": {"axis": axis}}, whole.cumsum(axis)) for axis in (0, 1)],
        *[("add", {"inputs": {"a": x, "b": number}}, x + number) for number in (1, 2)],
    ]
    for op, body, expected in cases * 4:
        np.testing.assert_array_equal(call(server, f"/v1/ops/{op}", body)["outputs"]["out"], expected)


def test_a_repeat_is_checked_where_its_data_matters(server):
    for lengths in [2, 1], [1, 3], [4, 0], [1, 1]:
        out = call(server, "/v1/ops/sequence_mask", {"inputs": {"lengths": np.array(lengths)}})["outputs"]["out"]
        np.testing.assert_array_equal(out, np.arange(max(lengths)) < np.array(lengths)[:, None])
    for _ in range(3):
        call(server, "/v1/ops/not", {"inputs": {"x": np.array([True, False])}})
    bad = pack({"inputs": {"x": np.uint8([2, 0]).view(bool)}})
    assert "0 or 1" in error_of(post(server, "/v1/ops/not", bad), 422, "invalid")["error"]


def test_a_repeat_follows_the_current_version(server):
    def register(op):
        graph = {"inputs": {"x": {"dtype": "float64", "shape": [2]}}, "nodes": [node(op, {"x": "x"}, "y")]}
        call(server, "/v1/graphs/repeated", {"graph": graph | {"outputs": ["y"]}}, "PUT")

    for op, expected in ("neg", [1, -2]), ("abs", [1, 2]):
        register(op)
        for _ in range(3):
            reply = call(server, "/v1/graphs/repeated/run", {"inputs": {"x": np.array([-1.0, 2])}})
            assert reply["outputs"]["y"].tolist() == expected


def test_a_repeat_needs_the_role_that_the_first_did(start_server, tmp_path):
    (tmp_path / "keys").write_text("reader infer low\n")
    server = start_server("--api-key", "high", "--key-file", str(tmp_path / "keys"))
    server.http.headers["authorization"] = "Bearer high"
    graph = {"inputs": {"x": {"dtype": "float64", "shape": [1]}}, "constants": {"w": np.ones(1)}, "outputs": ["y"]}
    nodes = [node("mul", {"a": "x", "b": "w"}, "h"), node("neg", {"x": "h"}, "y")]
    call(server, "/v1/graphs/g", {"graph": graph | {"nodes": nodes}}, "PUT")
    for more in {"outputs": ["h"]}, {"constants": {"w": [2]}}, {"grad": {"of": "y", "wrt": ["w"]}}:
        body = pack({"inputs": {"x": np.ones(1)}, **more})
        for key, status in [("high", 200)] * 3 + [("low", 403)]:
            server.http.headers["authorization"] = f"Bearer {key}"
            assert post(server, "/v1/graphs/g/run", body).status_code == status


def test_a_template_reads_what_parsing_would():
    body = pack({"inputs": {"a": np.int16([[1, 2, 3]]), "flag": np.array([True])}, "attrs": {"k": 1}})
    template, fitting = wire.Template.of(memoryview(body)), 0
    for at in range(len(body)):
        changed = memoryview(body[:at] + bytes([body[at] ^ 1]) + body[at + 1 :])
        if inputs := template.read(changed):
            fitting += 1
            document = msgpack.unpackb(changed)
            assert document["attrs"] == {"k": 1}
            np.testing.assert_equal(inputs, wire.tensors(document["inputs"], "inputs"))
    assert fitting == 7  # the bytes of data
