"""One exception for each error code of the HTTP API. The engine and the server raise them, and the SDK again."""

from typing import Any


class OpserveError(Exception):
    """A call failed. `where` is the path of the field at fault, such as `nodes[3].inputs.b`."""

    status = 500
    code = "internal"
    source: str | None = None
    """The line of the caller's program that made the node at fault."""

    def __init__(
        self, message: str, where: str | None = None, *, request_id: str | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.where = where or None
        self.request_id = request_id
        self.retry_after = retry_after

    def __str__(self) -> str:
        place = f" (at {self.where})" if self.where and self.where not in self.message else ""
        return self.message + place + (f"\n  The node was made in {self.source}" if self.source else "")

    def to_json(self) -> dict[str, Any]:
        """The body of the error's reply."""
        return {"error": self.message, "code": self.code, "where": self.where}


class Unreadable(OpserveError):
    """The body is not well-formed JSON, msgpack or .npy."""

    status, code = 400, "unreadable"


class Unauthorized(OpserveError):
    """The API key is missing or unknown."""

    status, code = 401, "unauthorized"


class Forbidden(OpserveError):
    """The key's role does not allow the call, or its Origin or Host is foreign."""

    status, code = 403, "forbidden"


class NotFound(OpserveError):
    """There is no such op, graph, version, tensor or route."""

    status, code = 404, "not_found"


class InUse(OpserveError):
    """Something else depends on what was to be changed."""

    status, code = 409, "in_use"


class TooLarge(OpserveError):
    """The request, or the work it asks for, is past one of the server's limits."""

    status, code = 413, "too_large"


class Invalid(OpserveError):
    """The request is readable but breaks a rule."""

    status, code = 422, "invalid"


class Busy(OpserveError):
    """The server's queue is full. Worth retrying after `retry_after` seconds."""

    status, code = 429, "busy"


class Unavailable(OpserveError):
    """The server is starting, stopping or has lost a device. Worth retrying."""

    status, code = 503, "unavailable"


class Unreachable(Unavailable):
    """No reply came: the connection could not be made, or was cut. Only the SDK raises it."""

    code = "unreachable"


class Deadline(OpserveError):
    """The call's time ran out."""

    status, code = 504, "deadline"


class Cancelled(Deadline):
    """Work was stopped, since nobody wants it any more or its time ran out."""


class StoreFull(OpserveError):
    """The store's quota or disk is full."""

    status, code = 507, "store_full"


BY_STATUS = {error.status: error for error in OpserveError.__subclasses__()}
