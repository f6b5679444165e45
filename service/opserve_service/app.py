"""The application, for `opserve serve` or any other ASGI host."""

from typing import Any

from fastapi import FastAPI
from starlette.types import Receive, Scope, Send

from .api import ROUTES, openapi
from .api.errors import as_api_error
from .api.names import field_names
from .http.gateway import Gateway
from .http.hosted import HostedExchange
from .service import Service
from .settings import Settings

__all__ = ["create_app"]


class App(FastAPI):
    """The gateway answers whatever path has not been given to FastAPI's own router."""

    def __init__(self, service: Service) -> None:
        super().__init__(openapi_url=None, redirect_slashes=False, lifespan=lambda _: service.running())
        self.service = service
        self.gateway = Gateway(service, ROUTES, as_api_error, field_names(ROUTES))
        self.router.default = self._answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Until a host adds routes or middleware, FastAPI's stack has nothing to do, and a small call is spared it.
        is_bare = scope["type"] == "http" and not (self.user_middleware or self.router.routes)
        await (self._answer if is_bare else super().__call__)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.gateway.answer(HostedExchange(scope, receive, send))

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.openapi_schema = openapi.document(ROUTES)
        return self.openapi_schema


def create_app(settings: Settings | None = None) -> App:
    """An app for one process, set up from `OPSERVE_*` variables by default. Its host must run its lifespan."""
    return App(Service(settings or Settings()))
