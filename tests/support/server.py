"""`opserve serve` as a real process on 127.0.0.1."""

import json
import os
import signal
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

SERVE = (sys.executable, "-m", "opserve_service", "serve")


def wait_until(condition, timeout=60.0):
    """The first true value that the condition gives."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout} s: {condition}")
        time.sleep(0.01)
    return value


def children_of(process):
    listed = subprocess.run(["ps", "-A", "-o", "pid=,ppid=,stat="], capture_output=True, text=True, check=True)
    rows = map(str.split, listed.stdout.splitlines())
    return [int(pid) for pid, parent, state in rows if int(parent) == process and state[0] != "Z"]


def clean_env(env=None):
    """The environment without a developer's own server settings. A forced instruction set stays."""
    kept = {name: value for name, value in os.environ.items() if name == "OPSERVE_ISA" or "OPSERVE_" not in name}
    return kept | (env or {})


class Server:
    """Ready once it is built. `http` sends the key given by --api-key, and trusts the certificate of --tls-cert."""

    def __init__(self, *flags, data_dir, env=None, command=SERVE, ready=True):
        flags = list(map(str, flags))
        self.data_dir = Path(data_dir)
        self._log = tempfile.NamedTemporaryFile(prefix="opserve-", suffix=".log")  # noqa: SIM115
        self.process = subprocess.Popen(
            [*command, "--port", "0", "--data-dir", str(data_dir), *flags],
            env=clean_env(env),
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        try:
            self.url = self._wait_for(lambda: next((line["url"] for line in self.logs() if "url" in line), None))
            self.port = int(self.url.rpartition(":")[2])
            given = dict(zip(flags, flags[1:], strict=False))  # noqa: RUF007
            self.api_key = given.get("--api-key")
            self.http = httpx.Client(
                base_url=self.url,
                headers={"authorization": f"Bearer {self.api_key}"} if self.api_key else {},
                verify=ssl.create_default_context(cafile=given["--tls-cert"]) if "--tls-cert" in given else False,
                timeout=60,
                trust_env=False,
            )
            if ready:
                self._wait_for(self.is_ready)
        except BaseException:
            self.kill()
            raise

    def _wait_for(self, condition):
        def met():
            assert self.process.poll() is None, f"the server has exited:\n{self.output()}"
            return condition()

        return wait_until(met)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health/ready").status_code == 200
        return False

    def output(self):
        return Path(self._log.name).read_text()

    def logs(self):
        """The lines written so far. They come a moment after the replies, so wait for one that you expect."""
        return [json.loads(line) for line in self.output().split("\n")[:-1] if line.startswith("{")]

    def pids(self):
        """The serving processes, without their supervisor."""
        return children_of(self.process.pid)

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        reply = self.http.get("/metrics").raise_for_status()
        lines = "\n".join(line for line in reply.text.splitlines() if line.startswith(name))  # the parser is slow
        samples = (sample for family in text_string_to_metric_families(lines) for sample in family.samples)
        wanted = {label: str(value) for label, value in labels.items()}.items()
        return sum(sample.value for sample in samples if sample.name == name and wanted <= sample.labels.items())

    def stop(self):
        """Drain it, and return its exit code."""
        self.http.close()
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        """SIGKILL, to all its processes at once."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.kill()
        self._log.close()
