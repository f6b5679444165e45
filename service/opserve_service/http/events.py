"""A reply that is sent as it is made, as server-sent events."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Self

import orjson

from opserve.errors import Unavailable

from ..scheduler import HungUp
from .exchange import Exchange
from .replies import as_fields

EVENT_STREAM = "text/event-stream"

_FIELDS = as_fields(
    [
        (b"content-type", b"text/event-stream; charset=utf-8"),
        (b"cache-control", b"no-cache"),
        (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
    ]
)


def event(document: Any) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(document)


@dataclass(slots=True)
class EventStream:
    first: bytes
    rest: AsyncGenerator[bytes, None]
    failure: Callable[[Any], bytes]
    """Gives the events that end it with an error."""

    @classmethod
    async def begin(cls, events: AsyncGenerator[bytes, None], failure: Callable[[Any], bytes] = event) -> Self:
        """Waits for the first events, so that whatever fails before them is an ordinary error with its own status."""
        return cls(await anext(events), events, failure)

    async def send(self, fields: bytes, exchange: Exchange, describe: Callable[[Exception], Any]) -> bool:
        """Whether it ended well. The next events are asked for only once the caller has taken the last."""
        async with aclosing(self.rest):
            await exchange.begin(200, fields + _FIELDS, has_length=False)
            await exchange.send(self.first)
            while True:
                try:
                    events = await anext(self.rest, b"")
                except HungUp:
                    raise
                except Exception as error:
                    await exchange.send(self.failure(describe(error)), is_last=True)
                    return False
                except asyncio.CancelledError:  # some clients would take a stream that is just cut for a whole one
                    stopped = Unavailable("the server stopped before the reply's end")
                    await exchange.send(self.failure(describe(stopped)), is_last=True)
                    raise
                await exchange.send(events, is_last=not events)
                if not events:
                    return True
