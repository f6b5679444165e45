"""No caller's text reaches the log, whichever part of a request holds it."""

import copy
import json
import sys

import numpy as np
import pytest

import opserve
from opserve_service.api import ROUTES
from opserve_service.api.form import FORM
from opserve_service.api.names import field_names
from opserve_service.telemetry.redaction import traceback_of
from tests.generation.helpers import HELLO, push_llama
from tests.support import Server, wait_until
from tests.support.calls import ADD, node
from tests.support.dialects import DIALECT_BODIES
from tests.support.models import write_bert
from tests.support.recordings import babble, wav
from tests.support.whisper import write_whisper

SECRET = "hunter2"
DIGITS = "4111111111111111"
PART = np.float32([2])
KEYS = SECRET, f"x.{SECRET}", f"{SECRET}[0].x", f"x[{DIGITS}]", DIGITS

# The op `erf` fails wherever Python would print an exception, each time quoting the call.
FAULTY = """
import asyncio, concurrent.futures, threading
from opserve_engine import Engine
from opserve_service.cli import main

def fail(*args):
    raise LookupError(f"cannot use {args}")

async def fail_later(*args):
    fail(*args)

class Litter(list):
    __del__ = fail

def bind_op(engine, op, inputs, *args, bind=Engine.bind_op, **options):
    if op != "erf":
        return bind(engine, op, inputs, *args, **options)
    Litter(inputs)
    threading.Thread(target=fail, args=[inputs]).start()
    asyncio.get_running_loop().call_soon(fail, inputs)
    asyncio.create_task(fail_later(inputs))
    future = concurrent.futures.Future()
    future.add_done_callback(lambda _: fail(inputs))
    future.set_result(None)
    try:
        fail(inputs)
    except LookupError as error:
        raise RuntimeError("the op has failed") from error

Engine.bind_op = bind_op
main()
"""

GRAPH = {
    "inputs": {"pixels.1": {"dtype": "float32", "shape": ["batch"]}},
    "constants": {"half": {"dtype": "float32", "data": [0.5]}},
    "nodes": [node("mul", {"a": "pixels.1", "b": "half"}, "scaled"), node("softmax", {"x": "scaled"}, "y", axis=0)],
    "outputs": ["y"],
}
FEED = {"inputs": {"pixels.1": [1.0]}}
CALL = FEED | {"outputs": ["y"], "constants": {"half": [2.0]}, "grad": {"of": "y", "wrt": ["half"], "seed": [1.0]}}
INFER = {
    "inputs": [{"name": "pixels.1", "datatype": "FP32", "shape": [1], "data": [1], "parameters": {}}],
    "outputs": [{"name": "y", "parameters": {}}],
    "parameters": {},
}
RERANK = {"model": "rerank", "query": "a cat", "documents": [{"text": "a dog"}]}
GENERATE = {"model": "llama", "max_tokens": 1, "logit_bias": {"5": 1}}
SCHEMA = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"properties": {"a": {"type": "null"}}}}}
GOOD_BODIES = {
    "/v1/ops/{op}": ADD | {"attrs": {}},
    "/v1/run": CALL | {"graph": GRAPH},
    "/v1/explain": CALL | {"graph": "stored"},
    "/v1/graphs/{name}/run": CALL,
    "/v1/graphs/{name}": {"graph": GRAPH, "options": {}, "activate": False},
    "/v1/graphs/{name}/current": {"version": 1},
    "/v1/embeddings": {"model": "embed", "input": ["a cat"]},
    "/v1/rerank": RERANK,
    "/v2/rerank": RERANK,
    "/v1/classify": {"model": "classify", "input": [{"text": "a cat", "text_pair": "a dog"}]},
    "/v1/tokenize": {"model": "embed", "input": "a cat"},
    "/v1/completions": GENERATE | {"prompt": "a cat"},
    "/v1/chat/completions": GENERATE | {"messages": HELLO, "response_format": SCHEMA},
    **{path: body | {"model": "llama"} for path, body in DIALECT_BODIES.items()},
    "/v1/tensors": {"dtype": "float32", "shape": [1], "data": [1]},
    "/v1/tensors/join": {"refs": [opserve.wire.ref_of(PART)], "shape": [1]},
    "/v1/tensors/missing": {"refs": ["sha256:" + "0" * 64]},
    "/v1/store/collect": {},
    "/v2/repository/index": {},
    "/v2/models/{name}/infer": INFER,
    "/v2/models/{name}/versions/{version}/infer": INFER,
}
HEADERS = "accept", "authorization", "content-encoding", "content-type", "cookie", "host", "origin", "user-agent"
WITH_BODIES = [route for route in ROUTES if route.method in ("POST", "PUT") and FORM not in route.raw]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("privacy")
    flags = [word for task in ("embed", "rerank", "classify") for word in ("--model", write_bert(root / task, task))]
    flags += ["--model", write_whisper(root / "whisper")]
    command = sys.executable, "-c", FAULTY, "serve"
    with Server(*flags, data_dir=root / "store", command=command) as running, opserve.Client(running.url) as client:
        push_llama(client, root, max_tokens=2048)
        running.http.put("/v1/graphs/stored", json={"graph": GRAPH}).raise_for_status()
        running.http.post("/v1/tensors", json=PART.tolist()).raise_for_status()
        yield running


def lines_of(server, reply):
    """All that is logged under its request id, once its last line is."""
    wanted = reply.headers["x-request-id"]

    def finished():
        lines = [json.loads(line) for line in server.output().split("\n")[:-1] if f'"{wanted}"' in line]
        return lines and lines[-1]["message"] == "request" and lines

    return wait_until(finished)


def leaks(log):
    return [line for line in log.splitlines() if SECRET in line or DIGITS in line]


def with_secrets(value):
    """Each copy of a document that has the secret in one place: as a new key, in place of a key, or as a value."""
    yield SECRET
    if isinstance(value, dict):
        yield from (value | {key: 1} for key in KEYS)
        yield value | {SECRET: None}
        for name, part in value.items():
            yield {SECRET if key == name else key: each for key, each in value.items()}
            yield from (value | {name: changed} for changed in with_secrets(part))
    elif isinstance(value, list) and value:
        yield from ([changed, *value[1:]] for changed in with_secrets(value[0]))


@pytest.mark.parametrize("route", WITH_BODIES, ids=lambda route: route.path)
def test_no_part_of_a_request_is_logged(server, route):
    path, seen = route.path.format(op="add", name="stored", version=1), len(server.output())
    good = GOOD_BODIES[route.path] if route.body else {}

    def send(**request):
        return server.http.request(route.method, path, **request)

    if route.body:
        assert send(json=good).status_code == 200
        for field in route.body.model_fields:
            for value in (SECRET, {SECRET: 1}, [{SECRET: SECRET}]):
                send(json=good | {field: value})
    for body in with_secrets(good):
        send(json=body)
    for header in HEADERS:
        send(json=good, headers={header: SECRET})
    send(json=good, params={SECRET: SECRET})
    assert lines_of(server, send(content=SECRET))[-1]["path"] == path
    assert leaks(server.output()[seen:]) == []


@pytest.mark.parametrize("route", [route for route in ROUTES if FORM in route.raw], ids=lambda route: route.path)
def test_no_part_of_a_form_is_logged(server, route):
    seen, file = len(server.output()), {"file": (SECRET, wav(babble(1)), f"audio/{SECRET}")}
    assert server.http.post(route.path, files=file).status_code == 200
    for field in (*route.body.model_fields, *route.body.unsupported, *KEYS, f"include[{SECRET}]"):
        server.http.post(route.path, data={field: SECRET}, files=file)
    server.http.post(route.path, files={"file": SECRET.encode()})
    broken = {"content": f"--b\r\n{SECRET} :", "headers": {"content-type": f"{FORM}; boundary=b"}}
    assert lines_of(server, server.http.post(route.path, **broken))[-1]["status"] == 400
    assert leaks(server.output()[seen:]) == []


def test_the_names_in_a_graph_that_is_sent_with_its_call_are_not_logged(server):
    body = json.loads(json.dumps(FEED | {"graph": GRAPH}).replace("pixels.1", SECRET))
    [line] = lines_of(server, server.http.post("/v1/run", json=body))
    assert (line["status"], line["shapes"]) == (200, {"#0": [1]})


def graph_with(**changes):
    graph = copy.deepcopy(GRAPH)
    graph["nodes"][1] |= changes
    return FEED | {"graph": graph}


@pytest.mark.parametrize(
    ("path", "body", "logged"),
    [
        ("/v1/completions", GENERATE | {"prompt": "a", "logit_bias": {SECRET: 1}}, {"where": "logit_bias.*"}),
        ("/v1/chat/completions", GENERATE | {"messages": [*HELLO, {"content": "a"}]}, {"where": "messages[1].role"}),
        ("/v1/chat/completions", GENERATE | {"messages": HELLO, "audio": {"voice": "a"}}, {"where": "audio"}),
        ("/v1/responses", {"input": [{"type": SECRET}]}, {"where": "input[0]"}),
        ("/v1/messages", {"messages": HELLO, "thinking": {"type": "adaptive", SECRET: 1}}, {"where": "thinking.*"}),
        ("/v1/ops/add", ADD | {SECRET: 1}, {"where": "*"}),
        ("/v1/ops/add", {"inputs": {"a": [1], "b": "text"}}, {"where": "inputs.b"}),
        ("/v1/run", graph_with(attrs={"axis": "text"}), {"where": "nodes[1].attrs.axis"}),
        ("/v1/run", graph_with(attrs={SECRET: 0}), {"where": "nodes[1].attrs.*"}),
        (
            "/v1/graphs/stored/run",
            {"inputs": {"pixels.1": [[1.0]]}},
            {"where": "inputs.pixels.1", "shapes": {"pixels.1": [1, 1]}},
        ),
        (
            "/v1/graphs/stored/run",
            {"inputs": FEED["inputs"] | {SECRET: [1, 2]}},
            {"where": "inputs.*", "shapes": {"pixels.1": [1], "#1": [2]}},
        ),
    ],
)
def test_the_servers_own_names_are_kept(server, path, body, logged):
    [line] = lines_of(server, server.http.post(path, json=body))
    assert {name: line[name] for name in logged} == logged


def test_every_documented_field_may_be_logged(server):
    documented = set()

    def note(schema):
        documented.update(schema.get("properties", ()))
        return schema

    json.loads(server.http.get("/openapi.json").text, object_hook=note)
    assert documented - field_names(ROUTES) == set()


def test_a_fault_is_logged_with_its_frames_but_not_what_it_quotes(server):
    seen = len(server.output())
    fault, request = lines_of(server, server.http.post("/v1/ops/erf", json={"inputs": {SECRET: [1]}}))
    assert request["status"] == 500
    assert "in bind_op\nRuntimeError: the op has failed\n" in fault["traceback"]
    assert fault["traceback"].endswith("in fail\nLookupError")
    wait_until(lambda: server.output()[seen:].count("LookupError") >= 6)
    assert leaks(server.output()[seen:]) == []


def test_a_traceback_has_every_exception_of_a_group_and_the_systems_words(tmp_path):
    with pytest.raises(FileNotFoundError) as missing:
        (tmp_path / SECRET).read_text()
    noted = ValueError(SECRET)
    noted.add_note(SECRET)
    noted.__cause__ = group = ExceptionGroup(SECRET, [missing.value, noted])
    text = traceback_of(group)
    assert [line for line in text.splitlines() if line.startswith(("Exc", "File", "Value"))] == [
        "ExceptionGroup",
        "FileNotFoundError: No such file or directory",
        "ValueError",
    ]
    assert leaks(text) == []
