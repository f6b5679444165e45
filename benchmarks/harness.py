"""Times libraries in turns, each in a process of its own, since one's spinning threads would slow the next."""

import multiprocessing
import platform
import re
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import numpy as np

T = TypeVar("T")
Arrays = Mapping[str, Any]
# One way to run a workload: gives its results, in the reference's layout.
Way = Callable[[], Sequence[Any]]

TURN_SECONDS = 0.12
# Long enough for a library's idle threads to stop spinning before the next one's turn.
REST_SECONDS = 0.06
# Work at this share of the ceiling meets its target whatever its ratio, unless it has an `enough_share` of its own.
ENOUGH_OF_CEILING = 0.9


class Workload(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def target(self) -> float | None: ...

    def flops(self) -> float | None: ...

    def inputs(self) -> Arrays: ...

    def error(self, inputs: Arrays, results: Sequence[Any]) -> float:
        """How far the results are from the reference, where 1 is the most that passes."""


@runtime_checkable
class Approximate(Protocol):
    """A workload that trades accuracy for speed, so each library's accuracy is shown beside its time."""

    @property
    def promised_cosine(self) -> float: ...

    def worst_cosine(self, inputs: Arrays, results: Sequence[Any]) -> float: ...


@runtime_checkable
class BoundByMemory(Protocol):
    """A workload whose ceiling is a copy of its input."""

    def copied_bytes(self) -> int: ...


# Gives a library's ways to run a workload on that many threads: none if it has none.
Library = Callable[[Any, Arrays, int], Sequence[Way]]


@dataclass(frozen=True)
class Row:
    """Seconds for one unit of work, by library."""

    name: str
    target: float | None
    seconds: dict[str, float]
    ceiling_share: float | None = None
    ceiling: float | None = None  # GFLOP/s, or a copy's GB/s
    cosines: dict[str, float] = field(default_factory=dict)  # the worst, to float32
    enough_share: float = ENOUGH_OF_CEILING

    @property
    def best_peer(self) -> str | None:
        return min(
            (name for name in self.seconds if not name.startswith("opserve")),
            key=self.seconds.__getitem__,
            default=None,
        )

    @property
    def ratio(self) -> float:
        """The fastest peer's time over that of opserve's fastest precision, or NaN if no peer ran."""
        ours = min(seconds for name, seconds in self.seconds.items() if name.startswith("opserve"))
        return self.seconds[self.best_peer] / ours if self.best_peer else float("nan")

    @property
    def met(self) -> bool:
        return self.ratio >= (self.target or 0) or (self.ceiling_share or 0) >= self.enough_share


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = cpuinfo.exists() and re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return found[1] if found else platform.machine()


def copy_speed(nbytes: int, threads: int, times: int = 50) -> float:
    """In GB/s, with each thread copying its share again and again."""
    shares = np.ones((threads, 2, nbytes // threads), np.uint8)

    def median_seconds(share: Any) -> float:
        return statistics.median(timeit.repeat(lambda: np.copyto(*share), number=1, repeat=times))

    with ThreadPoolExecutor(threads) as pool:
        return nbytes / max(pool.map(median_seconds, shares)) / 1e9


def in_own_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


# In a library's own process: its ways for the current workload, and what it has to close at the end.
_ways: Sequence[Way] = ()
cleanup = ExitStack()


def _prepare(library: Library, workload: Workload, threads: int) -> list[tuple[float, float | None]]:
    """The error of each way, and its worst cosine if the workload has one."""
    global _ways
    inputs = workload.inputs()
    _ways = library(workload, inputs, threads)
    checks = []
    for way in _ways:
        results = [np.asarray(result) for result in way()]
        cosine = workload.worst_cosine(inputs, results) if isinstance(workload, Approximate) else None
        checks.append((workload.error(inputs, results), cosine))
    return checks


def _turn(index: int) -> float:
    way = _ways[index]
    times: list[float] = []
    way()
    end = time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end or len(times) < 2:
        way()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _finish() -> None:
    cleanup.close()


@contextmanager
def processes(libraries: Mapping[str, Library]) -> Iterator[dict[str, ProcessPoolExecutor]]:
    with ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, context)) for name in libraries}
        for pool in pools.values():
            stack.callback(pool.submit, _finish)
        yield pools


def compare(
    workloads: Iterable[Workload],
    libraries: Mapping[str, Library],
    threads: int,
    rounds: int,
    ceiling: Callable[[], float],
) -> Iterator[Row]:
    """Each library's median over the rounds, by the best of its ways. Every way is checked before it is timed."""
    with processes(libraries) as pools:
        for workload in workloads:
            times: dict[tuple[str, int], list[float]] = {}
            cosines: dict[str, float] = {}
            for name, library in libraries.items():
                checks = pools[name].submit(_prepare, library, workload, threads).result()
                for index, (error, cosine) in enumerate(checks):
                    if not error <= 1:
                        raise SystemExit(f"{name} gave a wrong result for {workload.name}: {error:.3g} tolerances off")
                    times[name, index] = []
                    if cosine is not None:
                        cosines[name] = min(cosine, cosines.get(name, 1))
            if isinstance(workload, Approximate) and not cosines["opserve"] >= workload.promised_cosine:
                raise SystemExit(f"opserve's worst cosine for {workload.name} is only {cosines['opserve']:.7f}")
            ceilings, copied = [], workload.copied_bytes() if isinstance(workload, BoundByMemory) else None
            for _ in range(rounds):
                time.sleep(REST_SECONDS)
                ceilings.append(copy_speed(copied, threads) if copied else ceiling())
                for (name, index), taken in times.items():
                    taken.append(pools[name].submit(_turn, index).result())
                    time.sleep(REST_SECONDS)
            seconds: dict[str, float] = {}
            for (name, _), taken in times.items():
                seconds[name] = min(statistics.median(taken), seconds.get(name, float("inf")))
            work = copied or workload.flops()
            if not work:
                yield Row(workload.name, workload.target, seconds, cosines=cosines)
                continue
            # The ceiling drifts, so each of our turns is set against the one measured just before it.
            shares = [work / taken / 1e9 / top for taken, top in zip(times["opserve", 0], ceilings, strict=True)]
            share, top = statistics.median(shares), statistics.median(ceilings)
            enough = getattr(workload, "enough_share", ENOUGH_OF_CEILING)
            yield Row(workload.name, workload.target, seconds, share, top, cosines, enough)
