"""Good calls, damaged at random: whatever is sent, the answer is a result or one of the API's errors."""

import copy
import json
import math
import os

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import opserve
from opserve.errors import BY_STATUS
from opserve_engine import catalogue
from tests.generation.helpers import push_llama
from tests.support import Server, wait_until
from tests.support.calls import RawConnection, head, node, pack
from tests.support.dialects import DIALECT_BODIES

OPS = catalogue()
GRAPH = {
    "format": 1,
    "inputs": {"x": {"dtype": "float32", "shape": ["batch", 4]}, "ids": {"dtype": "int64", "shape": ["batch"]}},
    "constants": {"w": {"dtype": "float32", "shape": [4, 4], "data": list(range(16))}, "half": 0.5},
    "nodes": [
        node("gather", {"x": "w", "indices": "ids"}, "rows", axis=0),
        node("matmul", {"a": "x", "b": "w"}, "h", transpose_b=True),
        node("concat", {"x": ["h", "rows"]}, "both", axis=1),
        node("reshape", {"x": "both"}, "heads", shape=["batch", 1, 2, 4]),
        node("attention", {"q": "heads", "k": "heads", "v": "heads"}, "seen", causal=True, window=[1, 1]),
        node("layer_norm", {"x": "seen"}, "normal", axes=[-1], epsilon=1e-5),
        {"op": "split", "inputs": {"x": "normal"}, "attrs": {"axis": 3, "num_outputs": 2}, "outputs": ["a", "b"]},
        node("mul", {"a": "a", "b": "half"}, "y"),
    ],
    "outputs": ["y", "b"],
}
CALL = {
    "inputs": {"x": [[1, 2, 3, 4]], "ids": {"dtype": "int64", "shape": [1], "data": [2]}},
    "outputs": ["y"],
    "constants": {"w": [[1, 0, 0, 0]] * 4},
    "grad": {"of": "y", "wrt": ["x", "w"], "seed": [[[[1, 1], [1, 1]]]]},
    "device": "cpu",
    "timeout_ms": 2000,
    "profile": True,
}
GRAPH_CALLS = [
    ("/v1/run", {"graph": GRAPH, "inputs": CALL["inputs"]}),
    ("/v1/run", CALL | {"graph": GRAPH}),
    ("/v1/explain", CALL | {"graph": GRAPH}),
    ("/v1/explain", CALL | {"graph": "fuzzed", "version": 1}),
    ("/v1/graphs/fuzzed/run", CALL | {"version": 1}),
    ("/v1/graphs/fuzzed/run", {"inputs": CALL["inputs"]}),
]
OP_CALLS = [
    (f"/v1/ops/{name}", op["example"] | {"attrs": {a["name"]: a["default"] for a in op["attrs"]} | given_attrs})
    for name, op in OPS.items()
    for given_attrs in [op["example"].get("attrs", {})]
]
DIALECT_CALLS = [
    (path, body | more)
    for path, body in DIALECT_BODIES.items()
    for more in ([{}, {"stream": True}] if path in ("/v1/responses", "/v1/messages") else [{}])
]

NAMES = ["x", "w", "h", "y", "ids", "half", "batch", "", "bool", "int8", "float16", "float64", "NaN", "-Infinity"]
EDGES = [0, 1, -1, 2, 3, -5, 13, 2**31, 2**40, 2**63 - 1, -(2**63), 2**64 - 1, 0.5, 1e300, float("nan"), float("inf")]
scalars = st.sampled_from(EDGES) | st.sampled_from([*NAMES, None, True, False]) | st.sampled_from(sorted(OPS))
tensors = st.builds(
    lambda dtype, shape: {"dtype": dtype, "shape": shape, "data": [1] * math.prod(shape)},
    st.sampled_from(["float32", "float16", "int64", "uint8", "bool"]),
    st.lists(st.integers(0, 3), max_size=4),
)
values = st.recursive(
    scalars | st.text(max_size=3) | tensors,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(NAMES), inner, max_size=2),
    max_leaves=4,
)


def places(value):
    """Every container and key within a document."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@st.composite
def damaged(draw, calls):
    path, document = draw(st.sampled_from(calls))
    document = json.loads(json.dumps(document))
    for _ in range(draw(st.integers(1, 2))):
        found = list(places(document)) or [(document, "inputs")]
        container, key = found[draw(st.integers(0, len(found) - 1))]
        match draw(st.sampled_from(["scalar", "value", "copy", "delete"])):
            case "scalar":
                container[key] = draw(scalars)
            case "value":
                container[key] = draw(values)
            case "copy" if len(found) > 1:
                source, source_key = found[draw(st.integers(0, len(found) - 1))]
                container[key] = copy.deepcopy(source[source_key])
            case "delete" if len(found) > 1:
                del container[key]
    return path, document


@pytest.fixture(scope="module")
def connection(tmp_path_factory):
    flags = "--max-memory-bytes", "64MiB", "--max-flops", 1e9
    with Server(*flags, data_dir=tmp_path_factory.mktemp("store")) as server, RawConnection(server) as raw:
        server.http.put("/v1/graphs/fuzzed", json={"graph": GRAPH, "options": {"batch": True}}).raise_for_status()
        with opserve.Client(server.url) as client:
            push_llama(client, tmp_path_factory.mktemp("model"), max_tokens=2048, width=16, layers=1)
        for path, document in GRAPH_CALLS + DIALECT_CALLS:
            server.http.post(path, json=document).raise_for_status()
        raw.server = server
        yield raw


def traceback_of(server, headers):
    lines = wait_until(lambda: [line for line in server.logs() if line.get("request_id") == headers["x-request-id"]])
    return lines[0]["traceback"]


def assert_answered(connection, path, body, media):
    connection.send(head(path, len(body), f"Content-Type: application/{media}") + body)
    status, headers, reply = connection.reply()
    if status != 200:
        assert status != 500, traceback_of(connection.server, headers)
        assert json.loads(reply)["code"] == BY_STATUS[status].code


quick = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 400))


@pytest.mark.parametrize("calls", [GRAPH_CALLS, OP_CALLS], ids=["graphs", "ops"])
@settings(quick, max_examples=EXAMPLES)
@given(data=st.data(), media=st.sampled_from(["json", "msgpack"]))
def test_a_damaged_call_never_faults_the_server(connection, calls, data, media):
    path, document = data.draw(damaged(calls))
    assert_answered(connection, path, json.dumps(document).encode() if media == "json" else pack(document), media)


@settings(quick, max_examples=EXAMPLES // 2)
@given(call=damaged(DIALECT_CALLS), media=st.sampled_from(["json", "msgpack"]))
def test_a_damaged_conversation_never_faults_the_server(connection, call, media):
    path, document = call
    body = json.dumps(document).encode() if media == "json" else pack(document)
    reply = connection.server.http.post(path, content=body, headers={"content-type": f"application/{media}"})
    assert b"the server failed" not in reply.content, traceback_of(connection.server, reply.headers)  # in a stream too
    assert reply.status_code == 200 or reply.json()["error"]["code"] == BY_STATUS[reply.status_code].code


@settings(quick, max_examples=EXAMPLES)
@given(edits=st.lists(st.tuples(st.integers(0, 2000), st.binary(max_size=2)), min_size=1, max_size=3))
def test_damaged_bytes_never_fault_the_server(connection, edits):
    path, document = GRAPH_CALLS[1]
    for media, body in (("json", json.dumps(document).encode()), ("msgpack", pack(document))):
        for place, replacement in edits:
            body = body[: place % len(body)] + replacement + body[place % len(body) + 1 :]
        assert_answered(connection, path, body, media)
