"""The app factory under a stock ASGI server, as Ray Serve and other hosts run it."""

import socket
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

import opserve
from tests.generation.helpers import check_streams, push_llama
from tests.support import Server, wait_until
from tests.support.calls import ADD, ENDLESS, call, error_of, start_call, wait_for_calls
from tests.support.server import clean_env

HOST = """
import socket, sys, uvicorn
from opserve_service.app import create_app

app = create_app()
app.get("/own")(lambda: {"own": True})
app.mount("/mounted", app)
uvicorn.Server(uvicorn.Config(app, http="h11")).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    env = clean_env({"OPSERVE_DATA_DIR": str(tmp_path_factory.mktemp("store")), "OPSERVE_API_KEY": "key"})
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        process = subprocess.Popen([sys.executable, "-c", HOST, str(fd)], env=env, pass_fds=[fd])
    url = f"http://127.0.0.1:{port}"
    with (
        process,
        httpx.Client(base_url=url, headers={"authorization": "Bearer key"}, timeout=60, trust_env=False) as http,
    ):
        try:
            wait_until(lambda: http.get("/health/ready").is_success)
            host = SimpleNamespace(http=http, port=port)
            host.metric = partial(Server.metric, host)
            yield host
        finally:
            process.kill()


def test_calls_keys_and_errors_are_the_same(hosted):
    for size in (3, 3_000_000):
        x = np.arange(size, dtype=np.int32)
        np.testing.assert_array_equal(call(hosted, "/v1/ops/neg", {"inputs": {"x": x}})["outputs"]["out"], -x)
    error_of(hosted.http.post("/v1/ops/add", json=ADD, headers={"authorization": ""}), 401, "unauthorized")
    error_of(hosted.http.get("/nothing"), 404, "not_found")
    assert "/v1/run" in hosted.http.get("/openapi.json").json()["paths"]


def test_the_hosts_own_routes_are_served_too(hosted):
    assert hosted.http.get("/own").json() == {"own": True}


def test_a_hang_up_is_seen(hosted):
    with start_call(hosted, "/v1/run", ENDLESS, "Authorization: Bearer key"):
        wait_for_calls(hosted, 1)
    wait_for_calls(hosted, 0)


def test_streams_work(hosted, tmp_path):
    with opserve.Client(str(hosted.http.base_url), api_key="key") as client:
        push_llama(client, tmp_path)
    check_streams(hosted)


def test_a_host_may_mount_the_app_under_a_path(hosted):
    reply = hosted.http.post("/mounted/v1/ops/add", json=ADD, headers={"x-request-id": "mine"})
    assert reply.json() == hosted.http.post("/v1/ops/add", json=ADD).json()
    assert reply.headers["x-request-id"] == "mine" and reply.headers["server-timing"].startswith("queue;dur=")
