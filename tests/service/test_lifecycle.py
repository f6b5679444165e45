"""Starting, several processes, crashes, and the drain."""

import os
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

import opserve
from opserve_engine import usable_cpus
from tests.support import wait_until
from tests.support.calls import (
    ADD,
    ENDLESS,
    RawConnection,
    error_of,
    occupied,
    request_bytes,
    slow_call,
    start_call,
    wait_for_calls,
)
from tests.support.hub import Hub
from tests.support.server import SERVE, clean_env


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host 0.0.0.0", "needs --api-key or --key-file, or an explicit --no-auth"),
        ("--max-body-bytes lots", "--max-body-bytes"),
        ("--devices cuda:99", "cuda:99"),
        ("--key-file {keys}", "line 1: the second word must be a role"),
        ("--tls-cert {keys}", "not a PEM certificate"),
        ("--port {taken}", "cannot listen on 127.0.0.1"),
    ],
)
def test_a_server_that_cannot_start_says_why(server, tmp_path, flags, message):
    (keys := tmp_path / "keys").write_text("ci the-key admin\n")
    command = [*SERVE, "--port", "0", "--data-dir", tmp_path, *flags.format(keys=keys, taken=server.port).split()]
    ended = subprocess.run(command, env=clean_env(), capture_output=True, text=True, timeout=60)
    assert ended.returncode != 0
    assert message in ended.stderr
    assert not any(word in ended.stderr for word in ("Traceback", "the-key"))


def test_the_default_is_loopback_with_every_usable_cpu(server):
    assert server.url.startswith("http://127.0.0.1:")
    info = server.http.get("/v1/info").json()
    assert (info["version"], info["devices"], info["threads"]) == (opserve.__version__, ["cpu"], usable_cpus())


def test_the_first_log_line_says_how_the_server_runs(server):
    expected = {"data_dir": str(server.data_dir), "devices": ["cpu"], "threads": usable_cpus(), "auth": "none"}
    assert expected.items() <= server.logs()[0].items()


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_threads_follow_cpu_affinity(start_server):
    server = start_server(command=["taskset", "-c", str(min(os.sched_getaffinity(0))), *SERVE])
    assert server.http.get("/v1/info").json()["threads"] == 1


def test_a_flag_outranks_its_variable(start_server):
    server = start_server("--threads", 3, env={"OPSERVE_THREADS": "5", "OPSERVE_MAX_BODY_BYTES": "3 MiB"})
    info = server.http.get("/v1/info").json()
    assert (info["threads"], info["limits"]["max_body_bytes"]) == (3, 3 << 20)


def connect_to(server, pid):
    """A connection to one process of several, made while the others are paused."""
    others = set(server.pids()) - {pid}
    for other in others:
        os.kill(other, signal.SIGSTOP)
    connection = start_call(server, "/v1/ops/add", ADD)
    assert connection.result()[0] == 200
    for other in others:
        os.kill(other, signal.SIGCONT)
    return connection


def test_processes_share_the_port_the_cores_and_the_metrics(start_server):
    server = start_server("--processes", 2)
    assert server.http.get("/v1/info").json()["threads"] in (max(1, usable_cpus() // 2), -(-usable_cpus() // 2))
    pids = server.pids()
    with connect_to(server, pids[0]) as first, connect_to(server, pids[1]) as second:
        for connection in (first, second):
            connection.send(b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert b'opserve_requests_total{op="add",route="/v1/ops/{op}",status="200"} 2.0' in connection.reply()[2]
        wait_until(lambda: {line["pid"] for line in server.logs() if line.get("path") == "/v1/ops/add"} == set(pids))
        server.http.headers["connection"] = "close"
        first.send(request_bytes("/v1/run", ENDLESS))
        wait_for_calls(server, 1)
        os.kill(pids[0], signal.SIGKILL)
        assert first.is_closed()
        second.send(request_bytes("/v1/ops/add", ADD))
        status, headers, _ = second.reply()
        assert status == 200
        while headers["connection"] != "close":  # once the replacement is ready to take its share
            second.send(b"GET /health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
            headers = second.reply()[1]
    assert server.is_ready()
    assert server.metric("opserve_process_restarts_total") == 1
    assert len(server.pids()) == 2
    assert server.metric("opserve_requests_total", op="add") == 3
    assert server.metric("opserve_requests_in_flight") == 0
    assert server.stop() == 0


def test_a_lone_process_is_replaced_and_the_sdk_loses_no_call(start_server):
    server = start_server()
    with opserve.Client(server.url) as client:
        for _ in range(2):
            (pid,) = wait_until(server.pids)
            os.kill(pid, signal.SIGKILL)
            assert client.ops.add([1, 2], [3, 4]).tolist() == [4, 6]
    assert [line["exit_code"] for line in server.logs() if "exit_code" in line] == [-9, -9]


@pytest.mark.parametrize(("kills", "cause"), [(1, "does not give hf://org/absent"), (3, "3 processes died loading")])
def test_a_server_whose_processes_never_get_ready_ends(start_server, tmp_path, kills, cause):
    with Hub(tmp_path) as hub:
        hub.is_open.clear()
        server = start_server("--model", "hf://org/absent", env=hub.env, ready=False)
        for killed in range(kills):
            wait_until(lambda killed=killed: len(hub.requests) > killed)
            os.kill(*server.pids(), signal.SIGKILL)
        hub.is_open.set()
        assert server.process.wait(30) == 1
    assert cause in server.output()


def refuses_connections(server):
    with suppress(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", server.port)).close()
        return False
    return True


def test_no_process_outlives_a_killed_supervisor(start_server):
    server = start_server("--processes", 2)
    server.process.kill()
    wait_until(lambda: refuses_connections(server))


def test_readiness_drops_first_and_calls_are_taken_until_the_delay_is_over(start_server):
    server = start_server("--drain-delay-seconds", 600)
    server.process.terminate()
    wait_until(lambda: not server.is_ready())
    assert "draining" in error_of(server.http.get("/health/ready"), 503, "unavailable")["error"]
    assert server.http.get("/health/live").status_code == 200
    wait_until(
        lambda: server.http.post("/v1/ops/add", json=ADD).raise_for_status().headers.get("connection") == "close"
    )
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait(60) == 1


def test_accepted_calls_finish_after_sigterm(start_server):
    server = start_server()
    with ExitStack() as stack:
        stack.enter_context(RawConnection(server))  # idle, and no reason to wait
        with occupied(server):
            pending = [stack.enter_context(start_call(server, "/v1/run", slow_call(500))) for _ in range(5)]
            wait_for_calls(server, 7)
            server.process.terminate()
            wait_until(lambda: refuses_connections(server))
        for connection in pending:
            assert connection.result()[1]["outputs"]["y"] == pytest.approx(1, abs=1e-4)
        assert server.process.wait(60) == 0
    assert sum(line.get("path") == "/v1/run" and line["status"] == 200 for line in server.logs()) == 5


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_under_load_every_call_that_was_taken_is_answered(start_server, stop):
    server = start_server("--processes", 2)

    def keep_calling(_):
        answered = 0
        with httpx.Client(base_url=server.url, verify=False, trust_env=False) as http, suppress(httpx.TransportError):
            for answered in range(1, 100_000):  # noqa: B007
                http.post("/v1/run", json=slow_call(300)).raise_for_status()
        return answered - 1

    with ThreadPoolExecutor(4) as pool:
        counts = pool.map(keep_calling, range(4))
        wait_until(lambda: server.metric("opserve_requests_total", route="/v1/run") > 40)
        os.killpg(server.process.pid, stop)  # as a terminal or systemd does
        assert server.process.wait(60) == 0
        assert sum(counts) == sum(line.get("path") == "/v1/run" for line in server.logs())


def test_the_drain_has_a_limit(start_server):
    server = start_server("--drain-seconds", 0.2)
    with start_call(server, "/v1/run", ENDLESS) as connection:
        wait_for_calls(server, 1)
        assert server.stop() == 0
        assert connection.is_closed()
