"""Prometheus metrics, kept in memory that all the server's processes share.

Each process writes only its own rows, so counting takes no lock, and whichever is scraped adds up all of them.
A replacement takes over the dead process's rows, so counters never go back.
"""

import mmap
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, cast

import numpy as np
from prometheus_client import generate_latest
from prometheus_client.core import Metric, Sample
from prometheus_client.registry import Collector

from .record import Record, Timings

Subject = tuple[str, str, str, str]
"""What a request was for: its route, op, graph and version, each empty where it does not apply."""

_SUBJECT = ("route", "op", "graph", "version")
_SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Family:
    kind: Literal["counter", "gauge", "histogram"]
    help: str
    labels: tuple[str, ...] = ()
    buckets: tuple[float, ...] = ()


FAMILIES = {
    "requests_total": Family("counter", "Requests that have ended; 499 is a hang-up.", (*_SUBJECT, "status")),
    "request_seconds": Family(
        "histogram", "From a request's head to its reply, or its stream's end.", _SUBJECT, _SECONDS
    ),
    "queue_seconds": Family("histogram", "Time that a call waited for its worker.", _SUBJECT, _SECONDS),
    "compile_seconds": Family(
        "histogram", "Time spent compiling and planning a call, and on its texts.", _SUBJECT, _SECONDS
    ),
    "compute_seconds": Family("histogram", "Time of the run that a call was in.", _SUBJECT, _SECONDS),
    "batch_requests": Family("histogram", "Requests in each run.", _SUBJECT, _COUNTS),
    "batch_rows": Family("histogram", "Rows in each run of a graph registered with batch.", _SUBJECT, _COUNTS),
    "input_tokens_total": Family("counter", "Tokens of texts and prompts.", _SUBJECT),
    "cached_tokens_total": Family("counter", "Tokens of prompts that the prefix cache held.", _SUBJECT),
    "output_tokens_total": Family("counter", "Tokens that were generated.", _SUBJECT),
    "first_token_seconds": Family("histogram", "From a request's head to its first token.", _SUBJECT, _SECONDS),
    "inter_token_seconds": Family("histogram", "From each generated token to the next.", _SUBJECT, _SECONDS),
    "sequences_running": Family("gauge", "Texts that are being generated."),
    "sequences_waiting": Family("gauge", "Texts that wait for room in the KV cache, or for a slow reader."),
    "preemptions_total": Family("counter", "Times that a text gave its room in the KV cache to an older one."),
    "draft_tokens_total": Family("counter", "Guessed tokens that steps computed."),
    "accepted_draft_tokens_total": Family("counter", "Guessed tokens that were right."),
    "kv_cache_used_bytes": Family("gauge", "Pages of the KV cache that running texts hold."),
    "kv_cache_idle_bytes": Family("gauge", "Pages that are kept only for later prompts that start alike."),
    "kv_cache_budget_bytes": Family("gauge", "The most that the KV cache may hold."),
    "requests_in_flight": Family("gauge", "Requests admitted and not yet answered."),
    "calls_in_flight": Family("gauge", "Calls that a worker is running or has queued."),
    "memory_reserved_bytes": Family("gauge", "Memory set aside for requests in flight."),
    "memory_budget_bytes": Family("gauge", "The most memory that may be set aside."),
    "memory_resident_bytes": Family("gauge", "Resident memory of the serving processes, on Linux."),
    "memory_pooled_bytes": Family("gauge", "Idle buffers kept for reuse."),
    "memory_weights_bytes": Family("gauge", "Weights of compiled graphs as they are held, counted in each process."),
    "flops_in_flight": Family("gauge", "Arithmetic of the calls in flight."),
    "plan_cache_hits_total": Family("counter", "Calls whose plan was cached."),
    "plan_cache_misses_total": Family("counter", "Calls that had to be planned."),
    "processes_ready": Family("gauge", "Serving processes that are ready."),
    "process_restarts_total": Family("counter", "Serving processes that were replaced."),
}

# These have the first rows of every process.
_UNLABELLED = {name: row for row, name in enumerate(name for name in FAMILIES if not FAMILIES[name].labels)}
_CELLS = len(_SECONDS) + 2  # a histogram's buckets, its overflow, and its sum in the last cell
_ROW = np.dtype([("key", "S320"), ("cells", np.float64, _CELLS)])
_ROWS = 8192
# Routes, ops and statuses are fixed sets that fit in the other half.
_GRAPH_ROWS = _ROWS // 2


class MetricTable(Collector):
    """The rows of every process. Make it before they are forked."""

    def __init__(self, processes: int) -> None:
        self.rows = np.frombuffer(mmap.mmap(-1, processes * _ROWS * _ROW.itemsize), _ROW).reshape(processes, _ROWS)
        self.rows["key"][:, : len(_UNLABELLED)] = list(_UNLABELLED)

    def used(self, process: int) -> Iterator[tuple[tuple[str, ...], np.ndarray[Any, Any]]]:
        for key, cells in zip(self.rows[process]["key"], self.rows[process]["cells"], strict=True):
            if not key:
                return
            yield tuple(key.decode().split("\t")), cells

    def replace(self, process: int) -> None:
        """Note that a process has died: what it held is gone."""
        values = self.rows["cells"][process, :, 0]
        values[[row for name, row in _UNLABELLED.items() if FAMILIES[name].kind == "gauge"]] = 0
        values[_UNLABELLED["process_restarts_total"]] += 1

    def totals(self) -> dict[str, dict[tuple[str, ...], Any]]:
        """The cells of each family, by their labels, added up over the processes."""
        totals: dict[str, dict[tuple[str, ...], Any]] = {name: {} for name in FAMILIES}
        for process in range(len(self.rows)):
            for key, cells in self.used(process):
                if cells.any() or key[0] in _UNLABELLED:  # a row still at zero may have half of its key
                    totals[key[0]][key[1:]] = totals[key[0]].get(key[1:], 0) + cells
        return totals

    def collect(self) -> Iterator[Metric]:
        totals = self.totals()
        for name, family in FAMILIES.items():
            metric = Metric(f"opserve_{name.removesuffix('_total')}", family.help, family.kind)
            # Made as they are read: a full table has a hundred thousand, and the heap would keep their room.
            metric.samples = cast(list[Sample], _samples(f"opserve_{name}", family, totals[name]))
            yield metric

    def exposition(self) -> list[bytes]:
        return exposition_of(self)


@dataclass
class _OneMetric(Collector):
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


def exposition_of(collector: Collector) -> list[bytes]:
    """One metric at a time: as Python objects, the lines of all would take several times the memory of their text."""
    return [generate_latest(_OneMetric(metric)) for metric in collector.collect()]


def _samples(name: str, family: Family, series: dict[tuple[str, ...], Any]) -> Iterator[Sample]:
    bounds = [*map(str, map(float, family.buckets)), "+Inf"]
    for texts, cells in series.items():
        labels = {label: text for label, text in zip(family.labels, texts, strict=True) if text}
        if family.kind != "histogram":
            yield Sample(name, labels, cells[0])
            continue
        counts = np.cumsum(cells[: len(bounds)]).tolist()
        for bound, count in zip(bounds, counts, strict=True):
            yield Sample(f"{name}_bucket", labels | {"le": bound}, count)
        yield Sample(f"{name}_count", labels, counts[-1])
        yield Sample(f"{name}_sum", labels, cells[-1])


@dataclass(slots=True)
class _Tally:
    """The requests of one subject and status since the last flush."""

    counter: Any
    seconds: list[float] = field(default_factory=list)
    stages: list[float] = field(default_factory=list)
    """Each call's seconds of queue, compile and compute."""
    runs: list[tuple[int, int]] = field(default_factory=list)


class Metrics:
    """One process's rows. Only its event loop writes them."""

    def __init__(self, table: MetricTable, process: int) -> None:
        self.table = table
        self._rows = table.rows[process]
        self._cells: dict[tuple[str, tuple[str, ...]], Any] = {
            (key[0], key[1:]): cells.data for key, cells in table.used(process)
        }
        self._unflushed: dict[tuple[Subject, int], _Tally] = {}

    def cells(self, name: str, labels: tuple[str, ...] = ()) -> Any:
        """A series as a view of floats. A counter or a gauge is its first."""
        cells = self._cells.get((name, labels))
        if cells is not None:
            return cells
        index = len(self._cells)
        if index >= _GRAPH_ROWS and labels[3]:
            return self.cells(name, (*labels[:2], "(other)", "", *labels[4:]))
        self._rows["key"][index] = "\t".join((name, *labels))
        cells = self._cells[name, labels] = self._rows["cells"][index].data
        return cells

    def count_request(self, record: Record, seconds: float) -> None:
        """Only the counter moves at once. Histograms wait for `flush`: filling them in bulk costs a fraction."""
        subject = record.route, record.op, record.graph, record.version
        if (tally := self._unflushed.get(key := (subject, record.status))) is None:
            tally = self._unflushed[key] = _Tally(self.cells("requests_total", (*subject, str(record.status))))
        tally.counter[0] += 1
        tally.seconds.append(seconds)
        if (timings := record.timings).batch:
            tally.stages += timings.queue, timings.compile, timings.compute
            tally.runs += timings.runs
        if timings.input_tokens:
            self._count_tokens(subject, timings)

    def _count_tokens(self, subject: Subject, timings: Timings) -> None:
        self.cells("input_tokens_total", subject)[0] += timings.input_tokens
        if timings.first_token:
            self.cells("cached_tokens_total", subject)[0] += timings.cached_tokens
            self.cells("output_tokens_total", subject)[0] += timings.output_tokens
            self._observe("first_token_seconds", subject, [timings.first_token])
            self._observe("inter_token_seconds", subject, timings.token_gaps)
            timings.token_gaps = ()

    def flush(self) -> None:
        unflushed, self._unflushed = self._unflushed, {}
        for (subject, _), tally in unflushed.items():
            observed: dict[str, Sequence[float]] = {
                "request_seconds": tally.seconds,
                "queue_seconds": tally.stages[::3],
                "compile_seconds": tally.stages[1::3],
                "compute_seconds": list(filter(None, tally.stages[2::3])),
                "batch_requests": [members for members, _ in tally.runs],
                "batch_rows": [rows for _, rows in tally.runs if rows],
            }
            for name, values in observed.items():
                if values:
                    self._observe(name, subject, values)

    def _observe(self, name: str, subject: Subject, values: Sequence[float]) -> None:
        cells = self.cells(name, subject)
        for bucket, count in Counter(map(partial(bisect_left, FAMILIES[name].buckets), values)).items():
            cells[bucket] += count
        cells[-1] += sum(values)
