"""The transports for plain HTTP with no proxy, blocking and for asyncio.

httpx's own transport copies every byte that it sends, copies a reply several times in pieces of 64 KiB, and spends
several times as long on a small call as the server does. These hand the arrays' memory to the socket, and read a reply
straight into the buffer that its arrays will view. Their faults are httpx's, so that they are retried alike.
"""

import asyncio
import math
import select
import socket
import time
from collections.abc import AsyncGenerator, Awaitable, Generator
from typing import Any, TypeVar

import httpx

from .endpoint import Endpoint
from .exchange import CONNECT_TIMEOUT, KEEP_ALIVE, Attempt
from .http1 import ReplyReader, Requests

T = TypeVar("T")

_READ_BYTES = 1 << 16


def _as_httpx_fault(error: OSError) -> httpx.TransportError:
    return (httpx.ReadTimeout if isinstance(error, TimeoutError) else httpx.ReadError)(str(error))


def _is_readable(connection: socket.socket) -> bool:
    if not hasattr(select, "poll"):  # Windows, whose `select` takes a descriptor of any size
        return bool(select.select([connection], [], [], 0)[0])
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))


class _Pool:
    """Connections to one server."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._address = endpoint.url.raw_host.decode(), endpoint.url.port or 80
        self._requests = Requests(endpoint)
        self._idle: list[tuple[socket.socket, float]] = []  # Threads need no lock: `pop` and `append` are atomic.

    def _reuse(self) -> socket.socket | None:
        """One that has not long been idle, and that the server has neither closed nor written to."""
        while True:
            try:
                connection, last_used = self._idle.pop()
            except IndexError:
                return None
            if time.monotonic() - last_used <= KEEP_ALIVE and not _is_readable(connection):
                return connection
            connection.close()

    def _give_back(self, connection: socket.socket, reader: ReplyReader) -> None:
        self._idle.append((connection, time.monotonic())) if reader.lasts else connection.close()

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[0].close()


class DirectTransport(_Pool):
    def carry_out(self, attempt: Attempt) -> None:
        body = self._exchange(attempt)
        if next(body, None) is not None:
            attempt.body = body

    def _connect(self, seconds: float) -> socket.socket:
        try:
            connection = socket.create_connection(self._address, min(seconds, CONNECT_TIMEOUT))
        except (OSError, ValueError) as error:
            raise httpx.ConnectError(str(error)) from error
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def _exchange(self, attempt: Attempt) -> Generator[bytes, None, None]:
        """It yields only for a streamed reply: b"" after its head, and then its bytes."""
        seconds, reader = attempt.seconds_left(), ReplyReader(attempt)
        connection = self._reuse() or self._connect(seconds)
        try:
            connection.settimeout(None if seconds == math.inf else seconds)
            try:
                for piece in self._requests.pieces(attempt):
                    connection.sendall(piece)
            except ConnectionError:  # The server may have refused the body early, and said why.
                pass
            except OSError as error:
                raise _as_httpx_fault(error) from error
            steps = reader.steps()
            step = next(steps)
            while True:
                try:  # A download's own faults, such as a full disk, are not the connection's.
                    if isinstance(step, bytes):
                        answer: Any = yield step
                    else:
                        answer = connection.recv(_READ_BYTES) if step is None else connection.recv_into(step)
                except OSError as error:
                    raise _as_httpx_fault(error) from error
                step = steps.send(answer)
        except StopIteration:
            pass
        finally:
            self._give_back(connection, reader)


class AsyncDirectTransport(_Pool):
    """Its sockets belong to no event loop while they are idle."""

    async def carry_out(self, attempt: Attempt) -> None:
        body = self._exchange(attempt)
        if await anext(body, None) is not None:
            attempt.body = body

    async def _connect(self, seconds: float) -> socket.socket:
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(min(seconds, CONNECT_TIMEOUT)):
                *others, last = await loop.getaddrinfo(*self._address, type=socket.SOCK_STREAM)
                for family, *_, address in others:
                    try:
                        return await _connect_to(family, address)
                    except OSError:
                        continue
                return await _connect_to(last[0], last[-1])
        except (OSError, ValueError) as error:
            raise httpx.ConnectError(str(error)) from error

    async def _exchange(self, attempt: Attempt) -> AsyncGenerator[bytes, None]:
        seconds, reader, loop = attempt.seconds_left(), ReplyReader(attempt), asyncio.get_running_loop()
        connection = self._reuse() or await self._connect(seconds)

        async def send() -> None:
            try:
                for piece in self._requests.pieces(attempt):
                    await loop.sock_sendall(connection, piece)
            except ConnectionError:  # The server may have refused the body early, and said why.
                pass

        try:
            await _within(seconds, send())
            steps = reader.steps()
            step = next(steps)
            while True:
                if isinstance(step, bytes):
                    answer: Any = yield step
                elif step is None:
                    answer = await _within(seconds, loop.sock_recv(connection, _READ_BYTES))
                else:
                    answer = await _within(seconds, loop.sock_recv_into(connection, step))
                step = steps.send(answer)
        except StopIteration:
            pass
        finally:
            self._give_back(connection, reader)

    async def aclose(self) -> None:
        self.close()


async def _connect_to(family: socket.AddressFamily, address: Any) -> socket.socket:
    connection = socket.socket(family)
    try:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.get_running_loop().sock_connect(connection, address)
    except BaseException:
        connection.close()
        raise
    return connection


async def _within(seconds: float, transfer: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(None if seconds == math.inf else seconds):
            return await transfer
    except OSError as error:
        raise _as_httpx_fault(error) from error
