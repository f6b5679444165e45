"""Limits, the queue, deadlines and hang-ups."""

from contextlib import ExitStack

import numpy as np
import pytest

from tests.support import Server, wait_until
from tests.support.calls import (
    ADD,
    ENDLESS,
    MSGPACK,
    RawConnection,
    call,
    error_of,
    head,
    node,
    occupied,
    pack,
    request_bytes,
    slow_call,
    start_call,
    wait_for_calls,
    wait_until_idle,
)

LIMITS = {
    "max_nesting": 10,
    "max_rank": 4,
    "max_nodes": 5,
    "max_outputs": 2,
    "max_memory_bytes": 24 << 20,
    "max_flops": 1e10,
    "memory_budget_bytes": 32 << 20,
    "max_requests": 3,
}


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    env = {f"OPSERVE_{name.upper()}": str(value) for name, value in LIMITS.items()}
    with Server(data_dir=tmp_path_factory.mktemp("store"), env=env) as server:
        yield server


def chain(length, outputs=1):
    nodes = [node("neg", {"x": f"v{i}"}, f"v{i + 1}") for i in range(length)]
    names = [f"v{length - i}" for i in range(outputs)]
    graph = {"inputs": {"v0": {"dtype": "float32", "shape": []}}, "nodes": nodes, "outputs": names}
    return {"graph": graph, "inputs": {"v0": 1}}


def expansion(nbytes):
    return {"inputs": {"x": [1.0]}, "attrs": {"shape": [nbytes // 4]}}


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("matmul", {"a": np.ones((65536, 1), np.float32), "b": np.ones((1, 65536), np.float32)}),
        ("sequence_mask", {"lengths": np.array([2**40])}),
    ],
)
def test_a_small_body_with_a_huge_result_is_refused(server, op, inputs):
    error_of(server.http.post(f"/v1/ops/{op}", content=pack({"inputs": inputs}), headers=MSGPACK), 413, "too_large")


def test_info_shows_the_limits(limited):
    assert LIMITS.items() <= limited.http.get("/v1/info").json()["limits"].items()


@pytest.mark.parametrize(
    ("path", "within", "past", "status"),
    [
        ("/v1/run", chain(5), chain(6), 413),
        ("/v1/run", chain(3, outputs=2), chain(3, outputs=3), 413),
        ("/v1/run", slow_call(1000), slow_call(10_000), 413),
        ("/v1/ops/expand", expansion(1 << 20), expansion(25 << 20), 413),
        ("/v1/ops/neg", {"inputs": {"x": [[[[1]]]]}}, {"inputs": {"x": [[[[[1]]]]]}}, 422),
        ("/v1/ops/neg", {"inputs": {"x": [[[[1]]]]}}, {"inputs": {"x": [[[[[[[[[[1]]]]]]]]]]}}, 400),
    ],
    ids=["nodes", "outputs", "flops", "memory", "rank", "nesting"],
)
def test_each_limit_holds(limited, path, within, past, status):
    call(limited, path, within)
    assert limited.http.post(path, content=pack(past), headers=MSGPACK).status_code == status


def test_folding_constants_counts_against_the_limits(limited):
    nodes = [node("expand", {"x": "one"}, "huge", shape=[1 << 28]), node("reduce_sum", {"x": "huge"}, "y")]
    graph = {"inputs": {}, "constants": {"one": {"dtype": "float32", "data": [1]}}, "nodes": nodes, "outputs": ["y"]}
    for path in ("/v1/run", "/v1/explain"):
        error_of(limited.http.post(path, json={"graph": graph}), 413, "too_large")


def test_bodies_being_read_count_against_the_memory_budget(limited):
    with RawConnection(limited, head("/v1/ops/add", 20 << 20)):
        wait_until(lambda: limited.metric("opserve_memory_reserved_bytes") == 20 << 20)
        for body in (bytes(16 << 20), pack(expansion(16 << 20))):
            reply = limited.http.post("/v1/ops/expand", content=body, headers=MSGPACK)
            error_of(reply, 429, "busy")
            assert int(reply.headers["retry-after"]) >= 1
        call(limited, "/v1/ops/add", ADD)
    wait_until_idle(limited)
    call(limited, "/v1/ops/expand", expansion(16 << 20))


def test_what_could_never_fit_the_budget_is_not_worth_retrying(limited):
    body = pack({"inputs": {"x": np.zeros(20 << 20, np.int8)}})
    error_of(limited.http.post("/v1/ops/neg", content=body, headers=MSGPACK), 413, "too_large")
    error_of(limited.http.post("/v1/ops/expand", json=expansion(16 << 20)), 413, "too_large")  # as text


def test_the_queue_is_bounded_but_probes_get_through(limited):
    with ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(RawConnection(limited, head("/v1/ops/add", 10)))
        wait_until(lambda: limited.metric("opserve_requests_in_flight") == 3)
        error_of(limited.http.post("/v1/ops/add", json=ADD), 429, "busy")
        assert limited.is_ready()
    wait_until_idle(limited)
    call(limited, "/v1/ops/add", ADD)


def test_flops_in_flight_are_bounded(start_server):
    server = start_server("--flops-budget", 1e14)
    with start_call(server, "/v1/run", ENDLESS):
        wait_for_calls(server, 1)
        error_of(server.http.post("/v1/run", json=ENDLESS), 429, "busy")
        call(server, "/v1/ops/add", ADD)


def assert_the_worker_is_free(server):
    """A call of the same cost would queue behind one that was still running, and so compute for no time."""
    wait_until_idle(server)

    def runs():
        reply = server.http.post("/v1/run", json=ENDLESS | {"timeout_ms": 200})
        error_of(reply, 504, "deadline")
        return not reply.headers["server-timing"].endswith("compute;dur=0.000")

    wait_until(runs, timeout=20)


def test_a_deadline_stops_running_work(server):
    error_of(server.http.post("/v1/run", json=ENDLESS | {"timeout_ms": 300}), 504, "deadline")
    assert_the_worker_is_free(server)


def test_the_servers_own_time_limit_caps_the_callers(start_server):
    reply = start_server("--max-seconds", 0.2).http.post("/v1/run", json=ENDLESS | {"timeout_ms": 1e9})
    assert "200 ms" in error_of(reply, 504, "deadline")["error"]


def test_queued_calls_whose_callers_left_never_run(server):
    def runs():
        return server.metric("opserve_batch_requests_count", route="/v1/run")

    before = runs()
    with occupied(server):
        with ExitStack() as stack:
            for _ in range(20):
                stack.enter_context(start_call(server, "/v1/run", slow_call(40_000)))
            wait_for_calls(server, 22)
        wait_for_calls(server, 2)
        reply = server.http.post("/v1/run", json=slow_call(40_000) | {"timeout_ms": 50})
        error_of(reply, 504, "deadline")
        assert reply.headers["server-timing"].endswith("compute;dur=0.000")
    assert_the_worker_is_free(server)
    assert runs() == before
    assert server.metric("opserve_requests_total", status=499) >= 22


def test_short_calls_pass_a_long_one(server):
    with start_call(server, "/v1/run", ENDLESS):
        wait_for_calls(server, 1)
        for tokens in (10, 1000, 10):
            assert call(server, "/v1/run", slow_call(tokens))["outputs"]["y"] == pytest.approx(1, abs=1e-4)
        assert server.metric("opserve_calls_in_flight") == 1
    wait_until_idle(server)


def test_memory_levels_off_over_varied_and_failing_calls(start_server):
    server = start_server("--log-level", "error")
    sizes = {"a": ["rows", "inner"], "b": ["inner", "columns"]}
    inputs = {name: {"dtype": "float32", "shape": shape} for name, shape in sizes.items()}
    graph = {"inputs": inputs, "nodes": [node("matmul", {"a": "a", "b": "b"}, "y")], "outputs": ["y"]}
    call(server, "/v1/graphs/product", {"graph": graph}, "PUT")
    rng = np.random.default_rng(0)

    def resident_after(paths):
        with RawConnection(server) as connection:
            for index, path in enumerate(paths):
                rows, inner, columns = rng.integers(1, 40, 3)
                bad = index % 10 == 0
                inputs = {"a": np.ones((rows, inner), np.float32), "b": np.ones((inner + bad, columns), np.float32)}
                connection.send(request_bytes(path, {"inputs": inputs}))
                assert connection.reply()[0] == (422 if bad else 200)
        return server.metric("opserve_memory_resident_bytes")

    # Enough new shapes to fill every cache, and then as many again. The soak goes on for far longer.
    paths = ["/v1/ops/matmul"] * 1300 + ["/v1/graphs/product/run"] * 1200
    full = resident_after(paths)
    assert resident_after(paths) - full < 3 << 20
