"""Replies made of blocks of reasoning, text and calls, each of which a stream opens, adds to and closes.

One writer makes both a stream's events and the whole reply, so the two cannot differ.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace

from pydantic_core import from_json, to_json

from opserve import wire
from opserve.errors import Invalid
from opserve_engine.generation import Sample

from ..http.events import EventStream
from ..http.replies import Reply
from ..http.request import Request
from ..tasks import TextModel
from ..tasks.generate import Arguments, Call, Content, Event, GenerationRequest, Json, Reasoning, Text, Usage, generate
from .codec import LIGHT_TOKENS, formats

Block = Content | Reasoning | Call


class BlockWriter(ABC):
    """Each abstract method gives the events of one step in the reply."""

    reply: Json
    """It is whole after `end`."""

    def __init__(self) -> None:
        self._block: Block | None = None
        self._texts: list[str] = []
        self._samples: list[Sample] = []
        self._last: Text | None = None

    @abstractmethod
    def begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def add(self, block: Block, text: str, samples: list[Sample]) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, block: Block, text: str, is_cut: bool) -> Iterator[Json]:
        """`text` is all that was added."""

    @abstractmethod
    def end(self, last: Text, usage: Usage) -> Iterator[Json]: ...

    def fail(self, error: Json) -> Iterator[Json]:
        """`error` has the form of the route's errors."""
        yield error

    def read(self, event: Event) -> Iterator[Json]:
        if self._last is None:
            yield from self.begin()
        if isinstance(event, Usage):
            assert self._last
            yield from self._close(self._last.finish == "length")
            yield from self.end(self._last, event)
            return
        self._last = event
        self._samples += event.samples
        for piece in event.pieces:
            if isinstance(piece, Call) or not (isinstance(piece, Arguments) or type(piece) is type(self._block)):
                yield from self._close(is_cut=False)
                self._block = piece
                yield from self.open(piece)
            assert self._block
            samples, self._samples = self._samples, []
            if not isinstance(piece, Call):
                self._texts.append(piece.text)
                yield from self.add(self._block, piece.text, samples)

    def _close(self, is_cut: bool) -> Iterator[Json]:
        if self._block:
            yield from self.close(self._block, "".join(self._texts), is_cut)
        self._texts.clear()


async def answer(
    request: Request, model: TextModel, asked: GenerationRequest, writer: BlockWriter, schema_field: str
) -> Reply | EventStream:
    """With a `max_tokens` of 0, the prompt is computed for the cache and the reply is empty."""
    events = _generated(request, model, asked, schema_field)
    if asked.is_streamed:
        return await EventStream.begin(_streamed(events, writer), lambda error: _named(writer.fail(error)))
    async with aclosing(events):
        told = [event async for some in events for event in some]

    def write() -> Reply:
        for event in told:
            list(writer.read(event))
        text, media = _encoded(writer.reply), formats(request)[1]
        return Reply([text] if media == wire.JSON else wire.encode(from_json(text), media), media)

    return write() if len(told) <= LIGHT_TOKENS else await request.context.offload(write)


async def _generated(
    request: Request, model: TextModel, asked: GenerationRequest, schema_field: str
) -> AsyncGenerator[list[Event], None]:
    only_warms = asked.max_tokens == 0
    try:
        async with aclosing(
            generate(request.context, model, replace(asked, max_tokens=1) if only_warms else asked)
        ) as events:
            async for some in events:
                if not only_warms:
                    yield some
                elif isinstance(usage := some[-1], Usage):
                    yield [Text(0, [], [], [], "length"), usage._replace(completion_tokens=0, reasoning_tokens=0)]
    except Invalid as error:
        error.where = schema_field if error.where == "response_format" else error.where
        raise


async def _streamed(events: AsyncGenerator[list[Event], None], writer: BlockWriter) -> AsyncGenerator[bytes, None]:
    async with aclosing(events):
        async for some in events:
            if written := b"".join(_named(writer.read(event)) for event in some):
                yield written


def _named(documents: Iterator[Json]) -> bytes:
    """Clients dispatch on the `event:` line."""
    return b"".join(b"event: %b\ndata: %b\n\n" % (each["type"].encode(), _encoded(each)) for each in documents)


def _encoded(document: Json) -> bytes:
    """Schemas and arguments may hold integers that are too long for the codec."""
    return to_json(document, by_alias=True, inf_nan_mode="null", bytes_mode="base64")
