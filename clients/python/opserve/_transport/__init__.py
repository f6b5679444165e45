"""How a request reaches the server: its endpoint, its retries, and the connections that carry it."""

from .drivers import Awaiting, Blocking, D, Driven, Driver, remote
from .endpoint import DEFAULT_URL, Endpoint
from .events import AsyncStream, Stream
from .exchange import ApiRequest, Flow, path

__all__ = [
    "DEFAULT_URL",
    "ApiRequest",
    "AsyncStream",
    "Awaiting",
    "Blocking",
    "D",
    "Driven",
    "Driver",
    "Endpoint",
    "Flow",
    "Stream",
    "path",
    "remote",
]
