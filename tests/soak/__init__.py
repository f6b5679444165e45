"""The soak: calls with tensors and text, pushes and deletes through the SDK at twice the capacity of the server. Some
are bad, some would never end, some hang up, and a process is killed on the way."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import httpx
import numpy as np

import opserve
from tests.support import Server

from .workload import GOOD, Workload

PROCESSES = 2
MAX_REQUESTS = 8
CALLERS = 2 * PROCESSES * MAX_REQUESTS
SAMPLES = 40


@dataclass
class Report:
    verdicts: Counter
    """Calls by what became of them: "right", "refused rightly", "stopped rightly", or a fault."""
    seconds: float
    latencies: np.ndarray
    resident_mib: list
    statuses: dict
    """What the server counted, retries included."""
    restarts: int
    requests_a_run: float
    exit_code: int

    @property
    def growth(self):
        """Of resident memory, from the third quarter of the calls to the last."""
        third, last = np.array_split(self.resident_mib, 4)[2:]
        return np.median(last) / np.median(third) - 1

    def faults(self):
        found = [f"{count} × {verdict}" for verdict, count in self.verdicts.items() if verdict not in GOOD]
        checks = {
            "the server answered 500": not self.statuses[500],
            "the server was never at capacity": self.statuses[429],
            "not exactly the one killed process was replaced": self.restarts == 1,
            "the server did not drain cleanly": self.exit_code == 0,
        }
        return found + [fault for fault, passed in checks.items() if not passed]


def soak(calls, folder):
    flags = "--processes", PROCESSES, "--max-requests", MAX_REQUESTS, "--api-key", "soak"
    flags += "--max-batch-flops", 2e8, "--stuck-seconds", 10  # bulk calls are sliced, and a runaway would be noticed
    flags += "--kv-cache-bytes", "8MiB"  # soon full, so that what grows after that is a leak
    with Server(*flags, data_dir=folder / "store") as server, opserve.Client(server.url, api_key="soak") as client:
        workload = Workload(server, client, folder)
        resident = []

        def one(index):
            if index == calls // 4:
                os.kill(server.pids()[0], signal.SIGKILL)
            elif index % (calls // SAMPLES) == 0:
                with suppress(httpx.TransportError):  # a connection to the process that was killed
                    resident.append(server.metric("opserve_memory_resident_bytes") / 2**20)
            start = time.perf_counter()
            return workload.check(index), time.perf_counter() - start

        start = time.perf_counter()
        with ThreadPoolExecutor(CALLERS) as callers:
            verdicts, latencies = zip(*callers.map(one, range(calls)), strict=True)
        seconds = time.perf_counter() - start
        statuses = {status: int(server.metric("opserve_requests_total", status=status)) for status in (429, 500, 503)}
        restarts = int(server.metric("opserve_process_restarts_total"))
        batched, runs = (server.metric(f"opserve_batch_requests_{part}", graph="encoder") for part in ("sum", "count"))
        return Report(
            Counter(verdicts), seconds, np.array(latencies), resident, statuses, restarts, batched / runs, server.stop()
        )
