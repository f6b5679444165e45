"""`make bench-cuda`: checks the CUDA backend's results, and then times it beside PyTorch.

See docs/internals/cuda.md.
"""

import argparse
import itertools
import re
import statistics
import time
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from opserve_engine import Engine, Invalid

if TYPE_CHECKING:
    from .cuda_workloads import Way, Workload


@dataclass(frozen=True)
class Clock:
    place: torch.device
    rounds: int
    turn_seconds: float

    def _each(self, way: Callable[[], Any], count: int) -> float:
        synchronize = torch.get_device_module(self.place).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            way()
        synchronize()
        return (time.perf_counter() - start) / count

    def seconds(self, ways: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
        """Each way's median over rounds in which they take turns, calls back to back."""
        for way in ways.values():
            self._each(way, 2)  # compiles kernels, and records a CUDA graph
        counts = {name: 1 + int(self.turn_seconds / self._each(way, 1)) for name, way in ways.items()}
        rounds = [{name: self._each(way, counts[name]) for name, way in ways.items()} for _ in range(self.rounds)]
        return {name: statistics.median(times[name] for times in rounds) for name in ways}


def ceilings(clock: Clock, side: int) -> tuple[float, float]:
    """Prints the rates of a copy and of matrix products, and gives the copy's and bfloat16's."""
    source = torch.randn(4 * side * side, device=clock.place)
    a, b = torch.randn(2, side, side, device=clock.place)
    ways = {
        "copy": partial(torch.empty_like(source).copy_, source),
        "bfloat16": partial(torch.mm, a.bfloat16(), b.bfloat16()),
        "float32": partial(torch.mm, a, b),
    }
    seconds = clock.seconds(ways)
    copy, half, single = 2 * source.nbytes / seconds["copy"], *(2 * side**3 / seconds[name] for name in list(ways)[1:])
    print(f"Ceilings: a copy reads and writes {copy / 1e9:,.0f} GB/s; a matrix product runs at", end=" ")
    print(f"{half / 1e12:,.1f} TFLOP/s in bfloat16 and {single / 1e12:,.1f} in float32.\n")
    return copy, half


def check(workload: "Workload", name: str, way: "Way") -> None:
    for result, expected in zip(way(), workload.expected, strict=True):
        found, expected = torch.as_tensor(result[workload.part]).double(), torch.as_tensor(expected)
        error = float((found - expected).norm() / expected.norm())
        if not error <= workload.tolerance:
            raise SystemExit(f"{name} is wrong for {workload.name}: its relative error is {error:.3g}")


def checked_ways(workload: "Workload") -> dict[str, "Way"]:
    check(workload, "opserve", workload.ours)
    ways = {"opserve": workload.ours}
    for name, way in workload.peers.items():
        try:
            with warnings.catch_warnings(action="ignore"):
                check(workload, name, way)
            ways[name] = way
        except RuntimeError as error:  # an attention backend that does not take these operands
            if not re.search("No (available kernel|viable backend)", str(error)):
                raise
    return ways


def tune(workload: "Workload", clock: Clock) -> None:
    """Tries tilings for the attention kernels that the workload adds, leaves the best in place, and prints them."""
    from triton.runtime.errors import OutOfResources

    from opserve_engine.backends.cuda.fused_attention import TILINGS, Tiling

    key = (2, max(64, workload.expected[0].shape[3]))
    shapes = [(128, 128, 8), (128, 64, 8), (128, 32, 8), (64, 64, 4), (64, 32, 4)]
    for which in (1, 2) if len(workload.expected) > 1 else (0,):
        seconds = {}
        for shape, stages in itertools.product(shapes, (2, 3)):
            TILINGS[key] = (*TILINGS[key][:which], Tiling(*shape, stages), *TILINGS[key][which + 1 :])  # type: ignore[assignment]
            try:
                check(workload, f"opserve with {TILINGS[key]}", workload.ours)
            except OutOfResources:
                continue
            seconds[TILINGS[key]] = clock.seconds({"": workload.ours})[""]
        TILINGS[key] = min(seconds, key=seconds.__getitem__)
    print(f"| Tuned: `{key}: {TILINGS[key]}` |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression that picks workloads by name")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that the benchmark works")
    parser.add_argument("--tune", action="store_true", help="first search for the attention kernels' best tilings")
    options = parser.parse_args()
    try:
        engine = Engine("cuda")
    except Invalid as error:
        raise SystemExit(error.message) from None
    # Only now, since the engine explains a missing Triton better.
    import triton

    from .cuda_workloads import workloads

    on_host = not torch.cuda.is_available()  # as when the tests simulate the GPU
    place = torch.device("cpu" if on_host else "cuda")
    card = "No GPU, so these times mean nothing" if on_host else torch.cuda.get_device_name()
    print(f"{card}; PyTorch {torch.__version__}, Triton {triton.__version__}.")
    clock = Clock(place, options.rounds, 0 if options.tiny else 0.1)
    copy_rate, matrix_rate = ceilings(clock, 64 if options.tiny else 8192)
    print("| Workload | opserve, ms | Share of the ceiling | PyTorch, ms | Ratio | Target |\n|---|---|---|---|---|---|")
    for workload in workloads(engine, place, options.tiny):
        if not re.search(options.only, workload.name):
            continue
        if options.tune and "dense" in workload.name:
            tune(workload, clock)
        peers = clock.seconds(checked_ways(workload))
        ours = peers.pop("opserve")
        share, ratio = (workload.flops / matrix_rate + workload.nbytes / copy_rate) / ours, min(peers.values()) / ours
        cells = [
            workload.name,
            f"{ours * 1e3:.3f}",
            f"{share:.0%}" if share else "",
            ", ".join(f"{name} {seconds * 1e3:.3f}" for name, seconds in peers.items()),
            f"{ratio:.2f}×",
            f"{workload.target}×, {'met' if ratio >= workload.target else 'missed'}" if workload.target else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
