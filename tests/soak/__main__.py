"""python -m tests.soak [CALLS]"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from . import CALLERS, soak

MAX_GROWTH = 0.05

calls = int(sys.argv[1]) if sys.argv[1:] else 100_000
with tempfile.TemporaryDirectory() as folder:
    report = soak(calls, Path(folder))

median, slow, slowest = 1000 * np.percentile(report.latencies, [50, 99, 100])
print(f"{calls:,} calls from {CALLERS} callers in {report.seconds:.0f} s: {dict(report.verdicts)}")
print(f"latency with retries: median {median:.0f} ms, 99th percentile {slow:.0f} ms, worst {slowest:.0f} ms")
print(f"replies by status: {report.statuses}; processes replaced: {report.restarts}")
print(f"requests in a run of the batched graph: {report.requests_a_run:.2f}")
print(f"resident MiB: {' '.join(f'{size:.0f}' for size in report.resident_mib)} ({report.growth:+.1%} at the end)")
faults = report.faults() + ["memory did not level off"] * int(report.growth > MAX_GROWTH)
sys.exit("\n".join(["FAILED", *faults]) if faults else 0)
