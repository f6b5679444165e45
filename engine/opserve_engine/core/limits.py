"""What one call may cost, and how many processors and how much memory there are to spend."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opserve.errors import TooLarge


@dataclass(frozen=True)
class Limits:
    memory_bytes: int = 8 << 30
    flops: int = 10**14
    nodes: int = 50_000
    outputs: int = 4096
    weight_bytes: int | None = None  # of what compiling makes from one graph's constants, such as packed weights

    def admit(self, peak_bytes: int, flops: int) -> None:
        if peak_bytes > self.memory_bytes:
            raise TooLarge(f"the call needs {peak_bytes:,} bytes of memory, and the limit is {self.memory_bytes:,}")
        if flops > self.flops:
            raise TooLarge(f"the call needs {flops:,} operations, and the limit is {self.flops:,}")


def usable_cpus(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The processors that this process may use, by its CPU affinity and the quotas of its cgroups."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu", cgroups, membership):
        # cgroup v2 has one file, and v1 two. No quota is "max" or -1.
        files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        quota = " ".join(_text(folder / file) for file in files).split()
        if quota and quota[0].isdigit():
            count = min(count, math.ceil(int(quota[0]) / int(quota[1])))
    return count


def usable_memory(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The machine's memory in bytes, or the lowest limit of this process's cgroups."""
    folders = _cgroup_folders("memory", cgroups, membership)
    limits = (_text(folder / file).strip() for folder in folders for file in ("memory.max", "memory.limit_in_bytes"))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *map(int, filter(str.isdigit, limits))])


def _cgroup_folders(controller: str, cgroups: Path, membership: Path) -> Iterator[Path]:
    """The process's own cgroup, and all above it."""
    for line in _text(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (cgroups / controllers / part for part in (relative, *relative.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
