"""What one call may cost, and how many processors there are to spend."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from .errors import TooLarge


@dataclass(frozen=True)
class Limits:
    memory_bytes: int = 8 << 30
    flops: int = 10**14
    nodes: int = 50_000
    outputs: int = 4096

    def admit(self, peak_bytes: int, flops: int) -> None:
        if peak_bytes > self.memory_bytes:
            raise TooLarge(f"the call needs {peak_bytes:,} bytes of memory, and the limit is {self.memory_bytes:,}")
        if flops > self.flops:
            raise TooLarge(f"the call needs {flops:,} operations, and the limit is {self.flops:,}")


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The processors that this process may use, by its CPU affinity and the quotas of its cgroups."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for folder in (cgroups / controllers / part for part in (relative, *relative.parents)):
            # cgroup v2 has one file, and v1 two. No quota is "max" or -1.
            files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
            quota = " ".join(_text(folder / file) for file in files).split()
            if quota and quota[0].isdigit():
                count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return count


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
