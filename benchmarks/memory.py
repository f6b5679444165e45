"""What a large call through the SDK costs in page faults and in memory, on Linux."""

import re
import resource
import statistics
from collections.abc import Iterator
from pathlib import Path

import opserve

from .kernels import Attention
from .servers import KEY, opserve_server

SHAPES = [(1, 12, 128, 64), (8, 12, 512, 64), (80, 12, 512, 64)]
COLUMNS = ["Inputs", "Server's faults", "SDK's faults", "Server's peak over inputs and outputs"]


def _faults(process: Path) -> int:
    return int((process / "stat").read_text().rpartition(")")[2].split()[7])


def _peak_bytes(process: Path) -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", (process / "status").read_text())[0])


def large_calls(threads: int, rounds: int) -> Iterator[list[str]]:
    """Faults are those of one repeated call, and the peak is what a fresh server grows by."""
    for shape in SHAPES:
        inputs = Attention(shape, 1).inputs()
        with opserve_server(threads) as server, opserve.Client(server.url, api_key=KEY) as client:
            client.ops.attention(**Attention((1, 1, 8, 8), 1).inputs())
            [child] = Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text().split()
            process, theirs, ours = Path("/proc", child), [], []
            idle = _peak_bytes(process)
            for _ in range(2 + rounds):
                before = _faults(process), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
                returned = client.ops.attention(**inputs).nbytes
                ours.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before[1])
                theirs.append(_faults(process) - before[0])
            sent = sum(x.nbytes for x in inputs.values())
            faults = (f"{statistics.median(counts[2:]):,.0f}" for counts in (theirs, ours))
            yield [f"{sent / 1e6:.3g} MB", *faults, f"{(_peak_bytes(process) - idle) / (sent + returned):.2f}×"]
