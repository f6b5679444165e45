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
from .record import HUNG_UP
from .replies import Reply, WrongMethod, as_api_error, error_reply, send_reply
from .request import Request
from .routing import Route, Router
from .service import Service

_INFO, _WARNING, _ERROR = ("info", logging.INFO), ("warning", logging.WARNING), ("error", logging.ERROR)
_ANYONE = Role.ANYONE
_PROBES = (Role.ANYONE, Role.METRICS)


class Gateway:
    def __init__(self, service: Service, router: Router) -> None:
        self._service = service
        self._router = router

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        request = Request(service, scope, receive)
        record, status, failure, probe = request.record, HUNG_UP, None, False
        try:
            reply = None
            try:
                route = self._admit(request)
                probe = route.role in _PROBES
                reply = await route.handler(request)
            except HungUp:
                pass
            except Exception as error:
                reply, failure = _failed(as_api_error(error, record.id))
            status = reply.status if reply else HUNG_UP
            subject = record.route, record.op, record.graph, record.version
            service.metrics.cells("requests_total", (*subject, str(status)))[0] += 1
            service.metrics.observe(subject, ("request_seconds",), perf_counter() - record.arrived)
            if reply:
                await send_reply(reply, record.headers(), send, request.direct, request.gone)
        finally:
            request.close()
            name, level = _INFO if status < 400 else _ERROR if status == 500 else _WARNING
            if level >= service.log.level and (failure or not probe):
                service.log.write_lazily(name, "request", record.log_fields, status, perf_counter(), failure)

    def _admit(self, request: Request) -> Route:
        scope, headers, record = request.scope, request.headers, request.record
        path, method = scope["path"].removeprefix(scope.get("root_path", "")), scope["method"]
        by_method = self._router.match(path)
        route, request.params = by_method.get(method) or (None, {})
        if route is not None:
            record.route = route.path
        self._service.sites.check(headers.get(b"host", b""), headers.get(b"origin"))
        if route is not None and route.role is _ANYONE:
            return route
        record.caller = self._service.keys.identify(headers.get(b"authorization", b""))
        if route is not None:
            request.require(route.role, "this route")
            return route
        if by_method:
            raise WrongMethod(method, sorted(by_method))
        raise NotFound(f"there is no route {path[:200]!r}; /docs lists them")


def _failed(error: OpserveError) -> tuple[Reply, dict[str, Any]]:
    # The log gets no message: that may quote a value of a tensor.
    return error_reply(error), {"code": error.code, "where": error.where and error.where[:200]}
