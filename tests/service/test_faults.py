"""A device that fails, work that does not stop, and a disk that does not answer."""

import pytest

from tests.support import Server, wait_until
from tests.support.calls import ADD, call, error_of, node, start_call
from tests.support.faulty import COMMAND, fault, reached


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    file = tmp_path_factory.mktemp("faults") / "fault"
    options = {"data_dir": tmp_path_factory.mktemp("store"), "command": COMMAND, "env": {"FAULT": str(file)}}
    with Server("--stuck-seconds", 2, **options) as server:
        server.http.headers["connection"] = "close"
        yield server, file


@pytest.fixture
def faulty(running):
    """The server, which is ready again after each test, and the file that turns its faults on."""
    server, file = running
    file.with_suffix(".reached").unlink(missing_ok=True)
    yield server, file
    wait_until(server.is_ready)
    assert call(server, "/v1/ops/add", ADD)["outputs"]["out"].tolist() == [4, 6]


def wait_for_new_process(server, old):
    wait_until(lambda: server.pids() not in ([], old))


def test_a_failed_device_gives_a_prompt_error_and_a_new_process(faulty):
    server, file = faulty
    first = server.pids()
    call(server, "/v1/ops/add", ADD)
    with fault(file, "lost device"):
        error_of(server.http.post("/v1/ops/add", json=ADD), 503, "unavailable")
        assert not server.is_ready()
        wait_for_new_process(server, first)
        assert server.http.get("/health/live").status_code == 200
        assert "starting" in error_of(server.http.get("/health/ready"), 503, "unavailable")["error"]


def test_a_worker_that_ignores_its_deadline_is_replaced(faulty):
    server, file = faulty
    first, body = server.pids(), {"inputs": {"x": [1, 2, 3]}}

    def thread_reached_in_time():
        error_of(server.http.post("/v1/ops/neg", json=body | {"timeout_ms": 500}), 504, "deadline")
        return reached(file)

    with fault(file, "stuck run"):
        assert wait_until(thread_reached_in_time) == "opserve-cpu"
        assert "being replaced" in error_of(server.http.post("/v1/ops/neg", json=body), 503, "unavailable")["error"]
        wait_for_new_process(server, first)


def test_a_compiler_that_ignores_a_hang_up_is_replaced(faulty):
    server, file = faulty
    first = server.pids()
    with fault(file, "stuck compiler"):
        with start_call(server, "/v1/ops/abs", {"inputs": {"x": [1]}}):
            wait_until(lambda: reached(file))
        wait_for_new_process(server, first)
    wait_until(lambda: any("has not stopped" in line["message"] for line in server.logs()))


def test_a_process_whose_event_loop_stands_still_is_replaced(faulty):
    server, file = faulty
    first = server.pids()
    with fault(file, "stuck loop"), start_call(server, "/v1/ops/add", ADD) as connection:
        assert connection.is_closed()
        wait_for_new_process(server, first)


def test_a_call_on_the_event_loop_keeps_its_deadline(faulty):
    server, file = faulty

    def stopped_on_the_loop():
        for _ in range(3):
            call(server, "/v1/ops/add", ADD)
        with fault(file, "slow run"):
            reply = server.http.post("/v1/ops/add", json=ADD | {"timeout_ms": 15})
        assert "15 ms" in error_of(reply, 504, "deadline")["error"]
        return reached(file) == "MainThread"

    wait_until(stopped_on_the_loop)


def test_a_slow_disk_holds_up_only_the_calls_that_need_it(faulty):
    server, file = faulty
    graph = {"inputs": {"x": {"dtype": "float32", "shape": []}}, "nodes": [node("neg", {"x": "x"}, "y")]}
    call(server, "/v1/graphs/never-called", {"graph": graph | {"outputs": ["y"]}}, "PUT")
    body, pids = {"inputs": {"x": 1}}, server.pids()
    with fault(file, "slow disk"):
        waiting = start_call(server, "/v1/graphs/never-called/run", body)
        error_of(server.http.post("/v1/graphs/never-called/run", json=body | {"timeout_ms": 100}), 504, "deadline")
        assert server.is_ready()
        call(server, "/v1/ops/add", ADD)
    with waiting:
        assert waiting.result()[1]["outputs"]["y"] == -1
    assert server.pids() == pids
