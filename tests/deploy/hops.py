"""What Ray's proxy adds to a call: `make bench-ray`. One SDK caller, and one server or replica with one thread."""

import statistics
import tempfile
import time

import numpy as np

import opserve
from tests.deploy.cluster import URL, Cluster
from tests.support import Server

SIZES = {"4 KiB": 1 << 10, "1 MiB": 1 << 18, "16 MiB": 1 << 22}
WARM_UP_CALLS = 5
SECONDS = 2


def report(name, url):
    with opserve.Client(url) as client:
        for label, values in SIZES.items():
            x = np.ones(values, np.float32)
            for _ in range(WARM_UP_CALLS):
                client.ops.neg(x)
            times, end = [], time.perf_counter() + SECONDS
            while (start := time.perf_counter()) < end:
                client.ops.neg(x)
                times.append((time.perf_counter() - start) * 1e3)
            low, median, high = statistics.quantiles(times)
            print(f"{name:8}{label:>7}: {median:7.2f} ms (quartiles {low:.2f}, {high:.2f}; {len(times)} calls)")


if __name__ == "__main__":
    flags = "--threads", 1, "--log-level", "warning"
    with tempfile.TemporaryDirectory() as store, Server(*flags, data_dir=store) as server:
        report("direct", server.url)
    with Cluster() as cluster:
        cluster.serve(*flags)
        report("Ray", URL)
