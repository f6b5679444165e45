"""What every request goes through: site rules, key, route, handler, errors, metrics and the log line.

It is plain ASGI, because middleware and dependency injection would each cost more than a small op does.
"""

import logging
from time import perf_counter
from typing import Any

from starlette.types import Receive, Scope, Send

from opserve.errors import NotFound, OpserveError

from .auth import Role
from .body import HungUp
from .replies import Headers, Reply, WrongMethod, as_api_error, error_reply, send_reply
from .request import Request
from .routing import Route, Router
from .service import Service

HUNG_UP = 499
_PROBES = (Role.ANYONE, Role.METRICS)


class Gateway:
    def __init__(self, service: Service, router: Router) -> None:
        self._service = service
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(self._service, scope, receive)
        status, failure, probe = HUNG_UP, None, False
        try:
            reply = None
            try:
                route = self._admit(request)
                probe = route.role in _PROBES
                reply = await route.handler(request)
            except HungUp:
                pass
            except Exception as error:
                reply, failure = _failed(as_api_error(error, request.id))
            status = reply.status if reply else HUNG_UP
            self._count(request, status)
            if reply:
                await send_reply(reply, _headers(request), send, request.direct is not None, request.gone)
        finally:
            request.close()
            if not (probe and failure is None):
                self._log(request, status, failure)

    def _admit(self, request: Request) -> Route:
        scope, headers = request.scope, request.headers
        path, method = scope["path"].removeprefix(scope.get("root_path", "")), scope["method"]
        by_method = self._router.match(path)
        route, request.params = by_method.get(method) or (None, {})
        if route is not None:
            request.route = route.path
        self._service.sites.check(headers.get(b"host", b""), headers.get(b"origin"))
        if route is not None and route.role is Role.ANYONE:
            return route
        request.caller = self._service.keys.identify(headers.get(b"authorization", b""))
        if route is not None:
            request.require(route.role, "this route")
            return route
        if by_method:
            raise WrongMethod(method, sorted(by_method))
        raise NotFound(f"there is no route {path[:200]!r}; /docs lists them")

    def _count(self, request: Request, status: int) -> None:
        metrics = self._service.metrics
        subject = request.subject
        metrics.cells("requests_total", (*subject, str(status)))[0] += 1
        metrics.observe("request_seconds", subject, perf_counter() - request.arrived)

    def _log(self, request: Request, status: int, failure: dict[str, Any] | None) -> None:
        name, level = ("info", logging.INFO) if status < 400 else ("warning", logging.WARNING)
        if status == 500:
            name, level = "error", logging.ERROR
        if level < self._service.log.level:
            return
        fields = {
            "request_id": request.id,
            "method": request.scope["method"][:20],
            "path": request.scope["path"][:200],
            "status": status,
            "key": request.caller and request.caller.name,
            "total_ms": _ms(perf_counter() - request.arrived),
        }
        if request.graph:
            fields["graph"], fields["version"] = request.graph, int(request.version)
        if request.shapes is not None:
            fields["device"], fields["shapes"], fields["batch"] = request.device, request.shapes, request.batch
        if request.timing is not None:
            fields["queue_ms"], fields["compile_ms"], fields["compute_ms"] = map(_ms, request.timing)
        self._service.log.write(name, "request", fields | failure if failure else fields)


def _ms(seconds: float) -> float:
    return int(seconds * 1e6) / 1000


def _failed(error: OpserveError) -> tuple[Reply, dict[str, Any]]:
    # The log gets no message: that may quote a value of a tensor.
    return error_reply(error), {"code": error.code, "where": error.where and error.where[:200]}


def _headers(request: Request) -> Headers:
    headers = [(b"x-request-id", request.id.encode())]
    if request.timing is not None:
        queue, compiling, compute = request.timing
        timing = b"queue;dur=%.3f, compile;dur=%.3f, compute;dur=%.3f" % (queue * 1e3, compiling * 1e3, compute * 1e3)
        headers.append((b"server-timing", timing))
    return headers
