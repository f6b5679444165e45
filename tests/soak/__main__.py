"""python -m tests.soak [CALLS]"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from . import CALLERS, soak

MAX_GROWTH = 0.05
FILLING_CALLS = 500_000  # in a shorter soak, the caches are still filling at its end


def show(sample, failures):
    calls, seconds, resident = sample
    print(f"{calls:>9,} calls in {seconds:4.0f} s: {failures} failed, {resident:.0f} MiB resident", flush=True)


calls = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
with tempfile.TemporaryDirectory() as folder:
    report = soak(calls, Path(folder), variants=8, watch=show)

print(f"\n{f'From {CALLERS} callers':<28}{'calls':>10}{'median ms':>11}{'99% ms':>9}{'worst ms':>10}")
for name, latencies in (report.latencies | {"all": np.concatenate(list(report.latencies.values()))}).items():
    median, slow, slowest = 1000 * np.percentile(latencies, [50, 99, 100])
    print(f"{name:<28}{len(latencies):>10,}{median:>11.0f}{slow:>9.0f}{slowest:>10.0f}")
print(f"\nreplies by status: {report.statuses}; processes replaced: {report.restarts}")
print(f"requests in a run of the batched graph: {report.requests_a_run:.2f}")
print(f"memory from the third quarter to the last: {report.growth:+.1%}")
faults = report.faults()
faults += ["the server was never at capacity"] * (not report.statuses[429])
faults += ["memory did not level off"] * int(calls >= FILLING_CALLS and report.growth > MAX_GROWTH)
sys.exit("\n".join(["FAILED", *faults]) if faults else 0)
