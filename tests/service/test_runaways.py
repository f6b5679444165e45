"""All the work and memory that a request causes, in any stage, is counted, and stops at its deadline or hang-up."""

import json
import os
import re
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.support import Server, wait_until
from tests.support.calls import MSGPACK, call, error_of, node, pack, start_call, wait_until_idle
from tests.support.runaways import RUNAWAYS, large_folding, long_compiling, long_folding, long_shape

pytestmark = pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads a process's use from /proc")
MiB = 1 << 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(
        "--memory-budget-bytes", "256MiB", "--flops-budget", 1e15, data_dir=tmp_path_factory.mktemp("store")
    ) as running:
        yield running


def cpu_seconds(pid):
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def has_stopped_working(server, seconds=0.3):
    """It uses under a tenth of a core. Even an idle server uses about a hundredth, for its heartbeat and its log."""
    (pid,) = server.pids()
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return cpu_seconds(pid) - before < seconds / 10


def memory(server, field):
    (pid,) = server.pids()
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def reset_peak_memory(server):
    Path(f"/proc/{server.pids()[0]}/clear_refs").write_text("5")
    return memory(server, "VmHWM")


@pytest.mark.parametrize("runaway", RUNAWAYS)
def test_a_deadline_stops_every_stage(server, runaway):
    with ExitStack() as stack:
        bodies = [runaway(seed) | {"timeout_ms": 300} for seed in range(5)]
        for connection in [stack.enter_context(start_call(server, "/v1/run", body)) for body in bodies]:
            status, error = connection.result()
            assert (status, error["error"]) == (504, "the call did not finish within 300 ms")
    wait_until(lambda: has_stopped_working(server), timeout=10)
    wait_until_idle(server)
    ones = np.ones(len(runaway.__name__))  # a new shape, which needs a thread to compile it
    call(server, "/v1/ops/add", {"inputs": {"a": ones, "b": ones}, "timeout_ms": 10_000})


@pytest.mark.parametrize("runaway", RUNAWAYS)
def test_a_hang_up_stops_every_stage(server, runaway):
    with start_call(server, "/v1/run", runaway()):
        wait_until(lambda: server.metric("opserve_requests_in_flight") and not has_stopped_working(server))
    wait_until(lambda: has_stopped_working(server), timeout=10)
    wait_until_idle(server)


@pytest.mark.parametrize("runaway", [long_folding, long_shape])
def test_what_compiling_runs_is_admitted(server, runaway):
    with start_call(server, "/v1/run", runaway()):
        wait_until(lambda: server.metric("opserve_flops_in_flight") > 1e13, timeout=10)
        assert server.metric("opserve_calls_in_flight") == 0
    wait_until_idle(server)


@pytest.mark.parametrize("runaway", [long_folding, long_compiling])
def test_a_hang_up_stops_a_push_and_leaves_nothing(server, runaway):
    with start_call(server, "/v1/graphs/runaway", {"graph": runaway()["graph"]}, method="PUT"):
        wait_until(lambda: list(server.data_dir.glob("incoming/*/lock")))
    wait_until(lambda: not list(server.data_dir.glob("incoming/*")), timeout=10)
    assert server.http.get("/v1/graphs").json() == {"graphs": []}


def many(count=400_000):
    return {f"k{index}": 0 for index in range(count)}


def a_node(**fields):
    return {"graph": {"nodes": [node("transpose", {"x": "x"}, "y") | fields], "outputs": ["y"]}}


@pytest.mark.parametrize(
    ("make", "where"),
    [
        (many, "k0"),
        (lambda: {"graph": many()}, "k0"),
        (lambda: {"graph": {}, "outputs": [None] * 400_000}, "outputs[0]"),
        (lambda: {"graph": {"inputs": many(200_000), "outputs": ["y"]}}, "inputs.k0"),
        (lambda: a_node(**many()), "nodes[0].k0"),
        (lambda: a_node(attrs=many()), "nodes[0].attrs.k0"),
        (lambda: a_node(attrs={"perm": [None] * 400_000}), "nodes[0].attrs.perm[0]"),
    ],
    ids=["fields", "graph", "list", "object", "node", "attrs", "attr"],
)
def test_a_body_full_of_faults_costs_no_more_than_its_budget(server, make, where):
    body = json.dumps(make()).encode()
    before = reset_peak_memory(server)
    assert error_of(server.http.post("/v1/run", content=body), 422, "invalid")["where"] == where
    assert memory(server, "VmHWM") - before < 128 * MiB


def test_the_objects_that_decoding_makes_are_counted(server):
    body = pack({"graph": {}, "outputs": [{}] * 2_050_000})
    before = reset_peak_memory(server)
    error_of(server.http.post("/v1/run", content=body, headers=MSGPACK), 413, "too_large")
    assert memory(server, "VmHWM") - before < 256 * MiB


def test_small_graphs_cannot_leave_large_constants_behind(server):
    call(server, "/v1/run", large_folding(0, values=8 << 20))
    before = memory(server, "VmRSS")
    for seed in range(1, 9):
        call(server, "/v1/run", large_folding(seed, values=8 << 20))
    assert memory(server, "VmRSS") - before < 64 * MiB
