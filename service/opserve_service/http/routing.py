"""The table of routes. Each names the role that it needs, so a path is authorised exactly as it is dispatched."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar

from pydantic import BaseModel
from starlette.routing import compile_path

from opserve.errors import OpserveError

from .auth import Role
from .events import EventStream
from .replies import ErrorForm, Reply
from .request import Request

S = TypeVar("S")
Handler = Callable[[S, Request], Awaitable[Reply | EventStream]]
"""Takes the server's state and a request."""


@dataclass(frozen=True)
class Route(Generic[S]):
    method: str
    path: str
    role: Role
    handler: Handler[S]
    error_form: ErrorForm
    # The rest is only for the OpenAPI document.
    tag: str
    body: type[BaseModel] | None
    reply: type[BaseModel] | None
    query: Mapping[str, Any]
    """The JSON Schema of each query parameter."""
    raw: Sequence[str]
    """Media types that the route takes as a body or, for a GET, gives as a reply."""
    streams: bool
    """Whether the reply may be server-sent events."""


class Routes(list[Route[S]]):
    """Routes on one topic."""

    def __init__(self, tag: str, error_form: ErrorForm = OpserveError.to_json) -> None:
        self.tag, self.error_form = tag, error_form

    def add(
        self,
        method: str,
        path: str,
        role: Role,
        *,
        body: type[BaseModel] | None = None,
        reply: type[BaseModel] | None = None,
        query: Mapping[str, Any] | None = None,
        raw: Sequence[str] = (),
        streams: bool = False,
    ) -> Callable[[Handler[S]], Handler[S]]:
        def register(handler: Handler[S]) -> Handler[S]:
            described = self.tag, body, reply, query or {}, raw, streams
            self.append(Route(method, path, role, handler, self.error_form, *described))
            return handler

        return register


class Router(Generic[S]):
    def __init__(self, routes: Iterable[Route[S]]) -> None:
        self._patterns = [(compile_path(route.path)[0], route) for route in routes]
        self.match = lru_cache(maxsize=512)(self._match)

    def _match(self, path: str) -> dict[str, tuple[Route[S], dict[str, str]]]:
        """By method, the first route for this path, with the path's parameters."""
        found: dict[str, tuple[Route[S], dict[str, str]]] = {}
        for pattern, route in self._patterns:
            if match := pattern.fullmatch(path):
                found.setdefault(route.method, (route, match.groupdict()))
        if "GET" in found:
            found.setdefault("HEAD", found["GET"])
        return found
