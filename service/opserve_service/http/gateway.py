"""What every request goes through: site rules, key, route, handler, errors, metrics and the log line.

It uses no framework, because middleware and dependency injection would each cost more than a small op does.
"""

import asyncio
import logging
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from time import perf_counter
from typing import Any, Generic, TypeVar

from opserve.errors import NotFound, OpserveError

from ..scheduler import HungUp
from ..telemetry.record import HUNG_UP
from ..telemetry.redaction import request_fields
from .auth import PREFLIGHT, Role, preflight_reply
from .events import EventStream
from .exchange import Exchange
from .replies import Reply, WrongMethod, as_fields, error_reply, send_reply
from .request import Request, RequestIds, Server
from .routing import Route, Router

S = TypeVar("S", bound=Server)

_INFO, _WARNING, _ERROR = ("info", logging.INFO), ("warning", logging.WARNING), ("error", logging.ERROR)
_ANYONE = Role.ANYONE
_PROBES = (Role.ANYONE, Role.METRICS)


class Gateway(Generic[S]):
    def __init__(
        self,
        server: S,
        routes: Iterable[Route[S]],
        translate: Callable[[Exception, Request], OpserveError],
        field_names: Container[str],
    ) -> None:
        """`translate` says what the caller is told of an exception that a handler raises.

        Of the names in a request, the log gets only `field_names` and that request's `input_names`.
        """
        self._server, self._router, self._translate = server, Router(routes), translate
        self._field_names = field_names
        self._ids = RequestIds()

    async def answer(self, exchange: Exchange) -> None:
        server = self._server
        request = Request(server, self._ids, exchange)
        record, context, is_probe = request.record, request.context, False
        try:
            reply: Reply | EventStream | None = None
            try:
                route = self._authorise(request)
                is_probe = route is None or route.role in _PROBES
                reply = await route.handler(server, request) if route else preflight_reply(request.headers)
            except HungUp:
                pass
            except asyncio.CancelledError:
                server.metrics.count_request(record, perf_counter() - context.arrived)
                raise
            except Exception as error:
                reply = error_reply(self._failed(error, request), request.error_form)
            if isinstance(reply, EventStream):
                await self._stream(reply, request)
                return
            if reply:
                record.status = reply.status
            server.metrics.count_request(record, perf_counter() - context.arrived)
            if reply:
                await send_reply(reply, record.reply_fields() + request.cors_fields, exchange, context.has_hung_up)
        finally:
            request.close()
            if record.status != 200 or not (record.op or record.graph):
                self._log_redacted(request, is_probe)
            elif server.log.level <= logging.INFO:  # the op or graph has accepted every name, as one of its own
                server.log.write("info", "request", record.log_fields(perf_counter() - context.arrived))

    def _log_redacted(self, request: Request, is_probe: bool) -> None:
        record, log = request.record, self._server.log
        name, level = _INFO if record.status < 400 else _ERROR if record.status == 500 else _WARNING
        if level >= log.level and (record.failure or not is_probe):
            seconds = perf_counter() - request.context.arrived
            log.write(name, "request", request_fields(record, seconds, self._field_names, request.input_names))

    def _authorise(self, request: Request) -> Route[S] | None:
        """None for a browser's preflight."""
        exchange, headers, sites = request.exchange, request.headers, self._server.sites
        path, method = exchange.path.removeprefix(exchange.root), exchange.method
        by_method = self._router.match(path)
        route, request.params = by_method.get(method) or (None, {})
        host = headers.get(b"host", b"")
        if route is not None:
            request.record.route, request.error_form = route.path, route.error_form
        if b"origin" in headers:
            request.cors_fields = as_fields(sites.check_origin(headers[b"origin"], host))
            if request.cors_fields and method == "OPTIONS" and PREFLIGHT in headers:
                return None
        if route is not None and route.role is _ANYONE:  # a probe calls the server by an address that nobody listed
            return route
        sites.check_host(host)
        request.caller = caller = self._server.keys.identify(headers)
        request.record.key_name = caller.name
        if route is not None:
            if route.role not in caller.grants:
                raise request.forbidden(route.role, "this route")
            return route
        if by_method:
            request.error_form = next(iter(by_method.values()))[0].error_form
            raise WrongMethod(method, sorted(by_method))
        raise NotFound(f"there is no route {path[:200]!r}; /docs lists them")

    async def _stream(self, stream: EventStream, request: Request) -> None:
        """A stream is counted when it ends, under the status that a whole reply would have had."""
        record, context = request.record, request.context

        def describe(exception: Exception) -> dict[str, Any]:
            error = self._failed(exception, request)
            record.status = error.status
            return request.error_form(error)

        try:
            # Another host would wait for ever for a caller who reads nothing.
            with suppress(HungUp, OSError):
                async with asyncio.timeout(context.seconds_left + request.settings.stall_seconds):
                    if await stream.send(record.reply_fields() + request.cors_fields, request.exchange, describe):
                        record.status = 200
        except asyncio.CancelledError:
            if self._server.state == "ready":  # so this is how the host, such as Ray, reports a hang-up
                record.status, record.failure = HUNG_UP, None
            raise
        finally:
            self._server.metrics.count_request(record, perf_counter() - context.arrived)

    def _failed(self, exception: Exception, request: Request) -> OpserveError:
        error = self._translate(exception, request)
        # The log gets no message: that may quote a value of a tensor.
        request.record.failure = {"code": error.code, "where": error.where and error.where[:200]}
        return error
