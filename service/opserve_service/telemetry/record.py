"""What is learnt about a request on its way, for the log, the metrics and the reply's headers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from time import perf_counter
from typing import Any

HUNG_UP = 499
_LOGGED_INPUTS = 16
_TIMED_FIELDS = b"x-request-id: %b\r\nserver-timing: queue;dur=%.3f, compile;dur=%.3f, compute;dur=%.3f\r\n"


@dataclass(slots=True)
class Timings:
    """Where a call's seconds went, and on how many tokens."""

    queue: float = 0
    compile: float = 0
    compute: float = 0
    first_token: float = 0
    """From the arrival of a request to generate."""
    device: str | None = None
    batch: int | None = None
    """How many requests its run had."""
    runs: Sequence[tuple[int, int]] = ()
    """The requests and rows of each finished run in which it came first, so that every run is counted once."""
    input_tokens: int = 0
    cached_tokens: int = 0
    """Those of the input that the prefix cache held."""
    output_tokens: int = 0
    token_gaps: Sequence[float] = ()
    """The seconds between generated tokens, until they are counted."""

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Counts the block as compile time, which is all that comes before a call can be queued."""
        start = perf_counter()
        try:
            yield
        finally:
            self.compile += perf_counter() - start


@dataclass(slots=True)
class Record:
    id: str
    method: str
    path: str
    timings: Timings
    route: str = ""
    op: str = ""
    graph: str = ""
    version: str = ""
    key_name: str | None = None
    inputs: Mapping[str, Any] | None = None
    """The call's tensors, whose shapes are logged."""
    status: int = HUNG_UP
    failure: dict[str, Any] | None = None

    def reply_fields(self) -> bytes:
        """The header lines that any reply to it has."""
        timings = self.timings
        if not timings.compile:
            return b"x-request-id: %b\r\n" % self.id.encode()
        return _TIMED_FIELDS % (self.id.encode(), timings.queue * 1e3, timings.compile * 1e3, timings.compute * 1e3)

    def log_fields(self, seconds: float) -> dict[str, Any]:
        timings = self.timings
        fields: dict[str, Any] = {
            "request_id": self.id,
            "method": self.method,
            "path": self.path,
            "status": self.status,
            "key": self.key_name,
            "total_ms": _ms(seconds),
        }
        if self.graph:
            fields["graph"], fields["version"] = self.graph, int(self.version)
        if timings.device is not None:
            shapes = self.inputs and _shapes_of(self.inputs)
            fields["device"], fields["shapes"], fields["batch"] = timings.device, shapes, timings.batch
        if timings.compile:
            fields["queue_ms"] = _ms(timings.queue)
            fields["compile_ms"] = _ms(timings.compile)
            fields["compute_ms"] = _ms(timings.compute)
        if timings.input_tokens:
            fields["input_tokens"] = timings.input_tokens
        if timings.first_token:
            fields["cached_tokens"], fields["output_tokens"] = timings.cached_tokens, timings.output_tokens
            fields["first_token_ms"] = _ms(timings.first_token)
        return fields | self.failure if self.failure else fields


def shape_of(tensor: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] = getattr(tensor, "array", tensor).shape
    return shape


def _shapes_of(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name[:64]: list(map(shape_of, value[:_LOGGED_INPUTS])) if type(value) is list else shape_of(value)
        for name, value in islice(inputs.items(), _LOGGED_INPUTS)
    }


def _ms(seconds: float) -> float:
    return int(seconds * 1e6) / 1000
