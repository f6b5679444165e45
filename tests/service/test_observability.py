"""Metrics, logs, and the pages that list them."""

import json
import re
import subprocess
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pytest

from opserve.errors import BY_STATUS
from opserve_service.cli import flag, shown_default
from opserve_service.settings import Settings
from opserve_service.telemetry.metrics import FAMILIES, Metrics, MetricTable
from tests.support import Server, wait_until
from tests.support.calls import ADD, RawConnection, call, node, request_bytes
from tests.support.server import SERVE, clean_env

LOOKUP = {
    "inputs": {"ids": {"dtype": "int64", "shape": ["batch"]}},
    "constants": {"table": {"dtype": "float32", "data": [0.5, 271828]}},
    "nodes": [node("gather", {"x": "table", "indices": "ids"}, "y")],
    "outputs": ["y"],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server("--api-key", "hidden-key", data_dir=tmp_path_factory.mktemp("store")) as running:
        for name in ("counted", "logged"):
            call(running, f"/v1/graphs/{name}", {"graph": LOOKUP, "options": {"batch": True}}, "PUT")
        yield running


def logged(server, reply):
    wanted = reply.headers["x-request-id"]
    return wait_until(lambda: next((line for line in server.logs() if line.get("request_id") == wanted), None))


def test_metrics_count_by_graph_and_version(server):
    hits = server.metric("opserve_plan_cache_hits_total")
    for ids in ([0, 1, 1], [1, 1, 0], [0, 0, 7]):
        server.http.post("/v1/graphs/counted/run", json={"inputs": {"ids": ids}})
    labels = {"graph": "counted", "version": 1, "route": "/v1/graphs/{name}/run"}
    assert server.metric("opserve_requests_total", status=200, **labels) == 2
    assert server.metric("opserve_requests_total", status=422, **labels) == 1
    for histogram in ("request", "queue", "compile", "compute"):
        assert server.metric(f"opserve_{histogram}_seconds_count", **labels) == 3
        assert server.metric(f"opserve_{histogram}_seconds_sum", **labels) > 0
    assert server.metric("opserve_batch_requests_bucket", le=1.0, **labels) == 2
    assert [server.metric("opserve_batch_rows_bucket", le=bound, **labels) for bound in (2.0, 4.0)] == [0, 2]
    assert server.metric("opserve_plan_cache_hits_total") - hits == 2
    assert server.metric("opserve_requests_in_flight") == 0


def test_a_callers_text_never_becomes_a_label(server):
    for path in ("/made-up", "/v1/ops/made-up", "/v1/graphs/made-up/run", "/v2/models/made-up/infer"):
        assert server.http.post(path, json=ADD).is_client_error
    assert "made-up" not in server.http.get("/metrics").text


def test_past_a_bound_graphs_are_counted_together():
    metrics = Metrics(table := MetricTable(1), 0)
    for version in range(10_000):
        metrics.cells("requests_total", ("/v1/graphs/{name}/run", "", "g" * 128, str(version), "200"))[0] += 1
    samples = list(next(iter(table.collect())).samples)
    assert len(samples) < 5000
    assert sum(sample.value for sample in samples) == 10_000
    assert samples[-1].labels["graph"] == "(other)"


def test_a_scrape_takes_little_more_memory_than_its_text():
    metrics = Metrics(table := MetricTable(1), 0)
    for version in range(100):
        for histogram in ("request", "queue", "compile", "compute"):
            metrics.cells(f"{histogram}_seconds", ("/v1/graphs/{name}/run", "", "g", str(version)))[0] += 1
    tracemalloc.start()
    try:
        text = b"".join(table.exposition())
        assert tracemalloc.get_traced_memory()[1] < 2.5 * len(text)
    finally:
        tracemalloc.stop()
    assert text.count(b'le="+Inf"') == 400


def test_the_log_explains_a_call(server):
    line = logged(server, server.http.post("/v1/graphs/logged/run", json={"inputs": {"ids": [1, 0, 1]}}))
    expected = {"key": "api-key", "graph": "logged", "version": 1, "shapes": {"ids": [3]}, "batch": 1, "status": 200}
    assert {name: line[name] for name in expected} == expected
    assert 0 < line["queue_ms"] + line["compile_ms"] + line["compute_ms"] <= line["total_ms"]


def test_the_log_holds_no_tensor_data_or_key_and_cannot_be_forged(server):
    for ids in ([1], [31337031337], [0.31337031337]):
        reply = server.http.post("/v1/graphs/logged/run", json={"inputs": {"ids": ids}})
    assert logged(server, reply)["where"] == "inputs.ids"
    reply = server.http.get('/a"%0A{"level":"forged"}')
    assert logged(server, reply)["path"] == '/a"\n{"level":"forged"}'
    assert all(json.loads(line)["level"] != "forged" for line in server.output().splitlines())
    assert not re.search(r"31337031337|\b271828\.|hidden-key", server.output())


def test_a_log_that_nobody_reads_does_not_stop_the_server(tmp_path):
    command = [*SERVE, "--port", "0", "--data-dir", tmp_path]
    with subprocess.Popen(command, env=clean_env(), stderr=subprocess.PIPE) as process:
        try:
            port = int(json.loads(process.stderr.readline())["url"].rpartition(":")[2])
            with RawConnection(SimpleNamespace(port=port)) as connection:
                for _ in range(600):  # three times what a pipe holds
                    connection.send(request_bytes("/v1/ops/add", ADD))
                    assert connection.reply()[0] == 200
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_the_reference_lists_every_setting_metric_and_error_code():
    reference = Path(__file__).parents[2] / "docs/reference"
    page = (reference / "settings.md").read_text() + (reference / "http-api.md").read_text()
    for name, field in Settings.model_fields.items():
        assert f"| `{flag(name)}` | {shown_default(field)}" in page
    assert all(f"`opserve_{name}`" in page for name in FAMILIES)
    assert all(f"| {status} | `{error.code}` |" in page for status, error in BY_STATUS.items())
