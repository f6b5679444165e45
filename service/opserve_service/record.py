"""What is learnt about a request on its way, for the log, the metrics and the reply's headers."""

from typing import Any

from .auth import Caller

HUNG_UP = 499


class Record:
    """It waits in the log's backlog, so it holds nothing large."""

    route = op = graph = version = ""
    caller: Caller | None = None
    device: str | None = None
    shapes: dict[str, Any] | None = None
    batch: int | None = None
    timing: tuple[float, float, float] | None = None
    """Seconds in the queue, compiling and computing."""

    def __init__(self, request_id: str, method: str, path: str, arrived: float) -> None:
        self.id, self.method, self.path, self.arrived = request_id, method, path, arrived

    def headers(self) -> list[tuple[bytes, bytes]]:
        if self.timing is None:
            return [(b"x-request-id", self.id.encode())]
        queue, compiling, compute = self.timing
        timing = b"queue;dur=%.3f, compile;dur=%.3f, compute;dur=%.3f" % (queue * 1e3, compiling * 1e3, compute * 1e3)
        return [(b"x-request-id", self.id.encode()), (b"server-timing", timing)]

    def log_fields(self, status: int, ended: float, failure: dict[str, Any] | None) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "request_id": self.id,
            "method": self.method,
            "path": self.path,
            "status": status,
            "key": self.caller and self.caller.name,
            "total_ms": _ms(ended - self.arrived),
        }
        if self.graph:
            fields["graph"], fields["version"] = self.graph, int(self.version)
        if self.device is not None:
            fields["device"], fields["shapes"], fields["batch"] = self.device, self.shapes, self.batch
        if self.timing is not None:
            fields["queue_ms"], fields["compile_ms"], fields["compute_ms"] = map(_ms, self.timing)
        return fields | failure if failure else fields


def _ms(seconds: float) -> float:
    return int(seconds * 1e6) / 1000
