"""An exchange under an ASGI host, such as Ray Serve."""

from starlette.types import Receive, Scope, Send

from .exchange import Exchange, Part


class HostedExchange(Exchange):
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method, self.path, self.root = scope["method"], scope["path"], scope.get("root_path", "")
        self.query, self.headers = scope["query_string"], dict(scope["headers"])
        self._receive, self._send = receive, send

    async def receive(self) -> tuple[bytes, bool] | None:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            return None
        return message.get("body", b""), message.get("more_body", False)

    async def begin(self, status: int, fields: bytes, has_length: bool) -> None:
        headers = [tuple(line.split(b": ", 1)) for line in fields.splitlines()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def send(self, piece: Part, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": bytes(piece), "more_body": not is_last})
