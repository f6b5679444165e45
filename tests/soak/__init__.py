"""The soak: every kind of call, at twice the capacity of the server, with every answer checked. Some calls are bad,
some would never end, some hang up, and a process is killed on the way."""

import json
import os
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np

import opserve
from tests.support import Server

from .chats import Chats
from .dialects import dialect_kinds
from .encoders import encoder_kinds
from .kinds import request
from .speech import speech_kinds
from .store import Store
from .tensors import Tensors

PROCESSES = 2
MAX_REQUESTS = 8
CALLERS = 2 * PROCESSES * MAX_REQUESTS
SAMPLES = 40
FLAGS = {
    "--processes": PROCESSES,
    "--max-requests": MAX_REQUESTS,
    "--api-key": "soak",
    "--max-batch-flops": 2e8,  # so bulk calls are sliced
    "--stuck-seconds": 10,  # so a runaway would be noticed
    "--kv-cache-bytes": "8MiB",  # soon full, so that what grows after that is a leak
}
# All that the server writes besides its routine lines, such as the stack of a crash.
_TROUBLE = re.compile(r'^(?!\{"time":"[^"]*","level":"(?:info|warning","pid":\d+,"message":"request)").+', re.MULTILINE)


class Sample(NamedTuple):
    calls: int
    seconds: float
    resident_mib: float


@dataclass
class Report:
    latencies: dict[str, np.ndarray]
    """Of the calls of each kind, with their retries."""
    failures: Counter
    samples: list[Sample]
    statuses: dict[int, int]
    """What the server counted, retries included."""
    trouble: list[str]
    """The server's warnings and errors, apart from its note of the process that was killed."""
    restarts: int
    requests_a_run: float
    exit_code: int

    @property
    def growth(self):
        """Of resident memory, from the third quarter of the calls to the last."""
        third, last = np.array_split([each.resident_mib for each in self.samples], 4)[2:]
        return np.median(last) / np.median(third) - 1

    def faults(self):
        checks = {
            "the server answered 500": not self.statuses[500],
            f"{self.restarts} processes were replaced, but one was killed": self.restarts == 1,
            "the server did not drain cleanly": self.exit_code == 0,
        }
        found = [f"{times} × {failure}" for failure, times in self.failures.items()]
        found += [fault for fault, passed in checks.items() if not passed]
        return found + [f"the server wrote: {line}" for line in self.trouble]


def all_kinds(server, client, folder, variants):
    return [
        *Tensors(server, client).kinds(),
        *Store(server, client).kinds(),
        *Chats(client, folder).kinds(variants),
        *encoder_kinds(client, folder, variants),
        *speech_kinds(client, folder, variants),
        *dialect_kinds(server, variants),
    ]


def schedule(kinds, calls):
    """The kind of each call. Every kind comes at least once."""
    rng, shares = np.random.default_rng(0), np.array([kind.share for kind in kinds])
    drawn = rng.choice(len(kinds), calls - len(kinds), p=shares / shares.sum())
    return rng.permutation([*range(len(kinds)), *drawn])


def failure_of(kind, index):
    """A call is made from its index alone."""
    try:
        return None if kind.call(np.random.default_rng(index)) else f"a wrong answer to {kind.name}"
    except Exception as error:
        return f"no answer to {kind.name}: {error!r}"


def resident_mib(server):
    return float(re.search(r"\nopserve_memory_resident_bytes (.+)", request(server, "GET", "/metrics").text)[1]) / 2**20


def trouble_of(server, killed):
    def is_expected(line):
        return line.startswith("{") and json.loads(line).get("process") == killed

    return [line for line in _TROUBLE.findall(server.output()) if not is_expected(line)]


def soak(calls, folder, variants, watch=lambda sample, failures: None):
    """`variants` is how many requests of each kind are first put to the idle server, for later answers to match."""
    flags = [word for pair in FLAGS.items() for word in pair]
    with (
        Server(*flags, data_dir=folder / "store", env={"PYTHONFAULTHANDLER": "1"}) as server,
        opserve.Client(server.url, api_key=server.api_key) as client,
    ):
        kinds = all_kinds(server, client, folder, variants)
        order, latencies, killed = schedule(kinds, calls), np.zeros(calls), server.pids()[0]
        indexes, failures, samples, start = count(), [], [], time.perf_counter()

        def keep_calling(_):
            while (index := next(indexes)) < calls:
                if index == calls // 4:
                    os.kill(killed, signal.SIGKILL)
                began = time.perf_counter()
                if failure := failure_of(kinds[order[index]], index):
                    failures.append(failure)
                latencies[index] = time.perf_counter() - began
                if (index + 1) % max(calls // SAMPLES, 250) == 0:
                    samples.append(sample := Sample(index + 1, time.perf_counter() - start, resident_mib(server)))
                    watch(sample, len(failures))

        with ThreadPoolExecutor(CALLERS) as callers:
            list(callers.map(keep_calling, range(CALLERS)))
        batched, runs = (server.metric(f"opserve_batch_requests_{part}", graph="encoder") for part in ("sum", "count"))
        return Report(
            latencies={kind.name: latencies[order == number] for number, kind in enumerate(kinds)},
            failures=Counter(failures),
            samples=sorted(samples),
            statuses={code: int(server.metric("opserve_requests_total", status=code)) for code in (429, 500, 503)},
            restarts=int(server.metric("opserve_process_restarts_total")),
            requests_a_run=batched / runs,
            exit_code=server.stop(),
            trouble=trouble_of(server, killed),
        )
