"""Starts the servers that are measured, on 127.0.0.1."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx

KEY = "benchmark-key-0123456789"
START_SECONDS = 600  # a large model is quantised as it loads


class Running(NamedTuple):
    url: str
    pid: int


@contextmanager
def server(arguments: Sequence[str], program: str = sys.executable, health: str = "") -> Iterator[Running]:
    """Runs a program with these arguments and a free `--port`, and returns once it is listening and, if it has a
    `health` path, says there that it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        command = [program, *arguments, "--port", str(port)]
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (_is_listening(port) and (not health or _is_healthy(url + health))):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"a server did not start:\n{log.read()}")
                time.sleep(0.1)
            yield Running(url, process.pid)
        finally:
            with suppress(ProcessLookupError):  # one that failed to start may have left its workers
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:  # it is busy loading, or is exiting and its log says why
        return False


@contextmanager
def opserve_server(threads: int, *flags: str) -> Iterator[Running]:
    """With its defaults, so with metrics, logs and admission, and with a key."""
    with tempfile.TemporaryDirectory() as folder:
        usual = ["--threads", str(threads), "--data-dir", folder, "--api-key", KEY]
        with server(["-m", "opserve_service", "serve", *usual, *flags], health="/health/ready") as running:
            yield running
