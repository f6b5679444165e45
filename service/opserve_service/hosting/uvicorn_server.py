"""uvicorn accepts connections, runs the app's lifespan and times the drain. No other module knows it.

What it expects of a protocol's class is not documented, which is why its version is pinned.
"""

import asyncio
import signal
import socket
from collections.abc import Set
from functools import partial
from types import FrameType
from typing import Any, cast

import uvicorn
from uvicorn.server import ServerState

from ..app import App
from ..http.connection import Connection
from ..http.direct import keep_date


class _Protocol(Connection):
    """A connection that uvicorn can find, wait for and close."""

    def __init__(self, app: App, server_state: ServerState, **_: Any) -> None:
        super().__init__(app.gateway.answer, app.service.settings)
        self._state = server_state
        if server_state.lame_duck:
            self.close_after_reply()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._state.connections.add(cast(Any, self))
        self._state.tasks.add(self.task)
        self.task.add_done_callback(self._state.tasks.discard)

    def connection_lost(self, exc: Exception | None) -> None:
        self._state.connections.discard(cast(Any, self))
        super().connection_lost(exc)

    def retire(self, within: float) -> None:
        """A drain has begun."""
        self.close_after_reply()

    def shutdown(self) -> None:
        """uvicorn has stopped accepting."""
        self.close_soon()


class UvicornServer(uvicorn.Server):
    def __init__(self, app: App, blocked: Set[signal.Signals]) -> None:
        """It unblocks the `blocked` signals once it can handle them."""
        settings = app.service.settings
        config = uvicorn.Config(
            app,
            http=cast(Any, partial(_Protocol, app)),
            loop="uvloop",
            ws="none",
            lifespan="on",
            log_config=None,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
            # uvicorn declares whole seconds, but only adds these to its clock.
            timeout_lame_duck=cast(int, settings.drain_delay_seconds),
            timeout_graceful_shutdown=cast(int, settings.drain_seconds),
        )
        super().__init__(config)
        self._service, self._blocked = app.service, blocked
        self._restarts = self._count_restarts()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        keep_date()
        await super().startup(sockets)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self._blocked)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGTERM:  # Ctrl-C reaches the supervisor too, which passes it on as this
            self._service.drain()
            self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if self._service.state == "failed":
            self.config.timeout_lame_duck = 0
            return True
        self._share_callers()
        return await super().on_tick(counter)

    def _count_restarts(self) -> int:
        return int(self._service.roster.restarts.sum())

    def _share_callers(self) -> None:
        """Kept-alive callers would stay here for ever, and leave a replaced process idle. So each reconnects once."""
        if self._restarts != self._count_restarts() and self._service.ready:
            self._restarts = self._count_restarts()
            for connection in self.server_state.connections:
                connection.retire(within=0)
