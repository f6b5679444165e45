"""One request and its reply, as the gateway sees them: on this server's own connections, or under an ASGI host."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

Part = bytes | memoryview


class Exchange(ABC):
    """A reply's `fields` are its header lines, each with its line break."""

    method: str
    path: str
    root = ""
    """The start of the path, where a host has mounted the app."""
    query: bytes
    headers: dict[bytes, bytes]
    """By their names in lower case."""

    def whole_body(self) -> bytes | None:
        """The body, if it is known to need no waiting for."""
        return None

    @abstractmethod
    async def receive(self) -> tuple[bytes, bool] | None:
        """The body's next piece, and whether more follow. After the last, it waits. None once the caller has gone."""

    async def until_hang_up(self) -> None:
        """It discards whatever is left of the body, so a handler reads that before it waits for anything."""
        while await self.receive():
            pass

    @abstractmethod
    async def begin(self, status: int, fields: bytes, has_length: bool) -> None:
        """Starts a reply whose body will follow in pieces."""

    @abstractmethod
    async def send(self, piece: Part, is_last: bool = False) -> None:
        """Returns once the caller is ready for more."""

    async def reply(self, status: int, fields: bytes, parts: Sequence[Part]) -> None:
        """A whole reply, whose length is among its fields."""
        await self.begin(status, fields, has_length=True)
        await self.send(b"".join(parts), is_last=True)
