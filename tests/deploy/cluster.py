"""A real Ray on this machine, set up so that it contacts nothing outside loopback."""

import json
import os
import secrets
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.deploy.support import answers, output_of
from tests.support import wait_until
from tests.support.server import clean_env

BIN = Path(sys.executable).parent
URL = "http://127.0.0.1:8000"  # the network namespace is ours alone


class Cluster:
    """Runs commands that start or use a Ray, and at the end stops them."""

    def __init__(self):
        interfaces = [link["ifname"] for link in json.loads(output_of("ip", "-json", "link", "show", "up")) if link]
        if interfaces != ["lo"]:
            raise RuntimeError("Ray is started only where loopback is the whole network: use `make test-ray`")
        self._home = tempfile.TemporaryDirectory(prefix="ray")  # a short path, since it holds sockets
        self.home = Path(self._home.name)
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud this is
        self._env = {name: value for name, value in clean_env().items() if not name.startswith("RAY_")} | {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which makes the node's address 127.0.0.1
        }
        self._log = self.home / "log"
        self._processes = []

    def start(self, *command):
        with self._log.open("a") as log:
            options = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "start_new_session": True}
            process = subprocess.Popen(list(map(str, command)), env=self._env, cwd=self.home, **options)
        self._processes.append(process)
        return process

    def start_head(self):
        """A cluster of two CPUs, whatever the machine has, for other commands to join."""
        flags = "--head", "--block", "--include-dashboard=false", "--node-ip-address=127.0.0.1", "--num-cpus=2"
        self._env["RAY_AUTH_TOKEN"] = secrets.token_hex(16)  # only a Ray that a script starts makes its own
        self.start(BIN / "ray", "start", *flags)
        self.wait_for((self.home / "ray/ray_current_cluster").exists)
        self._env["RAY_ADDRESS"] = "127.0.0.1:6379"

    def serve(self, *flags):
        process = self.start(sys.executable, "-m", "opserve_service", "cluster", "--data-dir", "store", *flags)
        self.wait_until_ready()
        return process

    def wait_until_ready(self):
        self.wait_for(lambda: answers(f"{URL}/health/ready"))

    def wait_for(self, condition):
        def met():
            assert all(process.poll() is None for process in self._processes), "a command has exited"
            return condition()

        return wait_until(met, 180)

    def requests(self):
        """The request lines of all the replicas' logs."""
        lines = (line for file in self.home.glob("ray/session_latest/logs/worker-*.err") for line in file.open())
        return [json.loads(line) for line in lines if '"message":"request"' in line and line.endswith("\n")]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self._log.read_text()[-6000:], file=sys.stderr)
        for process in reversed(self._processes):
            process.terminate()
            try:
                process.wait(60)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
        self._home.cleanup()
